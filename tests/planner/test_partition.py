"""The partitioner's device assignments, and its rewritten graphs under the NumPy interpreter."""

import itertools
import random

import numpy as np
import pytest

import nnrt
from nnrt import cond, fori_loop, ops, trace
from nnrt.devices import CpuDevice
from nnrt.graph.validation import validate_model, validate_subgraph
from nnrt.planner.partition import partition_graph
from nnrt.planner.partition.ordering import group_by_device
from tests.reference import Interpreter
from tests.synthetic_devices import (
    SyntheticDevice,
    create_random_devices,
    generate_random_inputs,
    generate_random_model,
)

X = np.linspace(-1, 1, 6, dtype=np.float32)


def check_partition(function, *devices, example=X):
    """Partition the traced `function`, check that its outputs are unchanged, and return the placement reasons."""
    graph = trace(function, example).main
    expected = Interpreter().run(graph, [example])
    reasons = partition_graph(graph, devices, "fast_single_answer")
    np.testing.assert_allclose(Interpreter().run(graph, [example]), expected, rtol=1e-6)
    return "\n".join(reasons.values())


@pytest.mark.parametrize("seed", range(12))
def test_partitioning_preserves_outputs_and_yields_valid_step_models(seed):
    graph, inputs = generate_random_model(seed).main, generate_random_inputs(seed)
    expected = Interpreter().run(graph, inputs)
    devices = create_random_devices(seed)
    partition_graph(graph, devices, "low_power")
    validate_subgraph(graph)
    for actual, expected_output in zip(Interpreter().run(graph, inputs), expected, strict=True):
        np.testing.assert_allclose(actual, expected_output, atol=1e-6, strict=True)
    for model in (model for device in devices[:3] for model in device.models):
        assert all(operand.value is not None for operand in validate_model(model).main.get_dependencies())
        assert nnrt.remove_dead_operands(model).main.operands == model.main.operands


def apply_sin_cos_exp(x):
    return ops.exp(ops.cos(ops.sin(x)))


def test_placement_picks_cheapest_device_and_host_on_ties():
    first, second = SyntheticDevice("first", sin=0.1, cos=0.3, exp=1.0), SyntheticDevice("second", cos=0.2)
    reasons = check_partition(apply_sin_cos_exp, first, second, CpuDevice())
    assert (first.list_step_kinds(), second.list_step_kinds()) == ([["sin"]], [["cos"]])
    assert "it costs 0.3 on first, and 0.2 on the selected device" in reasons


def test_preference_is_passed_to_device_cost():
    device = SyntheticDevice("frugal")
    device.cost = lambda operation, preference: 2.0 if preference == "sustained_speed" else 0.1
    for preference, steps in (("sustained_speed", 0), ("low_power", 1)):
        partition_graph(trace(apply_sin_cos_exp, X).main, [device, CpuDevice()], preference)
        assert len(device.models) == steps


def test_step_must_save_more_than_transfer_overhead():
    device = SyntheticDevice("island", cos=0.9, matmul=0.9)
    assert "less than its transfer overhead" in check_partition(apply_sin_cos_exp, device, CpuDevice())
    assert not device.models
    check_partition(apply_sin_cos_exp, device, SyntheticDevice("slow", 5.0))
    check_partition(lambda x: x @ x, device, CpuDevice(), example=np.eye(256, dtype=np.float32))
    assert device.list_step_kinds() == [["cos"], ["matmul"]]


def test_independent_operations_share_a_step():
    device = SyntheticDevice("device", sin=0.1, cos=0.1)
    check_partition(lambda x: ops.sin(x) + ops.cos(ops.exp(x)) + ops.sin(-x), device, CpuDevice())
    assert device.list_step_kinds() == [["sin", "cos", "sin"]]


def test_computed_index_does_not_split_step():
    device = SyntheticDevice("device", 0.1)
    check_partition(lambda x: ops.sin(x)[x.argmax() - 1 :].sum(), device, CpuDevice())
    assert len(device.models) == 1


@pytest.mark.parametrize("seed", range(30))
def test_ordering_minimizes_step_count_for_one_device(seed):
    rng = random.Random(seed)
    device_indexes = [rng.choice([None, 0]) for _ in range(6)]
    predecessors = [[earlier for earlier in range(later) if rng.random() < 0.35] for later in range(6)]

    def is_valid(order):
        return all(order.index(earlier) < order.index(later) for later in order for earlier in predecessors[later])

    def count_steps(order):
        return sum(device_index == 0 for device_index, _ in itertools.groupby(device_indexes[index] for index in order))

    actual_order = [index for _, indexes in group_by_device(device_indexes, predecessors) for index in indexes]
    assert sorted(actual_order) == list(range(6)) and is_valid(actual_order)
    assert count_steps(actual_order) == min(map(count_steps, filter(is_valid, itertools.permutations(range(6)))))


def apply_residual_layers(quantized):
    x = ops.dequantize(quantized, np.float32(0.1))
    product = ops.maximum(x @ ops.dequantize(np.eye(4, dtype=np.int8), np.float32(0.5)), 0)
    y = ops.dequantize(ops.quantize(product, np.float32(0.2), dtype="int8"), np.float32(0.2))
    return ops.quantize(ops.tanh(x + y), np.float32(0.01), dtype="int8")


def test_qdq_node_unit_stays_in_one_step():
    quantized = np.arange(8, dtype=np.int8).reshape(2, 4)
    products, sums = SyntheticDevice("products", 0.1, tanh=None), SyntheticDevice("sums", 0.5, maximum=None, matmul=0.0)
    reasons = check_partition(apply_residual_layers, products, sums, CpuDevice(), example=quantized)
    assert products.list_step_kinds() == [["dequantize", "dequantize", "matmul", "maximum", "quantize"]]
    assert sums.list_step_kinds() == [["dequantize", "dequantize", "add", "tanh", "quantize"]]
    assert "products does not support all of this quantized layer" in reasons


def test_qdq_node_unit_is_split_if_no_device_supports_it():
    products = SyntheticDevice("products", matmul=0.1)
    check_partition(
        apply_residual_layers, products, SyntheticDevice("rest", 1.0, matmul=None), example=np.ones((2, 4), np.int8)
    )
    assert products.list_step_kinds() == [["matmul"]]


def apply_loop(x):
    return fori_loop(0, 3, lambda _, x: apply_sin_cos_exp(x), x)


def apply_branch(x):
    return cond(x[0] < 0, lambda: ops.sin(x), lambda: ops.cos(x))


@pytest.mark.parametrize(
    ("function", "costs", "steps"),
    [
        (apply_loop, {"while_": 1.0}, [["while"]]),
        (apply_loop, {"while_": 1.1}, [["sin", "cos", "exp"]]),
        (apply_loop, {"while_": None}, [["sin", "cos", "exp"]]),
        (apply_loop, {"cos": None}, [["exp"], ["sin"]]),
        (apply_loop, {"cos": 1.5}, [["while"]]),
        (apply_loop, {"cos": 1.6}, [["exp"], ["sin"]]),
        (apply_branch, {"cos": 2.0}, [["slice", "reshape", "less", "if"]]),
        (apply_branch, {"cos": 2.1}, [["sin"], ["slice", "reshape", "less"]]),
    ],
)
def test_control_flow_is_delegated_unless_splitting_is_cheaper(function, costs, steps):
    device = SyntheticDevice("device", 0.5, **costs)
    check_partition(function, device, CpuDevice())
    assert device.list_step_kinds() == steps


def test_single_device_receives_entire_loop_at_any_cost():
    device = SyntheticDevice("device", 9.0)
    check_partition(apply_loop, device)
    assert device.list_step_kinds() == [["while"]]


def test_error_lists_every_unsupported_operation():
    with pytest.raises(nnrt.UnsupportedError, match=r"\['device'\] runs exp \(in test_part.*, sin .*CpuDevice"):
        check_partition(apply_loop, SyntheticDevice("device", cos=1.0))


@pytest.mark.parametrize("cost", [-1.0, float("nan"), "cheap"])
def test_invalid_cost_raises(cost):
    with pytest.raises(nnrt.Error, match="device 'odd': expected a cost >= 0 or None, got"):
        check_partition(apply_sin_cos_exp, SyntheticDevice("odd", cost), CpuDevice())
