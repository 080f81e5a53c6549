"""Lowers MatMul, Gemm, Einsum and Det."""

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, register_direct_lowerings, register_lowering
from nnrt.frontends.onnx.operators.common import promote_to_float
from nnrt.graph import Dim
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

register_direct_lowerings({"MatMul": ops.matmul})
register_lowering("Einsum")(lambda node, *inputs: ops.einsum(node["equation"], *inputs))


def _apply_scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else (promote_to_float(x) if x.dtype.kind != "f" else x) * factor


def multiply_transposed(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """Return `alpha * a @ b`, with the operands transposed according to `transA` and `transB`."""
    a, b = (x.mT if node.get(name) and x.ndim > 1 else x for x, name in ((a, "transA"), (b, "transB")))
    return _apply_scale(a @ b, node.get("alpha", 1))


@register_lowering("Gemm")
def lower_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2:
        raise ModelError(f"expected input 'B' of rank 2, got shape {b.shape}")
    product, beta = multiply_transposed(node, a, b), node.get("beta", 1)
    return (product if c is None or beta == 0 else product + _apply_scale(c, beta)).astype(a.dtype)


@register_lowering("Det")
def _lower_det(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting."""
    size = unify_sizes(x.shape[-1], x.shape[-2], "the row and column counts of the matrices")
    rows = ops.arange(size)[:, None]

    def eliminate_column(step: Dim, carries: list[Tensor]) -> list[Tensor]:
        matrix, product = carries
        column = ops.slice_axis(matrix, -1, step, 1)
        pivot_index = ops.argmax(ops.where(rows >= step, abs(column), -1), -2, keepdims=True)
        pivot_row = ops.sum(ops.where(rows == pivot_index, matrix, 0), -2, keepdims=True)
        matrix = ops.where(rows == pivot_index, ops.slice_axis(matrix, -2, step, 1), matrix)
        pivot = ops.slice_axis(pivot_row, -1, step, 1)
        factors = ops.where(pivot == 0, 0, ops.slice_axis(matrix, -1, step, 1) / pivot)
        return [matrix - factors * pivot_row, product * ops.where(pivot_index == step, pivot, -pivot)]

    initial = [promote_to_float(x), promote_to_float(ops.ones((*x.shape[:-2], 1, 1), x.dtype))]
    return (
        build_counted_loop(size, eliminate_column, initial, key=node.operation)[1].reshape(x.shape[:-2]).astype(x.dtype)
    )
