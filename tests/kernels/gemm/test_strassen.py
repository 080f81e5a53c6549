"""Checks the accuracy, guards and determinism of Strassen's method. A fixture enables it for small sizes on any CPU."""

import copy

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cpu.matmul import strassen, winograd_inner_product
from nnrt.kernels import LANES
from nnrt.target.thresholds import override_thresholds, thresholds
from tests.kernels.conv.helpers import apply_conv
from tests.kernels.gemm.test_memory_bounds import copy_with_guard_pages
from tests.reference import run_model
from tests.support import (
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)

ROW_COUNT, DEPTH, COLUMN_COUNT = 50, 800, 259
RNG = np.random.default_rng(0)
INPUTS = {
    "normal": generate_normal(ROW_COUNT, DEPTH),
    "positive": np.maximum(generate_normal(ROW_COUNT, DEPTH), 0),
    "large mean": generate_normal(ROW_COUNT, DEPTH) + 100,
    "outlier features": generate_normal(ROW_COUNT, DEPTH) * np.where(RNG.random(DEPTH) < 0.01, 1000, 1),
    "rows of any magnitude": generate_normal(ROW_COUNT, DEPTH) * np.logspace(-22, 22, ROW_COUNT)[:, None],
    "alternating magnitudes": generate_normal(ROW_COUNT, DEPTH) * np.resize([1, 100], (ROW_COUNT, 1)),
    "large first features": generate_normal(ROW_COUNT, DEPTH) * np.where(np.arange(DEPTH) < 20, 1e4, 1),
    "large adjacent features": generate_normal(ROW_COUNT, DEPTH) + 1000 * (np.arange(DEPTH) // 2 == 3),
    "one-hot": np.eye(ROW_COUNT, DEPTH),
}
WEIGHTS = {
    "normal": generate_normal(DEPTH, COLUMN_COUNT),
    "columns of any magnitude": generate_normal(DEPTH, COLUMN_COUNT) * np.exp(5 * generate_normal(COLUMN_COUNT)),
    "small first rows": generate_normal(DEPTH, COLUMN_COUNT) * np.where(np.arange(DEPTH) < 20, 1e-4, 1)[:, None],
    "positive": np.abs(generate_normal(DEPTH, COLUMN_COUNT)),
    "zero rows": generate_normal(DEPTH, COLUMN_COUNT) * (np.arange(DEPTH)[:, None] >= 20),
}


@pytest.fixture(autouse=True, params=[True, False], ids=["inner product", "direct"])
def _enable_strassen(request, monkeypatch):
    monkeypatch.setattr(strassen, "IS_TUNED_FOR_TARGET", True)
    monkeypatch.setattr(strassen, "USES_INNER_PRODUCT", request.param)
    monkeypatch.setattr(winograd_inner_product, "HAS_SPARE_ADDERS", False)
    small_thresholds = copy.replace(thresholds, min_strassen_rows=5, min_strassen_axis_size=16)
    with override_thresholds(small_thresholds, parallel_nanoseconds=1):
        yield


def create_matmul_runtime(weights, row_count=ROW_COUNT, threads=1):
    weights = weights.astype(np.float32)
    return nnrt.Runtime(
        trace_function(lambda x: x @ weights, generate_normal(row_count, len(weights))), threads=threads
    )


def multiply_directly(x, weights):
    with skip_passes("gemm_strassen"):
        runtime = create_matmul_runtime(weights, len(x))
    assert "gemm_strassen" not in list_kernels(runtime)
    return runtime.execute([x])[0]


@pytest.mark.parametrize("weights", WEIGHTS)
def test_rounding_error_is_small_in_every_row_and_column(weights):
    weights = WEIGHTS[weights].astype(np.float32)
    runtime = create_matmul_runtime(weights)
    assert list_kernels(runtime) == ["gemm_strassen"]
    column_magnitudes = np.abs(weights).mean(0, np.float64)
    for name, values in INPUTS.items():
        x = values.astype(np.float32)
        expected = x.astype(np.float64) @ weights / column_magnitudes
        error = runtime.execute([x])[0] / column_magnitudes - expected
        assert (np.linalg.norm(error, axis=1) <= 4e-6 * np.linalg.norm(expected, axis=1)).all(), name


def test_ordinary_inputs_pass_the_guard_with_under_twice_the_direct_error():
    x, weights = INPUTS["normal"], WEIGHTS["normal"]
    result, direct_result = create_matmul_runtime(weights).execute([x])[0], multiply_directly(x, weights)
    expected = x.astype(np.float64) @ weights
    assert (result != direct_result)[:48].mean(1).min() > 0.5
    assert np.linalg.norm(result - expected) < 2 * np.linalg.norm(direct_result - expected)


@pytest.mark.parametrize("seed", range(12))
def test_epilogue_matches_reference_for_random_sizes(seed):
    generator = np.random.default_rng(seed)
    row_count, depth_units, column_count = generator.integers((10, 4, 256), (500, 160, 300)).tolist()
    depth, bias = 8 * depth_units, generate_normal(column_count)
    weights = generate_normal(depth, column_count) / depth**0.5
    activation = [ops.relu, ops.tanh, lambda y: ops.where(y < 0, y * bias, y)][seed % 3]
    x = generate_normal(row_count, depth)
    x[generator.integers(row_count, size=seed % 4)] = 0  # These rows use the direct product.
    runtime = check_function(
        lambda x, residual: activation(x @ weights + bias + residual),
        copy_with_guard_pages(x, at_end=True),
        copy_with_guard_pages(generate_normal(row_count, column_count), at_end=True),
        threads=1 + seed % 2,
    )
    assert "gemm_strassen" in list_kernels(runtime)


def test_one_symbolic_plan_serves_every_row_count():
    weights = WEIGHTS["normal"]
    runtime = nnrt.Runtime(nnrt.trace(lambda x: x @ weights, nnrt.TensorSpec(shape=("rows", DEPTH))))
    runtime.prepare(freeze=True)
    assert list_kernels(runtime) == ["gemm_strassen"]
    for row_count in (1, 2, 9, 10, 11, 15, 16, 19, 200):
        x = generate_normal(row_count, DEPTH)
        assert_outputs_close(runtime.execute([x]), [x @ weights])


@pytest.mark.parametrize("threads", [1, 2])
def test_symbolic_plan_of_unpadded_convolution_and_product_uses_the_kernel(threads):
    filters, weights = generate_normal(5, 32, 256) / 13, (generate_normal(256, 256) / 16).astype("f2").astype("f4")
    model = nnrt.trace(
        lambda x: ops.tanh(ops.conv(x, filters, strides=2)) @ weights, nnrt.TensorSpec(shape=("batch", "length", 32))
    )
    runtime = nnrt.Runtime(model, threads=threads)
    runtime.prepare(freeze=True)
    assert list_kernels(runtime) == ["gemm_strassen"] * 2
    for shape in [(1, 8), (1, 77), (3, 8), (3, 77), (0, 20), (2, 3)]:
        x = generate_normal(*shape, 32)
        assert_outputs_close(runtime.execute([x]), run_model(model, [x]))


@pytest.mark.parametrize("outlier", [30, 300, 1e4, 1e12, 1e20, 3e38, np.inf, np.nan])
def test_outlier_does_not_change_other_rows(outlier):
    x, weights, outlier_rows = INPUTS["normal"].copy(), WEIGHTS["normal"], [1, 26, 27, 49]
    expected = np.delete(x.astype(np.float64) @ weights, outlier_rows, 0)
    x[outlier_rows, [5, 799, 300, 0]] = outlier
    (result,) = create_matmul_runtime(weights).execute([x])
    np.testing.assert_allclose(np.delete(result, outlier_rows, 0), expected, rtol=0, atol=2e-5 * expected.std())
    assert_outputs_close([result[outlier_rows]], [multiply_directly(x, weights)[outlier_rows]])


@pytest.mark.parametrize(
    "indices",
    [
        pytest.param([3], id="one"),
        pytest.param(3 + 7 * np.arange(40), id="scattered"),
        pytest.param([4, 5, 196, 197], id="adjacent in both halves"),
        pytest.param([4, 5, 186, 187, 196, 197, 378, 379], id="with products that cancel"),
    ],
)
def test_large_inputs_do_not_change_columns_whose_weights_for_them_are_zero(indices):
    weights, x = WEIGHTS["normal"][:384].copy(), generate_normal(200, 384)
    weights[indices, 32:64] = 0
    expected = x.astype(np.float64) @ weights[:, 32:64]
    runtime = create_matmul_runtime(weights, len(x))
    assert list_kernels(runtime) == ["gemm_strassen"]
    for outlier in (*np.geomspace(3, 100, 12), 1e3, 1e6, 1e12, 1e20):
        x[:, indices] = outlier
        np.testing.assert_allclose(runtime.execute([x])[0][:, 32:64], expected, rtol=0, atol=1e-4 * expected.std())


def test_zero_rows_zero_columns_and_one_hot_columns_are_exact():
    x, weights = INPUTS["normal"].copy(), generate_normal(DEPTH, 1024)
    x[3], weights[:, 7], weights[:, 900] = 0, 0, np.arange(DEPTH) == 7
    runtime = create_matmul_runtime(weights)
    assert list_kernels(runtime) == ["gemm_strassen"]
    (result,) = runtime.execute([x])
    assert not result[3].any() and not result[:, 7].any()
    np.testing.assert_array_equal(result[:, 900], x[:, 7])


def test_dead_filters_do_not_exclude_their_panels():
    x, weights = INPUTS["normal"], WEIGHTS["normal"].copy()
    weights[:, ::16] *= np.resize(np.float32([0, 1e-32, 1e-42]), 17)
    (result,) = create_matmul_runtime(weights).execute([x])
    assert (result != multiply_directly(x, weights)).mean() > 0.5
    assert_outputs_close([result], [x @ weights])
    assert not result[:, ::48].any() and np.abs(result[:, ::16]).max() < 1e-29


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(
            np.tril,
            id="triangular",
            marks=pytest.mark.skipif(LANES > 8, reason="one pair of panels is half of the matrix"),
        ),
        pytest.param(lambda weights: weights * (np.abs(weights) > 0.1), id="pruned"),
        pytest.param(lambda weights: np.eye(256) + 1e-4 * weights, id="nearly diagonal"),
        pytest.param(lambda weights: np.where(np.eye(256), np.inf, weights), id="infinite"),
        pytest.param(lambda weights: weights * 1e-28, id="tiny"),
        pytest.param(np.sign, id="exact sums"),
    ],
)
def test_unsuitable_weights_use_direct_product(transform):
    assert list_kernels(create_matmul_runtime(transform(generate_normal(256, 256)))) == ["gemm_packed"]


@pytest.mark.parametrize("row_count", [13, 57, 405])
def test_result_is_independent_of_thread_count(row_count):
    x = generate_normal(row_count, DEPTH)
    x[row_count // 2, 0] = np.inf
    expected, *results = (
        create_matmul_runtime(WEIGHTS["normal"], row_count, threads).execute([x])[0] for threads in (1, 2, 3, 7)
    )
    for result in results:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("input_shape", "window", "geometry"),
    [
        ((1, 61, 32), (3,), {"strides": (2,)}),
        ((3, 40, 32), (2,), {"strides": (2,)}),
        ((1, 61, 32), (3,), {"strides": (2,), "dilations": (2,), "pads": [(3, 0)]}),
        ((2, 7, 9, 64), (1, 1), {}),
        ((1, 13, 12, 64), (1, 1), {"strides": (2, 2)}),
        ((2, 11, 14, 32), (3, 3), {"strides": (2, 2), "pads": [(1, 1), (0, 2)]}),
        ((1, 20, 13, 32), (2, 3), {"strides": (3, 1), "dilations": (1, 2), "pads": "same"}),
    ],
)
def test_convolution_matches_reference_on_any_thread_count(input_shape, window, geometry):
    x, bias = copy_with_guard_pages(generate_normal(*input_shape), at_end=True), generate_normal(261)
    filters = generate_normal(*window, input_shape[-1], 261) / 8
    runtimes = [
        check_function(lambda x: ops.relu(ops.conv(x, filters, bias, **geometry)), x, threads=threads)
        for threads in (1, 3)
    ]
    assert "gemm_strassen" in list_kernels(runtimes[0])
    np.testing.assert_array_equal(*(runtime.execute([x])[0] for runtime in runtimes))


def test_layers_that_are_fused_only_on_several_threads_give_the_same_result():
    thresholds.min_strassen_axis_size = 64  # The fixture restores it.
    x = generate_normal(1, 20, 20, 64)
    model = trace_function(lambda x: apply_conv(ops.tanh(apply_conv(x, (1, 1), 256)), (1, 1), 64), x)
    runtimes = [nnrt.Runtime(model, threads=threads) for threads in (1, 2)]
    np.testing.assert_array_equal(*(runtime.execute([x])[0] for runtime in runtimes))
    assert ["conv_depth_first" in list_kernels(runtime) for runtime in runtimes] == [False, True]
