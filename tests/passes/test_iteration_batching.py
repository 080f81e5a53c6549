"""Iteration batching nests a loop in a loop over blocks, and preserves its outputs and errors."""

import pytest

import nnrt
from nnrt import ops
from tests.support import check_function, generate_normal

ROW, WEIGHTS, TABLE = generate_normal(1, 64), generate_normal(64, 64) / 8, generate_normal(50, 64)
LONG = generate_normal(300, 64)


def make_bounded_loop(limit):
    def compute_outputs(xs, h, stop):
        def run_iteration(carry):
            t, h = carry
            return t + 1, ops.tanh(xs[t] @ WEIGHTS + h)

        return nnrt.while_loop(lambda c: (c[0] < limit) & (c[0] != stop), run_iteration, (0, h))

    return compute_outputs


@pytest.mark.parametrize("limit", [300, 1000, 2**63 - 1])
def test_batched_loop_preserves_early_exit_and_bounds_errors(limit):
    for stop in (0, 1, 126, 127, 300):
        runtime = check_function(make_bounded_loop(limit), LONG, ROW, stop)
    assert sum(row.calls for row in runtime.profile([LONG, ROW, 300], runs=1).rows) < 400
    if limit > 300:
        with pytest.raises(nnrt.ExecutionError, match="out of range"):
            runtime.execute([LONG, ROW, 301])


BATCHABLE_LOOPS = {
    "backwards": lambda xs, h: nnrt.scan(lambda h, x: (ops.tanh(x @ WEIGHTS + h),) * 2, h, xs, reverse=True),
    "flipped": lambda xs, h: nnrt.fori_loop(0, 300, lambda t, h: ops.tanh(ops.flip(xs, 0)[t] @ WEIGHTS + h), h),
    "tail written backwards": lambda xs, h: nnrt.fori_loop(
        0, 300, lambda t, c: (ops.tanh(c[0] + 0.1), ops.update_slice(c[1], c[0] @ WEIGHTS, (299 - t, 0))), (h, xs)
    ),
    "columns": lambda xs, h: nnrt.fori_loop(0, 64, lambda t, h: ops.tanh(h + WEIGHTS @ xs[:64, t]), h),
    "pairs": lambda xs, h: nnrt.fori_loop(
        0, 150, lambda t, h: h * 0.5 + (ops.window(xs, (2 * t, 0), (2, 64)) @ WEIGHTS).max(0), h
    ),
    "counter": lambda xs, h: nnrt.fori_loop(0, 200, lambda t, h: ops.tanh(h + ops.sin(t * ROW / 9) @ WEIGHTS), h),
    "tail": lambda xs, h: nnrt.scan(lambda h, x: (ops.tanh(h + x), ops.softmax((h * x) @ WEIGHTS)), h, xs),
    "delay": lambda xs, h: nnrt.scan(
        lambda last, x: (x[None] * 2, ops.relu(ops.concat([last, x[None]]) @ WEIGHTS)), h, xs
    ),
    "lookup": lambda xs, h: nnrt.scan(
        lambda h, x: (h * 0.5 + ops.take(TABLE, ops.top_k(x[:50], 2)[1]).sum(0) @ WEIGHTS, h), h, xs
    ),
    "images": lambda xs, h: nnrt.scan(
        lambda h, x: (
            h * 0.5
            + ops.conv(
                ops.pad(x.reshape(1, 8, 8), [(0, 0), (2, 0), (0, 0)], "reflect"), generate_normal(3, 8, 8)
            ).mT.reshape(64),
            h,
        ),
        h,
        xs,
    ),
}


@pytest.mark.parametrize("function", BATCHABLE_LOOPS.values(), ids=BATCHABLE_LOOPS)
def test_batchable_loop_becomes_two_nested_loops(function):
    assert sum(step.kind == "while" for step in check_function(function, LONG, ROW, tolerance=2e-4).plan().steps) == 2
