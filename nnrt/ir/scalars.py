"""Tracks small integer tensors as dimensions, so that shape arithmetic folds and loop counters stay in registers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nnrt.errors import ModelError, UnsupportedError
from nnrt.graph import Dim, Lifetime, Operand, dims
from nnrt.graph.specialization import SpecializationRequired
from nnrt.ir.attributes import NoAttributes
from nnrt.ir.builder import MAX_TRACKED_SIZE, TRACKED_DTYPES, emit, evaluate_operation, make_dims_tensor, require
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.ir.tensor import Tensor

_MAX_UNWRAPPED_SIZE = 1 << 46  # No tensor has this many elements.
_MAX_DEPTH = 12  # A deeper expression is stored to memory and read back as a new symbol.

define_operation(
    "read",
    lambda x: (x.dtype, x.shape),
    lambda x: x,
    attributes=NoAttributes,
    description="(x): a copy of a small integer tensor, whose values later operations use as dimensions.",
)


def is_scalar_integer(x: Operand) -> bool:
    """Whether `x` is passed in a register at a subgraph boundary."""
    return x.dtype in TRACKED_DTYPES and all(size == 1 for size in x.shape)


def define_value_symbols(x: Operand) -> list[dims.Symbol]:
    """Make `x` the source of one new symbol for each of its values."""
    low, high = (0, 1) if x.dtype == bool else (int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max))
    symbols = [dims.Symbol(low=low, high=high, is_size=False) for _ in range(_require_static_size(x))]
    for symbol in symbols:
        symbol.source = x
    x.tracked_values = tuple(symbol.dim for symbol in symbols)
    return symbols


def _require_static_size(x: Operand) -> int:
    return require_static_dim(x.size, "the length of a list of sizes")


def to_dims(x: Operand) -> list[Dim]:
    """Return the values of a small integer or boolean tensor, flattened."""
    if x.dtype.kind not in "iub":
        raise ModelError(f"expected integers, got {x.dtype}")
    if x.value is not None:
        return list(map(int, x.value.ravel().tolist()))
    if x.tracked_values is not None:
        return list(x.tracked_values)
    if x.producer and x.producer.kind == "reshape":
        return to_dims(x.producer.inputs[0])
    if _require_static_size(x) > MAX_TRACKED_SIZE:
        raise UnsupportedError(f"expected at most {MAX_TRACKED_SIZE} values in a list of sizes, got {x.size}")
    return _read_as_symbols(x if x.dtype in TRACKED_DTYPES else emit("cast", x, dtype=np.dtype(np.int64)))


def _read_as_symbols(x: Operand) -> list[Dim]:
    copy = emit("read", x)
    if copy.value is None and not copy.is_tracked:
        define_value_symbols(copy)
    return to_dims(copy)


def to_dim(x: Operand | Dim) -> Dim:
    """Return the single value of an integer or boolean tensor as a dimension."""
    if not isinstance(x, Operand):
        return x if isinstance(x, dims.Expr) else int(x)
    if x.size != 1 and dims.is_static(x.shape):
        raise ModelError(f"expected a single value, got shape {x.shape}")
    return to_dims(x if x.size == 1 else emit("reshape", x, shape=()))[0]


def track_values(x: Operand) -> Tensor:
    """Return a tensor equal to `x` that has `tracked_values`."""
    return make_dims_tensor(np.array(to_dims(x), object).reshape(x.shape), x.dtype)


def are_trackable(inputs: Sequence[Operand], size: Dim) -> bool:
    """Whether a result of `size` values should be computed from `inputs` in registers instead of by a kernel."""
    for x in inputs:
        if x.dtype not in TRACKED_DTYPES:
            return False
        if x.value is None and not x.is_tracked and (x.size != 1 or not dims.is_static(x.shape)):
            return False
    return dims.is_provably_true(size <= MAX_TRACKED_SIZE)


def map_dims(function: Callable[..., Dim], inputs: Sequence[Operand], dtype: np.dtype[Any]) -> Tensor:
    """Apply `function` elementwise to the values of trackable `inputs`, broadcast together."""
    symbolic_values = [np.array(to_dims(x), object).reshape(x.shape) for x in inputs]  # type: ignore[arg-type]
    result = make_dims_tensor(
        np.frompyfunc(lambda *item: wrap_to_dtype(function(*item), dtype), len(inputs), 1)(*symbolic_values), dtype
    )
    if max(map(dims.get_depth, to_dims(result)), default=0) > _MAX_DEPTH:
        return make_dims_tensor(np.array(_read_as_symbols(result), object).reshape(result.shape), dtype)
    return result


def wrap_to_dtype(value: Dim, dtype: np.dtype[Any]) -> Dim:
    """Return `value` converted to `dtype`: wrapped, unless its bounds prove that it fits."""
    return dims.not_equal(value, 0) if dtype.kind == "b" else dims.wrap_to_bits(value, 8 * dtype.itemsize)


def unwrap_size(size: Dim) -> Dim:
    """Return `size` for use in a shape. In a wrapped polynomial of sizes, a run-time check replaces the wrapping.

    A shape that a model computes, such as `batch * length` in int32, then cancels against the sizes that it came from.
    """
    atom = dims.as_atom(size)
    if (
        not isinstance(atom, dims.Application)
        or atom.function != "wrap"
        or not dims.is_size_polynomial(atom.arguments[0])
    ):
        return size
    polynomial, bits = atom.arguments
    if bits == 64 and dims.get_bounds(polynomial)[0] < 0:
        return size
    # With 64 bits both have one register value, so only a range check can detect an overflow.
    is_exact = dims.equal(size, polynomial) if bits < 64 else dims.all_of(size >= 0, size < _MAX_UNWRAPPED_SIZE)
    require(is_exact, f"the size {{}} overflows int{bits}", polynomial)
    return polynomial


def require_static_dim(dim: Dim, description: str) -> int:
    """Return `dim` as an integer. If it is symbolic, raise SpecializationRequired, on which the planner retries."""
    if isinstance(dim, dims.Expr):
        raise _make_specialization_request(description, [], dim.symbols)
    return dim


def require_static_value(x: Operand, description: str) -> np.ndarray:
    """Return the value of `x`. If it depends on inputs, raise SpecializationRequired, on which the planner retries."""
    if x.value is not None:
        return x.value
    operation = x.producer
    if operation is None or operation.get_symbols() or not DEFINITIONS[operation.kind].evaluate:
        raise _make_specialization_request(description, [x], ())
    try:
        values = [require_static_value(item, description) for item in operation.inputs]
    except SpecializationRequired, RecursionError:
        raise _make_specialization_request(description, [x], ()) from None
    results = evaluate_operation(
        operation.kind, values, operation.attributes, [output.dtype for output in operation.outputs]
    )
    return next(result for result, output in zip(results, operation.outputs, strict=True) if output is x)


def _make_specialization_request(
    description: str, operands: list[Operand], symbols: Iterable[dims.Symbol]
) -> SpecializationRequired:
    inputs: set[Operand] = set()
    sizes: set[dims.Symbol] = set()
    seen: set[Operand] = set()

    def add_sources(used_symbols: Iterable[dims.Symbol]) -> None:
        for symbol in used_symbols:
            if symbol.source is not None and symbol.is_size and symbol.source.lifetime is Lifetime.SUBGRAPH_INPUT:
                sizes.add(symbol)
            elif symbol.source is not None:
                operands.append(symbol.source)

    add_sources(symbols)
    while operands:
        operand = operands.pop()
        if operand in seen or operand.value is not None:
            continue
        seen.add(operand)
        if operand.producer is None:
            inputs.add(operand)
        else:
            operands.extend(operand.producer.get_used_operands())
            add_sources(operand.producer.get_symbols())
    return SpecializationRequired(description, inputs, sizes)
