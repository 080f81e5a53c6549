"""Products with matrices that are gathered from a constant stack, as in a mixture of experts, without the gather.

"grouped_dense" and "grouped_weight_only_gemm" take the inputs of "dense" and "weight_only_gemm", and then `indices`.
Their weights hold the matrices side by side, each as wide as the bias, and `x[i]` is multiplied by matrix `indices[i]`.
"""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.matmul.dense import DenseAttributes, build_packed_gemm_fields, pack_dense_weights
from nnrt.devices.cpu.matmul.epilogue import Epilogue, plan_epilogue
from nnrt.devices.cpu.matmul.packing import pack_cached
from nnrt.devices.cpu.quantized.block_gemm import build_block_gemm_fields
from nnrt.devices.cpu.quantized.requantization import get_constant_value
from nnrt.devices.cpu.quantized.weight_only import WeightOnlyGemmAttributes, build_weight_only_fields, describe_rows
from nnrt.executor.memory import round_up
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.builder import emit, make_constant
from nnrt.ir.registry import define_operation
from nnrt.kernels.gemm.blocked import SCRATCH_BYTES
from nnrt.kernels.gemm.small_m import MIN_STREAMED_COLUMNS
from nnrt.passes.rewriting import UseCounts, match_producer, rule
from nnrt.target.thresholds import thresholds

_COLUMN_MULTIPLE = 64  # A multiple of every kernel's panel width.


def _infer_type(x: Operand, weights: Operand, bias: Operand, *_: Operand, **__: Any) -> Any:
    return x.dtype, (*x.shape[:-1], bias.size)


define_operation("grouped_dense", _infer_type, attributes=DenseAttributes)
define_operation("grouped_weight_only_gemm", _infer_type, attributes=WeightOnlyGemmAttributes)


def _strip_transpose(x: Operand) -> tuple[Operand, tuple[int, ...]]:
    transpose = match_producer(x, "transpose")
    return (transpose.inputs[0], transpose.attributes["axes"]) if transpose else (x, tuple(range(x.ndim)))


def _match_gathered_matrices(x: Operand) -> tuple[Operand, tuple[int, ...], Operand] | None:
    """Match `take(stack.transpose(axes), indices, 0)`, and return the stack, the axes and the indices."""
    gathered, outer_axes = _strip_transpose(x)
    lookup = match_producer(gathered, "take")
    if not lookup or (x.ndim, lookup.inputs[1].ndim, lookup.attributes["axis"]) != (3, 1, outer_axes[0]):
        return None
    stack, inner_axes = _strip_transpose(lookup.inputs[0])
    return stack, tuple(inner_axes[axis] for axis in outer_axes), lookup.inputs[1]


def _pad_matrices(values: np.ndarray, matrix_count: int) -> np.ndarray:
    """Pad each of the matrices that are side by side in `values` to whole panels. A scalar stays as it is."""
    if not values.ndim or not (padding_count := -(values.shape[1] // matrix_count) % _COLUMN_MULTIPLE):
        return values
    padded = np.pad(values.T.reshape(matrix_count, -1, len(values)), [(0, 0), (0, padding_count), (0, 0)])
    return padded.reshape(-1, len(values)).T


@rule("group_gathered_product", kinds=("matmul",))
def group_gathered_product(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a matmul with matrices gathered from a constant stack into a grouped GEMM, which reads them in place."""
    (x, gathered), (result,) = operation.inputs, operation.outputs
    if x.dtype != np.float32 or result.ndim != 3 or not (match := _match_gathered_matrices(gathered)):
        return None
    stack, axes, indices = match
    count, depth, column_count = (stack.shape[axis] for axis in axes)
    if not (isinstance(count, int) and isinstance(depth, int) and isinstance(column_count, int) and count):
        return None
    if depth * column_count < thresholds.min_grouped_weight_size or 2 * column_count < _COLUMN_MULTIPLE:
        return None
    reshape = match_producer(stack, "reshape") if axes == (1, 0, 2) else None
    source = reshape and match_producer(reshape.inputs[0], "dequantize_blocks")
    if stack.value is not None:
        kind, attributes = "grouped_dense", {}
        constants = [stack.value.transpose(axes).mT.reshape(-1, depth).T]
    elif source and source.attributes["depth"] == depth and all(x.value is not None for x in source.inputs):
        kind, attributes = "grouped_weight_only_gemm", {**source.attributes}
        constants = [get_constant_value(source.inputs[index]) for index in (1, 0, 2)]
        del attributes["depth"]
    else:
        return None
    weights, *other_constants = (make_constant(_pad_matrices(values, count)) for values in constants)
    bias = make_constant(np.zeros(round_up(column_count, _COLUMN_MULTIPLE), np.float32))
    rows = ops.broadcast_to(x, (*result.shape[:2], depth))
    # Gathering checks the indices, and wraps the negative ones.
    matrix_indices = ops.broadcast_to(ops.take(np.arange(count), indices), result.shape[:1])
    products = emit(kind, rows, weights, bias, *other_constants, matrix_indices, epilogue=Epilogue(), **attributes)
    return products[..., :column_count]


def _emit_grouped_call(context: LoweringContext, kernel: str, gemm: Fields, weight_bytes: int) -> None:
    """`weight_bytes` is the extent of all matrices, along which the kernel advances its weight pointer."""
    x, weights, bias, *_, indices = context.operation.inputs
    groups = {
        "indices": context.get_dense_view(indices),
        "index_count": indices.size,
        "rows_per_index": x.shape[1],
        "weight_stride": weight_bytes * bias.size // weights.shape[1],
        "block_stride": weights.shape[0] * bias.size,
    }
    context.emit_call(kernel, work=2 * x.size * bias.size, groups=groups, gemm=gemm)


def select_grouped_dense(context: LoweringContext) -> None:
    x, weights, bias, _ = context.operation.inputs
    rows = context.get_reshaped_view(x, (dims.product(x.shape[:-1]), x.shape[-1]), unit_stride=True)
    weight_type, packed = pack_cached(context, pack_dense_weights, get_constant_value(weights), True, False)
    assert isinstance(packed, np.ndarray)
    gemm = build_packed_gemm_fields(rows, packed, weight_type, plan_epilogue(context, rows, own_input_count=4))
    gemm["is_streamed"] = rows.strides[1] == 1 and dims.is_provably_true(bias.size >= MIN_STREAMED_COLUMNS)
    if weight_type != "float32":
        gemm["scratch"] = context.allocate_scratch(context.thread_count * SCRATCH_BYTES)
    _emit_grouped_call(context, "gemm_packed_grouped", gemm, packed.nbytes)


def select_grouped_weight_only_gemm(context: LoweringContext) -> None:
    if fields := build_block_gemm_fields(context):
        kernel, weight_bytes = "gemm_integer_blocks_grouped", fields["stream_bytes"]
    else:
        fields = build_weight_only_fields(context)
        kernel, weight_bytes = "gemm_quantized_weights_grouped", fields["weights"]["quantized"].nbytes
    _emit_grouped_call(context, kernel, fields | describe_rows(context, own_input_count=6)[0], weight_bytes)
