import itertools

import numpy as np
import pytest

from nnrt import ops
from tests.support import check_function

DTYPES = ["uint8", "int16", "float32", "int64"]
SIZES = [1, 2, 3, 4, 5, 8, 13, 16, 33, 70]


def generate_integers(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 1 << 24, shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_transpose_matches_reference_at_every_size(dtype):
    shapes = list(itertools.product(SIZES, SIZES))
    check_function(
        lambda x: [x[: a * b].reshape((a, b)).T for a, b in shapes], generate_integers(dtype, 70 * 70), tolerance=0
    )


def test_contiguous_copy_matches_reference_at_every_length():
    check_function(
        lambda x: [y for n in (*range(1, 70), 130, 2100) for y in (x[0, :n], x[:, :n])],
        generate_integers("uint8", 3, 2200),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(12))
def test_random_views_match_reference(dtype, seed):
    random = np.random.default_rng(seed)
    shape = random.choice(SIZES[:-1], 1 + seed % 4)
    orders = [random.permutation(len(shape)).tolist() for _ in range(4)]
    steps = [
        tuple(slice(None, None, int(step)) for step in random.choice([1, 1, -1, 2, 3, 4], len(shape))) for _ in orders
    ]

    def make_views(x):
        moved = [ops.permute_dims(x[step], order) for step, order in zip(steps, orders, strict=True)]
        broadcast = ops.broadcast_to(x[..., None], (2, *x.shape, 19))
        return [*moved, broadcast, ops.stack([x, x], -1), ops.pad(moved[0], [(1, 2)] * x.ndim)]

    check_function(make_views, generate_integers(dtype, *shape), symbolic=seed % 3 == 0, tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_copies_match_reference_on_two_threads(dtype):
    def make_views(x):
        planar = ops.permute_dims(x, (2, 0, 1))
        return [x, planar, x.reshape((3, -1)).T, x.reshape((611, -1)).T, x[:, 5:], x[::-1]]

    check_function(make_views, generate_integers(dtype, 611, 450, 3), threads=2, tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [5, 58, 300])
def test_repeat_and_channel_shuffle_match_reference(dtype, size):
    def make_views(x):
        return [y for n in (2, 3, 4, 8) for y in (ops.repeat(x[0], n, axis=1), ops.permute_dims(x[:, :n], (0, 2, 1)))]

    check_function(make_views, generate_integers(dtype, 3, 8, size), tolerance=0)


def test_two_byte_columns_are_copied_into_rows_of_three():
    x = np.arange(1, 41, dtype=np.int8).reshape(40, 1)
    check_function(lambda x: ops.concat([ops.broadcast_to(x, (40, 2)), x], 1), x)
