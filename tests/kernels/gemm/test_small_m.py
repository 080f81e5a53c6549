"""The GEMM of a few rows with weights that exceed the caches, against NumPy."""

import copy

import ml_dtypes
import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.target.thresholds import override_thresholds, thresholds
from tests.kernels.gemm.test_memory_bounds import copy_with_guard_pages
from tests.support import assert_outputs_close, check_function, generate_normal, list_kernels, skip_passes


@pytest.mark.parametrize("depth, column_count", [(32, 512), (75, 579), (130, 1000)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_row_count_matches_numpy_on_any_thread_count(dtype, depth, column_count):
    weights = generate_normal(depth, column_count).astype(dtype).astype("f4") / 8
    bias = generate_normal(column_count)
    model = nnrt.trace(
        lambda x, residual: ops.tanh(x @ weights + bias + residual),
        nnrt.TensorSpec("x", "f4", ("rows", depth)),
        nnrt.TensorSpec("residual", "f4", ("rows", column_count)),
    )
    uncached = copy.replace(thresholds, uncached_model_bytes=1)
    with override_thresholds(uncached, parallel_nanoseconds=1), skip_passes("gemm_inner_product"):
        runtimes = [nnrt.Runtime(model, threads=threads) for threads in (1, 3)]
        for runtime in runtimes:
            runtime.prepare(freeze=True)
        for row_count in range(1, 27):
            x = copy_with_guard_pages(generate_normal(row_count, depth), at_end=True)
            residual = generate_normal(row_count, column_count)
            (single_threaded,), (multithreaded,) = (runtime.execute([x, residual]) for runtime in runtimes)
            assert_outputs_close([single_threaded], [np.tanh(x.astype("f8") @ weights + bias + residual).astype("f4")])
            np.testing.assert_array_equal(single_threaded, multithreaded)
        assert list_kernels(runtimes[0]) == ["gemm_packed"]


def test_loop_with_cached_weights_keeps_its_kernel():
    outer, inner = generate_normal(2048, 512) / 50, generate_normal(512, 512) / 30

    def run_recurrence(x):
        return nnrt.fori_loop(0, 20, lambda _, state: ops.tanh(state @ inner), x @ outer)

    uncached = copy.replace(thresholds, uncached_model_bytes=outer.nbytes)
    with override_thresholds(uncached), skip_passes("gemm_inner_product"):
        kernels = list_kernels(check_function(run_recurrence, generate_normal(1, 2048)))
    assert [kernel for kernel in kernels if kernel.startswith("gem")] == ["gemm_packed", "gemv_packed"]


@pytest.mark.parametrize("depth", [7, 32, 75])
def test_row_with_prefetched_weights_matches_numpy_in_both_panel_orders(depth):
    x, weights = generate_normal(1, depth), generate_normal(depth, 70)
    with override_thresholds(copy.replace(thresholds, l2_weight_bytes=1)):
        runtime = check_function(lambda x: x @ weights, x)
    for _ in range(2):
        assert_outputs_close(runtime.execute([x]), [x @ weights])


@pytest.mark.parametrize("column_count", [32, 75, 128])
@pytest.mark.parametrize("groups", [None, 1, 2])
def test_two_rows_equal_the_same_rows_of_three(column_count, groups):
    weights, bias = generate_normal(3, 20, column_count * (groups or 1)), generate_normal(column_count * (groups or 1))

    def apply_layer(x):
        y = ops.conv(x, weights, groups=groups, strides=3) if groups else x.reshape(1, -1, 60) @ weights.reshape(60, -1)
        return ops.leaky_relu(y + bias)

    x = generate_normal(1, 9, 20 * (groups or 1))
    two_rows, three_rows = (check_function(apply_layer, part).execute([part])[0] for part in (x[:, :6], x))
    np.testing.assert_array_equal(two_rows, three_rows[:, :2])
