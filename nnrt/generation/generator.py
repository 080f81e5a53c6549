"""Generator and GenerationSession: the public interface for token generation."""

import collections.abc
import contextlib
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnrt.devices.cpu.device import CpuDevice
from nnrt.errors import ExecutionError, InputError
from nnrt.execution.thread_count import resolve_thread_count
from nnrt.generation.directory import read_directory
from nnrt.generation.engine import Context, Engine
from nnrt.generation.options import Options, convert_timeout
from nnrt.generation.programs import plan_programs
from nnrt.generation.request import Deadline, Request
from nnrt.io.cache_directory import resolve_cache_directory
from nnrt.planner.options import PlannerOptions

if TYPE_CHECKING:
    from nnrt.devices import Device


class Generator:
    """Generates tokens with an exported language or speech model. All planning happens at construction.

    Threads may share a generator. The options of its methods have the names and meanings that they have in
    `transformers`, and default to the directory's configuration.

    - `directory`: as optimum-onnx or the onnxruntime-genai builder writes it, or a snapshot with `onnx/`.
    - `decoder`, `encoder`: the names of the files to use, where there are several.
    - `threads`, `devices`, `cache_dir`: as in `Runtime`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        decoder: str | os.PathLike[str] | None = None,
        encoder: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        devices: Sequence[Device] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        options = PlannerOptions(
            CpuDevice(), resolve_thread_count(threads), None if devices is None else tuple(devices), loop_timeout=None
        )
        files = read_directory(directory, decoder, encoder)
        self._engine = Engine(files, plan_programs(files, options, resolve_cache_directory(cache_dir)))

    @property
    def plan_count(self) -> int:
        """The number of plans that the constructor made, not counting those read from the cache."""
        return self._engine.programs.plan_count

    @property
    def vocabulary_size(self) -> int:
        """The number of logits of each token."""
        return self._engine.programs.vocabulary_size

    @property
    def context_length(self) -> int | None:
        """The maximum number of tokens that the decoder reads, or None if it has no limit."""
        return self._engine.directory.context_length

    @property
    def has_encoder(self) -> bool:
        """Whether `inputs` are those of an encoder, instead of a prompt that the new tokens continue."""
        return self._engine.programs.encoder is not None

    def generate(self, inputs: Any, **options: Any) -> list[int]:
        """Return the new tokens of one sequence. `inputs` has no batch axis: token ids, or an encoder's features."""
        return self.generate_batch([inputs], **options)[0]

    def generate_batch(self, inputs: Iterable[Any], **options: Any) -> list[list[int]]:
        """Return the new tokens of each of `inputs`, which may differ in length and finish at different times."""
        if not isinstance(inputs, Iterable):
            raise InputError(f"inputs: expected a sequence of inputs, got {inputs!r:.80}")
        return self._engine.generate_batch(list(inputs), self._engine.resolve_options(options))

    def generate_tokens(self, inputs: Any, **options: Any) -> collections.abc.Generator[int]:
        """Like `generate`, but yield each token as it is chosen. No work is done between two tokens."""
        engine, resolved = self._engine, self._engine.resolve_options(options)
        deadline = Deadline(resolved.timeout)
        if not self.has_encoder:
            return GenerationSession(engine, {})._start_stream(inputs, resolved, deadline)
        return GenerationSession(engine, engine.encode(inputs, deadline))._start_stream((), resolved, deadline)

    def create_session(self, encoder_inputs: Any = None) -> GenerationSession:
        """Return an empty session. A model with an encoder needs the `encoder_inputs` that the session decodes."""
        if (encoder_inputs is not None) != self.has_encoder:
            raise InputError(f"encoder_inputs: the model {'needs them' if self.has_encoder else 'has no encoder'}")
        engine = self._engine
        return GenerationSession(engine, engine.encode(encoder_inputs, Deadline(None)) if self.has_encoder else {})


class GenerationSession:
    """One conversation, which keeps its key-value cache between turns. Create one with `Generator.create_session`.

    A call that fails leaves the session's tokens unchanged. A session serves one thread at a time.
    """

    def __init__(self, engine: Engine, context: Context) -> None:
        self._engine, self._context, self._cache = engine, engine.programs.make_resident(context), engine.create_cache()
        self._token_ids: list[int] = []
        self._lock = threading.Lock()
        self._owner: object = None
        """Identifies the latest call, which ends an unfinished `generate_tokens`."""

    @property
    def length(self) -> int:
        """The number of tokens in the session."""
        return len(self._token_ids)

    @property
    def token_ids(self) -> list[int]:
        """A copy of the session's tokens: those that were passed, and those that were generated."""
        return self._token_ids.copy()

    def generate(self, token_ids: Any = (), **options: Any) -> list[int]:
        """Append `token_ids`, and then generate, append and return new tokens. Options are as in `Generator`."""
        resolved = self._engine.resolve_options(options)
        deadline = Deadline(resolved.timeout)
        with self._acquire(object()):
            prompt = self._create_prompt(token_ids, resolved, deadline)
            request = self._create_request(prompt, resolved, deadline)
            new_tokens = request.run()[0] if request else []
            self._token_ids = prompt.tolist() + new_tokens
            return new_tokens

    def generate_tokens(self, token_ids: Any = (), **options: Any) -> collections.abc.Generator[int]:
        """Like `generate`, but yield each token as it is chosen. The session keeps the tokens that were yielded."""
        resolved = self._engine.resolve_options(options)
        return self._start_stream(token_ids, resolved, Deadline(resolved.timeout))

    def append(self, token_ids: Any, *, timeout: float | None = None) -> np.ndarray:
        """Append `token_ids`, and return the float32 logits that follow the session's last token."""
        deadline = Deadline(convert_timeout(timeout))
        with self._acquire(object()):
            prompt = self._extend_tokens(token_ids)
            logits = self._engine.compute_logits(prompt, self._context, self._cache, deadline)
            self._token_ids = prompt.tolist()
            return logits

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if not hasattr(length, "__index__") or not 0 <= operator.index(length) <= self.length:
            raise InputError(f"length: expected an integer from 0 to {self.length}, got {length!r}")
        with self._acquire(object()):
            self._cache.truncate(operator.index(length))
            del self._token_ids[length:]

    def copy(self) -> GenerationSession:
        """Return an independent session with the same tokens and a copy of the cache."""
        other = GenerationSession(self._engine, self._context)
        with self._acquire(self._owner):
            other._token_ids, other._cache = self.token_ids, self._cache.copy_rows([0])
        return other

    __copy__ = copy

    @contextlib.contextmanager
    def _acquire(self, owner: object) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise ExecutionError("another call is using this session: calls that overlap need one session each")
        try:
            self._owner = owner
            yield
        finally:
            self._lock.release()

    def _extend_tokens(self, token_ids: Any) -> np.ndarray:
        """Return the session's tokens and `token_ids`, after dropping any cached tokens that were never kept."""
        self._cache.truncate(self.length)
        return np.concatenate([np.array(self._token_ids, np.int64), self._engine.convert_ids("inputs", token_ids)])

    def _create_prompt(self, token_ids: Any, options: Options, deadline: Deadline) -> np.ndarray:
        prompt = self._extend_tokens(token_ids)
        if self._engine.programs.encoder and not len(prompt):
            return self._engine.create_decoder_prompt(self._context, options, deadline)
        if options.decoder_input_ids:
            raise InputError("decoder_input_ids: expected an empty session and no token_ids")
        return prompt

    def _create_request(self, prompt: np.ndarray, options: Options, deadline: Deadline) -> Request | None:
        return self._engine.create_request([prompt], [self._context], self._cache, options, deadline)

    def _start_stream(self, token_ids: Any, options: Options, deadline: Deadline) -> collections.abc.Generator[int]:
        """Validate the request and append `token_ids` now, and return the iterator that runs it."""
        with self._acquire(owner := object()):
            prompt = self._create_prompt(token_ids, options, deadline)
            request = self._create_request(prompt, options, deadline)
            self._token_ids = prompt.tolist()
        return self._stream_tokens(request, owner)

    def _stream_tokens(self, request: Request | None, owner: object) -> collections.abc.Generator[int]:
        pending = collections.deque[int]()
        while request and (pending or not request.is_finished):
            if self._owner is not owner:
                raise ExecutionError("another call has used the session since this iterator's last token")
            with self._acquire(owner):
                if not pending:
                    pending.extend(request.choose_next_tokens())
                if not pending:
                    return
                self._token_ids.append(token := pending.popleft())
            yield token
