"""Reductions of integers whose intermediate results overflow their type."""

import numpy as np
import pytest

import nnrt
from tests.frontends.onnx.comparison import build_single_node_model, check_node, compare_with_oracle, parse_model

INT32_MAX = 2**31 - 1
INT32_ROWS = np.array(
    [
        [INT32_MAX] * 3,
        [-INT32_MAX, -INT32_MAX - 1, -5],
        [INT32_MAX, INT32_MAX, -INT32_MAX],
        [100001, 100001, 0],
        [-7, 2, 1],
        [1 << 16, -(1 << 15), -1],
    ],
    np.int32,
)


@pytest.mark.parametrize("name", ["Sum", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSumExp"])
def test_int32_reduction_matches_onnxruntime(name):
    check_node(f"Reduce{name}", INT32_ROWS, np.array([1]))


@pytest.mark.parametrize("name", ["Sum", "Mean", "Prod", "L1", "SumSquare"])
def test_int32_reduction_of_registers_matches_onnxruntime(name):
    proto = parse_model(f"""main (int32[1] a, int32[1] b, int32[1] c) => (int32[1] y) {{
        x = Concat<axis = 0>(a, b, c)  y = Reduce{name}(x)
    }}""")
    compare_with_oracle(proto, *INT32_ROWS[..., None])


def test_int64_norm_saturates_as_in_onnxruntime():
    check_node("ReduceL2", np.array([[2**63 - 1] * 2, [3 << 40, 4 << 40]]), np.array([1]))


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_integer_mean_is_exact(count, dtype, is_symbolic):
    """The reference is Python's integers, because ONNX Runtime rounds int64 to float64."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(count)
    x = rng.integers(limits.min, limits.max, (12, count), dtype, endpoint=True)
    x[0], x[1], x[2], x[3] = limits.min, limits.max, x[2] % 7 - 5, x[3] | (limits.max // 2 + 1)
    proto, inputs = build_single_node_model("ReduceMean", x, np.array([1]), keepdims=0)
    runtime = nnrt.Runtime(proto.SerializeToString(), threads=1)
    if not is_symbolic:
        runtime.plan(inputs)
    expected = [total // count if total >= 0 else -(-total // count) for total in map(sum, x.tolist())]
    (actual,) = runtime.execute(inputs)
    assert (actual.dtype, actual.tolist()) == (x.dtype, expected)
