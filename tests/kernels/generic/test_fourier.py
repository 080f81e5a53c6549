import numpy as np
import pytest

from nnrt import ops
from tests.support import check_function, generate_normal


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 2, 7, 16, 48, 67, 100, 256, 400, 512, 592, 1000, 1232, 4096])
def test_dft_matches_reference_at_any_length(size, dtype):
    parts = [generate_normal(3, size, seed=seed, dtype=dtype) for seed in range(2)]
    check_function(lambda a, b: [*ops.dft(a, b), *ops.dft(a)], *parts, tolerance=2e-6 if dtype == "float32" else 1e-13)


@pytest.mark.parametrize("size", [2, 17, 33, 512])
def test_dft_supports_symbolic_length(size):
    check_function(ops.dft, generate_normal(3, size), symbolic=True)


def test_dft_supports_outer_axis():
    check_function(lambda x: ops.dft(x, axis=0, inverse=True), generate_normal(256, 300), threads=2)


def test_dft_supports_data_dependent_length():
    check_function(lambda x, count: ops.dft(ops.window(x, (0,), (count,))), generate_normal(40), np.int64(21))
