"""Builds the `WindowParams` struct of kernels/conv/window.pxd, chooses block shapes, and emits the call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.convolution.geometry import WindowGeometry
from nnrt.devices.cpu.convolution.masks import CONVOLUTIONS
from nnrt.devices.cpu.matmul.epilogue import Epilogue, EpilogueArguments, plan_epilogue
from nnrt.devices.cpu.matmul.winograd_inner_product import InnerProductWeights
from nnrt.executor.memory import ALIGNMENT
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.kernels import LANES
from nnrt.kernels.conv.dispatch import MAX_BLOCK_POSITIONS, Algorithm

CYCLES_PER_NANOSECOND = 7
"""The unit of cost is the issue cycle of one FMA unit: one vector multiply-add at peak throughput."""
KERNEL_NAMES = {
    Algorithm.GEMM: "conv_gemm",
    Algorithm.SPARSE_INPUT: "conv_sparse_input",
    Algorithm.SMALL_N: "conv_small_n",
    Algorithm.INNER_PRODUCT: "conv_inner_product",
    Algorithm.DOT: "conv_dot",
    Algorithm.WINOGRAD: "conv_winograd",
    Algorithm.DEPTHWISE: "conv_depthwise",
    Algorithm.MAX_POOL: "pool_max",
    Algorithm.AVERAGE_POOL: "pool_average",
    Algorithm.BILINEAR: "resize_bilinear",
}


class WindowParams(Struct, frozen=True):
    algorithm: Algorithm
    geometry: WindowGeometry
    x: View
    """(images, rows, columns, channels)"""
    block: tuple[Dim, Dim]
    cost: float
    """In cycles per output position."""
    work: Dim
    scratch_bytes: Dim = 0
    parts: Sequence[View] = ()
    """If given, the input is their concatenation along the channels, and `x` is the first."""
    groups: int = 1
    weights: Any = None
    transforms_weights: bool = False
    """Whether `weights` are untransformed, so that Winograd's method transforms them for each block."""
    panel_width: int = 0
    tables: Sequence[Any] = ()
    parallel_rows: Dim = dims.MAX_SIZE
    """The maximum rows per block if the kernel decides at run time to use several threads."""
    filter_unit: int = 0
    """If nonzero, threads may share a block's filters in multiples of it."""
    input_slope: float = 1.0
    mask: np.ndarray | None = None
    """The packed bits of masks.py."""
    direct_weights: np.ndarray | None = None
    """The untransformed weights that the fallback paths read, in panels of `direct_panel_width` filters."""
    direct_panel_width: int = 0
    direct_strides: Sequence[int] = ()
    """If given, `direct_weights` is not packed, and has these strides as (rows, columns, channels, filters)."""

    def to_fields(self, epilogue_arguments: EpilogueArguments) -> Fields:
        """Return the fields of the `WindowParams` struct."""
        image_stride, row_stride, column_stride, channel_stride = self.x.strides
        epilogue = dict(epilogue_arguments.fields)
        if self.groups > 1:  # A group's bias and slopes may start mid-vector, and the kernel loads full vectors.
            epilogue |= {name: np.pad(x, (0, LANES)) for name, x in epilogue.items() if isinstance(x, np.ndarray)}
        return {
            "algorithm": self.algorithm,
            "position_picoseconds": round(1000 * self.cost / CYCLES_PER_NANOSECOND),
            "x": self.x,
            "image_stride": image_stride,
            "channel_stride": 1 if self.x.shape[-1] == 1 else channel_stride,
            "rows": self.geometry.rows.to_fields(self.block[0], row_stride),
            "columns": self.geometry.columns.to_fields(self.block[1], column_stride),
            "channels": sum(part.shape[-1] for part in self.parts or [self.x]),
            "part_count": len(self.parts),
            "parts": [_describe_part(part) for part in self.parts],
            "groups": self.groups,
            "weights": self.weights,
            "transforms_weights": int(self.transforms_weights),
            "panel_width": self.panel_width,
            "tables": self.tables,
            "input_slope": float(self.input_slope),
            "mask": self.mask,
            "direct_weights": self.direct_weights,
            "direct_panel_width": self.direct_panel_width,
            "direct_strides": self.direct_strides,
            "epilogue": epilogue,
        }


def _describe_part(x: View) -> Fields:
    """Return the fields of the `InputPart` struct."""
    strides = dict(zip(("image_stride", "row_stride", "column_stride"), x.strides[:3], strict=True))
    return {"x": x, **strides, "channels": x.shape[-1]}


def get_image_view(context: LoweringContext, x: Operand, geometry: WindowGeometry, *, unit_stride: bool = True) -> View:
    shape = (geometry.images, geometry.rows.input_size, geometry.columns.input_size, x.shape[-1])
    return context.get_reshaped_view(x, shape, unit_stride=unit_stride)


def choose_block_shape(geometry: WindowGeometry, positions: int, thread_count: int) -> tuple[Dim, Dim]:
    """Return a block of full rows, or of part of one row, with about `positions` outputs and work for each thread."""
    rows, columns = (dims.maximum(axis.output_size, 1) for axis in (geometry.rows, geometry.columns))
    positions = min(max(positions, 1), MAX_BLOCK_POSITIONS // 2)
    target_size: Dim = positions
    if thread_count > 1:
        target_size = dims.clamp(geometry.positions // (2 * thread_count), min(positions, 24), positions)
    block_columns = dims.select(columns <= 2 * target_size, columns, target_size)
    row_blocks = dims.ceil_divide(rows, dims.maximum(target_size // columns, 1))
    if thread_count > 1:
        row_blocks = dims.select(row_blocks > 1, dims.ceil_divide(row_blocks, thread_count) * thread_count, 1)
    return dims.ceil_divide(rows, row_blocks), block_columns


def choose_tall_block_shape(geometry: WindowGeometry, positions: int, thread_count: int) -> tuple[Dim, Dim]:
    """Return a block shape whose height is a multiple of 4, for an algorithm that accepts any rectangle."""
    rows, columns = choose_block_shape(geometry, positions, thread_count)
    return dims.ceil_divide(rows, 4) * 4 if geometry.rows.taps > 1 else rows, columns


def align_size(nbytes: Dim) -> Dim:
    return dims.ceil_divide(nbytes, ALIGNMENT) * ALIGNMENT


def build_inner_product_tables(matrices: Sequence[InnerProductWeights | None]) -> list[np.ndarray]:
    """Return the tables of `multiply_panel_inner_product` in kernels/conv/direct.pyx, or [] if a matrix is None."""
    present = [matrix for matrix in matrices if matrix]
    if len(present) < len(matrices):
        return []
    arrays = [
        array
        for matrix in present
        for array in (matrix.panels, matrix.depth_scales, matrix.column_scales, matrix.corrections)
    ]
    sizes = [*(array.size for array in arrays[:4]), present[0].depth, present[0].third_depth]
    sizes.append(max(matrix.max_negligible_count for matrix in present))
    return [np.array(sizes, np.int64), np.concatenate(arrays, axis=None, dtype=np.float32)]


def plan_empty_epilogue(context: LoweringContext, source: View) -> EpilogueArguments:
    """Return the result of `plan_epilogue` for an operation that has no epilogue."""
    operation = context.operation
    columns = operation.outputs[0].shape[-1]
    bias = Operand(value=np.zeros(dims.get_bounds(columns)[0] if operation.kind in CONVOLUTIONS else 0, np.float32))
    without_epilogue = Operation(
        operation.kind, [bias] * 3, operation.outputs, {"epilogue": Epilogue()}, name=operation.name
    )
    context.operation = without_epilogue
    epilogue_arguments = plan_epilogue(context, source)
    context.operation = operation
    return epilogue_arguments


def emit_window_call(context: LoweringContext, params: WindowParams, epilogue_arguments: EpilogueArguments) -> None:
    scratch_bytes = align_size(params.scratch_bytes)
    context.emit_call(
        KERNEL_NAMES[params.algorithm],
        work=params.work,
        in_place=epilogue_arguments.in_place
        if params.mask is None
        else [],  # Recomputing a NaN reads the residual again.
        images=params.geometry.images,
        scratch=None if scratch_bytes == 0 else context.allocate_scratch(context.thread_count * scratch_bytes),
        scratch_bytes=scratch_bytes,
        parallel_rows=dims.minimum(params.parallel_rows, params.block[0]),
        filter_unit=params.filter_unit,
        params=params.to_fields(epilogue_arguments),
    )
