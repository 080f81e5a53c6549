"""The operation "virtual_concat": a concatenation that is never stored, because a convolution reads its parts."""

from typing import Any

from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.convolution.algorithm_selection import Convolution
from nnrt.devices.cpu.convolution.strassen_conv import is_strassen_candidate
from nnrt.devices.cpu.convolution.upsample_reordering import match_channel_concat
from nnrt.graph import Operation
from nnrt.ir.attributes import AxisAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.kernels import LANES
from nnrt.kernels.conv.dispatch import MAX_PART_COUNT, Algorithm
from nnrt.passes.rewriting import UseCounts, rule

define_operation(
    "virtual_concat", lambda *parts, axis: DEFINITIONS["concat"].infer(*parts, axis=axis), attributes=AxisAttributes
)


def _can_read_parts(operation: Operation) -> bool:
    """Winograd's input transform reads any parts, and the GEMM gathers those of a pointwise layer for each block."""
    conv = Convolution.from_operation(operation)
    if conv.groups > 1 or conv.mask_bits:
        return False
    algorithm = conv.choose_algorithm().algorithm
    return algorithm == Algorithm.WINOGRAD or (
        algorithm in (Algorithm.GEMM, Algorithm.SPARSE_INPUT)
        and conv.geometry.is_pointwise
        and not is_strassen_candidate(operation)
    )


@rule("read_concat_parts", kinds=("fused_conv",))
def read_concat_parts(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite conv(concat(parts)) into a convolution that reads the parts, so that the concatenation is not stored."""
    x, *other_inputs = operation.inputs
    parts = match_channel_concat(x)
    if not 0 < len(parts) <= MAX_PART_COUNT or uses[x] > 1:
        return None
    sizes = [part.shape[-1] for part in parts if isinstance(part.shape[-1], int)]
    if len(sizes) < len(parts) or 0 in sizes or any(size % LANES for size in sizes[:-1]):
        return None
    if not _can_read_parts(operation):
        return None
    return emit("fused_conv", emit("virtual_concat", *parts, axis=x.ndim - 1), *other_inputs, **operation.attributes)


def select_virtual_concat(context: LoweringContext) -> None:
    """Emit nothing: `plan_convolution` requests the views of the parts."""
