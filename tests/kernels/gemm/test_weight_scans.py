"""The plan-time loops over weights against NumPy, for several layouts, with and without other threads."""

import contextlib

import numpy as np
import pytest
from nnrt.kernels.gemm.strassen_analysis import measure_weights
from nnrt.kernels.gemm.weight_packing import sum_squares, transform_panels
from nnrt.kernels.gemm.weight_scans import are_all_finite, find_columns_without_bits

from nnrt.devices.cpu.matmul.packing import scale_last_axis, widen_to_float32
from nnrt.executor.plan_threads import get_plan_threads, use_plan_threads
from nnrt.kernels import LANES

SHAPES = [(1, 1, 1), (3, 5, 7), (9, 130, 200), (2, 3, 1100)]
AXIS_ORDERS = [(0, 1, 2), (2, 1, 0), (2, 0, 1), (0, 2, 1)]


def create_weights(shape, axis_order=(0, 1, 2)):
    """Return random weights whose axes are stored in `axis_order`."""
    values = np.random.default_rng(0).standard_normal([shape[axis] for axis in axis_order], np.float32)
    return values.transpose(np.argsort(axis_order))


@pytest.fixture(params=[0, 1, 3])
def context_address(request):
    with use_plan_threads(request.param) if request.param else contextlib.nullcontext():
        yield get_plan_threads().address


@pytest.mark.parametrize("axis_order", AXIS_ORDERS)
@pytest.mark.parametrize("shape", [*SHAPES, (1, 0, 4), (1, 4, 0)])
def test_sums_of_squares(shape, axis_order, context_address):
    weights = create_weights(shape, axis_order)
    row_sums, column_sums = sum_squares(weights, context_address)
    squares = weights.astype(np.float64) ** 2
    np.testing.assert_allclose(row_sums, squares.sum((0, 2)), rtol=1e-5)
    np.testing.assert_allclose(column_sums, squares.sum(1), rtol=1e-5)


def test_statistics_do_not_depend_on_the_thread_count():
    weights = create_weights((1, 768, 768))

    def compute_statistics():
        address = get_plan_threads().address
        return *sum_squares(weights, address), *measure_weights(weights.ctypes.data, 768, 768, 384, address)

    expected = compute_statistics()
    with use_plan_threads(3):
        np.testing.assert_equal(compute_statistics(), expected)


@pytest.mark.parametrize("axis_order", AXIS_ORDERS[:2])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("panel_vector_count", [2, 1000])
def test_transformed_panels(shape, axis_order, panel_vector_count, context_address):
    weights, width = create_weights(shape, axis_order), panel_vector_count * LANES
    matrix = np.random.default_rng(1).integers(-2, 3, (5, shape[0])) / 4  # So that the float64 sums are exact.
    product = np.pad(np.tensordot(matrix, weights, 1), ((0, 0), (0, 0), (0, -shape[2] % LANES))).astype(np.float32)
    packed = np.full(product.size, np.nan, np.float32)
    transform_panels(weights, np.arange(shape[0] * shape[1]), matrix, width, packed, context_address)
    panels = np.split(product, range(width, product.shape[2], width), 2)
    np.testing.assert_array_equal(packed, np.concatenate(panels, axis=None))


@pytest.mark.usefixtures("context_address")
@pytest.mark.parametrize("axis_order", AXIS_ORDERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_scaling_and_widening(shape, axis_order):
    weights, scales = create_weights(shape, axis_order), np.linspace(3, 7, shape[2], dtype=np.float32)
    np.testing.assert_array_equal(scale_last_axis(weights, scales, divides=False), weights * scales)
    np.testing.assert_array_equal(scale_last_axis(weights[::-2], scales, divides=True), weights[::-2] / scales)
    np.testing.assert_array_equal(widen_to_float32(weights.astype(np.float16)), weights.astype(np.float16))
    weights[-1, -1, -1] = 3e38
    assert scale_last_axis(weights, scales, divides=False) is None


@pytest.mark.parametrize("index", [0, 150_000, -1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, np.finfo(np.float32).min])
def test_finite_check(index, value, context_address):
    values = np.ones(300_003, np.float32)
    values[index] = value
    assert are_all_finite(values, context_address) == np.isfinite(value)


def test_columns_without_bits():
    matrix = np.array([[1, 4, 4, 0], [0, 8, 2, 0]], np.uint32)
    assert find_columns_without_bits(matrix, 3) == [1, 3]
    assert find_columns_without_bits(matrix.T, 9) == []
