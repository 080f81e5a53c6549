"""Checks that Winograd's inner product is as accurate as the direct product. A fixture enables it on any CPU."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cpu.matmul import winograd_inner_product
from tests.support import (
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)

ROW_COUNT, DEPTH, COLUMN_COUNT = 20, 600, 130
RNG = np.random.default_rng(0)
DEPTH_SCALES = np.exp(5 * generate_normal(DEPTH, 1))
INPUTS = {
    "normal": generate_normal(ROW_COUNT, DEPTH),
    "positive": np.maximum(generate_normal(ROW_COUNT, DEPTH), 0),
    "large mean": generate_normal(ROW_COUNT, DEPTH) + 100,
    "outliers": generate_normal(ROW_COUNT, DEPTH) * np.where(RNG.random(DEPTH) < 0.01, 1000, 1),
    "rows of any size": generate_normal(ROW_COUNT, DEPTH) * np.logspace(-22, 22, ROW_COUNT)[:, None],
    "features of any size": generate_normal(ROW_COUNT, DEPTH) / DEPTH_SCALES.T,
    "one-hot": np.eye(ROW_COUNT, DEPTH),
}
WEIGHTS = {
    "normal": generate_normal(DEPTH, COLUMN_COUNT),
    "positive": RNG.random((DEPTH, COLUMN_COUNT)),
    "any size": generate_normal(DEPTH, COLUMN_COUNT) * DEPTH_SCALES * np.exp(3 * generate_normal(COLUMN_COUNT)),
    "dead channels": generate_normal(DEPTH, COLUMN_COUNT)
    * (np.arange(COLUMN_COUNT) % 7 > 0)
    * (np.arange(DEPTH)[:, None] % 5 > 0),
}


@pytest.fixture(autouse=True)
def _enable_inner_product(monkeypatch):
    monkeypatch.setattr(winograd_inner_product, "HAS_SPARE_ADDERS", True)


def create_matmul_runtime(weights, row_count=ROW_COUNT, threads=1):
    weights = weights.astype(np.float32)
    return nnrt.Runtime(
        trace_function(lambda x: x @ weights, generate_normal(row_count, len(weights))), threads=threads
    )


@pytest.mark.parametrize("weights", WEIGHTS)
def test_rounding_error_matches_direct_product(weights):
    weights = WEIGHTS[weights].astype(np.float32)
    runtime = create_matmul_runtime(weights)
    assert list_kernels(runtime) == ["gemm_inner_product"]
    column_magnitudes = np.median(np.abs(weights), 0).astype(np.float64) + 1e-30  # Normalizes the columns.
    for name, values in INPUTS.items():
        x = values.astype(np.float32)
        expected = x.astype(np.float64) @ weights / column_magnitudes
        error = runtime.execute([x])[0] / column_magnitudes - expected
        assert (np.linalg.norm(error, axis=1) <= 2e-6 * np.linalg.norm(expected, axis=1)).all(), name


@pytest.mark.parametrize("seed", range(12))
def test_epilogue_matches_reference_for_random_sizes(seed):
    row_count, depth, column_count = np.random.default_rng(seed).integers((8, 96, 96), (200, 1200, 220)).tolist()
    weights = generate_normal(depth, column_count) / depth**0.5
    runtime = check_function(
        lambda x, residual: ops.tanh(ops.relu(x @ weights + generate_normal(column_count) + residual)),
        generate_normal(row_count, depth),
        generate_normal(row_count, column_count),
    )
    assert "gemm_inner_product" in list_kernels(runtime)


def test_small_model_uses_direct_product_if_only_batch_is_symbolic():
    for shape, uses_inner_product in [
        (("batch", 128), False),
        (("batch", "length", 128), True),
        (("batch", 8, 128), True),
    ]:
        runtime = nnrt.Runtime(nnrt.trace(lambda x: x @ generate_normal(128, 128), nnrt.TensorSpec(shape=shape)))
        runtime.prepare()
        assert (list_kernels(runtime) == ["gemm_inner_product"]) == uses_inner_product
        x = generate_normal(*(size if isinstance(size, int) else 3 for size in shape))
        np.testing.assert_allclose(runtime.execute([x])[0], x @ generate_normal(128, 128), atol=1e-4)


def test_small_integers_and_zero_rows_are_exact():
    x, weights = RNG.integers(-9, 9, (ROW_COUNT, DEPTH)), RNG.integers(-30, 30, (DEPTH, COLUMN_COUNT))
    x[3] = 0
    runtime = create_matmul_runtime(weights + 3000 * (np.arange(COLUMN_COUNT) == 0))
    np.testing.assert_array_equal(runtime.execute([x.astype(np.float32)])[0][:, 1:], (x @ weights)[:, 1:])
    assert list_kernels(runtime) == ["gemm_inner_product"]


def test_one_hot_weight_column_is_exact():
    weights, x = WEIGHTS["normal"].copy(), INPUTS["features of any size"].astype(np.float32)
    weights[:, 100] = np.arange(DEPTH) == 7
    runtime = create_matmul_runtime(weights)
    assert list_kernels(runtime) == ["gemm_inner_product"]
    assert_outputs_close(runtime.execute([x]), [x @ weights])
    np.testing.assert_array_equal(runtime.execute([x])[0][:, 100], x[:, 7])


def test_non_finite_inputs_affect_only_their_rows():
    x = generate_normal(ROW_COUNT, DEPTH)
    x[1, 5], x[7, 599], x[8, 300] = np.inf, -np.inf, np.nan
    with skip_passes("gemm_inner_product"):
        direct_runtime = create_matmul_runtime(WEIGHTS["normal"])
    assert list_kernels(direct_runtime) == ["gemm_packed"]
    assert_outputs_close(create_matmul_runtime(WEIGHTS["normal"]).execute([x]), direct_runtime.execute([x]))


@pytest.mark.parametrize(
    "mask",
    [np.eye(200), np.tri(200), RNG.random((200, 200)) < 0.7, np.where(np.eye(200), np.inf, 1), np.eye(200) + 1e-5],
)
def test_ill_scaled_weights_use_direct_product(mask):
    assert list_kernels(create_matmul_runtime(generate_normal(200, 200) * mask)) == ["gemm_packed"]


@pytest.mark.parametrize("row_count", [9, 50, 400])
def test_inner_product_is_independent_of_thread_count(row_count):
    x = generate_normal(row_count, DEPTH)
    x[2, 0] = np.inf
    results = [create_matmul_runtime(WEIGHTS["normal"], row_count, threads).execute([x])[0] for threads in (1, 2, 3)]
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_gemv_and_gemm_share_packed_weights():
    weights = WEIGHTS["normal"]
    runtime = check_function(
        lambda x, y: [x @ weights, y @ weights], generate_normal(ROW_COUNT, DEPTH), generate_normal(1, DEPTH)
    )
    assert list_kernels(runtime) == ["gemm_inner_product"] * 2


def test_large_model_uses_inner_product_for_one_row():
    weights = generate_normal(1100, 1000)
    assert list_kernels(check_function(lambda x: x @ weights, generate_normal(1, 1100))) == ["gemm_inner_product"]
    assert list_kernels(create_matmul_runtime(WEIGHTS["normal"], row_count=1)) == ["gemv_packed"]


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e12, 1e20])
@pytest.mark.parametrize("outlier_count", [1, 40])
def test_large_inputs_do_not_change_a_column_whose_weights_for_them_are_zero(outlier, outlier_count):
    weights, x, indices = WEIGHTS["normal"].copy(), generate_normal(ROW_COUNT, DEPTH), 3 + 7 * np.arange(outlier_count)
    weights[indices, 50] = 0
    expected = x.astype(np.float64) @ weights[:, 50]
    x[np.ix_([0, 2, *range(9, 17)], indices)] = outlier
    runtime = create_matmul_runtime(weights)
    assert list_kernels(runtime) == ["gemm_inner_product"]
    np.testing.assert_allclose(runtime.execute([x])[0][:, 50], expected, rtol=0, atol=1e-4 * expected.std())
