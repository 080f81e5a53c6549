"""One run of the generation loop: its inputs and its state, between the executions that advance it."""

import collections
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnrt.errors import DeadlineError
from nnrt.execution.session import Session
from nnrt.generation.cache import Cache
from nnrt.generation.loop_inputs import LoopState, Mode
from nnrt.generation.options import Options
from nnrt.generation.programs import Programs
from nnrt.generation.token_masks import create_token_masks
from nnrt.outputs import Outputs

_CHUNK_TOKEN_COUNT = 256
"""The number of prompt tokens in one step, over all rows. It bounds the memory of a prefill."""
_MIN_CHUNK_SIZE = 32
_DRAFT_COUNTS = np.array([0, 1, 2, 2, 3, 3, 4, 4, 7])
"""The length of a draft, by the length of the n-gram that it continues."""
_DROPPED_ROW_FRACTION = 0.25
"""Finished rows leave a batch once they are this part of it. That copies the cache of the others."""
_IDLE_BEAM_SCORE = -1e9
_DEFAULT_OPTIONS = Options()


class Deadline:
    """The time limit of a call, which starts at construction."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self._start_time = timeout, time.monotonic()

    def execute(self, program: Session, inputs: Any) -> Outputs:
        """Run `program` in the time that remains."""
        if self._timeout is None:
            return program.execute(inputs)
        try:
            if (remaining := self._start_time + self._timeout - time.monotonic()) > 0:
                return program.execute(inputs, timeout=remaining)
        except DeadlineError:
            pass
        raise DeadlineError(f"generation exceeded timeout={self._timeout} s")


class Request:
    """Continues `prompts`, each on `options.num_beams` rows of `cache` and `context`."""

    def __init__(
        self,
        programs: Programs,
        prompts: Sequence[np.ndarray],
        context: Mapping[str, np.ndarray],
        cache: Cache,
        deadline: Deadline,
        mode: Mode,
        options: Options = _DEFAULT_OPTIONS,
        new_token_count: int = 1,
    ) -> None:
        self._programs, self._prompts, self._cache, self._deadline = programs, prompts, cache, deadline
        self._mode, self._prompt_length = mode, max(map(len, prompts))
        self._max_length = self._prompt_length + new_token_count
        vocabulary_size = programs.vocabulary_size
        padding = self._prompt_length - np.array(list(map(len, prompts)))
        tokens = np.array([np.concatenate([x[:1].repeat(count), x]) for x, count in zip(prompts, padding, strict=True)])
        self._is_eos = np.zeros(vocabulary_size, bool)
        self._is_eos[list(options.eos_token_id)] = True
        self.logits = np.empty((cache.row_count, vocabulary_size), np.float32)
        """The result in the mode LOGITS."""
        inputs = vars(options) | create_token_masks(options, self._prompt_length, new_token_count, vocabulary_size)
        inputs |= {
            "mode": mode.value,
            "prompt_length": self._prompt_length,
            "max_length": self._max_length,
            "key": _derive_key(options.seed) if options.do_sample else 0,
            "eos_count": len(options.eos_token_id),
            "stops_early": options.early_stopping is True,
            "bounds_by_max_length": options.early_stopping == "never" and options.length_penalty > 0,
            "is_eos": self._is_eos,
            "logits": self.logits,
            "chunk_size": max(_CHUNK_TOKEN_COUNT // cache.row_count, _MIN_CHUNK_SIZE),
            "draft_counts": _DRAFT_COUNTS,
            "padding": padding.repeat(options.num_beams),
            **context,
        }
        self._inputs = {
            x.name: np.asanyarray(inputs[x.name], x.dtype) for x in programs.loop.inputs if x.name in inputs
        }
        cache.truncate(self._prompt_length - 1)
        self._state = _create_state(tokens, options.num_beams, cache.length)
        self._prompt_indices = np.arange(len(prompts))
        """The prompt of each sequence that is still in the batch."""
        self._results: dict[int, list[int]] = {}

    @property
    def is_finished(self) -> bool:
        return bool(self._state.counters[2])

    @property
    def _length(self) -> int:
        """The number of tokens in a row, with its padding and its prompt."""
        return int(self._state.counters[1])

    def run(self) -> list[list[int]]:
        """Run the loop to its end. Return each prompt's new tokens, up to and with its end-of-sequence token."""
        while not self.is_finished:
            if self._state.is_row_finished.any():
                self._drop_finished_rows()
            self._advance(self._max_length)
        self._record_results()
        return [self._results[index] for index in range(len(self._prompts))]

    def choose_next_tokens(self) -> list[int]:
        """Run the loop until the only prompt has more tokens that are final, and return those."""
        if self._mode == Mode.BEAMS:
            return self.run()[0]
        start = self._length
        self._advance(start + 1)
        return self._state.tokens[0, start : self._length].tolist()

    def _advance(self, pause_length: int) -> None:
        """Run the loop until it has `pause_length` tokens, has filled its buffers, or has rows to drop."""
        cache = self._cache
        cache.reserve(self._length, self._max_length)
        if self._state.tokens.shape[1] < (capacity := min(cache.capacity, self._max_length)):
            names = ("tokens", "hypothesis_tokens") if self._mode == Mode.BEAMS else ("tokens",)
            self._state = self._state._replace(**{x: _extend_rows(getattr(self._state, x), capacity) for x in names})
        pause_row_count = math.ceil(_DROPPED_ROW_FRACTION * cache.row_count)
        pause = {"pause_length": np.array(min(pause_length, capacity)), "pause_row_count": np.array(pause_row_count)}
        try:
            if not cache.length and self._needs_separate_prefill():
                self._prefill_separately()
            cache.buffers = self._programs.make_resident(cache.buffers, is_zero=not cache.length)
            inputs = self._inputs | self._state._asdict() | cache.buffers | pause
            self._state = LoopState(*self._deadline.execute(self._programs.loop, inputs))
            cache.length = int(self._state.counters[0])
        except BaseException:
            cache.invalidate_recurrent_state()
            raise

    def _needs_separate_prefill(self) -> bool:
        if self._programs.encoder or not self._cache.specs or self._prompt_length == 1:
            return False
        is_padded = min(map(len, self._prompts)) < self._prompt_length
        return is_padded or self._mode == Mode.BEAMS or self._programs.first_step is not None

    def _prefill_separately(self) -> None:
        """Cache all tokens but the last, for each length on its own, so that no work goes to padding or equal beams."""
        first_step, beam_count = self._programs.first_step, self._state.beam_scores.shape[1]
        groups = collections.defaultdict(list)
        for index, prompt in enumerate(self._prompts):
            if len(prompt) > 1:
                groups[len(prompt) - 1, index if first_step else None].append(index)
        for (length, _), indices in groups.items():
            prefixes = [self._prompts[index][:-1] for index in indices]
            if first_step:
                values = list(self._deadline.execute(first_step, prefixes[0][None]))
            else:
                source = Cache(self._cache.specs, len(indices))
                Request(self._programs, prefixes, {}, source, self._deadline, Mode.PREFILL).run()
                source.move_to_host()
                values = list(source.buffers.values())
            for beam in range(beam_count):
                rows = [index * beam_count + beam for index in indices]
                self._cache.write_rows(rows, values, length, self._prompt_length - 1 - length)
        self._state.counters[0] = self._cache.length = self._prompt_length - 1

    def _drop_finished_rows(self) -> None:
        self._record_results()
        rows = np.flatnonzero(~self._state.is_row_finished)
        self._state = LoopState(self._state.counters, *(x[rows] for x in self._state[1:]))
        self._cache, self._prompt_indices = self._cache.copy_rows(rows.tolist()), self._prompt_indices[rows]
        for spec in self._programs.loop.inputs:
            if spec.name in self._inputs and spec.shape and spec.shape[0] == "rows":
                self._inputs[spec.name] = self._inputs[spec.name][rows]

    def _record_results(self) -> None:
        state = self._state
        for row, index in enumerate(self._prompt_indices.tolist()):
            if self._mode == Mode.BEAMS:
                tokens = state.hypothesis_tokens[row, 0, self._prompt_length : state.hypothesis_lengths[row, 0]]
            else:
                tokens = state.tokens[row, self._prompt_length : self._length]
                tokens = tokens[: self._is_eos[tokens].argmax() + 1] if state.is_row_finished[row] else tokens
            self._results[index] = tokens.tolist()


def select_mode(options: Options) -> Mode:
    if options.num_beams > 1:
        return Mode.BEAMS
    needs_scores = options.do_sample or options.repetition_penalty != 1 or options.no_repeat_ngram_size
    return Mode.SCORES if needs_scores else Mode.ARGMAX


def _derive_key(seed: int | None) -> int:
    """Hash `seed`, because the loop adds the position to the key."""
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0] >> 2)


def _extend_rows(tokens: np.ndarray, capacity: int) -> np.ndarray:
    extended = np.zeros((*tokens.shape[:-1], capacity), tokens.dtype)
    extended[..., : tokens.shape[-1]] = tokens
    return extended


def _create_state(tokens: np.ndarray, beam_count: int, cached_length: int) -> LoopState[np.ndarray]:
    shape = len(tokens), beam_count
    beam_scores = np.full(shape, _IDLE_BEAM_SCORE, np.float32)
    beam_scores[:, 0] = 0  # The beams start equal, so only one of them proposes the first tokens.
    return LoopState(
        counters=np.array([cached_length, tokens.shape[1], 0]),
        tokens=tokens.repeat(beam_count, axis=0),
        is_row_finished=np.zeros(math.prod(shape), bool),
        beam_scores=beam_scores,
        hypothesis_tokens=np.zeros((*shape, 1), np.int64),
        hypothesis_scores=np.full(shape, -np.inf, np.float32),
        hypothesis_lengths=np.zeros(shape, np.int64),
        can_improve=np.ones(len(tokens), bool),
    )
