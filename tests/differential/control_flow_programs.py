"""Seeded random programs with nested control flow.

A program is written once, over a namespace of array functions. It is traced with nnrt's and run directly with
NumPy's, so its expected values are independent of the IR builder.
"""

import random
import types

import numpy as np

import nnrt
from nnrt import ops


def _run_while_loop(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def _run_scan(step, carry, rows):
    stacked = []
    for row in rows:
        carry, value = step(carry, row)
        stacked.append(value)
    return carry, np.stack(stacked)


def _update_slice(x, update, starts):
    x = np.array(x)
    x[tuple(slice(start, start + size) for start, size in zip(starts, update.shape, strict=True))] = update
    return x


_SHARED_NAMES = "tanh sin abs maximum where concat stack flip sum max mean matmul broadcast_to reshape".split()
NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in _SHARED_NAMES},
    update_slice=_update_slice,
    while_loop=_run_while_loop,
    cond=lambda condition, if_true, if_false: if_true() if condition else if_false(),
    scan=_run_scan,
)
NNRT = types.SimpleNamespace(
    **{name: getattr(ops, name) for name in [*_SHARED_NAMES, "update_slice"]},
    while_loop=nnrt.while_loop,
    cond=nnrt.cond,
    scan=nnrt.scan,
)


class RandomProgram:
    """Takes two square matrices and an integer from 0 to 3. Every value stays small, so that errors do not grow."""

    def __init__(self, seed, depth=3):
        self.seed, self.depth = seed, depth
        self.size = random.Random(seed).choice([2, 3, 4, 5, 8, 17, 70])

    def build_model(self, symbolic=False):
        square = nnrt.TensorSpec(dtype="float32", shape=("n" if symbolic else self.size,) * 2)
        return nnrt.trace(
            lambda a, b, count: self._run(NNRT, a, b, count), square, square, nnrt.TensorSpec("", "int64", ())
        )

    def generate_inputs(self, count, size=None):
        a, b = np.random.default_rng([self.seed, count]).uniform(-1, 1, (2, *[size or self.size] * 2)).astype("f4")
        return [a, b, np.array(count, np.int64)]

    def compute_expected(self, inputs):
        return self._run(NUMPY, *inputs)

    def _run(self, xp, a, b, count):
        return tuple(self._run_block(xp, self.seed, [a, b], [count], self.depth, result_count=3))

    def _run_block(self, xp, seed, values, integers, depth, result_count):
        """Each block has its own `seed`, so that every iteration and every trace makes the same random choices."""
        rng, values = random.Random(seed), list(values)
        for _ in range(rng.randint(0, 3) + 2 * (depth == self.depth)):
            kinds = [self._apply_operation] * 3 + [
                self._apply_branch,
                self._apply_loop,
                self._apply_growing_loop,
                self._apply_scan,
            ] * (depth > 0)
            values += rng.choice(kinds)(xp, rng, values, integers, depth - 1)
        return [rng.choice(values[-4:] if rng.random() < 0.7 else values) for _ in range(result_count)]

    def _apply_operation(self, xp, rng, values, integers, depth):
        x, y = rng.choice(values), rng.choice(values)
        size = x.shape[0]
        i = (rng.choice(integers) + rng.randint(0, 2)) % size
        choices = [
            lambda: xp.tanh(x + y),
            lambda: x * y - 0.25,
            lambda: xp.where(x < 0, x * 0.5, x),
            lambda: xp.maximum(xp.sin(x * 3), y[i]) * 0.75,
            lambda: x.T,
            lambda: xp.flip(x, 0),
            lambda: xp.concat([x[1:], y[:1] * 0.5], axis=0),
            lambda: xp.concat([xp.tanh(y[:, -1:]), x[:, :-1]], axis=1),
            lambda: xp.concat([x[:i], xp.abs(y[i : i + 1]), x[i + 1 :]], axis=0),
            lambda: xp.update_slice(x, xp.tanh(y[:1]), (i, 0)),
            lambda: xp.broadcast_to(x[i, i], y.shape),
            lambda: xp.reshape(xp.reshape(x.T, (-1,)) * 0.9, y.shape),
            lambda: xp.stack([x * 0.5, xp.tanh(y)])[rng.choice(integers) % 2],
            lambda: xp.tanh(xp.matmul(x, y) * 0.125),
            lambda: (x - xp.mean(y, axis=1, keepdims=True)) * 0.5,
        ]
        return [rng.choice(choices)()]

    def _apply_branch(self, xp, rng, values, integers, depth):
        seeds, count = (rng.random(), rng.random()), rng.randint(1, 3)
        condition = (rng.choice(integers) + rng.randint(0, 1)) % 2 == 0
        condition = rng.choice([condition, values[0][0, 0] > 0, condition & (values[1][0, 1] > -0.5)])
        branches = [lambda seed=seed: self._run_block(xp, seed, values, integers, depth, count) for seed in seeds]
        return list(xp.cond(condition, *branches))

    def _apply_loop(self, xp, rng, values, integers, depth):
        """The next carries are drawn from all values in scope, so they can be permuted, duplicated or invariant."""
        seed, trip_count = rng.random(), rng.choice([0, 1, 3, rng.choice(integers) % 4])
        initial = [rng.choice(values) for _ in range(rng.randint(1, 4))]

        def run_body(carry):
            iteration, *carried = carry
            return [
                iteration + 1,
                *self._run_block(xp, seed, values + carried, [*integers, iteration], depth, len(carried)),
            ]

        return list(xp.while_loop(lambda carry: carry[0] < trip_count, run_body, [0, *initial])[1:])

    def _apply_growing_loop(self, xp, rng, values, integers, depth):
        seed, trip_count, axis, order = rng.random(), rng.choice(integers) % 4, rng.randint(0, 1), rng.choice([1, -1])

        def slice_tail(grown):
            return grown[-values[0].shape[0] :] if axis == 0 else grown[:, -values[0].shape[0] :]

        def run_body(carry):
            iteration, grown = carry
            (value,) = self._run_block(xp, seed, [*values, slice_tail(grown)], [*integers, iteration], depth, 1)
            return iteration + 1, xp.concat([grown, value[:2] if axis == 0 else value[:, :2]][::order], axis=axis)

        grown = xp.while_loop(lambda carry: carry[0] < trip_count, run_body, (0, rng.choice(values)))[1]
        return [slice_tail(grown), slice_tail(xp.flip(grown, axis))]

    def _apply_scan(self, xp, rng, values, integers, depth):
        weights = rng.choice(values)

        def run_step(state, row):
            row = xp.matmul(row * 0.125, weights)
            return xp.tanh(state * 0.5 + row), state

        return [xp.scan(run_step, rng.choice(values)[0], rng.choice(values))[1]]
