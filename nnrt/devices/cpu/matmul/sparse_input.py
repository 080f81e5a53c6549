"""Decides where a product skips its zero inputs, and builds the arguments of kernels/gemm/sparse_input.pyx."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.elementwise.fusion import ExpressionNode
from nnrt.devices.cpu.matmul.packing import choose_panel_width
from nnrt.executor.memory import ALIGNMENT, round_up
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.graph import Operand, dims
from nnrt.kernels import LANES
from nnrt.kernels.gemm.microkernel import PANEL_VECTORS
from nnrt.kernels.gemm.sparse_input import LIMITS
from nnrt.kernels.gemm.weight_scans import are_all_finite
from nnrt.passes import settings
from nnrt.passes.rewriting import match_producer
from nnrt.target.cpu_target import CPU_TARGET
from nnrt.target.thresholds import thresholds

IS_TUNED_FOR_TARGET = CPU_TARGET.instruction_set == "avx2"
"""Whether the kernel's gain and thresholds were measured with this instruction set."""

SCRATCH_BYTES = round_up(LIMITS["scratch_bytes"], ALIGNMENT)
BLOCK_ROW_COUNT: int = LIMITS["rows"]
COST_RATIO = 0.75  # The time relative to a dense product, if half of the inputs are zero.
_MAX_SEARCH_DEPTH = 4


def is_rectified(x: Operand, max_depth: int = _MAX_SEARCH_DEPTH) -> bool:
    """Whether `x` comes from a ReLU or another clamp at 0, so that about half of its values are zero."""
    producer = x.producer
    if producer and producer.kind == "depth_first_group":
        producer = producer.attributes["stages"][-1]
    if not producer or not max_depth:
        return False
    output_index = next((index for index, output in enumerate(producer.outputs) if output is x), 0)
    if producer.kind == "while":  # A loop over chunks of the batch. Its body's first output is the condition.
        update = match_producer(producer.subgraphs[0].outputs[1 + output_index], "update_slice")
        return bool(update and is_rectified(update.inputs[1], max_depth))
    if producer.kind in ("reshape", "transpose", "slice", "pad", "unpack"):
        return is_rectified(producer.inputs[0], max_depth - 1)
    if producer.kind in ("concat", "virtual_concat"):
        return all(is_rectified(part, max_depth - 1) for part in producer.inputs)
    epilogue = producer.attributes.get("epilogue")
    expression = producer.attributes.get("expression") or (epilogue and epilogue.expression)
    if not expression:
        return bool(epilogue and epilogue.hard_swish_shift is None and epilogue.affine_clamp.low == 0)
    inputs = {} if epilogue else {index: item for index, item in enumerate(producer.inputs) if item.shape == x.shape}
    return _is_node_rectified(expression.nodes, expression.outputs[output_index], inputs, max_depth - 1)


def _is_node_rectified(
    nodes: Sequence[ExpressionNode], index: int, inputs: Mapping[int, Operand], max_depth: int
) -> bool:
    kind, arguments = nodes[index]
    if kind == "input":
        return arguments[0] in inputs and is_rectified(inputs[arguments[0]], max_depth)
    if kind == "maximum":
        return any(nodes[item].kind == "constant" and nodes[item].arguments[0] == 0 for item in arguments)
    # A computed factor is usually the gate of a hard-swish, which is seldom zero.
    sources = [item for item in arguments if kind == "minimum" or (kind == "multiply" and nodes[item].kind == "input")]
    return max_depth > 0 and any(_is_node_rectified(nodes, source, inputs, max_depth - 1) for source in sources)


def is_sparse_input_profitable(kernel: str, x: Operand, segment_depth: int, column_count: int) -> bool:
    """Whether `kernel` should multiply the rows of `x`, which have contiguous spans of `segment_depth` values."""
    return (
        IS_TUNED_FOR_TARGET
        and not settings.skipped & {kernel, "all"}
        and segment_depth >= thresholds.min_sparse_input_depth
        and column_count >= LIMITS["columns"]
        and choose_panel_width(column_count) == PANEL_VECTORS * LANES
        and not dims.is_provably_true(dims.product(x.shape[:-1]) < thresholds.min_sparse_input_rows)
        and is_rectified(x)
    )


def is_finite(weights: np.ndarray) -> bool:
    """Zero times an infinite or NaN weight is NaN, so such a product cannot be skipped."""
    return bool(are_all_finite(weights.reshape(-1), get_plan_threads().address))


def build_sparse_input_fields(context: LoweringContext) -> Fields:
    """Allocate the scratch, and return the fields of `SparseInputGemmParams` other than `gemm`."""
    return {
        "min_row_count": max(thresholds.min_sparse_input_rows, 2),
        "scratch": context.allocate_scratch(context.thread_count * SCRATCH_BYTES),
        "scratch_bytes": SCRATCH_BYTES,
    }
