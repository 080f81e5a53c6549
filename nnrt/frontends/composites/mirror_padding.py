"""Mirror padding as TFLite and NNAPI define it: each side reflects the input at most once."""

from collections.abc import Sequence

from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.tensor import Tensor
from nnrt.ops.padding import pad


def pad_mirrored(x: Tensor, pads: Sequence[Sequence[Dim]], mode: str) -> Tensor:
    """Pad `x` in the mode "reflect" or "symmetric". A pad that exceeds one reflection is an error."""
    for size, pair in zip(x.shape, pads, strict=False):
        widest = dims.maximum(*pair)
        limit = dims.maximum(size - (mode == "reflect"), 0)
        require(widest <= limit, "cannot mirror {} values of an axis of size {}", widest, size)
    return pad(x, pads, mode)
