"""Detects weights whose products are exact, so that no rewrite adds rounding errors to sums that cancel exactly.

With arbitrary weights every term is rounded, and folding a constant into them adds an error of the same order. With
weights such as 1 and -1 the terms are exact, and so is a small difference of large inputs. A folded constant would add
an error that is relative to the inputs, not to their difference.
"""

import numpy as np

from nnrt.kernels.gemm.weight_scans import find_columns_without_bits

_SIGNIFICAND_BITS = 24
_SAMPLED_ROWS = 32
_MAX_EXACT_BITS = 4  # Significant bits of each weight.
_MAX_STENCIL_BITS = 10  # The same, where the weights sum to zero as a finite difference's do.
# The fraction bits that are zero in such weights.
_EXACT_MASK, _STENCIL_MASK = ((1 << _SIGNIFICAND_BITS - count) - 1 for count in (_MAX_EXACT_BITS, _MAX_STENCIL_BITS))


def can_cancel_exactly(weights: np.ndarray, bias: np.ndarray) -> bool:
    """Whether an output channel, along the last axis of the float32 `weights`, sums two or more exact terms."""
    # The first rows rule out nearly all trained channels, so that their other rows need not be paged in.
    first_rows = weights[(0,) * (weights.ndim - 2)][:_SAMPLED_ROWS]
    candidates = find_columns_without_bits(first_rows.view(np.uint32), _STENCIL_MASK)
    if not candidates:
        return False
    columns = weights[..., candidates].reshape(-1, len(candidates))
    used_bits = np.bitwise_or.reduce(columns.view(np.uint32))
    term_counts = np.count_nonzero(columns, axis=0) + (bias[candidates] != 0)
    is_stencil = (used_bits & _STENCIL_MASK == 0) & (columns.sum(0, np.float64) == 0)
    return bool(((term_counts > 1) & ((used_bits & _EXACT_MASK == 0) | is_stencil)).any())
