"""The logit processors of `transformers`, in its order. Scores have shape (rows, vocabulary)."""

import math
from collections.abc import Mapping

import numpy as np

from nnrt import ops
from nnrt.generation.tracing.sizes import define_size
from nnrt.graph import Dim, dims
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor
from nnrt.tracing import cond

type Inputs = Mapping[str, Tensor]


def process_scores(scores: Tensor, history: Tensor, phase: Dim, inputs: Inputs, min_kept_count: Dim) -> Tensor:
    """Return `scores` after all options. `history` has the rows' tokens, where padding repeats the first one."""
    penalty, ngram_size = inputs["repetition_penalty"], to_dim(inputs["no_repeat_ngram_size"])
    scores = cond(penalty != 1, lambda x: _penalize_repetition(x, history, penalty), lambda x: x, scores)
    scores = cond(
        dims.all_of(ngram_size > 0, ngram_size <= history.shape[1]),
        lambda x: _ban_repeated_ngrams(x, history, ngram_size, inputs.get("padding")),
        lambda x: x,
        scores,
    )
    scores = ops.where(inputs["is_phase_forced"][phase], 0, scores) + inputs["token_masks"][phase]
    return cond(inputs["do_sample"], lambda x: _truncate_distribution(x, inputs, min_kept_count), lambda x: x, scores)


def _penalize_repetition(scores: Tensor, history: Tensor, penalty: Tensor) -> Tensor:
    seen = ops.take_along_axis(scores, history, axis=1)
    return ops.put_along_axis(scores, history, ops.where(seen < 0, seen * penalty, seen / penalty), axis=1)


def _ban_repeated_ngrams(scores: Tensor, history: Tensor, size: Dim, padding: Tensor | None) -> Tensor:
    prefix_length = define_size("prefix_length", size - 1, 0)
    count = define_size("ngram_count", history.shape[1] - prefix_length, 1)
    starts = ops.arange(count)
    prefixes = ops.take(history, starts[:, None] + ops.arange(prefix_length), axis=1)
    is_banned = ops.all(prefixes == ops.slice_axis(history, 1, count, prefix_length)[:, None], axis=2)
    if padding is not None:
        is_banned &= starts >= padding[:, None]
    last_tokens = ops.slice_axis(history, 1, prefix_length, count)
    return ops.put_along_axis(scores, last_tokens, ops.where(is_banned, -math.inf, math.inf), 1, "minimum")


def _truncate_distribution(scores: Tensor, inputs: Inputs, min_kept_count: Dim) -> Tensor:
    """Apply `temperature`, `top_k`, `top_p` and `min_p`. Each of the last three is a threshold on the scores."""
    scores, size = scores / inputs["temperature"], scores.shape[1]
    top_k, top_p = to_dim(inputs["top_k"]), inputs["top_p"]
    min_kept_count = dims.minimum(min_kept_count, size)
    has_no_rank_limit = dims.all_of(dims.equal(top_k, 0), to_dim(top_p >= 1))
    count = dims.select(top_k > 0, top_k, dims.select(has_no_rank_limit, 1, size))
    count = define_size("candidate_count", dims.clamp(count, min_kept_count, size), 1)
    best = ops.top_k(scores, count)[0]
    probabilities = ops.softmax(best)
    is_in_nucleus = (ops.cumulative_sum(probabilities, axis=1) - probabilities < top_p) | (top_p >= 1)
    threshold = ops.min(ops.where(is_in_nucleus, best, math.inf), axis=1, keepdims=True)
    threshold = ops.where(has_no_rank_limit, -math.inf, threshold)
    threshold = ops.maximum(threshold, best[:, :1] + ops.log(inputs["min_p"]))
    threshold = ops.minimum(threshold, ops.slice_axis(best, 1, min_kept_count - 1, 1))
    return ops.where(scores < threshold, -math.inf, scores)


def perturb_scores(scores: Tensor, length: Dim, inputs: Inputs) -> Tensor:
    """With `do_sample`, add Gumbel noise: the k largest sums are then a sample of k, without replacement."""

    def add_noise(x: Tensor) -> Tensor:
        uniform = ops.random_uniform(x.shape, inputs["key"] + length)
        return x - ops.log(-ops.log(ops.maximum(uniform, np.float32(2**-25))))

    return cond(inputs["do_sample"], add_noise, lambda x: x, scores)
