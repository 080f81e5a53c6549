"""Determines the role of each input of a decoder, from the names and shapes that exporters give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnrt.errors import UnsupportedError
from nnrt.generation.directory import ModelDirectory
from nnrt.graph import ModelGraph, TensorSpec

BRANCH_INPUT = "use_cache_branch"
ENCODER_MASK = "encoder_attention_mask"
ENCODER_STATES = "encoder_hidden_states"
CAPACITY = "capacity"
UNPADDED_CAPACITY = "unpadded_capacity"
"""The length axis of a cache in which every row starts at index 0, whatever its padding."""
ENCODER_LENGTH = "encoder_length"
_STEP_INPUTS = frozenset(
    {"input_ids", "attention_mask", "position_ids", "cache_position", "token_type_ids", "num_logits_to_keep"}
    | {"logits_to_keep", BRANCH_INPUT}
)
_CROSS_ATTENTION_PATTERN = re.compile(r"[._](encoder|cross)[._]")
_LENGTH_PATTERN = re.compile("seq|len|past")


def get_present_name(past_name: str) -> str:
    """Return the name of the output that has the next value of the cache input `past_name`."""
    return re.sub("^past(_key_values)?", "present", past_name)


def get_length_axis(spec: TensorSpec) -> int | None:
    """Return the axis along which the cache buffer `spec` grows, or None for a recurrent state."""
    return next((axis for axis, size in enumerate(spec.shape or ()) if size in (CAPACITY, UNPADDED_CAPACITY)), None)


class CacheGroup(NamedTuple):
    """The cache inputs of one type, which are stacked in one buffer."""

    spec: TensorSpec
    """The buffer, of shape (layers, rows, ...)."""
    input_names: list[str]


@dataclass(frozen=True)
class DecoderInterface:
    caches: list[CacheGroup]
    context: list[TensorSpec]
    """The inputs that depend only on the encoder's input: its output, its mask and the cross-attention caches."""
    logits_name: str
    vocabulary_size: int
    is_single_step: bool
    """Whether it was exported for one token at a time, in which case it may lack a causal mask."""
    supports_padding: bool
    supports_drafts: bool


def analyze_decoder(decoder: ModelGraph, directory: ModelDirectory) -> DecoderInterface:
    """Return the interface of `decoder`, or raise UnsupportedError with the input that has no known role."""
    outputs, names = {spec.name: spec for spec in decoder.outputs}, {spec.name for spec in decoder.inputs}
    kinds = {operation.kind for operation in decoder.main.walk_operations()}
    # GroupQueryAttention has no padding: it derives each row's length and positions from the sum of its mask.
    is_unpadded = "GroupQueryAttention" in kinds
    groups: dict[object, CacheGroup] = {}
    context = []
    for spec in decoder.inputs:
        is_cache = spec.name.startswith("past")
        if spec.name in (ENCODER_MASK, ENCODER_STATES) or (is_cache and _CROSS_ATTENTION_PATTERN.search(spec.name)):
            if directory.encoder is None:
                raise UnsupportedError(f"the decoder's input {spec.name!r} needs an encoder: pass its file as encoder=")
            context.append(TensorSpec(spec.name, spec.dtype, _resolve_shape(spec, ENCODER_LENGTH, directory)))
        elif is_cache and get_present_name(spec.name) in outputs:
            shape = _resolve_shape(spec, UNPADDED_CAPACITY if is_unpadded else CAPACITY, directory)
            group = CacheGroup(TensorSpec(f"cache_{len(groups)}", spec.dtype, shape), [])
            groups.setdefault((spec.dtype, shape), group).input_names.append(spec.name)
        elif spec.name not in _STEP_INPUTS and not spec.optional:
            raise UnsupportedError(
                f"the role of the decoder's input {spec.name!r} is unknown: expected one of {sorted(_STEP_INPUTS)}, "
                "an encoder's output, or a 'past...' cache with a matching 'present...' output"
            )
    if "input_ids" not in names:
        raise UnsupportedError(f"the decoder has no input 'input_ids'; its inputs are {sorted(names)}")
    logits = outputs.get("logits", decoder.outputs[0])
    declared_size = logits.shape[-1] if logits.shape else None
    if not (vocabulary_size := declared_size if isinstance(declared_size, int) else directory.vocabulary_size):
        raise UnsupportedError(f"the size of the decoder's output {logits.name!r} is unknown: set vocab_size")
    caches = [
        CacheGroup(TensorSpec(spec.name, spec.dtype, (len(input_names), *(spec.shape or ()))), input_names)
        for spec, input_names in groups.values()
    ]
    is_single_step = bool(caches) and (BRANCH_INPUT in names or bool(directory.first_decoder or directory.encoder))
    is_appendable = bool(caches) and all(get_length_axis(group.spec) for group in caches)
    has_positions = is_unpadded or "position_ids" in names
    has_all_logits = (logits.shape or ())[1:2] not in ((1,), ("1",))
    # Dynamic quantization fits one scale to all tokens of a step, so that a draft would change the results.
    has_shared_scales = any(kind.startswith("DynamicQuantize") for kind in kinds)
    return DecoderInterface(
        caches,
        context,
        logits.name,
        vocabulary_size,
        is_single_step,
        supports_padding=is_appendable and has_positions and "attention_mask" in names and not directory.encoder,
        supports_drafts=is_appendable and not is_single_step and has_all_logits and not has_shared_scales,
    )


def _resolve_shape(spec: TensorSpec, length_name: str, directory: ModelDirectory) -> tuple[int | str, ...]:
    """Return the shape of `spec` as "rows" and then static sizes, of which one may instead be `length_name`."""
    shape = spec.shape or ()
    unknown_axes = [axis for axis, size in enumerate(shape) if axis and not isinstance(size, int)]
    length_axis = _find_length_axis(shape, unknown_axes)
    other_axes = [axis for axis in unknown_axes if axis != length_axis]
    if not shape or (other_axes and (other_axes != [len(shape) - 1] or not directory.head_size)):
        raise UnsupportedError(
            f"the decoder's input {spec.name!r} has shape {spec.shape}: expected a batch size, at most one length, "
            "and otherwise static sizes"
        )
    sizes = (
        length_name if axis == length_axis else size if isinstance(size, int) else directory.head_size or 0
        for axis, size in enumerate(shape[1:], 1)
    )
    return "rows", *sizes


def _find_length_axis(shape: Sequence[int | str | None], unknown_axes: list[int]) -> int | None:
    named_axes = [axis for axis in unknown_axes if _LENGTH_PATTERN.search(str(shape[axis]))]
    return next(iter(named_axes + unknown_axes), None)
