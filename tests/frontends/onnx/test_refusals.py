"""Attributes, inputs and outputs that a lowering does not implement are refused, and harmless ones are accepted."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import nnrt
from nnrt.frontends.onnx import lowering
from nnrt.frontends.onnx.node import LOWERINGS, Lowering
from nnrt.frontends.onnx.operators import import_all_families
from nnrt.frontends.onnx.schemas import MICROSOFT, ONNX
from tests.frontends.onnx.comparison import GraphInput, build_single_node_model, check_node, make_float32, parse_model
from tests.support import assert_outputs_close, generate_normal

X = generate_normal(2, 3, 4, 5)


def run_node(kind, *arrays, **options):
    proto, input_arrays = build_single_node_model(kind, *arrays, **options)
    return nnrt.Runtime(proto.SerializeToString(), threads=1).execute(input_arrays)


def test_unread_standard_attribute_is_refused_unless_it_has_its_default(monkeypatch):
    import_all_families()
    monkeypatch.setitem(LOWERINGS, (ONNX, "Elu"), Lowering(lambda _, x: -x, False, ""))
    assert_outputs_close(run_node("Elu", X, alpha=1.0), [-X])
    with pytest.raises(nnrt.UnsupportedError, match=r"node: Elu with the attribute alpha=0\.5"):
        run_node("Elu", X, alpha=0.5)


@pytest.mark.parametrize("kind", ["com.microsoft.Gelu", "com.microsoft.QuickGelu", "Affine"])
@pytest.mark.parametrize("value", [0, 1, "tanh", [1, 2], np.float32([1, 2])])
def test_unknown_attribute_is_refused_for_any_value(kind, value):
    attribute = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(nnrt.UnsupportedError, match=r"node: .* new_option="):
        run_node(kind, X, new_option=attribute)


def test_unknown_attribute_is_refused_when_lowering_is_delegated():
    with pytest.raises(nnrt.UnsupportedError, match="new_option"):
        run_node("com.microsoft.GridSample", X, generate_normal(2, 3, 3, 2), align_corners=1, new_option=1)


def test_unknown_trailing_input_is_refused():
    with pytest.raises(nnrt.UnsupportedError, match="input 2 of FastGelu"):
        run_node("com.microsoft.FastGelu", X, generate_normal(5), generate_normal(5))


@pytest.mark.parametrize("results", [lambda x: [x], lambda x: [x, None]], ids=["short", "none"])
def test_unproduced_output_is_refused_only_if_used(monkeypatch, results):
    monkeypatch.setitem(LOWERINGS, ("local", "Pair"), Lowering(lambda _, x: results(x), False, ""))

    def build_runtime(last_node):
        text = f"g (float[2] x) => (float[2] y) {{ [pair] a, b = local.Pair(x)  y = {last_node} }}"
        return nnrt.Runtime(parse_model(text).SerializeToString())

    assert_outputs_close(build_runtime("Neg(a)").execute([make_float32(1, 2)]), [make_float32(-1, -2)])
    for last_node in ("Identity(b)", "Clip(a, b)"):
        with pytest.raises(nnrt.UnsupportedError, match=r"pair: output 1 of Pair, 'b'"):
            build_runtime(last_node)


@pytest.mark.parametrize(
    ("kind", "constants", "options"),
    [
        ("BatchNormalization", [make_float32(1, 2, 3)] * 4, {"momentum": 0.5}),
        ("Dropout", [], {"seed": 3}),
        ("MaxPool", [], {"kernel_shape": [2, 2], "storage_order": 1, "auto_pad": "VALID", "pads": [0] * 4}),
        ("Pad", [], {"opset": 10, "pads": [0, 0, 1, 1] * 2, "mode": "edge", "value": 2.0}),
        ("ReduceSum", [[1]], {"noop_with_empty_axes": 1}),
        ("TopK", [GraphInput([1])], {"sorted": 0, "outputs": 2}),
        ("LayerNormalization", [generate_normal(5)], {"opset": 14, "stash_type": 1}),
        ("SimplifiedLayerNormalization", [generate_normal(5)], {"stash_type": 1, "axis": -1}),
    ],
)
def test_attribute_without_effect_is_accepted(kind, constants, options):
    check_node(kind, X, *constants, **options)


@pytest.mark.parametrize(
    ("kind", "constants", "options", "message"),
    [
        ("Conv", [generate_normal(2, 3, 3, 3)], {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("QuantizeLinear", [np.float32(1), np.uint8(0)], {"output_dtype": TensorProto.INT8}, "output_dtype"),
        ("Split", [], {"num_outputs": 3, "outputs": 2}, "num_outputs"),
    ],
)
def test_attribute_that_contradicts_the_node_is_an_error(kind, constants, options, message):
    with pytest.raises(nnrt.Error, match=message):
        run_node(kind, X, *constants, **options)


def test_microsoft_input_counts_do_not_exceed_onnx_runtime_schemas():
    input_counts = {
        schema.name: len(schema.inputs) for schema in get_all_operator_schema() if schema.domain == MICROSOFT
    }
    for kind, count in lowering._MICROSOFT_INPUT_COUNTS.items():
        assert count <= input_counts[kind]


def test_every_option_of_group_query_attention_is_accepted_at_its_default():
    (schema,) = (definition for definition in get_all_operator_schema() if definition.name == "GroupQueryAttention")
    protos = {
        name: onnx.AttributeProto.FromString(definition._default_value)
        for name, definition in schema.attributes.items()
    }
    defaults = {name: onnx.helper.get_attribute_value(proto) for name, proto in protos.items() if proto.type}
    inputs = [
        generate_normal(1, 3, 16),
        generate_normal(1, 3, 8),
        generate_normal(1, 3, 8, seed=1),
        None,
        None,
        np.int32([2]),
        np.int32(3),
    ]
    check_node("com.microsoft.GroupQueryAttention", *inputs, num_heads=2, kv_num_heads=1, outputs=3, **defaults)
