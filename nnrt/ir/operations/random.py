"""Counter-based random numbers. Each sample is a pure function of an int64 key; only `entropy` is nondeterministic."""

import math
from typing import Any

import numpy as np

from nnrt.ir.attributes import NoAttributes, ShapeAttributes
from nnrt.ir.builder import emit
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import ShapeLike, TensorLike, as_shape, asarray, require_sizes
from nnrt.ir.registry import define_operation
from nnrt.ir.tensor import Tensor

GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def mix_bits(bits: Any) -> Any:
    """Apply SplitMix64's output function to an array or a tensor of uint64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _evaluate_uniform(key: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    counters = np.arange(1, math.prod(shape) + 1, dtype=np.uint64)
    bits = mix_bits(mix_bits(key.reshape(1).view(np.uint64)) + counters * GOLDEN_GAMMA)
    return ((bits >> 40) * 2.0**-24).reshape(shape)


define_operation(
    "entropy",
    lambda: (np.dtype(np.int64), ()),
    lambda: np.random.default_rng().integers(2**63),
    is_foldable=False,
    is_pure=False,
    attributes=NoAttributes,
    description="No inputs. A nondeterministic int64 scalar.",
)
define_operation(
    "uniform",
    lambda key, *, shape: (np.dtype(np.float32), require_sizes(shape)),
    _evaluate_uniform,
    attributes=ShapeAttributes,
    description="(key): float32 values in [0, 1) of `shape`, as a pure function of the int64 `key`.",
)


def random_uniform(shape: ShapeLike, key: TensorLike = None) -> Tensor:
    """Return float32 samples in [0, 1). They are a function of `key`, or differ on each execution if it is None."""
    key = emit("entropy") if key is None else asarray(key, np.int64).reshape(())
    return emit("uniform", key, shape=as_shape(shape))


def random_normal(shape: ShapeLike, key: TensorLike = None) -> Tensor:
    """Return float32 samples of the standard normal distribution. `key` is as in `random_uniform`."""
    radius, angle = random_uniform((2, *as_shape(shape)), key)
    return ew.sqrt(ew.log(1 - radius) * -2) * ew.cos(angle * math.tau)
