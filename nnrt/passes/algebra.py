"""Rewrite rules for algebraic identities, and for indexed assignments that exporters express as arithmetic."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.graph import Operand, Operation, Shape, dims
from nnrt.ir.attributes import SliceAttributes, UpdateSliceAttributes
from nnrt.ir.builder import emit, make_dims_tensor
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import replace_axis
from nnrt.passes.expressions import strip_reshapes
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule
from nnrt.target.thresholds import thresholds

_IDENTITY_ELEMENTS = {"add": 0, "multiply": 1}
_ASSUMED_DIM_SIZE = 256


@rule("drop_identity_operand", kinds=("add", "multiply"))
def drop_identity_operand(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `x + 0` and `x * 1` as `x`, where the constant may be a whole tensor, such as an untrained bias."""
    x, other = operation.inputs
    return x if get_uniform_value(other) == _IDENTITY_ELEMENTS[operation.kind] else None


@rule("absorb_negation", kinds=("add", "subtract"), requires=("negative",))
def absorb_negation(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `a + -b` as `a - b`, and `a - -b` as `a + b`."""
    a, b = operation.inputs
    if negation := match_producer(b, "negative"):
        return emit("subtract" if operation.kind == "add" else "add", a, negation.inputs[0])
    negation = match_producer(a, "negative")
    return emit("subtract", b, negation.inputs[0]) if negation and operation.kind == "add" else None


@rule("replace_division_with_multiplication", kinds=("divide",))
def replace_division_with_multiplication(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `x / c` as the cheaper `x * (1 / c)`, for a power of two `c`.

    Any other `c` changes the rounding, which a later `floor` would expose.
    """
    x, divisor = operation.inputs
    if divisor.value is None or divisor.size != 1:
        return None
    mantissa, exponent = np.frexp(divisor.value.item())
    return ops.multiply(x, ops.reciprocal(divisor)) if abs(mantissa) == 0.5 and abs(exponent) < 14 else None


@rule("skip_exact_cast", kinds=("cast",))
def skip_exact_cast(operation: Operation, _: UseCounts) -> Any:
    """Rewrite two casts as one, if the first preserves every value."""
    inner = match_producer(operation.inputs[0], "cast")
    if not inner:
        return None
    source_dtype, middle_dtype, target_dtype = inner.inputs[0].dtype, inner.outputs[0].dtype, operation.outputs[0].dtype
    is_exact = source_dtype.kind == "b" or (
        source_dtype.kind == middle_dtype.kind and source_dtype.itemsize < middle_dtype.itemsize
    )
    return (
        ops.astype(inner.inputs[0], target_dtype)
        if is_exact and np.float16 not in (source_dtype, target_dtype)
        else None
    )


@rule("replace_one_hot_sum_with_update", kinds=("elementwise",), requires=("update_slice",))
def replace_one_hot_sum_with_update(operation: Operation, _: UseCounts) -> Any:
    """Rewrite arithmetic on a window scattered into a uniform constant as an `update_slice` of that window.

    TensorFlow expresses `x[i] = value` as `x * (1 - mask) + value`, with `mask` and `value` scattered into zeros.
    """
    (result,) = operation.outputs
    for index, x in enumerate(operation.inputs):
        update = match_producer(x, "update_slice")
        fill = _get_fill_value(update.inputs[0]) if update else None
        others = [operand for operand in operation.inputs if operand is not x]
        if not update or fill is None or x.shape != result.shape or len(others) != len(operation.inputs) - 1:
            continue
        window, starts = update.inputs[1], update.get_attributes(UpdateSliceAttributes)["starts"]
        if 4 * dims.estimate_value(window.size, _ASSUMED_DIM_SIZE) > dims.estimate_value(
            result.size, _ASSUMED_DIM_SIZE
        ):
            continue
        if all(operand.value is not None for operand in others):
            background: Any = emit(
                operation.kind, *_replace_input(operation, index, update.inputs[0]), **operation.attributes
            )
        elif fill == _IDENTITY_ELEMENTS.get(operation.kind) and others[0].shape == result.shape:
            background = others[0]
        else:
            continue
        window_inputs = [
            window if operand is x else _slice_broadcast_input(operand, result, starts, window.shape)
            for operand in operation.inputs
        ]
        return ops.update_slice(background, emit(operation.kind, *window_inputs, **operation.attributes), starts)
    return None


def _get_fill_value(x: Operand) -> Any:
    broadcast = match_producer(x, "broadcast")
    return get_uniform_value(broadcast.inputs[0] if broadcast else x)


def _replace_input(operation: Operation, index: int, operand: Any) -> list[Any]:
    return [*operation.inputs[:index], operand, *operation.inputs[index + 1 :]]


def _slice_broadcast_input(x: Operand, result: Operand, starts: Shape, sizes: Shape) -> Operand:
    """Return the part of `x` that contributes to a window of the elementwise `result`."""
    return x if x.size == 1 else ops.window(ops.broadcast_to(x, result.shape), starts, sizes)


@rule("replace_select_with_update", kinds=("where",))
def replace_select_with_update(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `where(arange(n) == i, row, x)` as the in-place update `x[i] = row`."""
    (mask, row, x), (result,) = operation.inputs, operation.outputs
    comparison = match_producer(strip_reshapes(mask), "equal")
    axes = [axis for axis, size in enumerate(mask.shape, result.ndim - mask.ndim) if size != 1]
    if not comparison or len(axes) != 1 or x.shape != result.shape or mask.size != x.shape[axes[0]]:
        return None
    if dims.estimate_value(x.size, _ASSUMED_DIM_SIZE) < thresholds.min_row_update_size or not dims.is_provably_true(
        mask.size > 0
    ):
        return None
    for index, positions in (comparison.inputs, comparison.inputs[::-1]):
        if index.size == 1 and index.is_tracked and _is_arange(positions):
            requested_index = to_dim(index)
            clamped_index = dims.clamp(requested_index, 0, mask.size - 1)
            starts, sizes = replace_axis((0,) * x.ndim, axes[0], clamped_index), replace_axis(x.shape, axes[0], 1)
            choices = (_slice_broadcast_input(branch, result, starts, sizes) for branch in (row, x))
            selected = ops.where(make_dims_tensor(dims.equal(clamped_index, requested_index), bool), *choices)
            return ops.update_slice(x, selected, starts)
    return None


def _is_arange(x: Operand) -> bool:
    """Whether the values of `x` are 0, 1, 2 and so on."""
    if x.value is not None:
        return np.array_equal(x.value.reshape(-1), np.arange(x.value.size))
    producer = match_producer(x, "reshape", "cast", "iota") if x.dtype in (np.int32, np.int64) else None
    return producer is not None and (producer.kind == "iota" or _is_arange(producer.inputs[0]))


@rule("forward_update", kinds=("slice",), requires=("update_slice",))
def forward_update(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a slice of exactly the window that an `update_slice` wrote as the written value."""
    update, window = match_producer(operation.inputs[0], "update_slice"), operation.get_attributes(SliceAttributes)
    is_same = (
        update
        and window["starts"] == update.get_attributes(UpdateSliceAttributes)["starts"]
        and all(step == 1 for step in window["steps"])
    )
    return update.inputs[1] if update and is_same else None


@rule("drop_overwritten_update", kinds=("update_slice",))
def drop_overwritten_update(operation: Operation, _: UseCounts) -> Any:
    """Rewrite two `update_slice` operations on the same window as the second alone."""
    earlier, new = match_producer(operation.inputs[0], "update_slice"), operation.inputs[1]
    if earlier and earlier.attributes == operation.attributes and earlier.inputs[1].shape == new.shape:
        return ops.update_slice(earlier.inputs[0], new, operation.get_attributes(UpdateSliceAttributes)["starts"])
    return None


RULES = [
    drop_identity_operand,
    absorb_negation,
    replace_division_with_multiplication,
    skip_exact_cast,
    replace_one_hot_sum_with_update,
    replace_select_with_update,
    forward_update,
    drop_overwritten_update,
]
