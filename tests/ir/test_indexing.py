"""Index checks for the formats in which a negative index is an error."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.operations.loops import build_counted_loop
from tests.support import assert_outputs_close, generate_normal, trace_function

TABLE = generate_normal(5, 3)


def gather_rows(indices):
    return ops.take(TABLE, require_nonnegative_indices(indices))


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (100,)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_negative_index_raises_execution_error(dtype, shape, symbolic):
    indices = np.random.default_rng(0).integers(0, 5, shape).astype(dtype)
    runtime = nnrt.Runtime(trace_function(gather_rows, indices, symbolic=symbolic))
    runtime.prepare([indices])
    assert_outputs_close(runtime.execute([indices]), [TABLE[indices]])
    indices.flat[-1] = -2
    with pytest.raises(nnrt.ExecutionError, match="index -2 is out of range"):
        runtime.execute([indices])


def test_empty_indices_are_accepted():
    runtime = nnrt.Runtime(nnrt.trace(gather_rows, nnrt.TensorSpec("indices", "int32", [None])))
    for indices in (np.int32([1, 2]), np.int32([1, 2, 3]), np.int32([])):
        assert_outputs_close(runtime.execute([indices]), [TABLE[indices]])


def test_constants_and_counters_need_no_run_time_check():
    def accumulate_rows(x):
        def add_row(counter, carries):
            return [carries[0] + gather_rows(ops.asarray(counter)) + gather_rows([4, 0, 1])]

        return build_counted_loop(5, add_row, [x], key=add_row)[0]

    model = trace_function(accumulate_rows, generate_normal(3, 3))
    assert not [check for operation in model.main.walk_operations() for check in operation.checks]
