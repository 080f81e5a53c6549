"""The options of a request, which have the names and meanings that they have in `transformers`."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnrt.errors import InputError, UnsupportedError

MAX_COUNT = (1 << 31) - 1
_DEFAULT_NEW_TOKEN_COUNT = 20
_UNIMPLEMENTED_OPTIONS = {
    "constraints": None,
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "return_timestamps": False,
    "sequence_bias": None,
    "stop_strings": None,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
"""The options of `transformers` that would change the tokens, each with the value that disables it."""

type TokenIds = tuple[int, ...]
type _Converter = Callable[[str, Any, int], Any]
"""Validates the value of a named option, given the vocabulary size."""


def convert_token_ids(name: str, value: Any, vocabulary_size: int) -> np.ndarray:
    """Return `value` as a one-dimensional int64 array of ids in the vocabulary, or raise InputError."""
    try:
        ids = np.asarray(value)
    except ValueError:
        ids = None
    if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{name}: expected a one-dimensional sequence of token ids, got {value!r:.80}")
    if (invalid_ids := ids[(ids < 0) | (ids >= vocabulary_size)] if ids.size else ids).size:
        raise InputError(f"{name}: token id {invalid_ids[0]} is outside the vocabulary of {vocabulary_size} tokens")
    return ids.astype(np.int64)


def _convert_ids(name: str, value: Any, vocabulary_size: int) -> TokenIds:
    ids = [value] if isinstance(value, numbers.Integral) else value
    return tuple(convert_token_ids(name, ids, vocabulary_size).tolist())


def _convert_bad_words(name: str, value: Any, vocabulary_size: int) -> TokenIds:
    if not isinstance(value, list | tuple):
        raise InputError(f"{name}: expected a list of lists of token ids, got {value!r:.80}")
    words = [_convert_ids(name, word, vocabulary_size) for word in value]
    if any(len(word) != 1 for word in words):
        raise UnsupportedError(f"{name}: only words of one token are supported, got {value!r:.80}")
    return tuple(word[0] for word in words)


def _declare_option(default: Any, convert: _Converter) -> Any:
    return dataclasses.field(default=default, metadata={"convert": convert})


def _declare_checked(default: Any, expected: str, is_valid: Callable[[Any], Any], cast: Callable[[Any], Any]) -> Any:
    def convert(name: str, value: Any, _: int) -> Any:
        if not is_valid(value):
            raise InputError(f"{name}: expected {expected}, got {value!r:.80}")
        return cast(value)

    return _declare_option(default, convert)


def _declare_integer(default: int | None, minimum: int = 0, maximum: float = MAX_COUNT) -> Any:
    return _declare_checked(
        default,
        f"an integer of at least {minimum}",
        lambda value: isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= minimum,
        lambda value: min(int(value), maximum),
    )


def _declare_number(default: float | None, expected: str, is_valid: Callable[[Any], bool]) -> Any:
    return _declare_checked(default, expected, lambda value: isinstance(value, numbers.Real) and is_valid(value), float)


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool | np.bool)


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = _declare_integer(None)
    max_length: int | None = _declare_integer(None, 1)
    min_new_tokens: int | None = _declare_integer(None)
    min_length: int = _declare_integer(0)
    eos_token_id: tuple[int, ...] = _declare_option((), _convert_ids)
    decoder_input_ids: tuple[int, ...] = _declare_option((), _convert_ids)
    do_sample: bool = _declare_checked(False, "True or False", _is_boolean, bool)
    temperature: float = _declare_number(1.0, "a finite number of at least 0", lambda x: 0 <= x < math.inf)
    top_k: int = _declare_integer(50)
    top_p: float = _declare_number(1.0, "a number from 0 to 1", lambda x: 0 <= x <= 1)
    min_p: float = _declare_number(0.0, "a number from 0 to 1", lambda x: 0 <= x <= 1)
    repetition_penalty: float = _declare_number(1.0, "a finite, positive number", lambda x: 0 < x < math.inf)
    no_repeat_ngram_size: int = _declare_integer(0)
    num_beams: int = _declare_integer(1, 1)
    length_penalty: float = _declare_number(1.0, "a finite number", math.isfinite)
    early_stopping: bool | str = _declare_checked(
        False,
        "True, False or 'never'",
        lambda value: _is_boolean(value) or (isinstance(value, str) and value == "never"),
        lambda value: value if isinstance(value, str) else bool(value),
    )
    renormalize_logits: bool = _declare_checked(False, "True or False", _is_boolean, bool)
    suppress_tokens: tuple[int, ...] = _declare_option((), _convert_ids)
    begin_suppress_tokens: tuple[int, ...] = _declare_option((), _convert_ids)
    bad_words_ids: tuple[int, ...] = _declare_option((), _convert_bad_words)
    forced_bos_token_id: tuple[int, ...] = _declare_option((), _convert_ids)
    forced_eos_token_id: tuple[int, ...] = _declare_option((), _convert_ids)
    seed: int | None = _declare_integer(None, maximum=math.inf)
    timeout: float | None = _declare_number(None, "a non-negative number of seconds", lambda x: x >= 0)

    def count_new_tokens(self, prompt_length: int, context_length: int | None) -> int:
        """Return the maximum number of tokens to generate after a prompt, within the model's context."""
        if context_length is not None and prompt_length > context_length:
            raise InputError(f"the prompt has {prompt_length} tokens, but the model's context is {context_length}")
        count = self.max_new_tokens
        if count is None and self.max_length is not None and (count := self.max_length - prompt_length) <= 0:
            raise InputError(
                f"the prompt has {prompt_length} tokens, and max_length is {self.max_length}: pass max_new_tokens"
            )
        # The last token is never an input, so it needs no position.
        limit = (MAX_COUNT if context_length is None else min(context_length + 1, MAX_COUNT)) - prompt_length
        return min(_DEFAULT_NEW_TOKEN_COUNT if count is None else count, limit)


_CONVERTERS: dict[str, _Converter] = {field.name: field.metadata["convert"] for field in dataclasses.fields(Options)}


def convert_timeout(value: Any) -> float | None:
    return None if value is None else _CONVERTERS["timeout"]("timeout", value, 0)


def resolve_options(config: Mapping[str, Any], arguments: Mapping[str, Any], vocabulary_size: int) -> Options:
    """Return the options of `arguments`, with defaults from the model's `config`. None disables a default."""
    for name in arguments:
        if name not in _CONVERTERS and name not in _UNIMPLEMENTED_OPTIONS:
            raise InputError(f"unknown option {name!r}; the options are {', '.join(_CONVERTERS)}")
    defaults = {name: value for name, value in config.items() if name not in ("seed", "timeout")}
    for name in defaults.keys() & ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        # An id outside the vocabulary is never chosen, and configurations use one to disable the option.
        ids = defaults[name] if isinstance(defaults[name], list) else [defaults[name]]
        defaults[name] = [x for x in ids if x is not None and (type(x) is not int or 0 <= x < vocabulary_size)]
    values = {name: value for name, value in {**defaults, **arguments}.items() if value is not None}
    if "max_length" in arguments and "max_new_tokens" not in arguments:
        values.pop("max_new_tokens", None)
    for name, neutral_value in _UNIMPLEMENTED_OPTIONS.items():
        if values.get(name, neutral_value) != neutral_value:
            raise UnsupportedError(f"{name}={values[name]!r:.80} is not supported: pass {name}=None to disable it")
    if arguments.get("top_k", 0) is None:
        values["top_k"] = 0
    options = Options(
        **{
            name: convert(name, values[name], vocabulary_size)
            for name, convert in _CONVERTERS.items()
            if name in values
        }
    )
    if options.do_sample and options.temperature == 0:
        raise InputError("temperature: expected a positive number with do_sample=True, got 0")
    return options
