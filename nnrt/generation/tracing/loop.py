"""The generation loop: one WHILE around one copy of the decoder.

An iteration runs the decoder on a chunk of the prompt, or on the last token and its draft, and then chooses tokens.
The row count, the token count and every option are run-time values, so that one plan serves all requests.
"""

from collections.abc import Mapping

import numpy as np

from nnrt import ops
from nnrt.errors import UnsupportedError
from nnrt.generation.decoder_interface import DecoderInterface
from nnrt.generation.loop_inputs import MAX_MATCH_LENGTH, LoopState, Mode
from nnrt.generation.tracing.beam_search import extend_beams, reorder_caches
from nnrt.generation.tracing.decoder_call import call_with_caches
from nnrt.generation.tracing.drafts import count_accepted_tokens, propose_draft
from nnrt.generation.tracing.logit_processing import perturb_scores, process_scores
from nnrt.generation.tracing.output_projection import OutputProjection
from nnrt.generation.tracing.sizes import define_size, require_nonempty
from nnrt.graph import Dim, ModelGraph, dims
from nnrt.ir.operations.stores import store_slice
from nnrt.ir.scalars import to_dim, to_dims
from nnrt.ir.tensor import Tensor
from nnrt.tracing import cond, switch, while_loop

type State = LoopState[Tensor]


def trace_loop(decoder: ModelGraph, interface: DecoderInterface, inputs: Mapping[str, Tensor]) -> State:
    """Emit the loop on the inputs of `describe_loop_inputs`, and return its final state."""
    require_nonempty(inputs.values())

    def should_continue(state: State) -> Dim:
        _, length, is_finished = to_dims(state.counters)
        return dims.all_of(
            dims.equal(is_finished, 0),
            length < to_dim(inputs["pause_length"]),
            to_dim(ops.sum(state.is_row_finished)) < to_dim(inputs["pause_row_count"]),
        )

    # The counters are one vector: as scalars, they would make the builder trace the decoder again to bound them.
    initial = LoopState(*(inputs[name] for name in LoopState._fields))
    return while_loop(should_continue, lambda state: _Iteration(decoder, interface, inputs, state).trace(), initial)


class _Iteration:
    def __init__(
        self, decoder: ModelGraph, interface: DecoderInterface, inputs: Mapping[str, Tensor], state: State
    ) -> None:
        self._decoder, self._interface, self._inputs, self._state = decoder, interface, inputs, state
        cached_length, length, _ = to_dims(state.counters)
        self._start = define_size("cached_length", cached_length, 0) if interface.caches else 0
        self._length = define_size("length", length, 1)
        self._step = self._length - to_dim(inputs["prompt_length"])
        self._phase = to_dim(ops.sum(inputs["phase_ends"][:-1] <= self._step))
        self._mode = to_dim(inputs["mode"])

    def trace(self) -> State:
        chunk_length = self._compute_chunk_length()
        is_last_chunk = dims.equal(self._start + chunk_length, self._length)
        self._draft_count = self._append_draft(is_last_chunk)
        token_count = define_size("token_count", chunk_length + self._draft_count, 1)
        token_ids = ops.slice_axis(self._state.tokens, 1, self._start, token_count)
        logits, store_caches = call_with_caches(self._decoder, self._interface, self._inputs, token_ids, self._start)
        if logits.ndim != 3:
            raise UnsupportedError(f"expected logits of shape (batch, tokens, vocabulary), got {logits.shape}")
        self._projection = OutputProjection(logits)

        def choose_tokens() -> State:
            self._buffers = store_caches()
            return cond(dims.equal(self._mode, Mode.ARGMAX.value), self._choose_by_argmax, self._use_all_logits)

        def skip_logits() -> State:
            store_caches()
            return self._set_counters(self._state, self._start + chunk_length, self._length, is_last_chunk)

        needs_logits = dims.all_of(is_last_chunk, dims.not_equal(self._mode, Mode.PREFILL.value))
        return cond(needs_logits, choose_tokens, skip_logits)

    def _compute_chunk_length(self) -> Dim:
        """Return how many of the uncached tokens this iteration reads."""
        if self._interface.is_single_step:
            return 1
        if not self._interface.caches:
            return self._length
        return dims.minimum(self._length - self._start, to_dim(self._inputs["chunk_size"]))

    def _append_draft(self, is_last_chunk: Dim) -> Dim:
        """Write a draft after the tokens, if the request allows one, and return its length."""
        if not self._interface.supports_drafts:
            return 0
        tokens, inputs = self._state.tokens, self._inputs
        # All tokens of a step have the mask of one phase, and must fit the buffers.
        max_count = (
            dims.minimum(to_dim(inputs["phase_ends"][self._phase]) - self._step, tokens.shape[1] - self._length) - 1
        )
        is_allowed = dims.all_of(
            is_last_chunk,
            dims.equal(self._mode, Mode.ARGMAX.value),
            dims.equal(tokens.shape[0], 1),
            self._length > MAX_MATCH_LENGTH,
        )
        tokens, count = cond(
            is_allowed,
            lambda: propose_draft(tokens, self._length, max_count, inputs["draft_counts"]),
            lambda: (tokens, 0),
        )
        self._state = self._state._replace(tokens=tokens)
        return define_size("draft_count", to_dim(count), 0)

    def _set_counters(self, state: State, cached_length: Dim, length: Dim, is_finished: Dim) -> State:
        counters = [cached_length if self._interface.caches else 0, length, is_finished]
        return state._replace(counters=ops.stack([ops.asarray(counter, np.int64) for counter in counters]))

    def _choose_by_argmax(self) -> State:
        logits = self._projection.compute_logits(self._draft_count + 1)
        chosen = ops.argmax(logits + self._inputs["token_masks"][self._phase], axis=-1)
        if self._draft_count == 0:
            return self._append_tokens(chosen, 1)
        draft = ops.slice_axis(self._state.tokens[0], 0, self._length, self._draft_count)
        return self._append_tokens(chosen, count_accepted_tokens(chosen[0], draft, self._inputs["is_eos"]))

    def _append_tokens(self, chosen: Tensor, count: Dim) -> State:
        """Return the state with the first `count` columns of `chosen` appended."""
        state, length = self._state, self._length + count
        has_ended = ops.take(self._inputs["is_eos"], ops.slice_axis(chosen, 1, count - 1, 1)[:, 0])
        state = state._replace(
            tokens=ops.update_slice(state.tokens, chosen, (0, self._length)),
            is_row_finished=state.is_row_finished | has_ended,
        )
        is_finished = dims.any_of(to_dim(ops.all(state.is_row_finished)), length >= to_dim(self._inputs["max_length"]))
        return self._set_counters(state, length - 1, length, is_finished)

    def _use_all_logits(self) -> State:
        logits = self._projection.compute_logits(1)[:, 0]
        branches = self._choose_by_scores, self._extend_beams, self._store_logits
        return switch(self._mode - Mode.SCORES.value, branches, logits)

    def _choose_by_scores(self, logits: Tensor) -> State:
        history = ops.slice_axis(self._state.tokens, 1, 0, self._length)
        scores = process_scores(logits, history, self._phase, self._inputs, 1)
        scores = perturb_scores(scores, self._length, self._inputs)
        return self._append_tokens(ops.argmax(scores, axis=-1, keepdims=True), 1)

    def _extend_beams(self, logits: Tensor) -> State:
        state, parents, is_finished = extend_beams(self._state, logits, self._length, self._phase, self._inputs)
        reorder_caches(self._interface.caches, self._buffers, parents, self._length, self._inputs)
        return self._set_counters(state, self._length, self._length + 1, is_finished)

    def _store_logits(self, logits: Tensor) -> State:
        store_slice(self._inputs["logits"], logits, (0, 0))
        return self._set_counters(self._state, self._length, self._length, 1)
