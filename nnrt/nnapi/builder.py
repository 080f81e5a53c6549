"""The model builder. As in NNAPI, one invalid call invalidates the model: `finish` raises the first error."""

import contextlib
import enum
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from nnrt import extensions
from nnrt.errors import InputError, ModelError, escape_unprintable
from nnrt.frontends.nnapi.specification.enumerations import FORMAT, OperandType, OperationType
from nnrt.frontends.nnapi.specification.operands import (
    convert_constant_value,
    declare_operand,
    describe_operand,
    get_constant_shape,
)
from nnrt.frontends.nnapi.specification.validation import sort_topologically, validate_and_get_required_inputs
from nnrt.graph import Lifetime, ModelGraph, Operand, Operation, Subgraph, TensorSpec
from nnrt.graph.pools import MemoryPool
from nnrt.graph.validation import validate_model
from nnrt.model import Model


class ModelBuilder:
    """Builds a `ModelGraph` from NNAPI operands and operations, which may be added in any order.

    An invalid call does not raise: its `ModelError` is recorded, and `finish` raises the first one.
    """

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._operations: list[tuple[str, str, list[int], list[int]]] = []
        self._models: dict[Operand, ModelGraph] = {}
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._first_error: ModelError | None = None
        self._is_finished = False

    def add_operand(
        self,
        type: OperandType | str | int,
        dimensions: Sequence[int] = (),
        scale: float = 0.0,
        zero_point: int = 0,
        channel_scales: Sequence[float] | None = None,
        channel_dim: int | None = None,
        *,
        name: str | None = None,
    ) -> int:
        """Add an operand and return its index.

        `type` is an `OperandType`, or its name or value. In `dimensions`, 0 is an unknown size; a tensor with no
        dimensions has unknown rank. `scale` and `zero_point` are the per-tensor quantization parameters.
        TENSOR_QUANT8_SYMM_PER_CHANNEL takes `channel_scales` instead, one per index of the axis `channel_dim`.
        `name` is the name of a model input or output, and defaults to "operand N".
        """
        index = len(self._operands)
        with self._record_errors(f"operand {index}"):
            # The placeholder reserves the index even if the declaration is invalid.
            self._operands.append(declare_operand(index, OperandType.TENSOR_FLOAT32, (), 0, 0, None, None))
            kind = _parse_enum(OperandType, type)
            self._operands[index] = declare_operand(
                index, kind, dimensions, scale, zero_point, channel_scales, channel_dim
            )
            if name:
                self._operands[index].name = str(name)
        return index

    def set_operand_value(self, index: int, value: Any) -> None:
        """Set operand `index` to a constant copy of `value`: an array, a scalar or bytes.

        None omits an optional operand. For an operand of type MODEL, `value` is a Model from another builder.
        """
        with self._record_errors(f"operand {index}"):
            operand = self._get_operand(index)
            operand.lifetime, operand.value, operand.pool = Lifetime.CONSTANT_COPY, None, None
            if operand.declared.type is OperandType.MODEL:
                if not isinstance(value, ModelGraph) or value.format != FORMAT:
                    raise ModelError(f"expected a Model from ModelBuilder.finish as the value, got {value!r}")
                self._models[operand] = value
            elif value is None:
                operand.lifetime = Lifetime.NO_VALUE
            elif isinstance(value, ModelGraph):
                raise ModelError(f"the value is a Model: expected operand type MODEL, got {operand.declared.type.name}")
            else:
                operand.value = convert_constant_value(operand, value)

    def set_operand_value_from_memory(self, index: int, pool: MemoryPool, offset: int, length: int) -> None:
        """Set operand `index` to the `length` bytes of `pool` at byte `offset`, without copying them.

        `length` must equal the operand's size in bytes. The bytes must not change while the model is in use.
        """
        with self._record_errors(f"operand {index}"):
            operand = self._get_operand(index)
            shape = get_constant_shape(operand)
            if not isinstance(pool, MemoryPool):
                raise ModelError(f"expected a MemoryPool, got {pool.__class__.__name__}")
            if length != (nbytes := math.prod(shape) * operand.dtype.itemsize):
                raise ModelError(f"expected length={nbytes}, the operand's size in bytes, got {length}")
            view = pool.array(operand.dtype, shape, offset)
            view.flags.writeable = False
            operand.lifetime, operand.value, operand.pool = Lifetime.CONSTANT_REFERENCE, view, pool

    def add_operation(self, type: OperationType | str | int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Add an operation that reads the operand indexes `inputs` and writes the operand indexes `outputs`.

        `type` is an `OperationType`, its name or value, or the name of an extension. An extension must already be
        registered unless its name contains a dot.
        """
        with self._record_errors(f"operation {len(self._operations)}"):
            is_named = isinstance(type, str) and type not in OperationType.__members__
            if is_named and ("." in str(type) or extensions.find_extension(str(type))):
                kind = domain = str(type)
            else:
                kind, domain = _parse_enum(OperationType, type).name, FORMAT
            self._operations.append((kind, domain, list(inputs), list(outputs)))

    def identify_inputs_and_outputs(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Set the operand indexes of the model's inputs and outputs, in order. It replaces any earlier call."""
        with self._record_errors("the model's inputs and outputs"):
            self._inputs, self._outputs = list(inputs), list(outputs)

    def relax_computation_float32_to_float16(self, allow: bool) -> None:
        """Allow float32 to be computed as float16. `allow` has no effect: nnrt always computes in float32."""
        self._require_unfinished()

    def finish(self) -> Model:
        """Validate the model, sort its operations topologically and return it.

        Raises `ModelError` if the model or an earlier call is invalid. The builder accepts no further calls.
        """
        self._require_unfinished()
        self._is_finished = True
        if self._first_error:
            raise self._first_error
        if not self._operations or not self._outputs:
            raise ModelError("a model needs an operation, and an output named by identify_inputs_and_outputs")
        inputs = self._mark_operands(self._inputs, Lifetime.SUBGRAPH_INPUT, "inputs")
        outputs = self._mark_operands(self._outputs, Lifetime.SUBGRAPH_OUTPUT, "outputs")

        operations = []
        for operation_index, (kind, domain, *index_lists) in enumerate(self._operations):
            name = f"operation {operation_index} ({escape_unprintable(kind)})"
            with _prefix_errors(name):
                operation_inputs, operation_outputs = (
                    [self._get_operand(index) for index in indexes] for indexes in index_lists
                )
            operations.append(Operation(kind, operation_inputs, operation_outputs, name=name, domain=domain))
        main = Subgraph(inputs, outputs, sort_topologically(self._operands, operations), self._operands)
        required: set[Operand] = set()
        for operation in operations:
            with _prefix_errors(operation.name):
                required.update(validate_and_get_required_inputs(operation, self._models))

        models = self._models.values()
        pools = [operand.pool for operand in self._operands if operand.pool is not None]
        extension_names = [operation.domain for operation in operations if operation.domain != FORMAT]
        model = Model(
            main,
            tuple(_make_tensor_spec(operand, operand not in required) for operand in inputs),
            tuple(_make_tensor_spec(operand, False) for operand in outputs),
            FORMAT,
            referenced=list(
                dict.fromkeys(graph for submodel in models for graph in (submodel.main, *submodel.referenced))
            ),
            pools=list(dict.fromkeys(pools + [pool for submodel in models for pool in submodel.pools])),
            extensions=list(
                dict.fromkeys(extension_names + [name for submodel in models for name in submodel.extensions])
            ),
        )
        return validate_model(model)

    def _mark_operands(self, indexes: list[int], lifetime: Lifetime, direction: str) -> list[Operand]:
        with _prefix_errors(f"the model's {direction}"):
            operands = [self._get_operand(index) for index in indexes]
            names: set[str] = set()
            for operand in operands:
                if operand.declared.type is OperandType.MODEL:
                    raise ModelError(f"{describe_operand(operand)} is a MODEL")
                if operand.lifetime is not Lifetime.TEMPORARY_VARIABLE:
                    raise ModelError(f"{describe_operand(operand)} is already a {operand.lifetime.name}")
                if operand.name in names:
                    raise ModelError(f"{describe_operand(operand)} has a duplicate name")
                operand.lifetime = lifetime
                names.add(operand.name)
        return operands

    def _get_operand(self, index: int) -> Operand:
        if not 0 <= operator.index(index) < len(self._operands):
            raise ModelError(f"operand {index} is out of range: the model has {len(self._operands)} operands")
        return self._operands[index]

    def _require_unfinished(self) -> None:
        if self._is_finished:
            raise ModelError("the builder has already finished its model")

    @contextlib.contextmanager
    def _record_errors(self, context: str) -> Iterator[None]:
        self._require_unfinished()
        try:
            with _prefix_errors(context):
                yield
        except ModelError as error:
            self._first_error = self._first_error or error


@contextlib.contextmanager
def _prefix_errors(context: str) -> Iterator[None]:
    """Convert errors caused by invalid arguments to ModelError, with `context` as the message prefix."""
    try:
        yield
    except (ModelError, InputError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"{context}: {error}") from (None if isinstance(error, ModelError) else error)


def _parse_enum[Member: enum.IntEnum](enum_class: type[Member], value: Member | str | int) -> Member:
    if isinstance(value, str) and value in enum_class.__members__:
        return enum_class[value]
    if isinstance(value, enum.Enum) and not isinstance(value, enum_class):
        raise ModelError(f"{value!r} is not a valid {enum_class.__name__}")
    return enum_class(value)  # type: ignore[arg-type]


def _make_tensor_spec(operand: Operand, optional: bool) -> TensorSpec:
    return TensorSpec(operand.name, operand.dtype, operand.declared.shape, operand.quantization, optional)
