"""Vectorizes an operation over loop iterations. A batched tensor has an extra leading axis, indexed by iteration."""

from collections.abc import Callable, Sequence
from typing import Any

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import AxisAttributes
from nnrt.ir.builder import emit, emit_multiple
from nnrt.ir.registry import DEFINITIONS
from nnrt.ir.tensor import Tensor

# The entry to prepend to each per-axis attribute. None stands for the trip count.
_LEADING_ENTRIES: dict[str, Any] = {"shape": None, "sizes": None, "starts": 0, "steps": 1, "pads": (0, 0)}
_AXIS_KINDS = frozenset(
    "reshape transpose slice pad reduce arg_reduce cumulate softmax normalize resample top_k take".split()
)
_IMAGE_KINDS = frozenset(("conv", "conv_transpose", "pool"))
_FULLY_BATCHED_KINDS = frozenset(("concat", "update_slice", "dft"))


def can_vectorize(operation: Operation, is_batched: Sequence[bool]) -> bool:
    """Whether `vectorize_operation` supports `operation`, if the `is_batched` inputs vary per iteration."""
    kind = operation.kind
    if kind in _AXIS_KINDS or kind in _IMAGE_KINDS:
        is_lookup = kind == "take" and not is_batched[0] and operation.get_attributes(AxisAttributes)["axis"] == 0
        return is_lookup or not any(is_batched[1:])
    return kind in _FULLY_BATCHED_KINDS or kind in ("matmul", "broadcast") or DEFINITIONS[kind].is_elementwise


def vectorize_operation(
    operation: Operation, get_batch: Callable[[Operand], Tensor | None], trip_count: Dim
) -> list[Tensor]:
    """Emit the batched outputs. `get_batch` returns an input's batched tensor, or None if it is loop-invariant."""
    kind, attributes, shape = operation.kind, operation.attributes, operation.outputs[0].shape
    pairs = [(x, get_batch(x)) for x in operation.inputs]
    inputs = [x if batch is None else batch for x, batch in pairs]
    if kind == "matmul" and pairs[1][1] is None and inputs[1].ndim == 2:
        rows = emit("reshape", inputs[0], shape=(dims.product(inputs[0].shape[:-1]), inputs[0].shape[-1]))
        return [emit("reshape", emit(kind, rows, inputs[1]), shape=(trip_count, *shape))]
    if kind == "matmul" and pairs[0][1] is None and len(shape) == 2 and shape[1] == 1:
        columns = emit("reshape", inputs[1], shape=inputs[1].shape[:2])
        return [emit("reshape", emit(kind, columns, ops.matrix_transpose(inputs[0])), shape=(trip_count, *shape))]
    if kind in _IMAGE_KINDS:
        images = emit("reshape", inputs[0], shape=(trip_count * shape[0], *inputs[0].shape[2:]))
        return [emit("reshape", emit(kind, images, *inputs[1:], **attributes), shape=(trip_count, *shape))]
    if kind == "take" and pairs[0][1] is None:
        return [emit(kind, *inputs, **attributes)]
    if kind in _FULLY_BATCHED_KINDS:
        inputs = [ops.broadcast_to(x, (trip_count, *x.shape)) if batch is None else batch for x, batch in pairs]
    elif kind not in _AXIS_KINDS:  # These broadcast from the last axis, so a batch needs the result's full rank.
        inputs = [
            x if batch is None else emit("reshape", batch, shape=(trip_count, *(1,) * (len(shape) - x.ndim), *x.shape))
            for x, batch in pairs
        ]
    return emit_multiple(
        kind, *inputs, **{name: _add_leading_axis(kind, name, value, trip_count) for name, value in attributes.items()}
    )


def _add_leading_axis(kind: str, name: str, value: Any, trip_count: Dim) -> Any:
    if name == "axis":
        return value + 1
    if name == "axes":
        return (0,) * (kind == "transpose") + tuple(axis + 1 for axis in value)
    if name in _LEADING_ENTRIES:
        return (trip_count if _LEADING_ENTRIES[name] is None else _LEADING_ENTRIES[name], *value)
    return value
