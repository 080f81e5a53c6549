"""Emits ONNX nodes and constants, casting operands to types for which ONNX Runtime has kernels."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from msgspec import Struct, field
from numpy.typing import DTypeLike
from onnx import helper

from nnrt.errors import UnsupportedError

OPSET = 20  # From 21 on, ONNX Runtime 1.32 breaks int8 graphs as it moves their transposes.
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
SMALL_CONSTANT_BYTES = 1024

# ONNX allows more types than ONNX Runtime's CPU provider implements. Narrower ones come first.
_KERNEL_TYPES = {
    operator: [np.dtype(code) for code in dtype_names.split()]
    for operators, dtype_names in {
        "Acos Acosh Asin Asinh Atan Atanh AveragePool Conv ConvTranspose Cosh Erf Sinh Tan": "f2 f4",
        "ArgMax ArgMin ReduceMax ReduceMin": "u1 i1 i4 i8 f4 f8",
        "CumSum ReduceProd ReduceSum": "i4 i8 f4 f8",
        "DFT": "f4 f8",
        "Less LessOrEqual": "u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8",
        "MatMul": "i4 i8 f2 f4 f8",
        "Max Min Pad": "u1 i1 i4 u4 i8 u8 f2 f4 f8",
        "MaxPool": "u1 i1 f2 f4 f8",
        "Neg": "i1 i2 i4 i8 f2 f4 f8",
        "ScatterND": "u1 i1 u2 i2 u4 i4 u8 i8 f4 f8",
        "TopK": "u1 i4 i8 f4 f8",
        "Where": "u1 i4 i8 f2 f4 f8",
    }.items()
    for operator in operators.split()
}
# These give the same bits for uint64 as for int64.
_IGNORE_SIGN = frozenset(["CumSum", "MatMul", "Neg", "ReduceProd", "ReduceSum", "Where"])
_COMPARISONS = frozenset(["Equal", "Less", "LessOrEqual"])


class OnnxValue(NamedTuple):
    """An ONNX value."""

    name: str
    dtype: np.dtype[Any]


class ExportContext(Struct):
    """The state that the graphs of one ONNX model share. Constants all belong to the outermost graph."""

    reserved: frozenset[str] = frozenset()
    """The names of the model's inputs and outputs."""
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    opsets: dict[str, int] = field(default_factory=lambda: {"": OPSET})
    lossless_cast_sources: dict[OnnxValue, OnnxValue] = field(default_factory=dict)
    """Maps the result of each lossless cast to its source."""
    label: str = ""
    """The user's name for the operation that is being written."""
    _constant_cache: dict[Hashable, OnnxValue] = field(default_factory=dict)
    _serials: itertools.count[int] = field(default_factory=itertools.count)

    def make_unique_name(self, prefix: str) -> str:
        names = (f"{prefix}_{serial}" for serial in self._serials)
        return next(name for name in names if name not in self.reserved)

    def add_constant(self, value: Any, dtype: DTypeLike | None = None) -> OnnxValue:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= SMALL_CONSTANT_BYTES else id(array)
        if key not in self._constant_cache:
            self._constant_cache[key] = OnnxValue(self.make_unique_name("constant"), array.dtype)
            self.constants[self._constant_cache[key].name] = array
        return self._constant_cache[key]

    def require_opset(self, domain: str, version: int) -> None:
        self.opsets[domain] = max(self.opsets.get(domain, 0), version)


class NodeWriter:
    """Accumulates the nodes of one graph."""

    def __init__(self, context: ExportContext) -> None:
        self.context = context
        self.nodes: list[onnx.NodeProto] = []

    def add_node(
        self, operator: str, inputs: Iterable[OnnxValue | None], dtypes: Sequence[np.dtype[Any]], **attributes: Any
    ) -> list[OnnxValue]:
        """Add exactly this node, with an output for each of `dtypes`."""
        outputs = [OnnxValue(self.context.make_unique_name(operator.lower()), dtype) for dtype in dtypes]
        input_names, output_names = [value.name if value else "" for value in inputs], [value.name for value in outputs]
        name = f"{self.context.label}/{output_names[0]}" if self.context.label else output_names[0]
        self.nodes.append(helper.make_node(operator, input_names, output_names, name, **attributes))
        return outputs

    def emit_operator(
        self, operator: str, *inputs: OnnxValue | float, extra_inputs: Sequence[OnnxValue] = (), **attributes: Any
    ) -> OnnxValue:
        """Emit `operator` on `inputs`, which share a dtype or are numbers, followed by the uncast `extra_inputs`."""
        dtype = next(value.dtype for value in inputs if isinstance(value, OnnxValue))
        kernel_dtype = self.get_kernel_dtype(operator, dtype)
        result = BOOL if operator in _COMPARISONS else INT64 if operator.startswith("Arg") else None
        (output,) = self.add_node(
            operator,
            [*(self.emit_cast(x, kernel_dtype) for x in inputs), *extra_inputs],
            [result or kernel_dtype],
            **attributes,
        )
        return self.emit_cast(output, result or dtype)

    def emit_where(self, condition: OnnxValue, if_true: OnnxValue | float, if_false: OnnxValue) -> OnnxValue:
        kernel_dtype = self.get_kernel_dtype("Where", if_false.dtype)
        (output,) = self.add_node(
            "Where",
            [condition, self.emit_cast(if_true, kernel_dtype), self.emit_cast(if_false, kernel_dtype)],
            [kernel_dtype],
        )
        return self.emit_cast(output, if_false.dtype)

    def emit_cast(self, value: OnnxValue | float, dtype: np.dtype[Any]) -> OnnxValue:
        if not isinstance(value, OnnxValue):
            return self.context.add_constant(value, dtype)
        if value.dtype == dtype:
            return value
        # ONNX Runtime 1.32 removes a round-trip cast too, but loses the result if a subgraph captures it.
        source = self.context.lossless_cast_sources.get(value, value)
        if source.dtype == dtype:
            return source
        (result,) = self.add_node("Cast", [source], [dtype], to=helper.np_dtype_to_tensor_dtype(dtype))
        if source.dtype == BOOL or (source.dtype.itemsize < dtype.itemsize and np.can_cast(source.dtype, dtype)):
            self.context.lossless_cast_sources[result] = source
        return result

    def add_int64_constant(self, values: Any) -> OnnxValue:
        return self.context.add_constant(values, INT64)

    def emit_reshape(self, value: OnnxValue, shape: Sequence[int]) -> OnnxValue:
        return self.emit_operator(
            "Reshape", value, extra_inputs=[self.add_int64_constant(shape)], allowzero=int(0 in shape)
        )

    @staticmethod
    def get_kernel_dtype(operator: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the type in which `operator` computes the exact result for `dtype`."""
        choices = _KERNEL_TYPES.get(operator, [dtype])
        if dtype in choices:
            return dtype
        if dtype == np.uint64 and operator in _IGNORE_SIGN:
            return INT64
        for choice in choices:
            if choice.itemsize >= dtype.itemsize + (dtype != BOOL) and np.can_cast(dtype, choice):
                return choice
        raise UnsupportedError(f"ONNX Runtime has no {operator} for {dtype}: convert the tensor with astype")

    def emit_division(self, function: str, a: OnnxValue, b: OnnxValue, divisors: np.ndarray | None) -> OnnxValue:
        """Emit the integer division or remainder that has the core kind `function`.

        `divisors` are the values of `b`, if known. Division by 0 fails in ONNX Runtime and dividing the minimum
        integer by -1 traps, so both divisors are replaced with 1 and the quotient is corrected afterwards.
        """
        traps = [0, -1] if b.dtype.kind == "i" else [0]
        factor = None
        if divisors is None or np.isin(divisors, traps).any():
            is_trap = self.emit_operator("Equal", b, 0)
            if len(traps) > 1:
                is_trap = self.emit_operator("Or", is_trap, self.emit_operator("Equal", b, -1))
            factor, b = self.emit_where(self.emit_operator("Not", is_trap), 1, b), self.emit_where(is_trap, 1, b)
        if function == "remainder":
            return self.emit_operator("Mod", a, b)
        quotient = self.emit_operator("Div", a, b)
        if function != "truncate_divide":
            remainder = self.emit_operator("Sub", a, self.emit_operator("Mul", quotient, b))
            if function == "fmod":
                return remainder
            is_exact = self.emit_operator("Equal", remainder, self.emit_operator("Mod", a, b))
            quotient = self.emit_where(is_exact, quotient, self.emit_operator("Sub", quotient, 1))
        return quotient if factor is None else self.emit_operator("Mul", quotient, factor)
