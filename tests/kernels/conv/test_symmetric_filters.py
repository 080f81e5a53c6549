"""Banks of symmetric and antisymmetric filters, whose windows are folded, against the reference convolution."""

import numpy as np
import pytest

from nnrt import ops
from tests.support import check_function, generate_normal, list_kernels


def generate_filters(tap_count, symmetric_count, antisymmetric_count, is_periodic):
    """With `is_periodic` the first tap has no partner, as in a Fourier basis."""
    signs = np.repeat(np.float32([1, -1]), [symmetric_count, antisymmetric_count])
    filters = generate_normal(tap_count, len(signs)) / 10
    filters[int(is_periodic) :] += signs * filters[int(is_periodic) :][::-1]
    return filters[:, None]


@pytest.mark.parametrize("tap_count, is_periodic", [(64, False), (64, True), (75, False), (75, True)])
@pytest.mark.parametrize("counts, symbolic", [((33, 31), False), ((40, 0), True), ((0, 45), False)])
def test_folded_windows_match_reference(tap_count, is_periodic, counts, symbolic):
    filters, bias = generate_filters(tap_count, *counts, is_periodic), generate_normal(sum(counts))
    x = generate_normal(2, 200, 1)
    runtime = check_function(lambda x: ops.conv(x, filters, bias, strides=17, pads=[(5, 9)]), x, symbolic=symbolic)
    assert "fold_windows" in list_kernels(runtime)


def test_two_dimensional_convolution_of_one_row_is_folded():
    filters = generate_filters(64, 20, 20, True)[None]
    runtime = check_function(lambda x: ops.conv(x, filters, strides=(1, 32)), generate_normal(1, 1, 300, 1))
    assert "fold_windows" in list_kernels(runtime)


def test_nearly_symmetric_filters_are_not_folded():
    filters = generate_filters(64, 20, 20, False)
    filters[3, 0, 30] = np.nextafter(filters[3, 0, 30], np.float32(1))
    runtime = check_function(lambda x: ops.conv(x, filters, strides=32), generate_normal(1, 300, 1))
    assert "fold_windows" not in list_kernels(runtime)
