"""The tests of a graph that decide whether a group of the CPU's passes is imported and run."""

import itertools

import numpy as np

from nnrt.graph.specs import QUANTIZED_DTYPES
from nnrt.passes.analyses import GraphAnalyses
from nnrt.passes.driver import make_kind_predicate
from nnrt.passes.use_def import match_producer
from nnrt.target.thresholds import thresholds

_has_quantization_kind = make_kind_predicate("quantize", "dequantize", "dequantize_blocks", "fit_quantization")
_has_selection = make_kind_predicate("arg_reduce", "top_k")
_WINDOW_KINDS = frozenset(
    ("conv", "masked_conv", "fused_conv", "conv_transpose", "pool", "resample", "bilinear", "unpack")
)


def has_float16_values(analyses: GraphAnalyses) -> bool:
    dtypes = {x.dtype for operation in analyses.graph.walk_operations() for x in operation.inputs + operation.outputs}
    return np.dtype(np.float16) in dtypes


def has_window_operation(analyses: GraphAnalyses) -> bool:
    """A pool of quantized values counts only if it may be global, since no other has a rewrite."""
    return not _WINDOW_KINDS.isdisjoint(analyses.kinds) and any(
        operation.kind in _WINDOW_KINDS
        and (
            operation.kind != "pool"
            or operation.inputs[0].dtype not in QUANTIZED_DTYPES
            or operation.outputs[0].shape[1:2] == (1,)
        )
        for operation in analyses.graph.walk_operations()
    )


def has_attention(analyses: GraphAnalyses) -> bool:
    """Whether a product follows a softmax, or the two are already fused."""
    kinds = (operation.kind for operation in analyses.graph.walk_operations())
    later_kinds = itertools.dropwhile("softmax".__ne__, kinds)
    return "attention" in analyses.kinds or ("softmax" in analyses.kinds and "matmul" in later_kinds)


def has_masked_softmax(analyses: GraphAnalyses) -> bool:
    scores = (operation.inputs[0] for operation in analyses.graph.operations if operation.kind == "softmax")
    return "ranged_attention" in analyses.kinds or (
        has_attention(analyses) and any(match_producer(x, "add", "where") for x in scores)
    )


def has_quantized_values(analyses: GraphAnalyses) -> bool:
    dtypes = (x.dtype for operation in analyses.graph.walk_operations() for x in operation.inputs)
    return _has_quantization_kind(analyses) or not QUANTIZED_DTYPES.isdisjoint(dtypes)


def has_gather_from_stack(analyses: GraphAnalyses) -> bool:
    return "take" in analyses.kinds and any(
        operation.kind == "take" and (operation.inputs[0].ndim, operation.inputs[1].ndim) == (3, 1)
        for operation in analyses.graph.walk_operations()
    )


def has_gather_by_matrix(analyses: GraphAnalyses) -> bool:
    """Whether a gather by a matrix of indices reads a vector, or is transposed. An embedding lookup is neither."""
    takes = (
        match_producer(operation.inputs[0], "take") if operation.kind == "transpose" else operation
        for operation in analyses.graph.walk_operations()
        if operation.kind == "transpose" or (operation.kind == "take" and operation.inputs[0].ndim == 1)
    )
    return "take" in analyses.kinds and any(take and take.inputs[1].ndim >= 2 for take in takes)


def has_selection_and_large_product(analyses: GraphAnalyses) -> bool:
    return _has_selection(analyses) and any(
        operation.kind == "matmul"
        and (weights := operation.inputs[1].value) is not None
        and weights.nbytes >= thresholds.min_screened_weight_bytes
        for operation in analyses.graph.walk_operations()
    )
