"""Control flow, variables and signatures."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import nnrt
from tests.frontends.tflite.comparison import assert_matches_litert
from tests.frontends.tflite.writer import Graph, Tensor, apply_operator, make_constant, make_input, write_model


def build_subgraph(function, *templates):
    """Return the Graph of `function`, which returns output Tensors and Operators to run for their side effects."""
    inputs = [Tensor(template.dtype, template.shape) for template in templates]
    results = function(*inputs)
    outputs = [result for result in results if isinstance(result, Tensor)]
    return Graph(outputs, inputs, [result for result in results if result not in outputs])


def build_while_loop(condition, body, *initial):
    graphs = {
        "cond_subgraph_index": build_subgraph(condition, *initial),
        "body_subgraph_index": build_subgraph(body, *initial),
    }
    return apply_operator("WHILE", *initial, out=[x.dtype for x in initial], **graphs)


def compare_count_to_limit(count, limit, *_):
    return [apply_operator("LESS", count, limit, out="bool")]


def make_handle(name):
    return apply_operator("VAR_HANDLE", out="RESOURCE", shared_name=name, container="")


def read_variable(resource, shape=(2,)):
    return apply_operator("READ_VARIABLE", resource, out=Tensor(shape=shape))


def assign_variable(resource, value):
    return apply_operator("ASSIGN_VARIABLE", resource, value, out=[])


def make_initializer(**initial):
    graph = Graph([], effects=[assign_variable(make_handle(name), value) for name, value in initial.items()])
    return lambda: apply_operator("CALL_ONCE", out=[], init_subgraph_index=graph)


def test_if_supports_branches_of_different_shapes(values):
    x = values.make_input((2, 3))
    branches = {
        "then_subgraph_index": build_subgraph(lambda x: [apply_operator("TANH", x)], x),
        "else_subgraph_index": build_subgraph(lambda x: [apply_operator("CONCATENATION", x, x, axis=0)], x),
    }
    condition = make_input([True])
    assert_matches_litert(
        apply_operator("IF", condition, x, out="float32", **branches), inputs=[[x.example, np.array([False])]]
    )


def test_while_supports_growing_swapped_and_invariant_carries(values):
    def build_body(count, limit, rows, a, b):
        return [
            apply_operator("ADD", count, 1),
            limit,
            apply_operator("CONCATENATION", rows, a, axis=0),
            b,
            apply_operator("MUL", a, b),
        ]

    initial = [make_input(0), make_input(3), *(values.make_input((1, 4)) for _ in range(3))]
    other_inputs = [
        [np.array(0, "i4"), np.array(trip_count, "i4"), *(x.example for x in initial[2:])] for trip_count in (0, 5)
    ]
    assert_matches_litert(build_while_loop(compare_count_to_limit, build_body, *initial), inputs=other_inputs)


def test_invalid_branch_fails_only_when_taken(values):
    x = values.make_input((2, 3))
    branches = {
        "then_subgraph_index": build_subgraph(lambda x: [apply_operator("NEG", x)], x),
        "else_subgraph_index": build_subgraph(lambda x: [apply_operator("RESHAPE", x, [4, 4])], x),
    }
    runtime = nnrt.Runtime(write_model(Graph([apply_operator("IF", make_input(True), x, out="float32", **branches)])))
    np.testing.assert_array_equal(runtime.execute([x.example, True])[0], -x.example)
    with pytest.raises(nnrt.ExecutionError, match="RESHAPE"):
        runtime.execute([x.example, False])


def build_accumulator(initialize):
    """Return a graph that adds its input to the variable "total" and outputs the previous value."""
    first, x, total = initialize(), make_input([0.5, -1.0]), make_handle("total")
    previous = read_variable(total)
    return Graph(
        [previous], effects=[first, assign_variable(total, apply_operator("ADD", previous, x, out=Tensor(shape=(2,))))]
    )


@pytest.mark.parametrize(
    "initial", [lambda: [1.0, 2.0], lambda: apply_operator("FILL", [2], 7.0, out=Tensor(shape=(2,)))]
)
def test_resource_variable_persists_between_executions(initial):
    assert_matches_litert(build_accumulator(make_initializer(total=initial())), calls=3)


@pytest.mark.parametrize("passes_handle", [False, True])
def test_variable_assignment_in_loop_body_persists(passes_handle):
    def build_body(count, limit, *handles):
        total = handles[0] if handles else make_handle("total")
        doubled = apply_operator("MUL", read_variable(total), 2.0, out=Tensor(shape=(2,)))
        return [apply_operator("ADD", count, 1), limit, *handles, assign_variable(total, doubled)]

    first, total = make_initializer(total=[1.0, 3.0])(), make_handle("total")
    count, *_ = build_while_loop(
        compare_count_to_limit, build_body, make_constant(0), make_input(3), *[total] * passes_handle
    )
    assert_matches_litert(Graph([count, read_variable(total)], effects=[first]), calls=2)


def test_variables_can_be_inspected_and_reset():
    runtime = nnrt.Runtime(write_model(build_accumulator(make_initializer(total=[1.0, 2.0]))))
    runtime.execute([[10.0, 20.0]])
    assert runtime.variables["total"].tolist() == [11, 22]
    runtime.reset()
    assert runtime.execute([[10.0, 20.0]])[0].tolist() == [1, 2]


def test_variable_can_change_shape():
    first, x, history = make_initializer(history=[1.0, 2.0])(), make_input([0.5]), make_handle("history")
    longer = apply_operator("CONCATENATION", read_variable(history), x, axis=0)
    runtime = nnrt.Runtime(write_model(Graph([longer], effects=[first, assign_variable(history, longer)])))
    assert [runtime.execute([[new]])[0].tolist() for new in (3.0, 4.0)] == [[1, 2, 3], [1, 2, 3, 4]]


@pytest.fixture
def two_signatures():
    initialize = make_initializer(total=[1.0, 2.0])
    first = initialize()
    scaled = apply_operator(
        "MUL",
        read_variable(make_handle("total")),
        make_input(3.0, name="factor"),
        out=Tensor(shape=(2,), name="scaled"),
    )
    return write_model({"add": build_accumulator(initialize), "scale": Graph([scaled], effects=[first])})


def test_signatures_share_variables(two_signatures):
    reference, add = Interpreter(model_content=two_signatures), nnrt.Runtime(two_signatures, signature="add")
    runtimes = {"add": add, "scale": add.signature("scale")}
    for name, value in [("scale", 2), ("add", [5, 6]), ("scale", 3), ("add", [1, 1]), ("add", [0, 0])]:
        expected = reference.get_signature_runner(name)(in0=np.array(value, "f4"))
        np.testing.assert_array_equal(runtimes[name].execute({"in0": np.array(value, "f4")})["out0"], expected["out0"])


def test_tensor_names_are_aliases_of_signature_names(two_signatures):
    runtime = nnrt.Runtime(two_signatures, signature="scale")
    assert [spec.name for spec in (*runtime.inputs, *runtime.outputs)] == ["in0", "out0"]
    assert runtime.execute({"factor": 2.0})["scaled"].tolist() == [2, 4]


@pytest.mark.parametrize("signature", [None, "other"])
def test_missing_or_unknown_signature_error_lists_signatures(two_signatures, signature):
    with pytest.raises(nnrt.InputError, match=r"\['add', 'scale'\]"):
        nnrt.load(two_signatures, signature=signature)


def test_dynamic_dimensions_need_only_one_plan(values):
    x = make_input(values.make_array((1, 3, 4)), signature=(-1, -1, 4))
    masks = {"begin_mask": 0, "end_mask": 0}
    batch = apply_operator("STRIDED_SLICE", apply_operator("SHAPE", x, out="int32", out_type=2), [0], [1], [1], **masks)
    hidden = apply_operator("FULLY_CONNECTED", x, values.make_weights((5, 4)), None, keep_num_dims=True)
    graph = Graph([apply_operator("RESHAPE", hidden, apply_operator("CONCATENATION", batch, [-1], axis=0))])
    other_inputs = [[values.make_array(shape)] for shape in ((2, 7, 4), (5, 1, 4))]
    assert_matches_litert(graph, inputs=other_inputs)
    runtime = nnrt.Runtime(write_model(graph))
    runtime.prepare(freeze=True)
    assert runtime.inputs[0].shape == (None, None, 4)
    assert [runtime.execute(arrays)[0].shape for arrays in other_inputs] == [(2, 35), (5, 5)]


def test_unseeded_random_values_differ_between_executions():
    runtime = nnrt.Runtime(
        write_model(Graph([apply_operator("RANDOM_UNIFORM", make_input([4000]), out="float32", seed=0)]))
    )
    first, second = (runtime.execute([[4000]])[0] for _ in range(2))
    assert abs(first.mean() - 0.5) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15


def test_variable_tensors_with_duplicate_names_are_all_listed():
    states = [Tensor(shape=(1,), name="state", is_variable=True) for _ in range(2)]
    assert len(nnrt.Runtime(write_model(Graph([apply_operator("ADD", *states)]))).variables) == 2
