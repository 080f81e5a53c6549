"""Float-to-integer conversion that saturates, where the core cast wraps."""

from typing import Any

import numpy as np

from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import asarray
from nnrt.ir.tensor import Tensor


def cast_saturating(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Truncate the floats `x` toward zero and clamp them to the range of the integer `dtype`. NaN gives its maximum."""
    x, bounds = x.astype(np.promote_types(x.dtype, np.float32)), np.iinfo(dtype)
    # Both limits are exact as floats, being zero or powers of two. `bounds.max` itself may not be.
    is_in_range, clamped = x < float(bounds.max + 1), ew.maximum(x, float(bounds.min))
    if dtype.itemsize < x.dtype.itemsize:  # The maximum is exact too, so one fused float expression suffices.
        return ew.where(is_in_range, clamped, float(bounds.max)).astype(dtype)
    return ew.where(is_in_range, clamped.astype(dtype), asarray(np.array(bounds.max, dtype)))
