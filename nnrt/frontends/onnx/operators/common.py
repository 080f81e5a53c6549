"""Layout, type and validation helpers that several operator families share."""

import numpy as np

from nnrt import ops
from nnrt.graph import Dim
from nnrt.ir.builder import require
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor


def to_channels_last(x: Tensor) -> Tensor:
    return ops.moveaxis(x, 1, -1)


def to_channels_first(x: Tensor) -> Tensor:
    return ops.moveaxis(x, -1, 1)


def promote_to_float(x: Tensor) -> Tensor:
    """Cast `x` for intermediate results: float16 and float32 to float32, other types to float64."""
    return x.astype(np.float32 if x.dtype in (np.float16, np.float32) else np.float64)


def add_optional(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + addend


def require_sequence_lengths(lengths: Tensor, step_count: Dim) -> None:
    """Require each of `lengths` to be from 0 to `step_count`."""
    min_length, max_length = to_dim(ops.min(lengths)), to_dim(ops.max(lengths))
    require(min_length >= 0, "the sequence length {} is negative", min_length)
    require(max_length <= step_count, "the sequence length {} exceeds the input's {} steps", max_length, step_count)
