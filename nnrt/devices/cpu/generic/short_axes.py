"""Optimizes tensors whose last axis is much shorter than a vector, such as complex pairs and pixels."""

import numpy as np

from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.graph import Lifetime, Operand, Operation, Subgraph, dims
from nnrt.kernels import LANES

_MAX_TILED_SIZE = 1 << 12  # A tiled constant of this size fits in the L1 cache.
_MIN_INTERLEAVED_POSITIONS = 64


def tile_elementwise_constants(graph: Subgraph) -> None:
    """Tile a fused expression's constants over its last two axes, so that both collapse into one long row."""
    for operation in graph.walk_operations():
        if operation.kind == "fused_elementwise" and (trailing_shape := _get_short_trailing_shape(operation)):
            operation.inputs = [_tile_constant(x, trailing_shape) for x in operation.inputs]


def _get_short_trailing_shape(operation: Operation) -> tuple[int, ...] | None:
    shape = operation.outputs[0].shape
    non_unit_axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(non_unit_axes) < 2 or not dims.is_static(trailing_shape := shape[non_unit_axes[-2] :]):
        return None
    if not dims.is_provably_true(
        dims.all_of(shape[non_unit_axes[-1]] < LANES, dims.product(trailing_shape) <= _MAX_TILED_SIZE)
    ):
        return None
    ends = (x.shape[-len(trailing_shape) :] for x in operation.inputs if x.value is None)
    return trailing_shape if all(dims.product(end) in (1, dims.product(trailing_shape)) for end in ends) else None  # type: ignore[return-value]


def _tile_constant(x: Operand, trailing_shape: tuple[int, ...]) -> Operand:
    if x.value is None or x.size != dims.product(x.shape[-len(trailing_shape) :]):
        return x
    value = np.broadcast_to(x.value, np.broadcast_shapes(x.value.shape, trailing_shape))
    return Operand("", x.dtype, value.shape, Lifetime.CONSTANT_COPY, value.copy())


def select_interleaving_concat(context: LoweringContext) -> object:
    """Lower a concat of one value per input and position to planar copies, often elided, and one transpose."""
    parts, (result,), axis = context.operation.inputs, context.operation.outputs, context.operation.attributes["axis"]
    positions = dims.product(result.shape[:axis])
    if any(part.size != positions for part in parts) or dims.is_provably_true(positions < _MIN_INTERLEAVED_POSITIONS):
        return DECLINED
    planes = context.allocate_temporary(result.dtype, (len(parts), positions))
    for index, part in enumerate(parts):
        plane = planes.slice_window((index, 0), (1, positions)).try_reshape(part.shape)
        assert plane is not None
        context.emit_copy(context.get_view(part), plane)
    context.emit_copy(
        planes.transpose((1, 0)),
        View.from_buffer(context.allocate_result(result).buffer, result.dtype, planes.shape[::-1]),
    )
    return None
