"""The batched matrix product."""

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Operand
from nnrt.ir.attributes import NoAttributes
from nnrt.ir.builder import emit
from nnrt.ir.operations.creation import TensorLike, promote_operands
from nnrt.ir.operations.movement import expand_dims, squeeze
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.shapes import broadcast_shapes, unify_dtypes, unify_sizes
from nnrt.ir.tensor import Tensor


def _infer_matmul(a: Operand, b: Operand) -> TensorType:
    if a.ndim < 2 or b.ndim < 2:
        raise ModelError(f"cannot multiply shapes {a.shape} and {b.shape} as matrices")
    unify_sizes(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
    return unify_dtypes(a, b, kinds="iuf"), (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _evaluate_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.matmul(a, b, dtype=np.float32 if a.dtype == np.float16 else None)


define_operation(
    "matmul",
    _infer_matmul,
    _evaluate_matmul,
    attributes=NoAttributes,
    description="(a, b): the matrix product over the last two axes. The other axes broadcast.",
)


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the matrix product `a @ b`, with NumPy's rules for vectors and batch axes."""
    a, b = promote_operands(a, b)
    product = emit("matmul", expand_dims(a, 0) if a.ndim == 1 else a, expand_dims(b, 1) if b.ndim == 1 else b)
    return squeeze(product, [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))
