"""L2 normalization and local response normalization, composed of core operations."""

from nnrt.errors import ModelError
from nnrt.frontends.composites.sliding import reduce_sliding_window
from nnrt.graph import dims
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor
from nnrt.ops.padding import pad


def l2_normalize(x: Tensor, axis: int = -1, min_norm: float = 1e-6) -> Tensor:
    """Divide `x` by its L2 norm along `axis`, or by `min_norm` if that is larger."""
    return x / ew.maximum(ew.sqrt(reduction.sum(x * x, axis, keepdims=True)), min_norm)


def local_response_norm(
    x: Tensor, before: int, after: int, bias: TensorLike, alpha: TensorLike, beta: TensorLike, axis: int = -1
) -> Tensor:
    """Return `x / (bias + alpha * s) ** beta`, where `s[i]` sums `x[i - before : i + after + 1] ** 2` along `axis`."""
    if min(before, after) < 0:
        raise ModelError(f"expected non-negative window extents, got before={before} and after={after}")
    axis = normalize_axis(axis, x.ndim)
    before, after = (min(extent, dims.get_bounds(x.shape[axis])[1]) for extent in (before, after))
    squares = pad(x * x, [(before, after) if index == axis else (0, 0) for index in range(x.ndim)])
    total = reduce_sliding_window(squares, ew.add, axis, before + after + 1)
    return x * (total * alpha + bias) ** ew.negative(beta)
