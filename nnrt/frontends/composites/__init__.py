"""Operators that several file formats share, built from core operations."""

from typing import TYPE_CHECKING

from nnrt.lazy_names import make_lazy_getattr

# Few of the operators in a family need one of these, so they are imported on first use.
if TYPE_CHECKING:
    from nnrt.frontends.composites import attention, bfloat16, division, normalization, regions, sampling
else:
    __getattr__ = make_lazy_getattr(
        __name__, ("attention", "bfloat16", "division", "normalization", "regions", "sampling"), {}
    )

__all__ = ["attention", "bfloat16", "division", "normalization", "regions", "sampling"]
