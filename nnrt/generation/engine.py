"""Validates a Generator's inputs, runs its encoder, and groups sequences into requests."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnrt.errors import InputError
from nnrt.execution.arguments import check_shape, convert_input
from nnrt.generation.cache import Cache
from nnrt.generation.decoder_interface import ENCODER_MASK, ENCODER_STATES, get_present_name
from nnrt.generation.directory import ModelDirectory
from nnrt.generation.loop_inputs import Mode
from nnrt.generation.options import Options, convert_token_ids, resolve_options
from nnrt.generation.programs import Programs
from nnrt.generation.request import Deadline, Request, select_mode
from nnrt.limits import limits

type Context = dict[str, np.ndarray]
"""The decoder's inputs that depend only on the encoder's input."""


class Engine:
    """What the sessions of one Generator share. It is immutable."""

    def __init__(self, directory: ModelDirectory, programs: Programs) -> None:
        self.directory, self.programs = directory, programs
        specs = programs.loop.inputs
        self._input_names = {spec.name for spec in specs}
        self._cache_specs = [spec for spec in specs if spec.name.startswith("cache_")]
        self._context_specs = [spec for spec in specs if spec.name.startswith(("encoder_", "past"))]

    def resolve_options(self, arguments: Mapping[str, Any]) -> Options:
        options = resolve_options(self.directory.generation_config, arguments, self.programs.vocabulary_size)
        if options.decoder_input_ids and not self.programs.encoder:
            raise InputError("decoder_input_ids: the model has no encoder, so pass the prompt as the input")
        return options

    def convert_ids(self, name: str, value: Any) -> np.ndarray:
        return convert_token_ids(name, value, self.programs.vocabulary_size)

    def create_cache(self) -> Cache:
        return Cache(self._cache_specs)

    def encode(self, source: Any, deadline: Deadline) -> Context:
        """Return the context of one input of the encoder."""
        encoder, first_step = self.programs.encoder, self.programs.first_step
        assert encoder
        (spec,) = encoder.inputs
        if spec.dtype.kind in "iu":
            source = convert_token_ids(
                "inputs", source, self.directory.vocabulary_size or self.programs.vocabulary_size
            )
            limit = self.directory.encoder_context_length
            if limit and len(source) > limit:
                raise InputError(f"the input has {len(source)} tokens, but the encoder's context is {limit}")
        if (source := convert_input(source, spec)) is None or not source.size:
            raise InputError(f"inputs: expected the encoder's {spec.name!r}, got an empty input")
        check_shape(source.shape, spec)
        values = dict(zip((x.name for x in encoder.outputs), deadline.execute(encoder, source), strict=True))
        states = values[ENCODER_STATES]
        values[ENCODER_MASK] = np.ones(states.shape[:2], np.int64)
        if first_step:
            values |= zip((x.name for x in first_step.outputs), deadline.execute(first_step, states), strict=True)
        return {spec.name: values[get_present_name(spec.name)] for spec in self._context_specs}

    def create_decoder_prompt(self, context: Context, options: Options, deadline: Deadline) -> np.ndarray:
        """Return the tokens with which the decoder of an encoder-decoder model starts."""
        start, prompt = self.directory.start_token_id, list(options.decoder_input_ids)
        if start is not None and start not in prompt:
            prompt.insert(0, start)
        if not prompt:
            raise InputError("the model's configuration has no decoder_start_token_id: pass decoder_input_ids")
        for token in () if options.decoder_input_ids else self.directory.forced_token_ids:
            prompt.append(self._detect_language(prompt, context, deadline) if token is None else token)
        return self.convert_ids("decoder_input_ids", prompt)

    def _detect_language(self, prompt: list[int], context: Context, deadline: Deadline) -> int:
        """Return the most probable token after `prompt`, among those of `lang_to_id` if the model lists any."""
        logits = self.compute_logits(self.convert_ids("prompt", prompt), context, self.create_cache(), deadline)
        ids = self.convert_ids("lang_to_id", self.directory.language_token_ids or range(len(logits)))
        return int(ids[logits[ids].argmax()])

    def compute_logits(self, prompt: np.ndarray, context: Context, cache: Cache, deadline: Deadline) -> np.ndarray:
        """Return the logits after `prompt`, of which `cache` has a prefix."""
        self.count_new_tokens([prompt], Options())
        request = Request(self.programs, [prompt], context, cache, deadline, Mode.LOGITS)
        request.run()
        return request.logits[0]

    def count_new_tokens(self, prompts: Sequence[np.ndarray], options: Options) -> int:
        """Return the limit on the number of tokens after `prompts`, or raise InputError if one is invalid."""
        if not all(map(len, prompts)):
            raise InputError("expected a prompt of at least one token, got an empty one")
        return options.count_new_tokens(max(map(len, prompts)), self.directory.context_length)

    def create_request(
        self,
        prompts: Sequence[np.ndarray],
        contexts: Sequence[Context],
        cache: Cache,
        options: Options,
        deadline: Deadline,
    ) -> Request | None:
        """Return the request that continues `prompts` after `cache`, or None if it may generate no token."""
        if not (count := self.count_new_tokens(prompts, options)):
            return None
        row_count, length = len(prompts) * options.num_beams, max(map(len, prompts))
        if row_count * max(4 * self.programs.vocabulary_size, 8 * length) > limits.memory_bytes:
            raise InputError(f"{row_count} sequences and beams would exceed nnrt.limits.memory_bytes")
        if row_count > 1:  # A session keeps its own cache, and its next call computes the rest of the best beam's.
            cache = cache.copy_rows([0] * row_count)
        context = {
            spec.name: _concatenate_rows([x[spec.name] for x in contexts for _ in range(options.num_beams)])
            for spec in self._context_specs
        }
        return Request(self.programs, prompts, context, cache, deadline, select_mode(options), options, count)

    def generate_batch(self, inputs: Sequence[Any], options: Options) -> list[list[int]]:
        deadline = Deadline(options.timeout)
        if self.programs.encoder:
            contexts = [self.encode(source, deadline) for source in inputs]
            prompts = [self.create_decoder_prompt(context, options, deadline) for context in contexts]
        else:
            contexts, prompts = [{} for _ in inputs], [self.convert_ids("inputs", ids) for ids in inputs]
        results: list[list[int]] = [[] for _ in inputs]
        for indices in self._group_sequences(prompts, contexts, options):
            group = [prompts[index] for index in indices], [contexts[index] for index in indices]
            if request := self.create_request(*group, self.create_cache(), options, deadline):
                for index, tokens in zip(indices, request.run(), strict=True):
                    results[index] = tokens
        return results

    def _group_sequences(
        self, prompts: Sequence[np.ndarray], contexts: Sequence[Context], options: Options
    ) -> list[list[int]]:
        """Return the indices of each batch. Sequences are apart only where padding would change their tokens."""
        groups = collections.defaultdict(list)
        for index, (prompt, context) in enumerate(zip(prompts, contexts, strict=True)):
            count = self.count_new_tokens([prompt], options)
            is_length_free = "padding" in self._input_names and (options.min_new_tokens or not options.min_length)
            key = (
                options.max_new_tokens is not None and count,
                None if is_length_free else len(prompt),
                ENCODER_MASK in context or tuple(x.shape for x in context.values()),
            )
            groups[key].append(index)
        return list(groups.values())


def _concatenate_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Return `rows` along their first axis, padded with zeros at the end of the others."""
    if len(rows) == 1:
        return rows[0]
    result = np.zeros((len(rows), *np.max([row.shape[1:] for row in rows], axis=0)), rows[0].dtype)
    for index, row in enumerate(rows):
        result[index][tuple(map(slice, row.shape[1:]))] = row[0]
    return result
