"""Exports integer sums and products as scans, because ONNX Runtime's reductions round to float64 and saturate."""

from nnrt import ops
from nnrt.export.expansions import register_expansion
from nnrt.graph import Operand
from nnrt.ir.builder import emit
from nnrt.ir.operations.reduction import get_identity
from nnrt.ir.tensor import Tensor


def needs_scan(x: Operand, function: str) -> bool:
    return x.dtype.kind in "iu" and function in ("sum", "prod")


@register_expansion("reduce")
def _reduce_by_scan(x: Tensor, *, function: str, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        # The leading identity is the result for an empty axis.
        pads = [(int(padded_axis == axis), 0) for padded_axis in range(x.ndim)]
        padded = ops.pad(x, pads, value=get_identity(function, x.dtype))
        x = ops.slice_axis(emit("cumulate", padded, function=function, axis=axis), axis, x.shape[axis], 1)
    return x
