"""Proposes the tokens that followed an earlier occurrence of the last n-gram, for the decoder to verify in one step."""

import numpy as np

from nnrt import ops
from nnrt.generation.loop_inputs import MAX_MATCH_LENGTH
from nnrt.generation.tracing.sizes import define_size
from nnrt.graph import Dim, dims
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor


def propose_draft(tokens: Tensor, length: Dim, max_count: Dim, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return `tokens` with a draft after the first `length` of its one row, and the number of drafted tokens.

    `length` exceeds MAX_MATCH_LENGTH. `counts` has the draft's length for each length of the longest match.
    """
    history = tokens[0]
    end_count = define_size("end_count", length - MAX_MATCH_LENGTH, 1)
    is_match, match_lengths = ops.asarray(True), ops.asarray(0)
    for distance in range(1, MAX_MATCH_LENGTH + 1):
        earlier = ops.slice_axis(history, 0, MAX_MATCH_LENGTH - distance, end_count)
        is_match &= earlier == ops.slice_axis(history, 0, length - distance, 1)
        match_lengths += is_match.astype(np.int64)
    period = to_dim(ops.argmax(ops.flip(match_lengths))) + 1
    count = dims.minimum(to_dim(counts[match_lengths[end_count - period]]), max_count)
    count = define_size("draft_count", count, 0)
    draft = ops.take(history, ops.arange(count) % period + (length - period))
    return ops.update_slice(tokens, draft[None], (0, length)), ops.asarray(count)


def count_accepted_tokens(chosen: Tensor, draft: Tensor, is_eos: Tensor) -> Dim:
    """Return how many of the `chosen` tokens hold: up to the first that ends the row or differs from the `draft`."""
    guesses = ops.concat([draft, ops.asarray([-1])])
    return to_dim(ops.argmax((chosen != guesses.reshape(chosen.shape)) | ops.take(is_eos, chosen))) + 1
