"""Defines "dense", a matmul with constant weights and a fused epilogue, with its rewrites and kernel selection.

It is a fused operator as epilogue.py defines it. The selected kernel's summation order does not depend on the thread
count.
"""

from typing import Any, NotRequired, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.matmul.epilogue import (
    Epilogue,
    EpilogueArguments,
    has_exact_sums,
    match_sole_local_producer,
    plan_epilogue,
)
from nnrt.devices.cpu.matmul.packing import choose_panel_width, narrow_losslessly, pack_cached, pack_weights
from nnrt.devices.cpu.matmul.sparse_input import build_sparse_input_fields, is_finite, is_sparse_input_profitable
from nnrt.devices.cpu.matmul.strassen import build_strassen_fields, build_strassen_guard, is_strassen_profitable
from nnrt.devices.cpu.matmul.weight_layout import WeightLayout
from nnrt.devices.cpu.matmul.winograd_inner_product import (
    InnerProductWeights,
    get_inner_product_scratch,
    pack_inner_product_weights,
)
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.builder import emit, make_constant, use_node_name
from nnrt.ir.registry import define_operation
from nnrt.kernels import LANES
from nnrt.kernels.gemm.blocked import MAX_UNBLOCKED_DEPTH, SCRATCH_BYTES
from nnrt.kernels.gemm.packed import FORMATS
from nnrt.kernels.gemm.small_m import MIN_STREAMED_COLUMNS
from nnrt.passes.rewriting import UseCounts, rule
from nnrt.target.thresholds import thresholds

_MAX_FOLDING_WORK = 1 << 29  # Multiply-adds while planning: about 10 ms.
_MIN_FOLDED_MAGNITUDE = 1e-24  # If the largest folded weight is smaller, significant ones may have underflowed.
_MAX_SMALL_M = 16


class DenseAttributes(TypedDict):
    epilogue: Epilogue
    weight_layout: NotRequired[WeightLayout]


define_operation(
    "dense", lambda x, weights, *_, **__: (x.dtype, (*x.shape[:-1], weights.shape[1])), attributes=DenseAttributes
)


def emit_dense(x: Operand, weights: np.ndarray, bias: np.ndarray | None = None) -> Any:
    bias = np.zeros(weights.shape[1], np.float32) if bias is None else bias
    return emit("dense", x, make_constant(weights), make_constant(bias), epilogue=Epilogue())


def _get_constant_matrix(operand: Operand) -> np.ndarray | None:
    value = operand.value
    if value is None or value.dtype != np.float32 or not value.size or dims.product(value.shape[:-2]) != 1:
        return None
    return value.reshape(value.shape[-2:])


@rule("convert_to_dense", kinds=("matmul",))
def convert_to_dense(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a matmul with a constant float32 matrix into a `dense` operation, whose weights are prepacked."""
    (a, b), (result,) = operation.inputs, operation.outputs
    if (weights := _get_constant_matrix(b)) is not None:
        x, shape = a, a.shape[:-1]
    elif (weights := _get_constant_matrix(a)) is not None and b.shape[-1] == 1:
        x, shape, weights = b, b.shape[:-2], weights.T
    else:
        return None
    depth, column_count = weights.shape
    if column_count == 1 and depth >= LANES:
        return None  # With N = 1, the strided dot-product kernels use every lane, and a packed panel only one.
    return emit_dense(ops.reshape(x, (*shape, depth)), weights).reshape(result.shape)


@rule("hoist_reshape_above_dense", kinds=("reshape",))
def hoist_reshape_above_dense(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `reshape(dense(x))` into `dense(reshape(x))`, so that later operations can fuse into the epilogue."""
    (source,), (result,) = operation.inputs, operation.outputs
    producer = match_sole_local_producer(source, uses, "dense")
    if (
        not producer
        or source.shape[-1:] != result.shape[-1:]
        or producer.get_attributes(DenseAttributes)["epilogue"].expression
    ):
        return None
    x, weights, bias, *extra_inputs = producer.inputs
    extra_inputs = [
        ops.reshape(operand, result.shape if operand.shape == source.shape else result.shape[-1:])
        for operand in extra_inputs
    ]
    with use_node_name(producer.name):
        return emit(
            "dense",
            ops.reshape(x, (*result.shape[:-1], x.shape[-1])),
            weights,
            bias,
            *extra_inputs,
            **producer.attributes,
        )


@rule("fold_consecutive_dense", kinds=("dense",))
def fold_consecutive_dense(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite two consecutive `dense` operations into one, with the product of their weights.

    It does not apply if the first has an epilogue, is a low-rank bottleneck, or computes exact differences.
    """
    first = match_sole_local_producer(operation.inputs[0], uses, "dense")
    if not first or first.get_attributes(DenseAttributes)["epilogue"] != Epilogue():
        return None
    inner, inner_bias, outer, outer_bias = (np.asarray(x.value) for x in (*first.inputs[1:], *operation.inputs[1:3]))
    if len(inner) * outer.shape[1] > inner.size + outer.size or inner.size * outer.shape[1] > _MAX_FOLDING_WORK:
        return None
    if has_exact_sums(first):
        return None
    with np.errstate(all="ignore"):
        outer_float64 = outer.astype(np.float64)
        folded = [
            array.astype(np.float32) for array in (inner @ outer_float64, inner_bias @ outer_float64 + outer_bias)
        ]
    if not all(np.isfinite(array).all() for array in folded) or np.abs(folded[0]).max() < _MIN_FOLDED_MAGNITUDE:
        return None
    return emit("dense", first.inputs[0], *map(make_constant, folded), *operation.inputs[3:], **operation.attributes)


def pack_dense_weights(
    weights: np.ndarray, may_use_half_precision: bool, may_use_inner_product: bool
) -> tuple[str, np.ndarray | InnerProductWeights]:
    weight_type, weights = narrow_losslessly(weights, FORMATS) if may_use_half_precision else ("float32", weights)
    inner_product_weights = (
        pack_inner_product_weights(weights) if may_use_inner_product and weight_type == "float32" else None
    )
    return weight_type, inner_product_weights or pack_weights(weights, choose_panel_width(weights.shape[1]))


def _choose_kernel_name(
    context: LoweringContext, row_count: Dim, depth: int, column_count: int, weight_type: str
) -> str:
    if context.thread_count > 1 and not dims.is_provably_true(
        2 * row_count * depth * column_count <= thresholds.serial_product_work
    ):
        return "gemm_packed"
    if row_count == 1:
        is_small_n = (
            column_count <= LANES
            and weight_type == "float32"
            and not context.operation.get_attributes(DenseAttributes)["epilogue"].expression
        )
        return "gemv_packed_small_n" if is_small_n else "gemv_packed"
    # The summation order must equal that of "gemm_packed", because the thread count selects between the two.
    has_same_summation_order = (
        weight_type == "float32" and depth <= MAX_UNBLOCKED_DEPTH and dims.is_provably_true(row_count > 1)
    )
    return (
        "gemm_packed_small_m"
        if has_same_summation_order and dims.is_provably_true(row_count <= _MAX_SMALL_M)
        else "gemm_packed"
    )


def build_packed_gemm_fields(
    a: View, packed: np.ndarray, weight_type: str, epilogue: EpilogueArguments
) -> dict[str, Any]:
    """Return the fields of `PackedGemmParams` in kernels/gemm/packed.pxd, without scratch."""
    operands = {
        "a": a,
        "row_count": a.shape[0],
        "depth": a.shape[1],
        "a_row_stride": a.strides[0],
        "a_depth_stride": a.strides[1],
        "b": packed,
        "format": FORMATS[weight_type],
        "panel_width": choose_panel_width(epilogue.fields["column_count"]),
        "b_depth_stride": 0,
        "b_column_stride": 0,
    }
    return {
        "operands": operands,
        "scratch": None,
        "nonzero_indices": None,
        "is_reversed": 0,
        "is_streamed": False,
        "is_prefetched": False,
        "epilogue": epilogue.fields,
    }


def select_packed_gemm_kernel(context: LoweringContext) -> None:
    x, weights = context.operation.inputs[0], context.operation.inputs[1].value
    assert weights is not None
    row_count, (depth, column_count) = dims.product(x.shape[:-1]), weights.shape
    is_too_small_to_copy = row_count != 1 and dims.is_provably_true(
        row_count * depth * column_count <= thresholds.min_input_copy_work
    )
    a = context.get_reshaped_view(x, (row_count, depth), unit_stride=not is_too_small_to_copy)
    layout = context.operation.get_attributes(DenseAttributes).get("weight_layout", WeightLayout())
    weight_type, packed = pack_cached(
        context, pack_dense_weights, weights, layout.may_use_half_precision, layout.may_use_inner_product
    )
    epilogue, work = plan_epilogue(context, a), 2 * row_count * depth * column_count
    if isinstance(packed, InnerProductWeights):
        scratch_row_count, scratch_bytes = get_inner_product_scratch(row_count)
        context.emit_call(
            "gemm_inner_product",
            work=work,
            in_place=epilogue.in_place,
            a=a,
            row_count=row_count,
            row_stride=a.strides[0],
            weights=packed._asdict() | {"is_uncached": layout.is_uncached},
            scratch=context.allocate_scratch(context.thread_count * scratch_bytes),
            scratch_row_count=scratch_row_count,
            epilogue=epilogue.fields,
        )
        return
    is_streamed = layout.is_streamed and a.strides[1] == 1 and column_count >= MIN_STREAMED_COLUMNS
    kernel = "gemm_packed" if is_streamed else _choose_kernel_name(context, row_count, depth, column_count, weight_type)
    fields = build_packed_gemm_fields(a, packed, weight_type, epilogue)
    fields |= {"is_streamed": is_streamed, "is_prefetched": layout.is_prefetched}
    if weight_type != "float32" and kernel == "gemm_packed":
        fields["scratch"] = context.allocate_scratch(context.thread_count * SCRATCH_BYTES)
    if layout.skips_zeros:
        fields["nonzero_indices"] = context.allocate_temporary(np.int32, (depth + 1,))
    is_plain = weight_type == "float32" and a.strides[1] == 1
    may_skip_zeros = is_plain and is_sparse_input_profitable("gemm_sparse_input", x, depth, column_count)
    may_use_strassen = is_plain and is_strassen_profitable(row_count, depth, column_count)
    if may_skip_zeros and pack_cached(context, is_finite, packed):
        kernel, fields = "gemm_sparse_input", {"gemm": fields, **build_sparse_input_fields(context)}
    elif may_use_strassen and (guard := build_strassen_guard(context, weights, packed)):
        kernel, fields = "gemm_strassen", {"gemm": fields, **build_strassen_fields(context, guard)}
    context.emit_call(kernel, work=work, in_place=epilogue.in_place, **fields)
