"""Lowers a wide convolution to a GEMM by Strassen's method, whose rows are the convolution's windows (im2col).

The windows are read in place if they form a strided matrix, as those of an unpadded 1-D convolution do.
"""

from copy import replace

import numpy as np

from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.convolution.algorithm_selection import Convolution, pack_group_panels
from nnrt.devices.cpu.convolution.window_params import get_image_view
from nnrt.devices.cpu.matmul.dense import build_packed_gemm_fields
from nnrt.devices.cpu.matmul.epilogue import plan_epilogue
from nnrt.devices.cpu.matmul.packing import choose_panel_width, pack_cached
from nnrt.devices.cpu.matmul.strassen import build_strassen_fields, build_strassen_guard, is_strassen_profitable
from nnrt.graph import Operation, dims
from nnrt.kernels.conv.dispatch import Algorithm
from nnrt.target.thresholds import thresholds


def _is_unpadded(operation: Operation) -> bool:
    return all(pair == (0, 0) for pair in operation.attributes["pads"])


def _has_matrix_per_row(operation: Operation, conv: Convolution) -> bool:
    """Whether the windows of each row, such as a sequence of a 1-D batch, are a strided matrix with enough rows."""
    rows, columns = conv.geometry.rows, conv.geometry.columns
    is_strided = conv.geometry.images == 1 and rows.is_pointwise and columns.dilation == 1 and _is_unpadded(operation)
    return is_strided and is_strassen_profitable(columns.output_size, columns.taps * conv.channels, conv.filter_count)


def is_strassen_candidate(operation: Operation) -> bool:
    """Whether the shapes of a "fused_conv" suit Strassen's method."""
    conv = Convolution.from_operation(operation)
    geometry, depth = conv.geometry, conv.geometry.taps * conv.channels
    if conv.filters.value is None:
        return False
    if conv.groups > 1 or conv.mask_bits or not is_strassen_profitable(geometry.positions, depth, conv.filter_count):
        return False
    rows, columns = geometry.rows, geometry.columns
    is_matrix = (rows.is_pointwise and columns.is_pointwise) or _has_matrix_per_row(operation, conv)
    is_copy_profitable = conv.filter_count >= 4 * thresholds.min_strassen_axis_size and dims.is_provably_true(
        4 * dims.maximum(geometry.positions * depth, conv.x.size) <= thresholds.max_window_matrix_bytes
    )
    return (is_matrix or is_copy_profitable) and conv.choose_algorithm().algorithm == Algorithm.GEMM


def prefers_strassen_to_fusion(operation: Operation) -> bool:
    """Whether a "fused_conv" gains more from Strassen's method than from a depth-first group, which excludes it."""
    *window, channels, filter_count = operation.inputs[1].shape
    min_size = 2 * thresholds.min_strassen_axis_size
    is_wide = dims.is_provably_true(dims.minimum(dims.product(window) * channels, filter_count) >= min_size)
    return is_wide and is_strassen_candidate(operation)


def _emit_padded_image(context: LoweringContext, conv: Convolution) -> View:
    """Return the input as (images, rows, columns, channels), with the zero padding that the windows read."""
    x, axes = get_image_view(context, conv.x, conv.geometry), (conv.geometry.rows, conv.geometry.columns)
    sizes = [axis.padding_before + axis.input_size + dims.maximum(axis.padding_after, 0) for axis in axes]
    shape = (x.shape[0], *sizes, conv.channels)
    if shape == x.shape or _is_unpadded(context.operation):
        return x
    padded = context.allocate_temporary(np.float32, shape)
    context.emit_copy(context.add_constant(np.zeros((), np.float32)).broadcast(shape), padded)
    context.emit_copy(x, padded.slice_window((0, *(axis.padding_before for axis in axes), 0), x.shape))
    return padded


def _emit_window_matrices(context: LoweringContext, conv: Convolution) -> View:
    """Return a batch of matrices with one window per row, whose last axis is contiguous."""
    x, rows, columns = _emit_padded_image(context, conv), conv.geometry.rows, conv.geometry.columns
    image_stride, row_stride, column_stride, _ = x.strides
    windows = replace(
        x,
        shape=(x.shape[0], rows.output_size, columns.output_size, rows.taps, columns.taps, conv.channels),
        strides=(
            *(image_stride, row_stride * rows.stride, column_stride * columns.stride),
            *(row_stride * rows.dilation, column_stride * columns.dilation, 1),
        ),
    )
    shape = (1, conv.geometry.positions, conv.geometry.taps * conv.channels)
    matrices = windows.try_reshape(shape)
    if not matrices and _has_matrix_per_row(context.operation, conv):
        matrices = windows.try_reshape((rows.output_size, columns.output_size, shape[2]))
    if matrices and matrices.strides[2] == 1:
        return matrices
    copy = context.allocate_temporary(np.float32, windows.shape)
    context.emit_copy(windows, copy)
    return View.from_buffer(copy.buffer, copy.dtype, shape)


def select_strassen_conv(context: LoweringContext) -> object:
    if not is_strassen_candidate(context.operation):
        return DECLINED
    conv = Convolution.from_operation(context.operation)
    packed = pack_cached(context, pack_group_panels, conv.weights, 1, choose_panel_width(conv.filter_count))
    if not (guard := build_strassen_guard(context, conv.weights, packed)):
        return DECLINED
    matrices = _emit_window_matrices(context, conv)
    windows = replace(matrices, shape=matrices.shape[1:], strides=matrices.strides[1:])
    epilogue = plan_epilogue(context, windows)
    context.emit_call(
        "gemm_strassen",
        work=2 * conv.geometry.positions * conv.filters.size,
        in_place=epilogue.in_place,
        gemm=build_packed_gemm_fields(windows, packed, "float32", epilogue),
        **build_strassen_fields(context, guard, matrices.shape[0], matrices.strides[0]),
    )
    return None
