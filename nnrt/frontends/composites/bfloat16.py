"""Rounding to bfloat16, whose values the front ends hold as float32."""

import numpy as np

from nnrt import ops
from nnrt.ir.tensor import Tensor


def round_to_bfloat16(x: Tensor) -> Tensor:
    """Round the float32 `x` to the nearest bfloat16, with ties to even. The result is float32."""
    bits = ops.bitcast(x, np.uint32)
    return ops.where(ops.isnan(x), x, ops.bitcast((bits + (bits >> 16 & 1) + 0x7FFF) & 0xFFFF0000, np.float32))
