"""The work of a loop that builds a list is linear in its trip count, for each form that exporters emit."""

import random

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.graph import dims
from nnrt.ir.builder import emit
from nnrt.ir.scalars import to_dim
from tests.reference import run_model
from tests.support import assert_outputs_close, check_function, generate_normal, list_kernels


def make_row_loop(step, initial):
    return lambda xs: nnrt.fori_loop(0, xs.shape[0], lambda t, carry: step(carry, xs[t], t), initial(xs))


def get_first_row(xs):
    return xs[:1]


def get_first_column(xs):
    return xs[0][:, None]


def append_column(out, row, _):
    return ops.concat([out, (row + out[:, -1])[:, None]], 1)


def append_to_cache(cache, row, _):
    starts, length = ops.asarray([0, -1]) + cache.shape[2], cache.shape[2] + 1
    return emit("update_cache", cache, row.reshape(2, 2, 1, 16) + cache[:, :, -1:] / 2, starts, axis=2, length=length)


def write_if_positive(carry, row, _):
    """Write a list item as TensorFlow does. A negative `count` would make the list grow."""
    out, count = carry
    index, size = to_dim(count), out.shape[0]

    def write_row():
        head = ops.slice_axis(out, 0, 0, dims.select(index < 0, size, index))
        return ops.concat([head, row[None], ops.slice_axis(out, 0, index + 1, size - index - 1)]), count + 1

    return nnrt.cond(row.sum() > 0, write_row, lambda: carry)


def write_by_mask(out, row, t):
    mask, value = (ops.update_slice(ops.zeros_like(out), x[None], (t, 0, 0)) for x in (ops.ones_like(row), row))
    return (1 - mask) * out + value


def erase_and_insert(out, row, t):
    index, size = to_dim(t), out.shape[0]
    rest = ops.concat([ops.slice_axis(out, 0, 0, index), ops.slice_axis(out, 0, index + 1, size - index - 1)])
    return ops.concat([ops.slice_axis(rest, 0, 0, index), -row[None], ops.slice_axis(rest, 0, index, size - index - 1)])


LOOPS = {
    "inner axis": make_row_loop(append_column, get_first_column),
    "in a branch": make_row_loop(
        lambda out, row, t: nnrt.cond(row.sum() > 0, lambda: append_column(out, row, t), lambda: out), get_first_column
    ),
    "in an inner loop": make_row_loop(
        lambda out, row, _: nnrt.fori_loop(0, 2, lambda k, out: append_column(out, row, k), out), get_first_column
    ),
    "at the front": make_row_loop(lambda out, row, _: ops.concat([row[None], out[:1] * 0.5, out]), get_first_row),
    "at the front of an inner axis": make_row_loop(
        lambda out, row, _: ops.concat([row[:, None], out], 1), get_first_column
    ),
    "a key-value cache": make_row_loop(append_to_cache, lambda xs: xs[0].reshape(2, 2, 1, 16)),
    "a queue": lambda xs: nnrt.while_loop(
        lambda c: c[0].shape[0] > 2, lambda c: (c[0][1:], c[1] * 0.5 + c[0][0]), (xs, xs[0])
    ),
    "a counted write": make_row_loop(write_if_positive, lambda xs: (ops.zeros_like(xs), np.int32(0))),
    "a counted write in an uncounted loop": lambda xs: nnrt.while_loop(
        lambda c: c[0].astype("float32") < xs.shape[0],
        lambda c: (c[0] + 1, write_if_positive(c[1], xs[c[0]], c[0])),
        (0, (ops.zeros_like(xs), np.int32(0))),
    )[1],
    "a masked write": make_row_loop(write_by_mask, ops.zeros_like),
    "a selected row": make_row_loop(
        lambda out, row, t: ops.where((ops.arange(out.shape[0]) == 2 * t - 3)[:, None, None], row, out), ops.exp
    ),
    "erase and insert": make_row_loop(erase_and_insert, ops.exp),
}


def measure_work(runtime, xs):
    return sum(row.gflops * row.seconds * 1e9 for row in runtime.profile([xs], runs=1).rows)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_work_is_linear_in_trip_count(name, symbolic):
    def compute_outputs(rows):
        return LOOPS[name](rows.reshape(rows.shape[0], 4, 16))

    operation_counts = []
    for trip_count in (20, 200):
        rows = generate_normal(trip_count * 64).reshape(trip_count, 64)
        spec = nnrt.TensorSpec(shape=(None if symbolic else trip_count, 64))
        runtime = nnrt.Runtime(model := nnrt.trace(compute_outputs, spec), threads=1)
        runtime.prepare()
        assert_outputs_close(runtime.execute(rows), run_model(model, [rows]))
        operation_counts.append(measure_work(runtime, rows))
    assert operation_counts[1] < 15 * operation_counts[0]


@pytest.mark.parametrize("seed", range(12))
def test_random_resizes_at_either_end_preserve_outputs(seed):
    axis, at_front = seed % 3, seed % 2

    def resize_randomly(seed, x, n, depth):
        rng = random.Random(seed)
        for _ in range(2):
            inner_seed, kind = rng.random(), rng.randrange(4 if depth else 2)
            is_front, size = at_front ^ (rng.random() < 0.05), x.shape[axis]
            if kind == 0:
                parts = [x, ops.tanh(x.sum(axis, keepdims=True) + 1)]
                x = ops.concat(parts[::-1] if is_front else parts, axis)
            elif kind == 1:
                x = ops.slice_axis(x, axis, dims.minimum(size, 1) * is_front, size - dims.minimum(size, 1))
            elif kind == 2:
                x = nnrt.cond(
                    n % 2 == 0,
                    lambda x=x, inner_seed=inner_seed: resize_randomly(inner_seed, x, n, depth - 1),
                    lambda x=x: x,
                )
            else:
                x = nnrt.fori_loop(
                    0, n % 3, lambda k, x, inner_seed=inner_seed: resize_randomly(inner_seed, x, k, depth - 1), x
                )
        return x

    check_function(
        lambda x: nnrt.fori_loop(0, 5, lambda n, x: resize_randomly(seed, x, n, 2), x),
        generate_normal(3, 2, 4),
        symbolic=seed > 5,
    )


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("row_counts", [(1, 1, 1), (1, 2, 1), (0, 2, 2), (2, 1, 3)])
@pytest.mark.parametrize("first_output", [0, 2])
def test_carries_that_start_with_one_shape_keep_their_own_lengths(row_counts, first_output, symbolic):
    def append_rows(_, caches):
        return [
            ops.concat([cache, *[ops.sin(cache[:, -1:] + index)] * row_count], 1)
            for index, (cache, row_count) in enumerate(zip(caches, row_counts, strict=True))
        ]

    def run_loops(x):
        caches = nnrt.fori_loop(0, 2, lambda _, caches: nnrt.fori_loop(0, 2, append_rows, caches), [x, -x, x * 2])
        return caches[first_output:]

    check_function(run_loops, generate_normal(2, 3, 4), symbolic=symbolic)


def test_attention_is_fused_with_a_mask_that_another_cache_sizes():
    def decode(_, caches):
        mask = ops.arange(caches[0].shape[1] + 1).astype("float32") / -8
        keys, values = (ops.concat([cache, cache[:, :1] * 0.5], 1) for cache in caches[1:])
        weights = ops.softmax(caches[0][:, -1:] @ keys.mT + mask[: keys.shape[1]])
        return [ops.concat([caches[0], weights @ values], 1), keys, values]

    runtime = check_function(lambda x: nnrt.fori_loop(0, 4, decode, [x, -x, x * 2])[0], generate_normal(2, 3, 8))
    assert "attention_online" in list_kernels(runtime)
