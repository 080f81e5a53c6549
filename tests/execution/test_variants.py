"""When a runtime plans: general plans, exact plans for shapes that repeat, eviction and freezing."""

import copy
import gc
import pickle
from unittest import mock

import numpy as np
import onnx.parser
import pytest

import nnrt
from nnrt import TensorSpec, ops
from nnrt.execution.executable_table import MAX_VARIANTS
from nnrt.execution.planner_threads import join_planner_threads
from nnrt.execution.variants import LONG_RECORDING_FRAME_COUNT, REPEAT_THRESHOLD
from nnrt.frontends import dispatch
from nnrt.planner import pipeline
from tests.support import assert_outputs_close, generate_normal


def parse_model(signature, body, *, has_ranks=True):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {signature} {{ {body} }}')
    for value in () if has_ranks else (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return model.SerializeToString()


def create_adder(first=("n", 3), second=("n", 3)):
    return nnrt.Runtime(nnrt.trace(lambda a, b: ops.tanh(a) + b, TensorSpec(shape=first), TensorSpec(shape=second)))


def check_adder(runtime, row_count):
    a, b = generate_normal(row_count, 3), generate_normal(row_count, 3, seed=1)
    assert_outputs_close(runtime.execute([a, b]), [np.tanh(a) + b])


def create_reducer():
    """Return a runtime that needs a plan for each pair of axes, and 20 inputs with distinct pairs."""
    model = parse_model("(float[2, 2, 2, 2, 2] x, int64[2] axes) => (float[?, ?, ?, ?, ?] y)", "y = ReduceSum(x, axes)")
    x = generate_normal(2, 2, 2, 2, 2)
    examples = [[x, np.array([first, second])] for first in range(5) for second in range(5) if first != second]
    return nnrt.Runtime(model, threads=1), examples


def check_reducer(runtime, example):
    x, axes = example
    assert_outputs_close(runtime.execute(example), [x.sum(tuple(axes), keepdims=True)])


def get_latest_sizes(runtime):
    """Return the sizes that the most recently used plan requires of the first input."""
    return max(runtime._variants.executables, key=lambda executable: executable.last_use).program.inputs[0].sizes


def test_one_plan_serves_every_size():
    runtime = create_adder()
    assert runtime.plan_count == 0
    for row_count in (4, 4, 7, 1, 0, 300, *range(5, 200)):
        check_adder(runtime, row_count)
    join_planner_threads()
    assert runtime.plan_count == 1


@pytest.mark.parametrize("first_length", [0, 1, 2])
def test_one_plan_serves_empty_and_nonempty_caches(first_length):
    model = parse_model("(float[1, past] cache, float[1, n] x) => (float[1, ?] y)", "y = Concat<axis = 1>(cache, x)")
    runtime = nnrt.Runtime(model)
    for length in (first_length, 0, 1, 5):
        cache, x = generate_normal(1, length), generate_normal(1, 2)
        assert_outputs_close(runtime.execute([cache, x]), [np.concatenate([cache, x], 1)])
    assert runtime.plan_count == 1


def test_prepared_runtime_accepts_empty_cache():
    model = parse_model("(float[1, past] cache, float[1, n] x) => (float[1, ?] y)", "y = Concat<axis = 1>(cache, x)")
    runtime = nnrt.Runtime(model)
    runtime.prepare(freeze=True)
    assert runtime.execute([np.zeros((1, 0), "f4"), np.ones((1, 2), "f4")])[0].tolist() == [[1, 1]]


def test_inputs_that_are_sometimes_empty_share_one_plan():
    names = [f"x{index}" for index in range(6)]
    signature = f"({', '.join(f'float[?] {name}' for name in names)}) => (float[?] y)"
    runtime = nnrt.Runtime(parse_model(signature, f"y = Concat<axis = 0>({', '.join(names)})"))
    rng = np.random.default_rng(0)
    for _ in range(200):
        arrays = [generate_normal(size) for size in rng.integers(0, 3, len(names))]
        assert_outputs_close(runtime.execute(arrays), [np.concatenate(arrays)])
    join_planner_threads()
    assert runtime.plan_count == 1


def test_size_that_changes_a_reshape_at_zero_keeps_other_sizes_static():
    """The inferred size is 3 unless `n` is 0. `past` does not reach the reshape, so it may still be 0."""

    def split_heads(x, cache):
        return ops.concat([cache, x.reshape(x.shape[0], -1, 2)])

    runtime = nnrt.Runtime(nnrt.trace(split_heads, TensorSpec(shape=("n", 6)), TensorSpec(shape=("past", 3, 2))))
    for row_count, length in ((2, 0), (1, 4)):
        x, cache = generate_normal(row_count, 6), generate_normal(length, 3, 2)
        assert_outputs_close(runtime.execute([x, cache]), [np.concatenate([cache, x.reshape(-1, 3, 2)])])
    (executable,) = runtime._variants.executables
    assert [binding.empty_axes for binding in executable.program.inputs] == [(), (0,)]


@pytest.mark.parametrize(("first_node", "expected_lowering_count"), [("Neg(x)", 1), ("Slice(x, zero, nine)", 2)])
def test_lowering_restarts_for_a_nonzero_size_only_if_an_earlier_node_simplifies(
    first_node, expected_lowering_count, monkeypatch
):
    model = parse_model(
        "(float[n, 6] x) => (float[m, 3, 2] y)",
        f"""zero = Constant<value_ints = [0]>() nine = Constant<value_ints = [9]>()
        shape = Constant<value_ints = [0, -1, 2]>() rows = {first_node} y = Reshape(rows, shape)""",
    )
    lower_model = mock.Mock(wraps=dispatch.lower_model)
    monkeypatch.setattr(dispatch, "lower_model", lower_model)
    runtime = nnrt.Runtime(model)
    for row_count in (2, 1, 12):
        x = generate_normal(row_count, 6)
        expected = -x if first_node == "Neg(x)" else x[:9]
        assert_outputs_close(runtime.execute([x]), [expected.reshape(-1, 3, 2)])
    assert (runtime.plan_count, lower_model.call_count) == (1, expected_lowering_count)
    assert runtime._variants.executables[0].program.inputs[0].empty_axes == ()


@pytest.mark.parametrize("timeout", [None, 60])
def test_empty_result_skips_the_checks_of_its_operation(timeout):
    runtime = nnrt.Runtime(nnrt.trace(lambda x: ops.take(x, np.array([0, 1]), axis=1), TensorSpec(shape=("n", "m"))))
    x = generate_normal(2, 3)
    assert_outputs_close(runtime.execute(x), [x[:, :2]])
    assert_outputs_close(runtime.execute(x[:0, :1], timeout=timeout), [x[:0, :2]])


def test_repeated_shapes_get_exact_plans():
    runtime = create_adder()
    for plan_count, row_count in enumerate((4, 9), 2):
        for _ in range(REPEAT_THRESHOLD << plan_count - 2):
            check_adder(runtime, row_count)
        join_planner_threads()
        check_adder(runtime, row_count)
        assert (runtime.plan_count, get_latest_sizes(runtime)) == (plan_count, (row_count, 3))
    check_adder(runtime, 5)
    assert (runtime.plan_count, get_latest_sizes(runtime)) == (3, (None, 3))


def test_frequent_shape_among_others_gets_an_exact_plan():
    runtime = create_adder()
    for row_count in range(10, 30):
        check_adder(runtime, row_count)
        check_adder(runtime, 4)
    join_planner_threads()
    check_adder(runtime, 4)
    assert (runtime.plan_count, get_latest_sizes(runtime)) == (2, (4, 3))


def test_cycle_through_many_lengths_gets_no_exact_plan():
    runtime = create_adder()
    for row_count in [*range(30)] * 20:
        check_adder(runtime, row_count)
    join_planner_threads()
    assert runtime.plan_count == 1


def test_plan_for_inputs_is_exact_unless_prepared():
    runtime, inputs = create_adder(), [generate_normal(4, 3)] * 2
    runtime.execute(inputs)
    assert runtime.plan().steps[0].calls[0].shape == "[n,3]"
    assert runtime.plan(inputs).steps[0].calls[0].shape == "[4,3]"
    runtime.prepare()
    assert runtime.plan([generate_normal(5, 3)] * 2).steps[0].calls[0].shape == "[n,3]"
    assert runtime.plan_count == 2


def test_streams_with_distinct_fixed_integers_share_one_plan():
    table, frame = generate_normal(100, 8), generate_normal(8)
    model = nnrt.trace(lambda x, speaker: x + ops.asarray(table)[speaker], frame, np.array(0))
    runtime = nnrt.Runtime(model)
    streams = [runtime.stream(fixed={"speaker": index}) for index in range(17)]
    for index in [*range(17)] * 3:
        assert_outputs_close(streams[index].execute(frame), [frame + table[index]])
    join_planner_threads()
    assert runtime.plan_count == 2  # The runtime's own, and the streams'.
    for index in [5] * (REPEAT_THRESHOLD + 2) + [5, 6]:
        assert_outputs_close(streams[index].execute(frame), [frame + table[index]])
        join_planner_threads()
    assert runtime.plan_count == 3


@pytest.mark.parametrize(("frame_count", "plan_count"), [(5, 1), (LONG_RECORDING_FRAME_COUNT, 2)])
def test_only_a_long_first_recording_waits_for_an_exact_plan(frame_count, plan_count):
    runtime = nnrt.Runtime(nnrt.trace(ops.negative, TensorSpec(shape=("n",))))
    for size in (3, 4):
        frames = generate_normal(frame_count, size)
        assert_outputs_close(runtime.stream().execute_many(frames), [-frames])
        assert runtime.plan_count == plan_count


def test_growing_carry_is_planned_once():
    spec = TensorSpec(shape=("past",))
    runtime = nnrt.Runtime(nnrt.trace(lambda x, cache: {"next": ops.concat([cache, x])}, TensorSpec(shape=(1,)), spec))
    stream = runtime.stream({"next": "cache"}, initial={"cache": np.zeros(0, "f4")})
    for value in range(9):
        stream.execute(np.float32([value]))
    assert (stream.state["cache"].tolist(), runtime.plan_count) == (list(range(9)), 1)


def test_unknown_sizes_broadcast_at_run_time():
    runtime = create_adder((None, None), (None, None))
    runtime.prepare(freeze=True)
    for first, second in (
        ((5, 20), (5, 20)),
        ((1, 20), (5, 1)),
        ((5, 1), (1, 1)),
        ((3, 40), (1, 40)),
        ((0, 1), (1, 4)),
    ):
        a, b = generate_normal(*first), generate_normal(*second)
        assert_outputs_close(runtime.execute([a, b]), [np.tanh(a) + b])
    with pytest.raises(nnrt.ExecutionError, match="sizes 2 and 3 do not broadcast"):
        runtime.execute([generate_normal(2, 1), generate_normal(3, 1)])


def test_incompatible_shapes_raise_input_error():
    with pytest.raises(nnrt.InputError, match=r"shape \(2, 3\).*shape \(5, 3\)"):
        create_adder((None, 3), (None, 3)).execute([generate_normal(2, 3), generate_normal(5, 3)])


def test_least_recently_used_plan_is_evicted():
    runtime, (frequent, *others) = create_reducer()
    for example in others:
        check_reducer(runtime, frequent)
        check_reducer(runtime, example)
    assert (runtime.plan_count, len(runtime._variants.executables)) == (20, MAX_VARIANTS)


def test_cycle_through_more_variants_than_fit_stops_planning():
    runtime, examples = create_reducer()
    for example in examples * 2:
        check_reducer(runtime, example)
    plan_count = runtime.plan_count
    for example in examples:
        check_reducer(runtime, example)
    assert runtime.plan_count == plan_count


def test_prepared_plans_are_never_evicted():
    runtime, examples = create_reducer()
    runtime.prepare(*examples[:17])
    for example in examples[17:]:
        check_reducer(runtime, example)
    runtime.prepare(examples[-1], freeze=True)
    for example in examples:
        check_reducer(runtime, example)
    assert runtime.plan_count == 20


def test_frozen_runtime_does_not_plan():
    runtime = create_adder()
    runtime.prepare([generate_normal(2, 3), generate_normal(2, 3)], freeze=True)
    for _ in range(10):
        check_adder(runtime, 9)
    join_planner_threads()
    with pytest.raises(nnrt.InputError, match="frozen"):
        runtime.execute([generate_normal(1, 3), generate_normal(9, 3)])
    assert runtime.plan_count == 1


def test_failed_prepare_leaves_runtime_frozen():
    runtime = create_adder()
    runtime.prepare(freeze=True)
    with pytest.raises(nnrt.InputError, match="shape"):
        runtime.prepare([np.ones((2, 2), "f4")] * 2)
    with pytest.raises(nnrt.InputError, match="frozen"):
        runtime.execute([generate_normal(1, 3), generate_normal(9, 3)])


@pytest.mark.parametrize("duplicate", [copy.copy, lambda runtime: pickle.loads(pickle.dumps(runtime))])
def test_duplicate_of_frozen_runtime_accepts_the_same_inputs(duplicate):
    runtime = nnrt.Runtime(parse_model("(float[n] x) => (float[n] y)", "y = Tanh(x)", has_ranks=False))
    runtime.prepare(np.zeros(3, "f4"), freeze=True)
    runtime = duplicate(runtime)
    for size in (3, 0, 8):
        assert_outputs_close(runtime.execute(generate_normal(size)), [np.tanh(generate_normal(size))])
    with pytest.raises(nnrt.InputError, match="frozen"):
        runtime.execute(np.zeros((2, 2), "f4"))

    runtime, examples = create_reducer()
    runtime.prepare(*examples[:2], freeze=True)
    runtime = duplicate(runtime)
    for example in examples[:2]:
        check_reducer(runtime, example)
    with pytest.raises(nnrt.InputError, match="frozen"):
        runtime.execute(examples[2])


def test_garbage_collector_stays_enabled_while_planning(monkeypatch):
    states, plan_program = [], pipeline.plan_program
    monkeypatch.setattr(pipeline, "plan_program", lambda *args: (states.append(gc.isenabled()), plan_program(*args))[1])
    create_adder().prepare()
    assert states == [True]


def test_carry_is_preserved_when_its_buffer_grows_or_moves():
    def append_rows(row, count):
        return nnrt.fori_loop(0, count, lambda _, rows: ops.concat([rows, rows[-1:] + 1]), row)

    row = np.zeros((1, 20_000), "f4")
    runtime = nnrt.Runtime(nnrt.trace(append_rows, row, np.array(0)))
    results = [runtime.execute([row, count])[0] for count in (200, 30)]
    assert_outputs_close(results, [row + np.arange(count + 1, dtype="f4")[:, None] for count in (200, 30)])


def test_plans_share_their_weights():
    weights = generate_normal(64, 200)
    runtime = nnrt.Runtime(nnrt.trace(lambda x: x * weights, TensorSpec(shape=("n", 64, 200))))
    runtime.execute(generate_normal(2, 64, 200))
    runtime.plan(generate_normal(3, 64, 200))
    (first,), (second,) = (executable.program.constants for executable in runtime._variants.executables)
    assert first is second
