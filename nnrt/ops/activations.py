"""Activation functions, composed of elementwise operations that the planner fuses into one pass."""

import math

from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import TensorLike
from nnrt.ir.tensor import Tensor


def relu(x: TensorLike) -> Tensor:
    """Return `max(x, 0)`."""
    return ew.maximum(x, 0)


def leaky_relu(x: TensorLike, slope: TensorLike = 0.01) -> Tensor:
    """Return `x * slope` where `x < 0`, and `x` elsewhere. With a tensor `slope`, this is PReLU."""
    return ew.where(ew.less(x, 0), ew.multiply(x, slope), x)


def elu(x: TensorLike, alpha: TensorLike = 1.0) -> Tensor:
    """Return `alpha * (exp(x) - 1)` where `x < 0`, and `x` elsewhere."""
    return ew.where(ew.less(x, 0), ew.expm1(x) * alpha, x)


def silu(x: TensorLike) -> Tensor:
    """Return `x * sigmoid(x)`."""
    return ew.sigmoid(x) * x


def hard_sigmoid(x: TensorLike, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
    """Return `clip(alpha * x + beta, 0, 1)`."""
    return ew.clip(ew.multiply(x, alpha) + beta, 0, 1)


def hard_swish(x: TensorLike) -> Tensor:
    """Return `x * hard_sigmoid(x)`."""
    return hard_sigmoid(x) * x


def softplus(x: TensorLike) -> Tensor:
    """Return `log(1 + exp(x))`, computed without overflow."""
    return ew.log1p(ew.exp(-ew.abs(x))) + relu(x)


def softsign(x: TensorLike) -> Tensor:
    """Return `x / (1 + abs(x))`."""
    return ew.divide(x, ew.abs(x) + 1)


def thresholded_relu(x: TensorLike, threshold: float = 1.0) -> Tensor:
    """Return `x` where `x > threshold`, and 0 elsewhere."""
    return ew.where(ew.greater(x, threshold), x, 0)


def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """Return the Gaussian error linear unit of `x`, or its tanh approximation if `approximate`."""
    if approximate:
        # 0.5 * (1 + tanh(u)) is sigmoid(2 * u).
        scale = 2 * math.sqrt(2 / math.pi)
        return ew.sigmoid((ew.square(x) * (0.044715 * scale) + scale) * x) * x
    return (ew.erf(ew.multiply(x, math.sqrt(0.5))) * 0.5 + 0.5) * x
