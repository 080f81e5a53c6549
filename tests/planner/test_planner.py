"""Plan steps, temporary offsets, copy coalescing and the overlap verifier."""

import cProfile
import functools
import itertools
import pstats

import numpy as np
import pytest

import nnrt
from nnrt import ops, passes
from nnrt.planner import pipeline
from nnrt.planner.memory.coalescing import _Coalescer
from tests.differential.control_flow_programs import RandomProgram
from tests.support import (
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)

X = generate_normal(6, 40)
CARRIES = {
    "swap": lambda a, b, c: (b, a, c + 1),
    "shift": lambda a, b, c: (b, c, a + c),
    "repeat": lambda a, b, c: (c, c, a - b),
    "pass through": lambda a, b, c: (a, b + a, c),
    "transposed": lambda a, b, c: (a.T, b.T + a, c[::-1]),
    "read after write": lambda a, b, c: (a + 1, a * b * 0.1, b),
}


@pytest.mark.parametrize("size", [3, 80])
@pytest.mark.parametrize("step", CARRIES.values(), ids=CARRIES)
def test_carries_are_assigned_in_parallel(step, size):
    values = tuple(generate_normal(size, size, seed=seed) for seed in range(3))
    model = nnrt.trace(
        lambda a, b, c, n: nnrt.fori_loop(0, n, lambda _, carry: step(*carry), (a, b, c)), *values, np.array(0)
    )
    runtime, expected = nnrt.Runtime(model), values
    for trip_count in range(5):
        assert_outputs_close(runtime.execute([*values, trip_count]), expected)
        expected = step(*expected)


def list_loop_kernels(runtime):
    steps = runtime.plan().steps
    start = next(index for index, step in enumerate(steps) if step.kind == "while")
    return [call.kernel for step in steps[start : steps[start].target] for call in step.calls]


def test_carry_is_updated_in_place():
    runtime = check_function(lambda x: nnrt.fori_loop(0, 5, lambda _, x: ops.tanh(x) + 1, x), X)
    assert "copy" not in list_loop_kernels(runtime)


def test_large_interfering_carry_is_swapped():
    runtime = check_function(
        lambda x: nnrt.fori_loop(0, 5, lambda _, x: ops.tanh(x) + x[::-1], x), generate_normal(100, 100)
    )
    assert list_loop_kernels(runtime)[1:] == ["swap"]


def test_concat_inputs_are_computed_in_its_result():
    runtime = check_function(lambda x: ops.concat([ops.tanh(x), ops.exp(x[:2]), x * 2]), X)
    assert "copy" not in list_kernels(runtime)
    assert runtime.plan().arena_bytes == 0


def test_branches_share_their_temporaries():
    def make_branch(x, k):
        return lambda: ops.cumulative_sum(x * k, 0).sum(1)

    plan = check_function(lambda x, c: nnrt.cond(c, make_branch(x, 2), make_branch(x, 3)), X, True).plan()
    assert plan.arena_bytes == plan.peak_live_bytes == 2 * X.nbytes
    assert all(offset % 64 == 0 for offset, _ in plan.offsets.values())


def test_control_flow_is_flattened_to_jumps():
    def compute_outputs(x, n):
        return nnrt.fori_loop(0, n, lambda i, x: nnrt.cond(i % 2 == 0, lambda: x + 1, lambda: x * 2), x)

    steps = check_function(compute_outputs, X, 3).plan().steps
    assert [(step.kind, step.device, step.target) for step in steps] == [
        ("execution", "cpu", None),
        ("while", None, 7),
        ("if", None, 5),
        ("execution", "cpu", None),
        ("goto", None, 6),
        ("execution", "cpu", None),
        ("goto", None, 1),
    ]


def test_deep_nesting_plans_quickly():
    def build_nested_control_flow(x, n, depth):
        if not depth:
            return x + 1
        if depth % 2:
            return nnrt.cond(n > 0, lambda: build_nested_control_flow(x, n, depth - 1), lambda: x)
        carry = nnrt.while_loop(
            lambda c: c[0] > 0, lambda c: (c[0] - 1, build_nested_control_flow(c[1], n, depth - 1), c[2]), (n, x, x)
        )
        return carry[1]

    runtime = nnrt.Runtime(nnrt.trace(lambda x, n: build_nested_control_flow(x, n, 36), X, np.array(1)))
    assert_outputs_close(runtime.execute([X, 1]), [X + 1])


def count_verifier_failures():
    failure_count = 0
    for seed in range(30):
        try:
            with skip_passes("all"):
                nnrt.Runtime(RandomProgram(seed).build_model())
        except AssertionError:
            failure_count += 1
    return failure_count


def test_verifier_detects_truncated_live_ranges(monkeypatch):
    def plan_with_truncated_live_ranges(groups, alignment, plan_offsets=pipeline.plan_offsets):
        for group in groups.values():
            group.live_range = group.live_range[0], group.live_range[0]
        return plan_offsets(groups, alignment)

    monkeypatch.setattr(pipeline, "plan_offsets", plan_with_truncated_live_ranges)
    assert count_verifier_failures() > 10


def test_verifier_detects_invalid_copy_elision(monkeypatch):
    monkeypatch.setattr(_Coalescer, "_has_interference", lambda *_: False)
    assert count_verifier_failures() > 5


def test_branch_with_shape_error_fails_only_if_taken():
    def compute_outputs(x, wide):
        return nnrt.cond(wide, lambda: x.reshape(8).sum(), lambda: x.reshape(4).sum())

    runtime = nnrt.Runtime(nnrt.trace(compute_outputs, nnrt.TensorSpec(shape=("n",)), np.array(True)))
    assert runtime.execute([np.ones(4, "f4"), False])[0] == 4
    with pytest.raises(nnrt.ExecutionError, match="cannot reshape 4 values"):
        runtime.execute([np.ones(4, "f4"), True])
    assert runtime.execute([np.ones(8, "f4"), True])[0] == 8


def test_profile_counts_calls_inside_loops():
    weights = generate_normal(40, 40)
    runtime = check_function(lambda x: nnrt.fori_loop(0, 7, lambda _, x: ops.softmax(x @ weights), x), X)
    profile = runtime.profile(X)
    assert sorted(row.calls for row in profile.rows)[-2:] == [7, 7]
    assert all("test_planner.py" in row.node for row in profile.rows if row.calls == 7)
    events = profile.chrome_trace()["traceEvents"]
    assert len(events) == sum(row.calls for row in profile.rows)
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    assert "GFLOP/s" in str(profile)


UNROLLED = {
    "stacked": ops.stack,
    "appended": lambda xs: functools.reduce(lambda out, x: ops.concat([out, x + out[-1:]]), xs),
    "written": lambda xs: functools.reduce(
        lambda out, t: ops.update_slice(out, xs[t][None], (t, 0, 0)),
        range(len(xs)),
        ops.broadcast_to(xs[0], (len(xs), *xs[0].shape)),
    ),
}


@pytest.mark.parametrize("name", UNROLLED)
def test_planning_work_is_linear_in_unrolled_loop_length(name, monkeypatch):
    def count_planning_calls(step_count):
        def apply_unrolled_loop(x):
            return UNROLLED[name](list(itertools.accumulate(range(step_count), lambda h, _: ops.softmax(h), initial=x)))

        model, profile = trace_function(apply_unrolled_loop, generate_normal(2, 16)), cProfile.Profile()
        profile.runcall(nnrt.Runtime, model, threads=1)
        return pstats.Stats(profile).total_calls

    monkeypatch.setattr(passes.settings, "verify", False)
    assert count_planning_calls(320) < 5 * count_planning_calls(80)
