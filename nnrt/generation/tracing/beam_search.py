"""One step of beam search, with the scoring and the stopping rules of `transformers`."""

import math
from collections.abc import Sequence

import numpy as np

from nnrt import ops
from nnrt.generation.decoder_interface import CacheGroup, get_length_axis
from nnrt.generation.loop_inputs import LoopState
from nnrt.generation.tracing.logit_processing import Inputs, perturb_scores, process_scores
from nnrt.generation.tracing.sizes import define_size
from nnrt.graph import Dim, Shape, dims
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.operations.stores import store_slice
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import replace_axis
from nnrt.ir.tensor import Tensor
from nnrt.tracing import cond


def extend_beams(
    state: LoopState[Tensor], logits: Tensor, length: Dim, phase: Dim, inputs: Inputs
) -> tuple[LoopState[Tensor], Tensor, Dim]:
    """Return the state with one more token, each new row's parent row, and whether the search has finished."""
    (sequence_count, beam_count), (row_count, vocabulary_size) = state.beam_scores.shape, logits.shape
    # Enough candidates that `beam_count` remain even if every beam ends in every possible way.
    factor = dims.maximum(to_dim(inputs["eos_count"]) + 1, 2)
    count = define_size("candidate_count", dims.minimum(factor, vocabulary_size) * beam_count, 1)
    scores = process_scores(ops.log_softmax(logits), ops.slice_axis(state.tokens, 1, 0, length), phase, inputs, factor)
    scores = cond(inputs["renormalize_logits"], ops.log_softmax, lambda x: x, scores)
    scores = scores + state.beam_scores.reshape(row_count, 1)
    scores = scores.reshape(sequence_count, beam_count * vocabulary_size)
    indices = ops.top_k(perturb_scores(scores, length, inputs), count)[1]
    scores, order = ops.top_k(ops.take_along_axis(scores, indices, axis=1), count)
    indices = ops.take_along_axis(indices, order, axis=1)

    parents = indices // vocabulary_size + ops.arange(sequence_count)[:, None] * beam_count
    new_tokens = indices % vocabulary_size
    is_last_step = length + 1 >= to_dim(inputs["max_length"])
    has_ended = ops.take(inputs["is_eos"], new_tokens) | ops.asarray(is_last_step, bool)
    candidates = ops.update_slice(ops.take(state.tokens, parents, axis=0), new_tokens[..., None], (0, 0, length))
    state = _update_hypotheses(state, candidates, scores, has_ended, length + 1, inputs)

    beam_scores, selected = ops.top_k(ops.where(has_ended, -math.inf, scores), beam_count)
    best_length = ops.where(inputs["bounds_by_max_length"], inputs["max_length"], length + 1)
    can_improve = _normalize_scores(beam_scores[:, 0], best_length, inputs) > state.hypothesis_scores[:, -1]
    can_improve &= state.can_improve & ~(inputs["stops_early"] & (state.hypothesis_lengths[:, -1] > 0))
    state = state._replace(
        tokens=_select_rows(candidates, selected).reshape(state.tokens.shape),
        beam_scores=beam_scores,
        can_improve=can_improve,
    )
    is_finished = dims.any_of(is_last_step, dims.negate(to_dim(ops.any(can_improve))))
    return state, _select_rows(parents, selected).reshape(row_count), is_finished


def _normalize_scores(scores: Tensor, length: Tensor | Dim, inputs: Inputs) -> Tensor:
    return scores / (length - inputs["prompt_length"]).astype(np.float32) ** inputs["length_penalty"]


def _select_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[i, indices[i, j]]` for each sequence `i`."""
    sequence_count, count, *rest = x.shape
    flat_indices = indices + ops.arange(sequence_count)[:, None] * count
    return ops.take(x.reshape(sequence_count * count, *rest), flat_indices, axis=0)


def _update_hypotheses(
    state: LoopState[Tensor], candidates: Tensor, scores: Tensor, has_ended: Tensor, length: Dim, inputs: Inputs
) -> LoopState[Tensor]:
    """Merge those of the best `beam_count` candidates that have ended into the hypotheses."""
    beam_count = state.beam_scores.shape[1]
    candidates, scores, has_ended = (ops.slice_axis(x, 1, 0, beam_count) for x in (candidates, scores, has_ended))
    is_accepted = has_ended & state.can_improve[:, None]
    scores = ops.where(is_accepted, _normalize_scores(scores, length, inputs), -math.inf)
    scores, selected = ops.top_k(ops.concat([state.hypothesis_scores, scores], 1), beam_count)
    candidates = candidates.reshape(state.hypothesis_tokens.shape)
    lengths = is_accepted.astype(np.int64) * length
    return state._replace(
        hypothesis_tokens=_select_rows(ops.concat([state.hypothesis_tokens, candidates], 1), selected),
        hypothesis_scores=scores,
        hypothesis_lengths=_select_rows(ops.concat([state.hypothesis_lengths, lengths], 1), selected),
    )


def reorder_caches(
    groups: Sequence[CacheGroup], buffers: Sequence[Tensor], parents: Tensor, length: Dim, inputs: Inputs
) -> None:
    """Give each row the cache of its parent. The beams of a sequence share its prompt, which is not copied."""
    max_padding = to_dim(ops.max(inputs["padding"])) if "padding" in inputs else 0
    shared_length = define_size("shared_length", to_dim(inputs["prompt_length"]) - max_padding, 1)
    count = define_size("reordered_length", length - shared_length, 0)
    for group, buffer in zip(groups, buffers, strict=True):
        starts: Shape = (0,) * buffer.ndim
        sizes = (1, *buffer.shape[1:])
        if (axis := get_length_axis(group.spec)) is not None:
            starts, sizes = replace_axis(starts, axis, shared_length), replace_axis(sizes, axis, count)
        _reorder_window(buffer, starts[1:], sizes, parents)


def _reorder_window(buffer: Tensor, starts: Shape, sizes: Shape, parents: Tensor) -> None:
    def reorder_layer(layer: Dim, _: list[Tensor]) -> list[Tensor]:
        store_slice(buffer, ops.take(ops.window(buffer, (layer, *starts), sizes), parents, axis=1), (layer, *starts))
        return []

    build_counted_loop(buffer.shape[0], reorder_layer, [], key=buffer)
