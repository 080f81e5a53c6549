"""Packs constant quantized weights into the panel format of kernels/quantized/microkernel.pxd.

Weights become int8, and the zero points become per-column biases and corrections. All sums stay exact.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.matmul.packing import copy_contiguous, pack_rows, pack_weights, use_final_memory
from nnrt.devices.cpu.quantized.gemm_rewrites import FLOAT_GEMM_INPUT_COUNT
from nnrt.devices.cpu.quantized.requantization import (
    Requantization,
    broadcast_per_column,
    fits_dtype,
    get_constant_value,
    get_int8_shift,
    get_uint8_shift,
)
from nnrt.executor.memory import allocate_constant, round_up
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.graph import Operand, Operation
from nnrt.kernels import LANES
from nnrt.kernels.gemm.weight_packing import sum_int8_columns
from nnrt.kernels.quantized.microkernel import HEADER_ROW_COUNT, USES_INT16_DOT, USES_OFFSET_DOT
from nnrt.kernels.quantized.weight_transpose import transpose_byte_matrices
from nnrt.passes.rewriting import get_uniform_value

MAX_OUTLIERS = 16
_HAS_COMPLEMENT_ROW = USES_INT16_DOT or USES_OFFSET_DOT


class QGemmOperands(Struct, frozen=True):
    """The operands of any of the three quantized GEMM operations of gemm_rewrites.py."""

    x: Operand
    weights: Operand
    x_zero_point: Operand
    weight_zero_point: Operand
    offsets: Any = 0
    scales: Any = 1
    x_scale: Operand | None = None

    @staticmethod
    def from_operation(operation: Operation, first_index: int = 0) -> QGemmOperands:
        inputs = operation.inputs[first_index:]
        if operation.kind != "quantized_gemm_to_float":
            return QGemmOperands(*inputs[:4], *(operand.value for operand in inputs[4:6]))
        x, scales, _, weights, x_zero_point, weight_zero_point, x_scale = inputs[:FLOAT_GEMM_INPUT_COUNT]
        return QGemmOperands(
            x,
            weights,
            x_zero_point,
            weight_zero_point,
            0,
            scales.value,
            None if get_uniform_value(x_scale) == 1 else x_scale,
        )

    @property
    def bias_zero_point(self) -> int:
        """The input zero point as uint8; or 1 if it is dynamic, in which case the kernel multiplies the biases by
        it.
        """
        zero_point = get_uniform_value(self.x_zero_point)
        return 1 if zero_point is None else zero_point + get_uint8_shift(self.x.dtype)


class WeightColumns(NamedTuple):
    """Constant weights as an int8 matrix, with the per-column values of the panel header."""

    weights: np.ndarray
    biases: np.ndarray
    """The initial accumulators."""
    corrections: np.ndarray
    """Adding these to `weights` subtracts the weight zero points."""
    scales: np.ndarray

    @staticmethod
    def from_operands(operands: QGemmOperands) -> WeightColumns:
        weights, corrections = _convert_weights_to_int8(operands.weights, operands.weight_zero_point)
        column_sums = _sum_columns(weights)[0] + corrections * len(weights)
        biases = operands.offsets - operands.bias_zero_point * column_sums
        scales = np.broadcast_to(np.asarray(operands.scales, np.float32), corrections.shape)
        return WeightColumns(weights, biases.astype(np.int32), corrections.astype(np.int32), scales)

    @property
    def centered(self) -> np.ndarray:
        return self.weights + self.corrections.astype(np.int16) if self.corrections.any() else self.weights

    def take_columns(self, indices: np.ndarray) -> WeightColumns:
        return WeightColumns(*(array[..., indices] for array in self))

    def interleave_k(self) -> WeightColumns:
        """Split each column into two, which take its even and its odd K groups."""
        column_count = len(self.biases)
        weights = self.weights.reshape(-1, 2, 4, column_count).transpose(0, 2, 3, 1).reshape(-1, 2 * column_count)
        biases = np.stack([self.biases, np.zeros_like(self.biases)], 1).reshape(-1)
        return WeightColumns(weights, biases, self.corrections.repeat(2), np.tile(self.scales, 2))

    def has_few_outliers(self) -> bool:
        """Return whether at most MAX_OUTLIERS weights exceed int8 once their zero points are subtracted."""
        if not self.corrections.any():
            return True
        centered = self.centered
        has_few = np.count_nonzero(centered != centered.astype(np.int8)) <= MAX_OUTLIERS
        return bool(has_few) and fits_dtype(self.corrections, self.weights.dtype)

    def compute_accumulator_bounds(self) -> np.ndarray:
        """Return the minimum and the maximum accumulator of each column over all inputs, including the bias."""
        total, positive = _sum_columns(self.weights, self.corrections).astype(np.int64)
        return self.biases + 255 * np.stack([total - positive, positive])

    def requantize(self, sums: np.ndarray, requantization: Requantization) -> np.ndarray:
        rounded = np.rint(sums.astype(np.float32) * self.scales)
        return np.clip(rounded + requantization.zero_point, requantization.low, requantization.high).astype(np.int32)

    def convert_for_magic_bias(self, requantization: Requantization) -> WeightColumns | None:
        """Return equivalent columns that satisfy the kernels' MODE_MAGIC_BIAS, or None if there are none.

        A filter that is dead after training has a tiny scale and so a huge bias. Its output is constant, so it is
        replaced by zero weights and a small bias.
        """
        if not requantization.is_relu or self.scales.min() <= 0:
            return None
        sums = self.compute_accumulator_bounds()
        if not (is_out_of_range := (sums[0] <= -(1 << 30)) | (sums[1] > 1 << 23)).any():
            return self
        low, high = self.requantize(sums, requantization)
        if (low != high)[is_out_of_range].any():
            return None
        replacements: tuple[Any, ...] = np.int8(0), low, np.int32(0), np.float32(1)
        return WeightColumns(
            *(np.where(is_out_of_range, new, old) for new, old in zip(replacements, self, strict=True))
        )

    def select_requantization(self, requantization: Requantization) -> tuple[WeightColumns, Fields]:
        """Return the columns and the `RequantizationParams` fields for the fastest applicable mode."""
        converted = self.convert_for_magic_bias(requantization)
        return converted or self, requantization.describe(uses_magic_bias=converted is not None)

    @property
    def uniform_correction(self) -> int:
        """The zero-point correction if all columns share it, else 0."""
        return int(self.corrections[0]) if len(set(self.corrections.tolist())) == 1 else 0

    def split_k_groups(self, segment_count: int) -> np.ndarray:
        """Return the weights with shape (K groups, 4, columns). Each segment is padded to whole K groups."""
        depth, column_count = len(self.weights) // segment_count, len(self.biases)
        columns = self.weights.T.reshape(column_count, segment_count, depth)
        if depth % 4:
            columns = np.pad(columns, ((0, 0), (0, 0), (0, -depth % 4)))
        return columns.reshape(column_count, -1, 4).transpose(1, 2, 0)

    def pack_panels(
        self, context: LoweringContext, k_groups: np.ndarray, groups: int, width: int, safe_counts: np.ndarray | int
    ) -> np.ndarray:
        """Return the packed panels of each convolution group. K groups from `safe_counts` on are complemented."""
        columns, row_count = to_columns(k_groups), HEADER_ROW_COUNT + len(k_groups)
        complement_rows = [_compute_complement_corrections(columns, safe_counts)] if _HAS_COMPLEMENT_ROW else []
        header = np.array([self.biases, self.corrections, self.scales.view(np.int32), *complement_rows], np.int32)
        padded_count = round_up(len(columns) // groups, LANES)
        with use_final_memory(context):
            packed = allocate_constant((groups, row_count * padded_count), np.dtype(np.int32))
            for panels, weights in zip(packed, np.split(columns.view(np.int32).T, groups, 1), strict=True):
                pack_rows(weights, np.arange(-HEADER_ROW_COUNT, len(k_groups)), width, panels)
        for panels, group_header in zip(packed, np.split(header, groups, 1), strict=True):
            headers, last = pack_weights(group_header, width), (padded_count - 1) // width * width
            leading_panels = panels[: row_count * last].reshape(-1, row_count * width)
            leading_headers, last_header = np.split(headers, [HEADER_ROW_COUNT * last])
            leading_panels[:, : HEADER_ROW_COUNT * width] = leading_headers.reshape(-1, HEADER_ROW_COUNT * width)
            panels[row_count * last :][: len(last_header)] = last_header
        return packed


def _make_column_major(weights: np.ndarray) -> np.ndarray:
    """Return 8-bit `weights`, whose last axis has the columns, as a contiguous array of shape (columns, K)."""
    columns = weights.reshape(-1, *weights.shape[-2:]).transpose(2, 0, 1)
    if not columns.flags.c_contiguous:
        # A row-major matrix, or filters whose taps are their innermost axis, as in ONNX.
        matrices = weights.reshape(1, -1, len(columns)) if weights.flags.c_contiguous else columns.mT
        if matrices.flags.c_contiguous:
            columns = np.empty(columns.shape, weights.dtype)
            transpose_byte_matrices(
                columns.ctypes.data, matrices.ctypes.data, *matrices.shape, get_plan_threads().address
            )
    return copy_contiguous(columns).reshape(len(columns), -1)


def _convert_weights_to_int8(weights: Operand, zero_points: Operand) -> tuple[np.ndarray, np.ndarray]:
    """Return `weights` as a column-major int8 matrix, and each column's correction, which subtracts its zero point."""
    columns, shift = _make_column_major(get_constant_value(weights)), get_int8_shift(weights.dtype)
    subtrahends = broadcast_per_column(zero_points, weights).astype(np.int64)
    corrections = shift - subtrahends
    if corrections.any() and fits_dtype([columns.min(1), columns.max(1)] - subtrahends, np.dtype(np.int8)):
        return (columns - subtrahends.astype(weights.dtype)[:, None]).view(np.int8).T, np.zeros_like(corrections)
    return ((columns ^ np.uint8(shift)).view(np.int8) if shift else columns).T, corrections


def to_columns(k_groups: np.ndarray) -> np.ndarray:
    """Return int8 weights of shape (K groups, 4, columns) as a contiguous array of shape (columns, K)."""
    return copy_contiguous(k_groups.reshape(-1, k_groups.shape[-1]).T)


def _sum_columns(weights: np.ndarray, corrections: Any = 0, starts: Any = 0) -> np.ndarray:
    """Return the sums of all and of the positive `weights + corrections`, from row `starts` of each int8 column."""
    column_count = weights.shape[1]
    sums = np.empty((2, column_count), np.int32)
    corrections, starts = np.full(column_count, corrections, np.int16), np.full(column_count, starts, np.int64)
    sum_int8_columns(copy_contiguous(weights.T), corrections, starts, sums, get_plan_threads().address)
    return sums


def _compute_complement_corrections(columns: np.ndarray, safe_counts: np.ndarray | int) -> np.ndarray:
    """Return each column's correction for complementing the K groups from `safe_counts` on."""
    total, positive = _sum_columns(columns.T, starts=4 * safe_counts)
    return 128 * total - (0 if USES_OFFSET_DOT else total - positive)
