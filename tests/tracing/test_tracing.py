"""Composing in Python: results against plain Python loops, and the messages for mistakes."""

import collections
import inspect

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, cond, fori_loop, ops, scan, switch, trace, while_loop
from nnrt.graph import Variable
from nnrt.ir.variables import assign_variable, read_variable
from tests.reference import run_model

rng = np.random.default_rng(0)
WEIGHTS = rng.normal(size=(6, 2)).astype(np.float32)
ROWS, COUNT = TensorSpec(shape=("batch", 6)), TensorSpec(dtype="int64", shape=())
CELL = trace(lambda observation: {"action": observation @ WEIGHTS}, ROWS)


def run_reference(model, *arrays):
    return run_model(model, arrays)


@pytest.mark.parametrize(("batch", "steps"), [(1, 0), (3, 1), (2, 5)])
def test_model_called_in_loop_matches_python(batch, steps):
    def run_rollout(observation, steps):
        def run_step(carry):
            count, observation = carry
            action = CELL({"observation": observation})["action"]
            return count + 1, ops.concat([observation[:, 2:], ops.tanh(action)], axis=1)

        return while_loop(lambda carry: carry[0] < steps, run_step, (0, observation))[1]

    expected = start = rng.normal(size=(batch, 6)).astype(np.float32)
    for _ in range(steps):
        expected = np.concatenate([expected[:, 2:], np.tanh(expected @ WEIGHTS)], axis=1)
    np.testing.assert_allclose(
        run_reference(trace(run_rollout, ROWS, COUNT), start, np.int64(steps))[0], expected, atol=1e-5
    )


def test_carries_support_nesting_and_growing_sizes():
    Pair = collections.namedtuple("Pair", "older newer")

    def run_step(_, carry):
        pair = carry["pair"]
        return {"seen": [ops.concat([carry["seen"][0], pair.older[None]]), None], "pair": Pair(pair.newer, sum(pair))}

    def compute_fibonacci(n):
        return fori_loop(0, n, run_step, {"pair": Pair(0, 1), "seen": [np.zeros(0, np.int64), None]})["seen"]

    assert run_reference(trace(compute_fibonacci, COUNT), np.int64(7))[0].tolist() == [0, 1, 1, 2, 3, 5, 8]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("length", [0, 1, 4])
def test_scan_stacks_outputs_in_input_order(length, symbolic, reverse):
    def compute_prefix_sums(x):
        return scan(lambda total, row: (total + row["a"], total), ops.zeros(6), {"a": x}, reverse=reverse)

    x = rng.normal(size=(length, 6)).astype(np.float32)
    total, before = run_reference(trace(compute_prefix_sums, ROWS if symbolic else x), x)
    order = slice(None, None, -1 if reverse else 1)
    np.testing.assert_allclose(total, x.sum(0), atol=1e-5)
    np.testing.assert_allclose(before, x[order].cumsum(0)[order] - x, atol=1e-5, strict=True)


def test_scan_accepts_length_without_xs():
    model = trace(lambda n: scan(lambda power, _: (power * 2, power), 1, length=n)[1], COUNT)
    assert run_reference(model, np.int64(4))[0].tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize(("index", "size"), [(-3, 1), (0, 1), (1, 2), (2, 3), (9, 3)])
def test_switch_clamps_and_branches_may_differ_in_size(index, size):
    branches = [lambda x, n=n: x[:n] for n in (1, 2, 3)]
    model = trace(lambda i, x: switch(i, branches, x), COUNT, WEIGHTS)
    np.testing.assert_array_equal(run_reference(model, np.int64(index), WEIGHTS)[0], WEIGHTS[:size])


def trace_counter():
    count = Variable("count", np.zeros((), np.int64))

    def increment_count():
        assign_variable(count, read_variable(count) + 1)
        return read_variable(count)

    return trace(increment_count)


def test_variables_belong_to_their_model_and_persist():
    iteration_counter, odd_iteration_counter = trace_counter(), trace_counter()

    def run_iteration(i, _):
        return iteration_counter()[0], cond(i % 2 == 1, lambda: odd_iteration_counter()[0], lambda: -1)

    model, state = trace(lambda n: fori_loop(0, n, run_iteration, (0, 0)), COUNT), {}
    assert [run_model(model, [np.int64(4)], state) for _ in range(2)] == [[4, 2], [8, 4]]
    assert [variable.name for variable in model.variables] == ["count", "count_1"]


def test_names_come_from_parameters_and_keys():
    def compute_outputs(x, state, *, gain):
        return {"y": x * gain, "next": {"h": state["h"]}}

    model = trace(compute_outputs, TensorSpec("audio", shape=("n", None)), {"h": WEIGHTS}, gain=1.0)
    assert [(spec.name, spec.shape) for spec in model.inputs] == [("x", ("n", None)), ("state_h", (6, 2)), ("gain", ())]
    assert [(spec.name, spec.shape) for spec in model.outputs] == [("y", ("n", None)), ("next_h", (6, 2))]
    assert model.inputs[0].aliases == ("audio",)
    assert [spec.name for spec in trace(CELL, *CELL.inputs).outputs] == ["action"]


def test_mutating_captured_array_does_not_change_model():
    weights = np.ones((2, 200), np.float32)
    model = trace(lambda x: x * weights[0], 1.0)
    weights[:] = 5
    assert run_reference(model, np.float32(2))[0].max() == 2


def test_narrowing_integer_input_is_range_checked():
    narrow = trace(lambda n: n + 1, np.int32(0))
    model = trace(lambda n: narrow(n), COUNT)
    assert run_reference(model, np.int64(4)) == [5]
    with pytest.raises(nnrt.ExecutionError, match="beyond int32"):
        run_reference(model, np.int64(2**40))


INVALID_FUNCTIONS = [
    (lambda x, n: x if n > 0 else -x, "write nnrt.cond"),
    (lambda x, n: [x for _ in range(n)], "write nnrt.fori_loop"),
    (lambda x, n: [row for row in x], "static shape"),  # noqa: C416
    (lambda x, n: len(x), r"use shape\[0\]"),
    (lambda x, n: np.concatenate([x, x]), "nnrt.ops"),
    (lambda x, n: x.__setitem__(0, 1), r"x.at\[key\].set"),
    (lambda x, n: while_loop(lambda c: c < n, lambda c: c + 0.5, 0), "start it as float32"),
    (lambda x, n: while_loop(lambda c: n > 0, lambda c: c[None], x), "not its rank"),
    (lambda x, n: while_loop(lambda c: n > 0, lambda c: c[0], (x, n)), r"\(tensor, tensor\) and tensor"),
    (lambda x, n: cond(n > 0, lambda: x, lambda: x > 0), "astype"),
    (lambda x, n: scan(lambda c, row: c + row, x[0], x), "return carry, y"),
    (lambda x, n: x @ WEIGHTS.T, "6 and 2"),
    (lambda x, n: CELL(x[:, 1:]), "'observation' must have shape"),
    (lambda x, n: CELL(x > 0), "must be float32"),
    (lambda x, n: CELL({"obs": x}), "no input 'obs'"),
    (lambda x, n: CELL(), "'observation' is missing"),
]


@pytest.mark.parametrize(("function", "hint"), INVALID_FUNCTIONS, ids=range(len(INVALID_FUNCTIONS)))
def test_tracing_error_has_source_location_and_hint(function, hint):
    with pytest.raises(nnrt.Error, match=rf"^test_tracing.py:{function.__code__.co_firstlineno}: .*{hint}"):
        trace(function, ROWS, COUNT)


def test_undefined_annotation_is_ignored():
    def double_input(x: OnlyForTheTypeChecker):  # noqa: F821
        return x * 2

    np.testing.assert_array_equal(run_reference(trace(double_input, ROWS), WEIGHTS.T)[0], WEIGHTS.T * 2)


def test_execution_error_has_source_location():
    model, line = trace(lambda x, n: x[n], ROWS, COUNT), inspect.currentframe().f_lineno
    with pytest.raises(nnrt.ExecutionError, match=f"test_tracing.py:{line}.*index 5"):
        run_reference(model, WEIGHTS.T, np.int64(5))


def test_tensor_escaping_loop_body_is_rejected():
    def compute_outputs(x, n):
        seen = []
        fori_loop(0, n, lambda _, x: seen.append(x * 2) or seen[-1], x)
        return seen[-1]

    with pytest.raises(nnrt.ModelError, match="return it from the loop's body"):
        trace(compute_outputs, ROWS, COUNT)


def test_calling_model_outside_trace_suggests_runtime():
    with pytest.raises(nnrt.ModelError, match=r"nnrt\.Runtime"):
        CELL(WEIGHTS.T)


@pytest.mark.parametrize("size", [2, 200])
def test_reused_buffer_is_captured_at_each_use(size):
    def add_steps(x):
        buffer = np.empty(size, np.float32)
        for run_step in (1, 10, 100):
            buffer[:] = run_step
            x = x + buffer
        return x

    x = np.zeros(size, np.float32)
    np.testing.assert_array_equal(run_reference(trace(add_steps, x), x)[0], add_steps(x))
