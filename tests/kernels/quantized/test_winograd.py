"""Winograd's method on 8-bit convolutions gives the exact sums."""

import numpy as np
import pytest
from nnrt.kernels.quantized.microkernel import USES_INT16_DOT

from nnrt import ops
from tests.kernels.quantized.support import (
    check_exact_sums,
    check_quantized,
    generate_quantized,
    make_layer,
    parametrize_dtypes,
)
from tests.support import check_function, generate_normal, list_kernels

KERNEL = "qconv_winograd" if USES_INT16_DOT else "qgemm"
SAME_PADDING = {"groups": 1, "pads": [[1, 1], [1, 1]]}


@parametrize_dtypes
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("shape", "filters", "pads"),
    [
        ((1, 12, 12, 16), 64, [[1, 1], [1, 1]]),
        ((2, 13, 31, 20), 57, [[0, 0], [0, 0]]),
        ((1, 14, 13, 132), 184, [[2, 0], [1, 2]]),
        ((5, 4, 28, 64), 64, [[1, 1], [1, 1]]),
    ],
)
def test_sums_are_exact(shape, filters, pads, is_dynamic, dtype):
    x, weights = (generate_quantized(*sizes, dtype=dtype) for sizes in (shape, (3, 3, shape[-1], filters)))
    zero_points = np.iinfo(dtype).min + 100 + np.arange(filters) % 57
    threads = 1 + 2 * is_dynamic
    assert KERNEL in check_exact_sums(
        x, 77, weights, zero_points, is_dynamic=is_dynamic, threads=threads, groups=1, pads=pads
    )


@pytest.mark.parametrize("zero_point", [0, 255])
def test_transforms_of_extreme_values_fit_int16(zero_point):
    signs = np.array([[1, 0, -1, 0, 1, 0], [0, -1, -1, 1, 1, 0], [0, 1, -1, -1, 1, 0], [0, 1, 0, -1, 0, 1]])
    x = np.tile(255 * (np.einsum("ay,bx->yxab", signs, signs) > 0).reshape(1, 6, 6, 16), (1, 3, 3, 1))
    weights = np.full((3, 3, 16, 64), 255 - zero_point, "uint8")
    assert KERNEL in check_exact_sums(x.astype("uint8"), 0, weights, zero_point, groups=1, pads=[[0, 0], [0, 0]])


@pytest.mark.parametrize(("channels", "kernel"), [(112, KERNEL), (116, "qgemm")])
@pytest.mark.parametrize("weight", [-128, 127])
def test_sums_that_could_exceed_26_bits_use_the_direct_kernel(weight, channels, kernel):
    x, weights = np.full((1, 12, 12, channels), 255, "uint8"), np.full((3, 3, channels, 64), weight, "int8")
    assert kernel in check_exact_sums(x, 0, weights, **SAME_PADDING)


@parametrize_dtypes
@pytest.mark.parametrize("symbolic", [False, True])
def test_requantized_output_matches_reference(symbolic, dtype):
    layer = make_layer((3, 3, 24, 120), dtype, is_clipped=True, pads="same")
    check_quantized(layer, generate_quantized(2, 15, 20, 24, dtype=dtype), kernel=KERNEL, symbolic=symbolic)


def test_float_output_applies_its_epilogue():
    weights, bias = generate_quantized(3, 3, 16, 64), generate_normal(64)

    def apply_layer(x, residual):
        y = ops.conv(ops.dequantize(x, 0.01, 3), ops.dequantize(weights, 0.002), pads="same") + bias
        return ops.tanh(y + residual)

    runtime = check_function(apply_layer, generate_quantized(2, 11, 30, 16), generate_normal(2, 11, 30, 64))
    assert list_kernels(runtime) == ["qpad", KERNEL]
