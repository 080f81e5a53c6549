"""The quantized product of one row or a few: its exact sums, at the limits of its int16 accumulators too."""

import numpy as np
import pytest
from nnrt.kernels.quantized.microkernel import USES_INT16_DOT

from tests.kernels.quantized.support import (
    check_exact_sums,
    check_quantized,
    generate_quantized,
    make_layer,
    parametrize_dtypes,
)

parametrize_row_counts = pytest.mark.parametrize("row_count", [1, 2, 3] if USES_INT16_DOT else [1])


@parametrize_row_counts
@pytest.mark.parametrize("depth, column_count", [(2, 3), (31, 12), (32, 24), (69, 32), (300, 75)])
@pytest.mark.parametrize("dtype, is_dynamic", [("int8", False), ("uint8", True)])
def test_sums_are_exact(row_count, depth, column_count, dtype, is_dynamic):
    x, weights = generate_quantized(row_count, depth, dtype=dtype), generate_quantized(depth, column_count, seed=1)
    assert "qgemv" in check_exact_sums(x, 7, weights, is_dynamic=is_dynamic)


@pytest.mark.parametrize("weight", [-128, 127])
def test_extreme_products_do_not_overflow_int16(weight):
    assert "qgemv" in check_exact_sums(np.full((1, 100), 255, np.uint8), 0, np.full((100, 40), weight, np.int8))


@parametrize_dtypes
@parametrize_row_counts
@pytest.mark.parametrize("groups, depth, padding", [(1, 5, 0), (3, 6, 0), (2, 40, 1)])
def test_convolution_gathers_its_window(dtype, row_count, groups, depth, padding):
    geometry = {"groups": groups, "strides": 2, "dilations": 2, "pads": [(padding, 0)]}
    function = make_layer((3, depth, 21 * groups), dtype, 128 * (dtype == "uint8"), row_count == 2, **geometry)
    x = generate_quantized(1, 2 * row_count + 3 - padding, depth * groups, dtype=dtype)
    check_quantized(function, x, kernel="qgemv")
