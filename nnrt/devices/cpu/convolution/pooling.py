"""Rewrite rules and kernel selection for float32 pooling."""

from typing import Any

import numpy as np

from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.convolution.geometry import count_vectors, get_geometry, get_window_axes
from nnrt.devices.cpu.convolution.window_params import (
    WindowParams,
    choose_block_shape,
    emit_window_call,
    get_image_view,
    plan_empty_epilogue,
)
from nnrt.graph import Operand, Operation
from nnrt.ir.attributes import PoolAttributes
from nnrt.ir.builder import emit
from nnrt.ir.shapes import replace_axis
from nnrt.kernels.conv.dispatch import Algorithm
from nnrt.passes.rewriting import UseCounts, rule
from nnrt.target.thresholds import thresholds

_INTERMEDIATE_COST = 5  # The cost of storing and reloading an intermediate, in taps.


@rule("split_separable_pool", kinds=("pool",))
def split_separable_pool(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a pool with a large 2-D window into a vertical pool followed by a horizontal pool."""
    (x,), attributes, axes = operation.inputs, operation.attributes, get_window_axes(operation)
    if x.dtype != np.float32 or len(axes) != 2:
        return None
    rows, columns = axes
    if rows.taps * columns.taps <= (rows.taps + _INTERMEDIATE_COST) * columns.stride + columns.taps:
        return None
    neutral: dict[str, Any] = {"window": 1, "strides": 1, "dilations": 1, "pads": (0, 0)}
    for axis_index in range(2):
        geometry = {
            name: replace_axis((value, value), axis_index, attributes[name][axis_index])
            for name, value in neutral.items()
        }
        x = emit("pool", x, **attributes | geometry)
    return x


def can_pool(operation: Operation) -> bool:
    return operation.inputs[0].dtype == np.float32 and get_geometry(operation) is not None


def plan_pool(context: LoweringContext) -> WindowParams:
    (x,), geometry = context.operation.inputs, get_geometry(context.operation)
    assert geometry
    algorithm = (
        Algorithm.MAX_POOL
        if context.operation.get_attributes(PoolAttributes)["function"] == "max"
        else Algorithm.AVERAGE_POOL
    )
    block, cost = (
        choose_block_shape(geometry, thresholds.pool_block_positions, context.thread_count),
        (2 * geometry.taps + 4) * count_channel_vectors(x),
    )
    work = context.operation.outputs[0].size * geometry.taps
    return WindowParams(algorithm, geometry, get_image_view(context, x, geometry), block, cost, work)


def count_channel_vectors(x: Operand) -> int:
    return count_vectors(x.shape[-1]) if isinstance(x.shape[-1], int) else 1


def select_pool(context: LoweringContext) -> object:
    if not can_pool(context.operation):
        return DECLINED
    params = plan_pool(context)
    emit_window_call(context, params, plan_empty_epilogue(context, params.x))
    return None
