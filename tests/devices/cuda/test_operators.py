"""Each operation on the GPU, compared with the CPU device."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.devices.cuda.operator_cases import CASES, draw_array
from tests.devices.cuda.support import create_gpu_runtime, requires_gpu, scale_thresholds
from tests.support import assert_outputs_close, trace_function

pytestmark = requires_gpu


def compare_with_cpu(function, *arrays, symbolic=False):
    runtime = create_gpu_runtime(function, *arrays, symbolic=symbolic)
    runtime.prepare(freeze=True)
    expected = nnrt.Runtime(trace_function(function, *arrays)).execute(arrays)
    for _ in range(2):
        assert_outputs_close(runtime.execute(arrays), expected)


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("threshold_factor", [1, 1e-9], ids=["default", "large"])
@pytest.mark.parametrize("name", CASES)
def test_operator_matches_cpu(name, threshold_factor, symbolic):
    function, arrays = CASES[name]
    with scale_thresholds(threshold_factor):
        compare_with_cpu(function, *arrays, symbolic=symbolic)


@pytest.mark.parametrize("size", [1, 12, 257])
def test_fourier_transform_matches_cpu(size):
    compare_with_cpu(lambda x: abs(ops.fft.rfft(x)), draw_array("float32", 3, size))


@pytest.mark.parametrize("rows", [1, 7, 33, 700])
@pytest.mark.parametrize(("depth", "columns"), [(4, 3000), (1030, 517), (4096, 1)])
def test_product_has_float32_accuracy(rows, depth, columns):
    x, weights = draw_array("float32", rows, depth), draw_array("float32", depth, columns)
    (result,) = create_gpu_runtime(lambda x: x @ weights, x).execute(x)
    assert np.abs(result - x.astype("f8") @ weights).max() < 1e-5 * depth**0.5  # TF32 gives 1e-3.


def test_large_tensors_match_cpu():
    def compute(x):
        return ops.tanh(x * 2 + x[0]), ops.sum(x), ops.argmax(x), ops.softmax(x), ops.mean(x, 0), x.T

    compare_with_cpu(compute, draw_array("float32", 1501, 1303))
