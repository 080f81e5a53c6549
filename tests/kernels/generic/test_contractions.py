import numpy as np
import pytest

from nnrt import ops
from tests.kernels.generic.data import generate_sample
from tests.support import check_function


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64", "float64"])
def test_matmul_matches_reference(dtype, symbolic):
    a, b = generate_sample(dtype, 2, 1, 5, 7), generate_sample(dtype, 3, 7, 4)
    check_function(lambda a, b: [a @ b, b.mT @ a.mT, a[..., :0] @ b[:, :0]], a, b, symbolic=symbolic)


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
@pytest.mark.parametrize("seed", range(8))
def test_convolution_and_pooling_match_reference(dtype, seed):
    random = np.random.default_rng(seed)
    rank, groups = 1 + seed % 4, int(random.integers(1, 3))
    window, strides, dilations = (random.integers(1, 4 - (rank > 2), rank).tolist() for _ in range(3))
    geometry = {"strides": strides, "dilations": dilations, "pads": random.integers(0, 3, (rank, 2)).tolist()}
    crops = {**geometry, "pads": random.integers(-2, 3, (rank, 2)).tolist()}
    filters = generate_sample(dtype, *window, 2, 3 * groups)

    def apply_window_operations(x):
        results = [ops.conv(x, filters, groups=groups, **geometry), ops.max_pool(x, window, **geometry)]
        results.append(ops.conv_transpose(x, filters, groups=groups, **crops))
        return results + [ops.average_pool(x, window, **geometry) for _ in range(dtype != "int32")]

    check_function(
        apply_window_operations,
        generate_sample(dtype, 2, *random.integers(7, 9, rank), 2 * groups),
        symbolic=seed > 3,
        threads=2,
    )


@pytest.mark.parametrize("axis", range(3))
def test_resample_matches_reference(axis):
    indices = np.random.default_rng(0).integers(-3, 3, (6, 2))
    check_function(
        lambda *arrays: ops.resample(*arrays, axis),
        generate_sample("float64", 3, 4, 5),
        indices,
        generate_sample("float64", 6, 2),
    )
