"""Layout propagation: sinks transposes until they cancel.

A channels-first model lowers to a transpose before and after each convolution. Each rule takes an operation that
reads a transposed tensor, applies it to the untransposed tensor, and transposes the result instead. The transpose
after one layer thus sinks until it cancels the one before the next.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from nnrt.graph import Operand, Operation, Shape, dims
from nnrt.ir.attributes import AxisAttributes, ShapeAttributes, TransposeAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import DEFINITIONS
from nnrt.passes.rewriting import Rule, UseCounts, make_rewrite_pass, match_producer, rule

Axes = tuple[int, ...]

_CHANNELS_LAST_KINDS = ("conv", "conv_transpose", "pool")
_LAYOUT_PRESERVING_KINDS = (
    "reshape",
    "transpose",
    "broadcast",
    "slice",
    "pad",
    "concat",
    "resample",
    "take",
    "normalize",
    "reduce",
)
_MAX_ANCESTORS = 24  # Exceeds the operation count between two layers in any usual block.
_MAX_REGROUPED_RANK = 8


@functools.lru_cache
def _invert_permutation(axes: Axes) -> Axes:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _emit_transpose(x: Operand, axes: Axes) -> Operand:
    """Transpose `x` by `axes`, first adding leading unit axes as broadcasting would."""
    if added_rank := len(axes) - len(x.shape):
        if x.size == 1:
            return x
        x = emit("reshape", x, shape=(1,) * added_rank + x.shape)
    elif (transpose := match_producer(x, "transpose")) and transpose.attributes["axes"] == _invert_permutation(axes):
        return transpose.inputs[0]
    return emit("transpose", x, axes=axes)


def _strip_transpose(x: Operand) -> tuple[Operand, Axes]:
    """Return the input and axes of the transpose that produces `x`, or `x` and the identity permutation."""
    if transpose := match_producer(x, "transpose"):
        return transpose.inputs[0], transpose.get_attributes(TransposeAttributes)["axes"]
    return x, tuple(range(x.ndim))


def _find_non_unit_axes(shape: Shape) -> set[int]:
    """Return the negative indexes of the axes whose size is not 1."""
    return {axis - len(shape) for axis, size in enumerate(shape) if size != 1}


def _preserves_element_order(shape: Shape, axes: Sequence[int]) -> bool:
    non_unit_axes = [axis for axis in axes if shape[axis] != 1]
    return non_unit_axes == sorted(non_unit_axes)


def _is_weights(x: Operand) -> bool:
    dequantize = match_producer(x, "dequantize")
    return all(operand.value is not None for operand in (dequantize.inputs if dequantize else [x]))


def _has_convolution_layout(x: Operand) -> bool:
    """Whether `x` is stored in a convolution's output layout, which the next convolution probably needs."""
    worklist = [_strip_transpose(x)[0]]
    for operand in itertools.islice(worklist, _MAX_ANCESTORS):
        if not (operation := operand.producer) or operation.kind not in DEFINITIONS:
            continue
        if operation.kind in _CHANNELS_LAST_KINDS:
            return True
        if DEFINITIONS[operation.kind].is_elementwise or operation.kind in _LAYOUT_PRESERVING_KINDS:
            worklist += (operand for operand in operation.inputs if operand.producer and not _is_reordered(operand))
    return False


def _is_reordered(x: Operand) -> bool:
    source, axes = _strip_transpose(x)
    return not _preserves_element_order(source.shape, axes)


def _has_matching_layout(x: Operand, axes: Axes) -> bool:
    """Whether applying the inverse of the transpose by `axes` to `x` moves no data at run time."""
    source, own_axes = _strip_transpose(x)
    if source is x or len(own_axes) != len(axes):
        return _is_weights(x)
    return _preserves_element_order(source.shape, [own_axes[axis] for axis in _invert_permutation(axes)])


def _choose_common_permutation(operands: Sequence[Operand], rank: int) -> Axes | None:
    """Return the permutation to factor out of `operands`. If they disagree, a convolution's layout is preferred."""
    for candidate in operands:
        source, axes = _strip_transpose(candidate)
        if source is not candidate and candidate.ndim == rank:
            others = [x for x in operands if not _has_matching_layout(x, axes)]
            if not others or (_has_convolution_layout(candidate) and not any(map(_has_convolution_layout, others))):
                return axes
    return None


def apply_before_transpose(
    operation: Operation, axes: Axes, input_count: int | None = None, /, **attributes: Any
) -> Operand:
    """Emit `operation` on its first `input_count` inputs inverse-transposed by `axes`, and transpose the result."""
    inputs = [_emit_transpose(x, _invert_permutation(axes)) for x in operation.inputs[:input_count]]
    result = emit(operation.kind, *inputs, *operation.inputs[len(inputs) :], **operation.attributes | attributes)
    return emit("transpose", result, axes=axes)


@rule("sink_transpose_through_elementwise", kinds=("elementwise",), requires=("transpose",))
def sink_transpose_through_elementwise(operation: Operation, uses: UseCounts) -> Operand | None:
    """Rewrite `f(transpose(x), ...)` as `transpose(f(x, ...))`, for an elementwise `f`.

    Broadcast operands are small, so the full-size operands decide the layout.
    """
    if "transpose" not in [x.producer.kind for x in operation.inputs if x.producer]:
        return None
    shape = operation.outputs[0].shape
    axes = _choose_common_permutation(
        [x for x in operation.inputs if x.shape == shape or _find_non_unit_axes(x.shape) == _find_non_unit_axes(shape)],
        len(shape),
    )
    return apply_before_transpose(operation, axes) if axes else None


@rule("sink_transpose_through_concat", kinds=("concat",), requires=("transpose",))
def sink_transpose_through_concat(operation: Operation, uses: UseCounts) -> Operand | None:
    """Rewrite a concatenation of transposed tensors as a transpose of their concatenation."""
    (result,), axis = operation.outputs, operation.get_attributes(AxisAttributes)["axis"]
    if not (axes := _choose_common_permutation(operation.inputs, result.ndim)):
        return None
    # A short input that is appended to a long one must not decide the long one's layout.
    transposed_size = sum(x.shape[axis] for x in operation.inputs if not _has_matching_layout(x, axes))
    if dims.is_provably_true(2 * transposed_size > result.shape[axis]) and axes[axis] != result.ndim - 1:
        return None
    if not any(map(_is_reordered, operation.inputs)) and not any(map(_has_convolution_layout, operation.inputs)):
        return None
    return apply_before_transpose(operation, axes, axis=axes[axis])


@rule(
    "sink_transpose_through_axis_operation",
    kinds=("slice", "pad", "broadcast", "reduce", "arg_reduce", "cumulate", "normalize", "softmax", "resample", "take"),
    requires=("transpose",),
)
def sink_transpose_through_axis_operation(operation: Operation, uses: UseCounts) -> Operand | None:
    """Rewrite a slice, pad, reduction or other per-axis operation of a transpose as a transpose of its result."""
    x = operation.inputs[0]
    source, axes = _strip_transpose(x)
    if source is x or operation.outputs[0].ndim != x.ndim:
        return None
    if operation.kind in ("pad", "broadcast", "take") and not _is_reordered(x) and not _has_convolution_layout(x):
        return None  # Growing a unit axis would turn a free transpose into one that moves data.
    is_sampling = operation.kind == "resample" and operation.inputs[1].value is None
    if is_sampling and _is_reordered(x) and axes[operation.get_attributes(AxisAttributes)["axis"]] == x.ndim - 1:
        return None  # Sampling at run-time positions vectorizes only over the axes after the sampled one.
    attributes: dict[str, Any] = {}
    for name, value in operation.attributes.items():
        if name == "axis":
            attributes[name] = axes[value]
        elif name == "axes":
            attributes[name] = tuple(sorted(axes[axis] for axis in value))
        elif name in ("starts", "sizes", "steps", "pads", "shape"):
            attributes[name] = tuple(value[axis] for axis in _invert_permutation(axes))
    return apply_before_transpose(operation, axes, 1, **attributes)


def _match_reshape_axes(old: Shape, new: Shape) -> list[tuple[range, range]] | None:
    """Return the shortest ranges of axes that hold the same elements before and after a reshape, or None."""
    groups: list[tuple[range, range]] = []
    i = j = 0
    while i < len(old) or j < len(new):
        spans = sorted(itertools.product(range(1, len(old) - i + 1), range(1, len(new) - j + 1)), key=sum)
        for a, b in [*spans[:1], (1, 0), (0, 1), *spans[1:]]:
            fits = i + a <= len(old) and j + b <= len(new)
            if fits and dims.product(old[i : i + a]) == dims.product(new[j : j + b]):
                groups.append((range(i, i + a), range(j, j + b)))
                i, j = i + a, j + b
                break
        else:
            return None
    return groups


@rule("sink_transpose_through_reshape", kinds=("reshape",), requires=("transpose",))
def sink_transpose_through_reshape(operation: Operation, uses: UseCounts) -> Operand | None:
    """Rewrite a reshape of a transpose as a transpose of a reshape.

    Axes that split or merge stay adjacent, and the channel axis stays last.
    """
    (x,), shape = operation.inputs, operation.get_attributes(ShapeAttributes)["shape"]
    source, axes = _strip_transpose(x)
    if source is x or max(x.ndim, len(shape)) > _MAX_REGROUPED_RANK or 0 in shape:
        return None
    if not _is_reordered(x) and not _has_convolution_layout(x):
        return emit("reshape", source, shape=shape)
    if not (groups := _match_reshape_axes(x.shape, shape)):
        return None
    stored_axes = [min((axes[axis] for axis in old), default=None) for old, _ in groups]
    known_axes = [stored_axis for stored_axis in stored_axes if stored_axis is not None]
    ranked: list[tuple[float, int]] = []
    for index, stored_axis in enumerate(stored_axes):
        if stored_axis is None:  # A new unit axis is placed next to a neighbor other than the channel axis.
            before = ranked[-1][0] if ranked else -1
            after = next((position for position in stored_axes[index:] if position is not None), before)
            ranked.append((after - 0.5 if before == max(known_axes, default=None) else before, index))
        else:
            ranked.append((stored_axis, index))
    ordered = [groups[index] for _, index in sorted(ranked)]
    inner, outer = [axes[axis] for old, _ in ordered for axis in old], [axis for _, new in ordered for axis in new]
    if not _preserves_element_order(source.shape, inner):
        if outer == sorted(outer) or not _has_convolution_layout(x):
            return None
        source = emit("transpose", source, axes=tuple(inner))
    return emit(
        "transpose",
        emit("reshape", source, shape=tuple(shape[axis] for axis in outer)),
        axes=_invert_permutation(tuple(outer)),
    )


@rule("transpose_quantized_weights", kinds=("transpose",), requires=("dequantize",))
def transpose_quantized_weights(operation: Operation, uses: UseCounts) -> Operand | None:
    """Rewrite a transpose of dequantized constant weights as a dequantization of transposed constants."""
    dequantize = match_producer(operation.inputs[0], "dequantize")
    if not dequantize or not _is_weights(operation.inputs[0]):
        return None
    return emit(
        "dequantize",
        *(_emit_transpose(x, operation.get_attributes(TransposeAttributes)["axes"]) for x in dequantize.inputs),
    )


@rule("replace_unit_transpose", kinds=("transpose",))
def replace_unit_transpose(operation: Operation, uses: UseCounts) -> Operand | None:
    """Rewrite a transpose that moves only unit axes as a reshape."""
    (x,), (result,) = operation.inputs, operation.outputs
    return (
        emit("reshape", x, shape=result.shape)
        if _preserves_element_order(x.shape, operation.get_attributes(TransposeAttributes)["axes"])
        else None
    )


RULES: list[Rule] = [
    sink_transpose_through_elementwise,
    sink_transpose_through_concat,
    sink_transpose_through_axis_operation,
    sink_transpose_through_reshape,
    transpose_quantized_weights,
]
# A reshape loses track of which unit axis was the channel axis, so this pass runs after transpose sinking.
DROP_UNIT_TRANSPOSES = make_rewrite_pass("drop_unit_transposes", [replace_unit_transpose], once=True)
