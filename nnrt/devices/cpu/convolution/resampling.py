"""The "bilinear" operation, its rewrite rules, and kernel selection for float32 resampling."""

from typing import Any

import numpy as np

from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.convolution.geometry import WindowAxis, WindowGeometry
from nnrt.devices.cpu.convolution.pooling import count_channel_vectors
from nnrt.devices.cpu.convolution.window_params import (
    WindowParams,
    choose_block_shape,
    emit_window_call,
    plan_empty_epilogue,
)
from nnrt.devices.cpu.matmul.epilogue import match_sole_local_producer
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import AxisAttributes, NoAttributes, TransposeAttributes
from nnrt.ir.builder import emit, get_current_scope, make_constant
from nnrt.ir.registry import define_operation
from nnrt.kernels import LANES
from nnrt.kernels.conv.dispatch import Algorithm
from nnrt.passes.rewriting import UseCounts, rule
from nnrt.target.thresholds import thresholds

_MIN_ROW_FACTOR = 4  # The intermediate tensors are then at most a quarter of the result.


def select_resample(context: LoweringContext) -> object:
    (x, positions, weights), axis = context.operation.inputs, context.operation.get_attributes(AxisAttributes)["axis"]
    if x.dtype != np.float32:
        return DECLINED
    (result,) = context.operation.outputs
    context.emit_call(
        "resample_axis",
        work=2 * result.size * positions.shape[1],
        x=context.get_dense_view(x),
        positions=context.get_dense_view(positions),
        weights=context.get_dense_view(weights),
        out=context.allocate_result(result),
        outer=dims.product(x.shape[:axis]),
        input_size=x.shape[axis],
        inner=dims.product(x.shape[axis + 1 :]),
        output_size=positions.shape[0],
        taps=positions.shape[1],
    )
    return None


# The inputs are the image, the row indices and weights, and the column indices and weights.
define_operation(
    "bilinear",
    lambda x, rows, _, columns, __: (x.dtype, (x.shape[0], rows.shape[0], columns.shape[0], x.shape[3])),
    attributes=NoAttributes,
)


def _is_linear_resampling(operation: Operation) -> bool:
    """Return whether a resampling has two constant taps whose indices are provably in range."""
    x, positions, weights = operation.inputs
    if positions.value is None or weights.value is None or positions.shape[1] != 2 or not positions.value.size:
        return False
    return positions.value.min() >= 0 and dims.is_provably_true(
        int(positions.value.max()) < x.shape[operation.get_attributes(AxisAttributes)["axis"]]
    )


def _remove_zero_weights(positions: Operand, weights: Operand) -> list[Operand]:
    """Return two-tap tables in which a tap of weight 0 is replaced by half of the other tap.

    An infinity or NaN then reaches only the outputs that depend on it, at no cost to the kernel.
    """
    indices, values = np.asarray(positions.value), np.asarray(weights.value)
    is_zero = values == 0
    values = np.where(is_zero.any(1, keepdims=True), values.sum(1, keepdims=True) / 2, values)
    return [make_constant(np.where(is_zero, indices[:, ::-1], indices)), make_constant(values)]


@rule("fuse_bilinear", kinds=("resample",))
def fuse_bilinear(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite two-tap resamplings of an image's rows and columns into one "bilinear" operation."""
    x = operation.inputs[0]
    first = match_sole_local_producer(x, uses, "resample")
    if (
        not first
        or x.ndim != 4
        or x.dtype != np.float32
        or not (_is_linear_resampling(first) and _is_linear_resampling(operation))
    ):
        return None
    tables = {
        resampling.get_attributes(AxisAttributes)["axis"]: _remove_zero_weights(*resampling.inputs[1:])
        for resampling in (first, operation)
    }
    return emit("bilinear", first.inputs[0], *tables[1], *tables[2]) if tables.keys() == {1, 2} else None


@rule("hoist_transpose_above_bilinear", kinds=("transpose",))
def hoist_transpose_above_bilinear(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a channels-first output of bilinear upsampling so that it is transposed before its rows are upsampled."""
    axes, (result,) = operation.get_attributes(TransposeAttributes)["axes"], operation.outputs
    bilinear = match_sole_local_producer(operation.inputs[0], uses, "bilinear")
    # Only an output is certain to be copied: other users may read the transpose as a view.
    if not bilinear or axes != (0, 3, 1, 2) or not any(x is result for x in get_current_scope().graph.outputs):
        return None
    x, *tables = bilinear.inputs
    _, channels, height, width = result.shape
    if not dims.is_provably_true(dims.all_of(height >= _MIN_ROW_FACTOR * x.shape[1], width >= LANES, channels > 1)):
        return None
    widened = emit("resample", x, *tables[2:], axis=2)
    return emit("resample", emit("transpose", widened, axes=axes), *tables[:2], axis=2)


def plan_bilinear(context: LoweringContext) -> WindowParams:
    (x, *tables), (result,) = context.operation.inputs, context.operation.outputs
    geometry = WindowGeometry(x.shape[0], *(WindowAxis(x.shape[axis], result.shape[axis], 2) for axis in (1, 2)))
    # Each block interpolates full input rows.
    block = (
        choose_block_shape(geometry, thresholds.pool_block_positions, context.thread_count)[0],
        geometry.columns.output_size,
    )
    return WindowParams(
        Algorithm.BILINEAR,
        geometry,
        context.get_dense_view(x),
        block,
        8 * count_channel_vectors(x),
        6 * result.size,
        scratch_bytes=4 * x.shape[2] * x.shape[3],
        tables=list(map(context.get_dense_view, tables)),
    )


def select_bilinear(context: LoweringContext) -> None:
    params = plan_bilinear(context)
    emit_window_call(context, params, plan_empty_epilogue(context, params.x))
