"""Kernel selection for non-maximum suppression."""

import numpy as np

from nnrt.backend.actions import SymbolRegister
from nnrt.backend.lowering_context import LoweringContext
from nnrt.graph import dims
from nnrt.ir.attributes import SuppressionAttributes
from nnrt.kernels.sort.bitonic import TILE_BYTES
from nnrt.kernels.sort.suppression import BLOCK_BOX_COUNT, BLOCK_BYTES, MAX_PARTIAL_BLOCK_COUNT


def select_non_max_suppression(context: LoweringContext) -> None:
    """Select boxes into rows of `limit` indices, and then concatenate the rows into a result of the counted size."""
    boxes, scores, iou_threshold, score_threshold = map(context.get_dense_view, context.operation.inputs)
    (result,), attributes = context.operation.outputs, context.operation.get_attributes(SuppressionAttributes)
    (total_count,) = result.get_defined_symbols()
    batch_count, class_count, box_count = scores.shape
    row_count, limit = batch_count * class_count, dims.minimum(attributes["limit"], box_count)
    indices = context.allocate_temporary(np.int32, (row_count, limit))
    counts = context.allocate_temporary(np.int64, (row_count,))
    block_bytes = (limit // BLOCK_BOX_COUNT + MAX_PARTIAL_BLOCK_COUNT) * BLOCK_BYTES
    scratch_bytes = block_bytes + (8 * box_count // TILE_BYTES + 1) * TILE_BYTES
    context.emit_call(
        "suppress_boxes",
        work=scores.size * 16,
        boxes=boxes,
        scores=scores,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        is_iou_inclusive=attributes["is_iou_inclusive"],
        is_score_inclusive=attributes["is_score_inclusive"],
        row_count=row_count,
        rows_per_box_set=class_count if boxes.shape[1] == 1 else 1,
        box_count=box_count,
        limit=limit,
        indices=indices,
        counts=counts,
        total_count=SymbolRegister(total_count),
        scratch=context.allocate_scratch(scratch_bytes * context.thread_count),
        scratch_bytes=scratch_bytes,
        block_bytes=block_bytes,
    )
    context.emit_call(
        "list_selected_boxes",
        work=row_count * limit,
        indices=indices,
        counts=counts,
        batch_count=batch_count,
        class_count=class_count,
        limit=limit,
        result=context.allocate_result(result),
    )
