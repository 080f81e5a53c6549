"""The reader's handling of unusual, unsupported and damaged files."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnrt
from nnrt import extensions
from nnrt.frontends.tflite import CUSTOM_LOWERINGS, LOWERINGS
from nnrt.frontends.tflite.schema import OPERATOR_NAMES
from tests.frontends.tflite.writer import (
    Graph,
    Tensor,
    apply_operator,
    build_model,
    make_constant,
    make_input,
    make_table,
    pack_model,
    write_model,
)


def build_small_graph():
    return Graph(
        [apply_operator("TANH", apply_operator("ADD", make_input([1.0, 2.0]), [3.0, 4.0], fused_activation_function=1))]
    )


def test_builtin_lowerings_are_schema_operators():
    assert set(LOWERINGS) <= set(OPERATOR_NAMES.values())
    assert not set(CUSTOM_LOWERINGS) & set(OPERATOR_NAMES.values())


def test_constants_are_views_of_the_file():
    (value,) = (
        operand.value
        for operand in nnrt.load(write_model(build_small_graph())).main.operands
        if operand.value is not None
    )
    assert value.tolist() == [3, 4]
    assert not value.flags.owndata
    assert not value.flags.writeable


def test_buffer_after_the_flatbuffer_is_read():
    model = build_model(build_small_graph())
    model.buffers[1] = make_table("Buffer", offset=4096, size=8)
    data = pack_model(model).ljust(4096, b"\0") + struct.pack("<2f", -1, -1.5)
    np.testing.assert_allclose(nnrt.Runtime(data).execute([[1.0, 2.0]])[0], np.tanh([0, 0.5]), rtol=1e-6)


@pytest.mark.parametrize("cleared_field", ["builtinCode", "deprecatedBuiltinCode"])
def test_larger_operator_code_takes_precedence(cleared_field):
    model = build_model(build_small_graph())
    setattr(model.operatorCodes[1], cleared_field, 0)
    assert [operation.kind for operation in nnrt.load(pack_model(model)).main.operations] == ["ADD", "TANH"]


def test_specs_report_quantization_and_unknown_ranks():
    model = build_model(Graph([apply_operator("RELU", make_input(np.int8([1, 2]), 0.5, -3, name="x"))]))
    model.subgraphs[0].tensors[0].hasRank = True
    loaded = nnrt.load(pack_model(model))
    assert loaded.inputs == (nnrt.TensorSpec("x", "int8", (2,), nnrt.Quantization(0.5, -3)),)
    assert loaded.outputs[0].shape is None


def test_unsupported_error_lists_every_feature():
    strings = apply_operator("SKIP_GRAM", make_input([1.0]), out="STRING")
    model = build_model(
        Graph(
            [apply_operator("FlexErf", apply_operator("NEG", strings, out="FLOAT8_E5M2"), out="complex64", custom=b"")]
        )
    )
    model.operatorCodes[1].builtinCode = 999
    with pytest.raises(nnrt.UnsupportedError) as raised:
        nnrt.Runtime(pack_model(model))
    for part in ("SKIP_GRAM", "FlexErf", "builtin operator 999", "type STRING", "type FLOAT8_E5M2", "complex"):
        assert part in str(raised.value)


def test_constant_without_data_is_rejected():
    with pytest.raises(nnrt.UnsupportedError, match="'weights' has no data"):
        nnrt.load(write_model(Graph([apply_operator("ADD", make_input([1.0]), Tensor(shape=(1,), name="weights"))])))


@pytest.mark.parametrize(
    "custom, attributes",
    [
        (
            bytes(flexbuffers.Dumps({"gain": 2.5, "axes": [1, 2], "mode": "a"})),
            {"gain": 2.5, "axes": [1, 2], "mode": "a"},
        ),
        (b"\x01\x02\x03", {"options": b"\x01\x02\x03"}),
        (b"", {}),
    ],
)
def test_custom_operator_runs_its_extension(custom, attributes):
    received_attributes = []
    extensions.register_extension(
        "Double", lambda x, **_: x, lambda x, **arguments: received_attributes.append(arguments) or 2 * x
    )
    try:
        runtime = nnrt.Runtime(write_model(Graph([apply_operator("Double", make_input([1.0, 2.0]), custom=custom)])))
        assert runtime.execute([[1.0, 2.0]])[0].tolist() == [2, 4]
    finally:
        extensions.unregister_extension("Double")
    assert received_attributes == [attributes]


def write_modified_model(path, value):
    """Return the small graph's file, with the field at a dotted `path` replaced."""
    parent = model = build_model(build_small_graph())
    *parent_keys, last = path.split(".")
    for key in parent_keys:
        parent = parent[int(key)] if key.isdigit() else getattr(parent, key)
    setattr(parent, last, value)
    return pack_model(model)


@pytest.mark.parametrize(
    "path, value, message",
    [
        ("version", 2, "version 2"),
        ("subgraphs", [], "at least 1 subgraph"),
        ("subgraphs.0.outputs", [9], "tensor index 9 is out of range"),
        ("subgraphs.0.operators.0.inputs", [0, -2], "tensor index -2 is out of range"),
        ("subgraphs.0.operators.0.inputs", [0], "input 1 is missing"),
        ("subgraphs.0.operators.0.inputs", [0, 3], "before"),
        ("subgraphs.0.operators.1.outputs", [3, 1], "already has a value"),
        ("subgraphs.0.operators.0.opcodeIndex", 7, "operator code index 7 is out of range"),
        ("subgraphs.0.tensors.1.buffer", 5, "buffer index 5 is out of range"),
        ("subgraphs.0.tensors.1.shape", [3], "expected a buffer of 12 bytes"),
        ("subgraphs.0.tensors.1.shape", [-2, -1], "expected a static shape"),
        ("subgraphs.0.tensors.1.shape", [2**30] * 3, "memory_bytes"),
        ("subgraphs.0.tensors.1.shape", [1] * 40, "rank 40"),
        ("subgraphs.0.tensors.0.shape", [5], "ADD t2: sizes 5 and 2 do not broadcast"),
        ("buffers.1.offset", 10**9, "damaged"),
    ],
)
def test_invalid_file_error_names_the_cause(path, value, message):
    with pytest.raises(nnrt.ModelError, match=message):
        nnrt.Runtime(write_modified_model(path, value))


def test_scale_count_must_equal_axis_size():
    with pytest.raises(nnrt.ModelError, match="3 scales"):
        nnrt.load(
            write_model(
                Graph([apply_operator("DEQUANTIZE", make_constant(np.int8([[1, 2]]), [1.0, 2.0, 3.0]), out="float32")])
            )
        )


def test_recursive_subgraph_is_rejected():
    branches = {"then_subgraph_index": 0, "else_subgraph_index": 0}
    with pytest.raises(nnrt.ModelError, match="references itself"):
        nnrt.load(write_model(Graph([apply_operator("IF", make_input(True), **branches)])))


def test_every_truncation_is_rejected():
    data = write_model(build_small_graph())
    for length in range(8, len(data) - 8, 3):
        with pytest.raises(nnrt.ModelError):
            nnrt.load(data[:length])


def test_oversized_vector_length_is_rejected():
    data = write_model(build_small_graph())
    with pytest.raises(nnrt.ModelError):
        nnrt.load(data.replace(struct.pack("<I", 4), struct.pack("<I", 2**31), 1000))


@pytest.mark.parametrize(
    "kind, parameters, options, message",
    [
        ("SLICE", [[2], make_input([2])], {}, "out of range for size 3"),
        ("GATHER", [make_input([3])], {}, "index 3 is out of range"),
        ("STRIDED_SLICE", [make_input([3]), [4], [1]], {"shrink_axis_mask": 1}, "index 3 is out of range"),
    ],
)
def test_out_of_range_index_is_an_error(kind, parameters, options, message):
    graph = Graph(
        [apply_operator(kind, make_input([1.0, 2.0, 3.0]), *parameters, out=Tensor(name="result"), **options)]
    )
    with pytest.raises(nnrt.ExecutionError, match=f"{kind} result.*{message}"):
        nnrt.Runtime(write_model(graph)).execute(graph.get_examples())


def test_non_integer_axis_is_rejected():
    with pytest.raises(nnrt.ModelError, match="expected an integer type"):
        nnrt.Runtime(write_model(Graph([apply_operator("EXPAND_DIMS", make_input([1.0]), np.float32("nan"))])))


def test_unnamed_custom_operator_is_unsupported():
    with pytest.raises(nnrt.UnsupportedError, match="no name"):
        nnrt.Runtime(write_model(Graph([apply_operator("", make_input([1.0]), custom=b"")])))


def test_exponential_inlining_is_rejected():
    graph = Graph([x := Tensor()], [x])
    for _ in range(40):
        x = y = make_input(1.0)
        for _ in range(2):
            y = apply_operator("STABLEHLO_COMPOSITE", y, decomposition_subgraph_index=graph)
        graph = Graph([y], [x])
    with pytest.raises(nnrt.ModelError, match=r"limits\.operations"):
        nnrt.load(write_model(graph))
