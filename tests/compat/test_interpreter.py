"""Subgraphs, variable tensors and signature runners of `nnrt.compat.Interpreter`, compared with LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

from nnrt.compat import interpreter as compat
from tests.compat.test_interfaces import compare_with_peer, get_error_type
from tests.frontends.tflite.test_control import two_signatures  # noqa: F401
from tests.frontends.tflite.writer import (
    Graph,
    Tensor,
    apply_operator,
    build_model,
    make_input,
    make_variable,
    pack_model,
    write_model,
)

X = np.float32([[1, 2]])


def create_interpreter(module, data):
    resolver = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = module.Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def invoke_interpreter(interpreter, x=X):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def describe_additions(*names):
    """Subgraph `i` adds `10 * (i + 1)`. Its tensors 0, 1 and 2 are the input, the output and the addend."""
    sums = (
        apply_operator("ADD", make_input(X), [10.0 * (index + 1)], out=Tensor(shape=X.shape))
        for index in range(len(names))
    )
    return build_model({name: Graph([total]) for name, total in zip(names, sums, strict=True)})


def write_accumulator():
    """y = state = x + state. Tensor 1 is the state."""
    identity = np.eye(2, dtype="f4")
    x, state = make_input(X), make_variable(X.shape)
    return write_model(
        {"main": Graph([apply_operator("RNN", x, identity, identity, [0.0, 0.0], state, fused_activation_function=0)])}
    )


@pytest.mark.parametrize("names", [("first", "second"), ("first", "second", "third")])
def test_invoke_runs_subgraph_zero_when_no_signature_exports_it(names):
    model = describe_additions(*names)
    del model.signatureDefs[0]

    def run_scenario(module):
        interpreter = create_interpreter(module, pack_model(model))
        yield invoke_interpreter(interpreter), interpreter.get_signature_list()
        yield interpreter.get_signature_runner("second")(in0=X)

    compare_with_peer(run_scenario, litert)


def test_tensors_of_every_subgraph_are_readable():
    def run_scenario(module):
        interpreter = create_interpreter(module, pack_model(describe_additions("first", "second")))
        yield interpreter.num_subgraphs(), interpreter.get_tensor_details(subgraph_index=1)
        interpreter.get_signature_runner("second")(in0=X)
        yield [interpreter.get_tensor(index, subgraph_index=1) for index in range(3)]
        yield get_error_type(interpreter.get_tensor_details, 2), get_error_type(interpreter.get_tensor, 0, 2)

    compare_with_peer(run_scenario, litert)


def test_signature_runner_shares_tensors_with_its_interpreter():
    def run_scenario(module):
        interpreter = create_interpreter(module, pack_model(describe_additions("main")))
        runner = interpreter.get_signature_runner()
        for batch in (X, np.tile(X, (3, 1))):
            runner(in0=batch)["out0"][...] = 0
            yield [interpreter.get_tensor(index) for index in range(3)]
            yield runner.get_input_details(), runner.get_output_details(), interpreter.get_output_details()

    compare_with_peer(run_scenario, litert)


def test_variable_tensor_is_readable_and_writable():
    def run_scenario(module):
        interpreter = create_interpreter(module, write_accumulator())
        yield invoke_interpreter(interpreter), invoke_interpreter(interpreter), interpreter.get_tensor(1)
        interpreter.set_tensor(1, 10 * X)
        yield interpreter.get_tensor(1), invoke_interpreter(interpreter)
        interpreter.tensor(1)()[0, 0] = -5
        yield interpreter.get_signature_runner()(in0=X), interpreter.get_tensor(1)
        yield get_error_type(interpreter.set_tensor, 1, X[0])
        interpreter.set_tensor(1, X)
        interpreter.reset_all_variables()
        yield interpreter.get_tensor(1), invoke_interpreter(interpreter)

    compare_with_peer(run_scenario, litert)


def test_only_reallocation_resets_variable_tensors():
    def run_scenario(module):
        interpreter = create_interpreter(module, write_accumulator())
        for shapes in ([], [X.shape], [(2, 2), X.shape]):
            invoke_interpreter(interpreter)
            for shape in shapes:
                interpreter.resize_tensor_input(0, shape)
            interpreter.allocate_tensors()
            yield interpreter.get_tensor(1)

    compare_with_peer(run_scenario, litert)


def test_reset_all_variables_preserves_resource_variables(two_signatures):  # noqa: F811
    def run_scenario(module):
        interpreter = create_interpreter(module, two_signatures)
        for _ in range(2):
            yield interpreter.get_signature_runner("add")(in0=X[0])
            interpreter.reset_all_variables()

    compare_with_peer(run_scenario, litert)


def test_delegate_warns_and_falls_back_to_cpu():
    delegates = [compat.load_delegate("libabsent.so", {"device": "usb"})]
    with pytest.warns(UserWarning, match="ignores delegates"):
        interpreter = compat.Interpreter(None, pack_model(describe_additions("main")), experimental_delegates=delegates)
    interpreter.allocate_tensors()
    np.testing.assert_array_equal(invoke_interpreter(interpreter), X + 10)
