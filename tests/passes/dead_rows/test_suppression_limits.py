"""A suppression stops at the number of rows that a slice reads, unless its full length is observable."""

import numpy as np
import pytest

import nnrt
from nnrt import ops, passes
from nnrt.graph import dims
from nnrt.ir.operations.suppression import non_max_suppression
from nnrt.planner.lowering import lower_variant
from nnrt.planner.options import InputVariant
from tests.reference import run_model
from tests.support import assert_outputs_close, generate_normal, trace_function

LIMIT = 1000
READERS = {
    "first rows": (lambda rows: rows[:7], 7),
    "first indices": (lambda rows: rows[:, 2].astype("int32")[:7], 7),
    "sliced count": (lambda rows: ops.arange(rows[:7].shape[0]) + rows[:7][:, 0], 7),
    "last rows": (lambda rows: rows[-7:], LIMIT),
    "later rows": (lambda rows: rows[3:7], LIMIT),
    "reversed": (lambda rows: rows[::-1][:7], LIMIT),
    "other use": (lambda rows: rows[:7] + ops.sum(rows), LIMIT),
    "full count": (lambda rows: rows[:7] + rows.shape[0], LIMIT),
    "larger count": (lambda rows: rows[:7] + dims.minimum(rows.shape[0], 8), LIMIT),
}


@pytest.mark.parametrize("is_in_branch", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_limit_is_lowered_only_if_later_rows_are_unobservable(reader, is_in_branch):
    read_rows, expected_limit = READERS[reader]

    def build_graph(boxes, scores):
        def suppress():
            return non_max_suppression(boxes, scores, LIMIT, 0.5, 0)

        if not is_in_branch:
            return read_rows(suppress())
        return read_rows(nnrt.cond(ops.max(scores) > 0, suppress, lambda: ops.zeros((0, 3), "int64")))

    boxes, scores = generate_normal(1, 1, 40, 4), generate_normal(1, 3, 40)
    model = trace_function(build_graph, boxes, scores)
    runtime = nnrt.Runtime(model)
    for shift in map(np.float32, (0, -1, -2, -9)):
        assert_outputs_close(runtime.execute([boxes, scores + shift]), run_model(model, [boxes, scores + shift]))
    graph = lower_variant(model, [InputVariant(x.dtype, x.shape) for x in (boxes, scores)]).graph
    passes.run_passes(graph, passes.SIMPLIFICATIONS)
    limits = [item.attributes["limit"] for item in graph.walk_operations() if item.kind == "non_max_suppression"]
    assert limits == [expected_limit]
