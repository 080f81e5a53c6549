"""Every kernel, on random views whose sizes may be data."""

import numpy as np
import pytest

from nnrt import ops
from nnrt.ir.scalars import to_dim
from tests.kernels.generic.data import generate_sample
from tests.support import check_function

GENERIC_FUNCTIONS = [
    ops.sum,
    ops.max,
    ops.argmin,
    ops.cumulative_sum,
    ops.sort,
    lambda x, axis: ops.sum(x * ops.flip(x), axis),
    lambda x, axis: ops.take(x, ops.argmax(x, axis), axis),
    lambda x, axis: ops.where(x > 1, x, ops.min(x, axis, keepdims=True)),
    lambda x, _: ops.stack([x, ops.flip(x)], -1),
    lambda x, _: ops.flatnonzero(x > 2),
    lambda x, _: x.astype("float64"),
]
FLOAT_FUNCTIONS = [
    ops.mean,
    ops.softmax,
    ops.log_softmax,
    lambda x, axis: ops.layer_norm(x + ops.flip(x) / 2, axis=axis, epsilon=0.1),
    lambda x, axis: ops.atan2(x, ops.flip(x, axis)),
    lambda x, axis: ops.dft(x, axis=axis)[0],
]


@pytest.mark.parametrize("seed", range(24))
def test_random_views_match_reference(seed):
    random = np.random.default_rng(seed)
    dtype = random.choice(["float32", "float32", "float32", "float64", "int32", "uint8"])
    shape = random.choice([1, 2, 3, 5, 16, 19, 40], random.integers(1, 4))
    steps = tuple(slice(None, None, int(step)) for step in random.choice([1, 1, 1, -1, 2], len(shape)))
    order, sliced_axis = random.permutation(len(shape)).tolist(), int(random.integers(len(shape)))
    functions = GENERIC_FUNCTIONS + FLOAT_FUNCTIONS * dtype.startswith("float")
    axes = random.integers(len(shape), size=len(functions)).tolist()

    def apply_all(x, count):
        x = ops.slice_axis(x, sliced_axis, 0, to_dim(count)) if seed % 3 == 1 else x
        x = ops.permute_dims(x[steps], order)
        return [function(x, axis) for function, axis in zip(functions, axes, strict=True)]

    count = random.integers(1, shape[sliced_axis] + 1)
    check_function(
        apply_all, generate_sample(dtype, *shape), count, symbolic=seed % 3 == 2, threads=1 + seed % 2, tolerance=1e-4
    )
