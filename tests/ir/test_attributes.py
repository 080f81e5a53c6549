"""The graph verifier checks attributes against each operation's declaration."""

import numpy as np
import pytest

import nnrt
from nnrt.ir.registry import DEFINITIONS, load_core_operations
from nnrt.passes.graph_check import check_graph


def trace_pool():
    model = nnrt.trace(lambda x: nnrt.ops.max_pool(x, (2,), pads="same"), nnrt.TensorSpec("x", np.float32, (1, "n", 3)))
    check_graph(model.main, "after tracing")
    return model.main, model.main.operations[-1].attributes


def test_verifier_rejects_missing_and_undeclared_keys():
    graph, attributes = trace_pool()
    attributes["stride"] = attributes["strides"]
    with pytest.raises(AssertionError, match=r"of PoolAttributes, got .*'stride', 'strides'"):
        check_graph(graph, "after a pass")
    del attributes["stride"], attributes["strides"]
    with pytest.raises(AssertionError, match=r"expected the attributes .*'strides'"):
        check_graph(graph, "after a pass")


@pytest.mark.parametrize(
    ("name", "value"),
    [("function", "median"), ("strides", [1]), ("strides", (1.0,)), ("pads", ((0, 0, 0),)), ("window", ("n",))],
)
def test_verifier_rejects_value_of_wrong_type(name, value):
    graph, attributes = trace_pool()
    attributes[name] = value
    with pytest.raises(AssertionError, match=f"attribute '{name}': expected"):
        check_graph(graph, "after a pass")


def test_core_operations_declare_attributes_and_description():
    load_core_operations()
    assert nnrt.register_extension  # This import defines the operations of extensions.
    modules = ("nnrt.ir.", "nnrt.extensions")
    definitions = [definition for definition in DEFINITIONS.values() if definition.infer.__module__.startswith(modules)]
    assert len(definitions) > 80
    assert [
        definition.kind for definition in definitions if not (definition.attributes and definition.description)
    ] == []
