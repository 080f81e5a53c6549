"""Lowers TfIdfVectorizer, which counts n-grams of integer tokens."""

import functools
import operator

import numpy as np

from nnrt import ops
from nnrt.errors import UnsupportedError
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.tensor import Tensor


def _count_ngrams(node: Node, rows: Tensor, grams: np.ndarray) -> Tensor:
    """Count the occurrences of each of the (count, n) `grams` in each row. The result has shape (rows, count)."""
    length, gaps = rows.shape[1], grams.shape[1] - 1

    def add_matches(skip: Dim, carries: list[Tensor]) -> list[Tensor]:
        starts = length - gaps * (skip + 1)
        tokens = (ops.slice_axis(rows, 1, index * (skip + 1), starts)[..., None] for index in range(gaps + 1))
        matches = functools.reduce(operator.and_, map(operator.eq, tokens, grams.T, strict=True))
        return [carries[0] + ops.sum(matches, 1)]

    zeros = ops.zeros((rows.shape[0], len(grams)), np.int64)
    skips = dims.clamp((length - 1) // gaps, 0, node["max_skip_count"] + 1) if gaps else 1
    return zeros if skips == 0 else build_counted_loop(skips, add_matches, [zeros], key=(node.operation, gaps))[0]


@register_lowering("TfIdfVectorizer", limits="strings")
def _lower_tf_idf(node: Node, x: Tensor) -> Tensor:
    if "pool_strings" in node.attributes:
        raise UnsupportedError("TfIdfVectorizer on strings is not supported")
    rows, counts = ops.asarray(x if x.ndim == 2 else x[None], np.int64), []
    for size, pool in enumerate(np.split(np.array(node["pool_int64s"]), node["ngram_counts"][1:]), 1):
        is_counted = node["min_gram_length"] <= size <= node["max_gram_length"] and pool.size
        grams = pool.reshape(-1, size)
        counts.append(
            _count_ngrams(node, rows, grams) if is_counted else ops.zeros((rows.shape[0], len(grams)), np.int64)
        )
    output_indices = node["ngram_indexes"]
    totals = ops.scatter(
        ops.zeros((max(output_indices) + 1, rows.shape[0])), output_indices, ops.concat(counts, 1).T, "add"
    ).T
    if node.get_option("mode", ("TF", "IDF", "TFIDF")) != "TF":
        totals = (ops.minimum(totals, 1) if node["mode"] == "IDF" else totals) * node.get("weights", 1)
    return totals if x.ndim == 2 else totals[0]
