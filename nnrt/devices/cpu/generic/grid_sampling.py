"""Kernel selection for grid sampling."""

import numpy as np

from nnrt.backend.lowering_context import LoweringContext
from nnrt.graph import dims
from nnrt.ir.attributes import GridSampleAttributes
from nnrt.ir.operations.grid_sampling import TAPS_PER_AXIS
from nnrt.target.thresholds import thresholds

_GATHERS_PER_TRANSPOSED_ELEMENT = 2  # The ratio of their costs.


def select_grid_sample(context: LoweringContext) -> None:
    """Read planar images in place if they have few channels or a sparse grid, and any others as channels last."""
    (x, grid), (result,) = context.operation.inputs, context.operation.outputs
    attributes = context.operation.get_attributes(GridSampleAttributes)
    (batch_count, point_count, channel_count), (height, width) = result.shape, x.shape[1:3]
    taps_per_axis, shape = TAPS_PER_AXIS[attributes["mode"]], (batch_count, height * width, channel_count)
    prefers_planar = dims.any_of(
        channel_count < thresholds.min_vectorized_sample_channel_size,
        point_count * taps_per_axis**2 <= _GATHERS_PER_TRANSPOSED_ELEMENT * height * width,
    )
    source = context.get_view(x).try_reshape(shape)
    if source is not None and source.strides[1] == 1 and dims.is_provably_true(prefers_planar):
        kernel, stride = "sample_planar_grid", source.strides[2]
        target = context.allocate_temporary(np.float32, (batch_count, channel_count, point_count), result.name)
        context.bind_view(result, target.transpose((0, 2, 1)))
    else:
        source, target = context.get_reshaped_view(x, shape, unit_stride=True), context.allocate_result(result)
        kernel, stride = "sample_interleaved_grid", source.strides[1]
    context.emit_call(
        kernel,
        work=2 * result.size * taps_per_axis**2,
        source=source,
        grid=context.get_dense_view(grid),
        target=target,
        batch_count=batch_count,
        point_count=point_count,
        channel_count=channel_count,
        height=height,
        width=width,
        batch_stride=source.strides[0],
        stride=stride,
        taps_per_axis=taps_per_axis,
        is_clamped=attributes["padding"] != "zeros",
        is_reflected=attributes["padding"] == "reflection",
        align_corners=attributes["align_corners"],
    )
