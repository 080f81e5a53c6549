"""Helpers that build small NNAPI models from NumPy arrays and Python scalars."""

from dataclasses import dataclass, replace

import numpy as np

import nnrt
from nnrt.frontends.nnapi.specification.operands import get_dtype
from nnrt.nnapi import ModelBuilder, OperandType

# The last type of each dtype is its default: TENSOR_QUANT8_ASYMM_SIGNED for int8.
_TENSOR_TYPES = {get_dtype(kind): kind.name for kind in OperandType if kind.name.startswith("TENSOR_")}
_SCALAR_TYPES = {bool: "BOOL", int: "INT32", float: "FLOAT32", np.float16: "FLOAT16"}


@dataclass(frozen=True)
class OperandValue:
    """An operand's declaration, with its input value or its expected output value."""

    type: str
    data: object
    scale: float = 0.0
    zero_point: int = 0
    channel_scales: tuple | None = None
    channel_dim: int | None = None

    @property
    def real(self):
        return (self.data.astype("f8") - self.zero_point) * self.scale

    def add_operand_to(self, builder, dimensions=None):
        dimensions = np.shape(self.data) if dimensions is None else dimensions
        quantization = self.scale, self.zero_point, self.channel_scales, self.channel_dim
        return builder.add_operand(self.type, dimensions, *quantization)


def make_operand_value(data):
    """Wrap `data`. int64 is narrowed to int32 and float64 to float32, and None is an omitted tensor."""
    if isinstance(data, OperandValue):
        return data
    if data is None or type(data) in _SCALAR_TYPES:
        return OperandValue(_SCALAR_TYPES.get(type(data), "TENSOR_FLOAT32"), data)
    data = np.asarray(data)
    data = data.astype({"f8": "f4", "i8": "i4"}.get(data.dtype.str[1:], data.dtype))
    return OperandValue(_TENSOR_TYPES[data.dtype], data)


def make_quantized(real, scale, zero_point=0, dtype="u1", kind=None):
    limits = np.iinfo(dtype)
    operand_value = make_operand_value(
        np.clip(np.rint(np.asarray(real) / scale) + zero_point, limits.min, limits.max).astype(dtype)
    )
    return replace(operand_value, type=kind or operand_value.type, scale=scale, zero_point=zero_point)


@dataclass(frozen=True)
class OperationCase:
    """One operation, its inputs, and the outputs expected of it."""

    kind: str
    inputs: list
    outputs: list
    tolerance: float = 1e-5

    def create_builder(self, input_indexes=(), unknown_output_ranks=False, symbolic_sizes=False):
        """Create a builder whose operands at `input_indexes` are model inputs. The others are constants."""
        builder = ModelBuilder()
        inputs = [
            operand_value.add_operand_to(
                builder,
                [0] * operand_value.data.ndim
                if symbolic_sizes and index in input_indexes and not operand_value.channel_scales
                else None,
            )
            for index, operand_value in enumerate(self.inputs)
        ]
        for index, operand_value in enumerate(self.inputs):
            if index not in input_indexes:
                builder.set_operand_value(inputs[index], operand_value.data)
        outputs = [
            operand_value.add_operand_to(builder, () if unknown_output_ranks else None)
            for operand_value in self.outputs
        ]
        builder.add_operation(self.kind, inputs, outputs)
        builder.identify_inputs_and_outputs([inputs[index] for index in input_indexes], outputs)
        return builder

    def get_tensor_indexes(self):
        return [index for index, operand_value in enumerate(self.inputs) if isinstance(operand_value.data, np.ndarray)]

    def compute_outputs(self, input_indexes=None, unknown_output_ranks=True):
        input_indexes = self.get_tensor_indexes() if input_indexes is None else input_indexes
        return nnrt.Runtime(self.create_builder(input_indexes, unknown_output_ranks).finish()).execute(
            [self.inputs[index].data for index in input_indexes]
        )


def make_case(kind, inputs, *outputs, **options):
    return OperationCase(kind, list(map(make_operand_value, inputs)), list(map(make_operand_value, outputs)), **options)


def build_model(inputs, function):
    """Build a model with `inputs`, each (type, dimensions), whose outputs `function(add_operation, *inputs)` returns.

    `add_operation(kind, operands, *output declarations)` takes operands, Models and values, and returns operands.
    """
    builder = ModelBuilder()

    def resolve_operand(argument):
        if isinstance(argument, OperandIndex):
            return argument
        is_model = isinstance(argument, nnrt.Model)
        index = builder.add_operand("MODEL") if is_model else make_operand_value(argument).add_operand_to(builder)
        builder.set_operand_value(index, argument if is_model else make_operand_value(argument).data)
        return index

    def add_operation(kind, operands, *declarations):
        outputs = [OperandIndex(builder.add_operand(*declaration)) for declaration in declarations]
        builder.add_operation(kind, list(map(resolve_operand, operands)), outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    indexes = [OperandIndex(builder.add_operand(*declaration)) for declaration in inputs]
    outputs = function(add_operation, *indexes)
    builder.identify_inputs_and_outputs(indexes, outputs if isinstance(outputs, list) else [outputs])
    return builder.finish()


class OperandIndex(int):
    """An operand index, as distinct from an integer constant."""
