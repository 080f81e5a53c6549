from copy import replace

import numpy as np
import pytest

import nnrt
from nnrt.nnapi import FuseCode, ModelBuilder, OperandType, OperationType
from tests.frontends.nnapi.cases import CASES
from tests.frontends.nnapi.models import OperandValue, build_model, make_case, make_quantized

VARIADIC = {"CONCATENATION", "PACK", "SPLIT"}


def build_two_additions():
    """Operand 3 = operand 0 + operand 1, and 4 = 3 + 1; operand 2 is the fuse code. Added in reverse order."""
    builder = ModelBuilder()
    for index in range(5):
        builder.add_operand(*(("INT32",) if index == 2 else (OperandType.TENSOR_FLOAT32, (2,))))
    builder.set_operand_value(1, [1, 2])
    builder.set_operand_value(2, FuseCode.NONE)
    builder.add_operation(OperationType.ADD, [3, 1, 2], [4])
    builder.add_operation("ADD", [0, 1, 2], [3])
    builder.identify_inputs_and_outputs([0], [4])
    return builder


def execute_builder(builder):
    return nnrt.Runtime(builder.finish()).execute([[10, 20]])[0].tolist()


def test_finish_sorts_operations_topologically():
    assert execute_builder(build_two_additions()) == [12, 24]


def test_set_operand_value_copies_the_value():
    builder, value = build_two_additions(), np.array([3, 4], "f4")
    builder.set_operand_value(1, value)
    value[:] = 0
    assert execute_builder(builder) == [16, 28]


@pytest.mark.parametrize("offset", [0, 3, 56])
def test_pool_constant_shares_memory_with_the_pool(offset):
    builder, pool = build_two_additions(), nnrt.MemoryPool(64)
    pool.array("f4", 2, offset)[:] = 5, 6
    builder.set_operand_value_from_memory(1, pool, offset, 8)
    model = builder.finish()
    assert model.pools == [pool] and np.shares_memory(model.main.operands[1].value, pool.array("u1", 64))
    del builder, pool
    assert nnrt.Runtime(model).execute([[10, 20]])[0].tolist() == [20, 32]


def test_tensor_specs_have_operand_names_and_quantization():
    builder = ModelBuilder()
    x = builder.add_operand("TENSOR_QUANT8_ASYMM", (0, 2), 0.5, 3, name="quantized")
    y = builder.add_operand("TENSOR_FLOAT32")
    builder.add_operation("DEQUANTIZE", [x], [y])
    builder.identify_inputs_and_outputs([x], [y])
    model = builder.finish()
    assert model.inputs == (nnrt.TensorSpec("quantized", "u1", (None, 2), nnrt.Quantization(0.5, 3)),)
    assert model.outputs == (nnrt.TensorSpec("operand 1", "f4", None),)


def test_finished_builder_rejects_further_calls():
    builder = build_two_additions()
    builder.finish()
    for call in (builder.finish, lambda: builder.add_operand("INT32"), lambda: builder.set_operand_value(1, [0, 0])):
        with pytest.raises(nnrt.ModelError, match="already finished"):
            call()


def test_remove_dead_operands_drops_unused_models_pools_and_extensions():
    builder, floats = build_two_additions(), ("TENSOR_FLOAT32", (2,))
    unused = build_model([floats], lambda add_operation, x: add_operation("com.example.Unused", [x], floats))
    builder.set_operand_value(builder.add_operand("MODEL"), unused)
    builder.set_operand_value_from_memory(builder.add_operand(*floats), nnrt.MemoryPool(8), 0, 8)
    model = builder.finish()
    pruned = nnrt.remove_dead_operands(model)
    sizes = [[len(items) for items in (m.main.operands, m.referenced, m.pools, m.extensions)] for m in (model, pruned)]
    assert sizes == [[7, 1, 1, 1], [5, 0, 0, 0]]
    assert nnrt.Runtime(pruned).execute([[10, 20]])[0].tolist() == [12, 24]


def make_add_operand_call(*declaration, **options):
    return lambda builder: builder.set_operand_value(builder.add_operand(*declaration, **options), None)


PER_CHANNEL = "TENSOR_QUANT8_SYMM_PER_CHANNEL"
INVALID_CALLS = {
    "operand 5: 'TENSOR_FLOAT64' is not a valid": make_add_operand_call("TENSOR_FLOAT64"),
    "operand 5: <OperationType.ADD": make_add_operand_call(OperationType.ADD),
    "operand 5: INT32 has no dimensions": make_add_operand_call("INT32", (1,)),
    "operand 5: each dimension": make_add_operand_call("TENSOR_INT32", (-1,)),
    "operand 5: .*limits.rank": make_add_operand_call("TENSOR_INT32", (1,) * 17),
    "operand 5: .*limits.memory_bytes": make_add_operand_call("TENSOR_INT32", (1 << 20, 1 << 20)),
    "operand 5: the scale of TENSOR_FLOAT32 must be 0": make_add_operand_call("TENSOR_FLOAT32", (), 1.0),
    "operand 5: a scale must be positive and finite, got 0": make_add_operand_call("TENSOR_QUANT8_ASYMM"),
    "operand 5: a scale must be positive and finite, got nan": make_add_operand_call("TENSOR_QUANT16_SYMM", (), np.nan),
    "operand 5: .*from -128 to 127": make_add_operand_call("TENSOR_QUANT8_ASYMM_SIGNED", (), 1.0, 128),
    "operand 5: .*QUANT8_SYMM must be 0": make_add_operand_call("TENSOR_QUANT8_SYMM", (), 1.0, 1),
    "operand 5: .*needs channel_scales": make_add_operand_call(PER_CHANNEL, (2,)),
    "operand 5: channel_dim 1": make_add_operand_call(PER_CHANNEL, (2, 0), channel_scales=[1], channel_dim=1),
    "operand 5: expected 2 channel_scales": make_add_operand_call(PER_CHANNEL, (2,), channel_scales=[1], channel_dim=0),
    "operand 5: .*has no channel_scales": make_add_operand_call(
        "TENSOR_INT32", (1,), channel_scales=[1], channel_dim=0
    ),
    "operand 5 is never written": lambda builder: builder.add_operand("INT32"),
    "operand 5: a constant must declare": lambda builder: builder.set_operand_value(
        builder.add_operand("TENSOR_INT32", (0,)), [1]
    ),
    "operand 5: expected a Model from": lambda builder: builder.set_operand_value(
        builder.add_operand("MODEL"), builder
    ),
    "operand 1: .*expected operand type MODEL": lambda builder: builder.set_operand_value(
        1, build_two_additions().finish()
    ),
    "operand 1: expected a value of shape": lambda builder: builder.set_operand_value(1, [1, 2, 3]),
    "operand 2: expected a value of type int32": lambda builder: builder.set_operand_value(2, 0.5),
    "operand 2: value 4294967296 is out of range": lambda builder: builder.set_operand_value(2, 1 << 32),
    "operand 9 is out of range": lambda builder: builder.set_operand_value(9, 0),
    "operand 1: .*ends at byte 12": lambda builder: builder.set_operand_value_from_memory(1, nnrt.MemoryPool(8), 4, 8),
    "operand 1: .*negative": lambda builder: builder.set_operand_value_from_memory(1, nnrt.MemoryPool(8), -8, 8),
    "operand 1: expected length=8.*got 4": lambda builder: builder.set_operand_value_from_memory(
        1, nnrt.MemoryPool(8), 0, 4
    ),
    r"operation 0 \(ADD\): input 1 \(y\), operand 1, has no value": lambda builder: builder.set_operand_value(1, None),
    r"operation 1 \(ADD\) writes operand 3": lambda builder: builder.set_operand_value(3, [0, 0]),
    "operation 2: 'ADDD' is not a valid": lambda builder: builder.add_operation("ADDD", [0], [3]),
    r"operation 2 \(NEG\): operand -1 is out of range": lambda builder: builder.add_operation("NEG", [-1], [3]),
    r"operation 2 \(NEG\) writes operand 0": lambda builder: builder.add_operation("NEG", [4], [0]),
    "operand 3 is written twice": lambda builder: builder.add_operation("NEG", [0], [3]),
    r"cycle through operand \d: operation \d \(\w+\) ->": lambda builder: (
        builder.add_operation("NEG", [4], [0]),
        builder.identify_inputs_and_outputs([], [4]),
    ),
    r"operand 0 is never written.*operation 1 \(ADD\) reads it": lambda builder: builder.identify_inputs_and_outputs(
        [], [4]
    ),
    "outputs: operand 5 is out of range": lambda builder: builder.identify_inputs_and_outputs([0], [5]),
    "outputs: operand 0 is already a SUBGRAPH_INPUT": lambda builder: builder.identify_inputs_and_outputs([0], [4, 0]),
    "inputs: operand 1 is already a CONSTANT": lambda builder: builder.identify_inputs_and_outputs([0, 1], [4]),
    "needs an operation, and an output": lambda builder: builder.identify_inputs_and_outputs([0], []),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_makes_finish_raise(message):
    builder = build_two_additions()
    INVALID_CALLS[message](builder)
    with pytest.raises(nnrt.ModelError, match=message):
        builder.finish()


def assert_rejected(case, message, **changes):
    with pytest.raises(nnrt.ModelError, match=rf"operation 0 \({case.kind}\): .*{message}"):
        replace(case, **changes).create_builder().finish()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind)
def test_finish_checks_operand_types_and_counts(case):
    case.create_builder().finish()
    invalid_operand = OperandValue("UINT32", 0)  # No operation has a UINT32 parameter.
    for direction, first in (("inputs", 0), ("outputs", len(case.inputs))):
        operands = getattr(case, direction)
        for index in range(len(operands)):
            changed = [*operands[:index], invalid_operand, *operands[index + 1 :]]
            assert_rejected(
                case, f"operand {first + index}, has the wrong type: expected .*got UINT32", **{direction: changed}
            )
        if case.kind not in VARIADIC:
            assert_rejected(case, f"expected .* {direction}, got", **{direction: operands + operands[-1:] * 20})
    assert_rejected(case, "inputs, got 0", inputs=[])


def test_finish_checks_ranks_and_sizes():
    x, five = np.ones((2, 3)), np.ones((1,) * 5)
    assert_rejected(make_case("ADD", [x, five, 0], x), "operand 1, must have rank at most 4, got 5")
    assert_rejected(make_case("ABS", [x], x.T), "axis 0 of output 0, operand 1, is 3, expected 2")
    assert_rejected(make_case("FULLY_CONNECTED", [x, x, x[0], 0], x), r"axis 0 of input 2 \(bias\), operand 2, is 3")
    assert_rejected(make_case("PAD", [x, [[1, 1]]], x), "operand 1, is 1, expected 2 to match the rank of input 0")


def test_finish_checks_quantization():
    x, other = make_quantized(np.ones((1, 1, 1, 1)), 0.5), make_quantized(np.ones((1, 1, 1, 1)), 0.25)
    bias, rest = OperandValue("TENSOR_INT32", [0], 0.25), [1, 1, 1, 0]
    per_channel = OperandValue(PER_CHANNEL, x.data, channel_scales=(0.5,), channel_dim=3)
    assert_rejected(make_case("LOGISTIC", [x], x), "operand 1, must have scale 0.00390625 and zero_point 0")
    assert_rejected(make_case("RESHAPE", [x, [-1]], other), "operand 2, has scale 0.25 .*operand 0, has scale 0.5")
    assert_rejected(make_case("MUL", [x, x, 0], other), "operand 3, must have a scale above")
    assert_rejected(make_case("CONV_2D", [x, other, bias, *rest], x), "operand 2, must have scale 0.125")
    assert_rejected(make_case("CONV_2D", [x, per_channel, [0], *rest], x), "operand 1, must have channel_dim 0")
    assert_rejected(
        make_case("DEPTHWISE_CONV_2D", [x, per_channel, bias, 1, *rest], x), "operand 2, must have scale 0,"
    )
