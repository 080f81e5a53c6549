"""An option that nnrt does not implement is rejected."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnrt
from nnrt.frontends.tflite import LOWERINGS
from tests.frontends.tflite.comparison import assert_matches_litert
from tests.frontends.tflite.writer import (
    Graph,
    apply_operator,
    build_model,
    make_input,
    make_variable,
    pack_model,
    write_model,
)


class FutureTable:
    """A table of a later schema, with `value` in a field that no current table has."""

    def __init__(self, value):
        self.value = value

    def Pack(self, builder):
        builder.StartObject(21)
        builder.PrependInt32Slot(20, self.value, 0)
        return builder.EndObject()


def describe_addition():
    return build_model(Graph([apply_operator("ADD", make_input([1.0]), [2.0], fused_activation_function=0)]))


def test_fully_connected_rejects_quant_spec():
    quant_spec = list(flexbuffers.Dumps({"spec": "unknown_scheme"}))
    product = apply_operator("FULLY_CONNECTED", make_input([[1.0]]), [[2.0]], None, quant_spec=quant_spec)
    with pytest.raises(nnrt.UnsupportedError, match=r"FULLY_CONNECTED.*quant_spec="):
        nnrt.Runtime(write_model(Graph([product])))


def test_option_that_a_lowering_does_not_read_is_rejected(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "GELU", lambda node: node.dequantize_input(0))
    nnrt.Runtime(write_model(Graph([apply_operator("GELU", make_input([1.0]), approximate=False)])))
    with pytest.raises(nnrt.UnsupportedError, match=r"GELU.*approximate=True"):
        nnrt.Runtime(write_model(Graph([apply_operator("GELU", make_input([1.0]), approximate=True)])))


@pytest.mark.parametrize("union_code", [None, 250], ids=["known_table", "unknown_table"])
def test_field_of_a_later_schema_is_rejected_unless_it_has_its_default(union_code):
    model = describe_addition()
    (operator,) = model.subgraphs[0].operators
    operator.builtinOptionsType = union_code or operator.builtinOptionsType
    operator.builtinOptions = FutureTable(0)
    assert nnrt.Runtime(pack_model(model)).execute([[1.0]])[0].tolist() == [3]
    operator.builtinOptions = FutureTable(1)
    with pytest.raises(nnrt.UnsupportedError, match=r"ADD.*unknown field 20"):
        nnrt.Runtime(pack_model(model))


def test_quantization_field_of_a_later_schema_is_rejected():
    model = build_model(Graph([apply_operator("NEG", make_input([1]))]))
    model.subgraphs[0].tensors[0].quantization = FutureTable(1)
    with pytest.raises(nnrt.UnsupportedError, match="quantization"):
        nnrt.Runtime(pack_model(model))


def test_variable_tensor_with_initial_data_is_rejected():
    state = make_variable((1,))
    state.data = struct.pack("<f", 5)
    with pytest.raises(nnrt.UnsupportedError, match="initial data"):
        nnrt.Runtime(write_model(Graph([apply_operator("ADD", make_input([1.0]), state)])))


def test_options_without_effect_are_accepted():
    total = apply_operator("ADD", make_input([1.0]), [2.0], pot_scale_int16=False)
    assert_matches_litert(apply_operator("CAST", total, out="int32", in_data_type=0, out_data_type=2))


def test_basic_lstm_rejects_unimplemented_options():
    for name, value in (("cell_clip", 1.0), ("fused_activation_function", 1)):
        inputs = (
            make_input([[1.0]]),
            make_variable((1, 1)),
            np.ones((4, 2), "f4"),
            np.ones(4, "f4"),
            make_variable((1, 1)),
        )
        outputs = apply_operator("LSTM", *inputs, out=["float32"] * 4, kernel_type=1, **{name: value})
        with pytest.raises(nnrt.UnsupportedError, match=name):
            nnrt.Runtime(write_model(Graph(outputs)))


def test_built_in_custom_operator_rejects_unknown_options():
    def write_detection(**extra_options):
        options = dict.fromkeys(("max_detections", "max_classes_per_detection", "num_classes"), 1)
        options |= {f"{axis}_scale": 1.0 for axis in "yxhw"} | {"nms_iou_threshold": 0.5} | extra_options
        inputs = make_input(np.ones((1, 2, 4), "f4")), make_input(np.ones((1, 2, 1), "f4")), np.ones((2, 4), "f4")
        custom = bytes(flexbuffers.Dumps(options))
        return write_model(
            Graph(apply_operator("TFLite_Detection_PostProcess", *inputs, out=["float32"] * 4, custom=custom))
        )

    nnrt.Runtime(write_detection(_output_quantized=True, detections_per_class=100))
    with pytest.raises(nnrt.UnsupportedError, match=r"soft_nms_sigma=0\.5"):
        nnrt.Runtime(write_detection(soft_nms_sigma=0.5))
