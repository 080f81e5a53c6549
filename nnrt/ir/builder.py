"""The graph builder. `emit` creates core operations, with shape inference, constant folding, simplification and CSE."""

import collections
import contextvars
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt.errors import Error, ModelError, UnsupportedError, escape_unprintable, format_message
from nnrt.graph import Dim, Lifetime, Operand, Operation, RuntimeCheck, Shape, Subgraph, Variable, dims
from nnrt.graph.node_names import attach_operator
from nnrt.graph.nodes import CORE
from nnrt.ir.attributes import CheckAttributes, FromDimsAttributes
from nnrt.ir.registry import DEFINITIONS, OperationDefinition, TensorType, define_operation
from nnrt.ir.tensor import Tensor
from nnrt.limits import limits

TRACKED_DTYPES = frozenset(map(np.dtype, ("int32", "int64", "bool")))
MAX_TRACKED_SIZE = 64
_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]))
_MAX_SHARED_CONSTANT_BYTES = 256
_MAX_FOLDED_GROWTH = 1 << 18  # Elements that a folded result may have beyond those of its inputs.
_FOLDED_BYTES_PER_BYTE = 64  # 4-bit weights grow eightfold in float32, and several operations may follow.
_MAX_FOLDING_WORK = 1 << 24
_FLOAT_DTYPES = frozenset(dtype for dtype in _DTYPES if dtype.kind == "f")
_get_dtype, _get_type = operator.attrgetter("dtype"), operator.attrgetter("dtype", "shape")

type _Inference = tuple[list[TensorType], tuple[RuntimeCheck, ...]]


class BuildState:
    """The state that all scopes of one graph share."""

    def __init__(self, capture_array: Callable[[np.ndarray], np.ndarray] = np.asarray) -> None:
        self.capture_array = capture_array
        """Applied by `asarray` to each array. Tracing copies it, because the traced function can modify it later."""
        self.name = ""
        self.operation_count = 0
        self.foldable_bytes = 128 << 20
        self.checks: list[RuntimeCheck] | None = None
        """Collects the checks that `require` adds while a shape rule runs."""
        self.constants: dict[Hashable, Tensor] = {}
        self.variables: dict[Variable, Tensor] = {}
        """Each variable that has been used, with the input that holds its value on entry."""
        self.loop_assumptions: dict[Hashable, Any] = {}


class Scope:
    """A subgraph under construction. Inside `with scope:`, new operations are appended to it."""

    def __init__(self, parent: Scope | None = None, graph: Subgraph | None = None) -> None:
        self.parent = parent
        self.graph = graph or Subgraph()
        self.build: BuildState = parent.build if parent else BuildState()
        self.depth: int = parent.depth + 1 if parent else 0
        self.assigned: dict[Variable, Tensor] = {}
        self.cse_table: dict[Hashable, Sequence[Operand]] = {}
        """The results of each operation that was emitted, whether it was appended, folded or simplified."""
        self.simplified_inputs: list[Sequence[Operand]] = []
        """Keeps alive the operands whose `id` is in a key of `cse_table`, but that no operation reads."""
        self.unindexed_operations: dict[str, list[Operation]] = collections.defaultdict(list)
        """By kind, the operations that are added to `cse_table` only when one of that kind is emitted."""
        self.inferences: dict[Hashable, _Inference] = {}
        """The results of shape rules, by kind, input types and attributes."""
        self._tokens: list[contextvars.Token[Scope | None]] = []
        if self.depth > limits.nesting:
            raise UnsupportedError(f"control flow nests deeper than nnrt.limits.nesting, which is {limits.nesting}")

    def __enter__(self) -> Scope:
        self._tokens.append(_scope.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._tokens.pop())

    def walk_ancestors(self) -> Iterator[Scope]:
        """Yield this scope and its enclosing scopes, innermost first."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def find_equivalent(self, kind: str, key: Hashable) -> Sequence[Operand] | None:
        """Return the results of the operation of `kind` with the CSE key `key`, in this scope or an enclosing one."""
        scope: Scope | None = self
        while scope:
            if kind in scope.unindexed_operations:
                for operation in scope.unindexed_operations.pop(kind):
                    scope.cse_table.setdefault(
                        make_cse_key(kind, operation.inputs, operation.attributes), operation.outputs
                    )
            if existing := scope.cse_table.get(key):
                return existing
            scope = scope.parent
        return None

    def add_input(self, dtype: DTypeLike, shape: Sequence[Dim], name: str = "") -> Tensor:
        """Append an input to the subgraph and return it."""
        tensor = create_tensor(np.dtype(dtype), tuple(shape), name)
        tensor.lifetime = Lifetime.SUBGRAPH_INPUT
        self.graph.inputs.append(tensor)
        return tensor

    def append(self, operation: Operation) -> None:
        """Append `operation` as it is, without shape inference, folding or CSE."""
        self.build.operation_count += 1
        if self.build.operation_count > limits.operations:
            raise UnsupportedError(f"the model lowers to more than nnrt.limits.operations={limits.operations}")
        operation.name = operation.name or self.build.name
        for output in operation.outputs:
            output.producer = operation
        self.graph.operations.append(operation)


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def get_current_scope() -> Scope:
    """Return the innermost active scope, or raise ModelError if there is none."""
    scope = _scope.get()
    if scope is None:
        raise ModelError("tensor operations are valid only inside a function passed to nnrt.trace")
    return scope


class use_node_name:
    """Attributes the operations emitted and the errors raised in the block to the source model's node `name`."""

    __slots__ = ("_build", "_name", "_outer_name")

    def __init__(self, name: str, operator: str = "") -> None:
        self._build = build = get_current_scope().build
        self._outer_name = outer_name = build.name
        if operator:  # The nodes of an expanded function have the name of their caller, and keep its operator too.
            name = attach_operator(outer_name if name and name == outer_name else name, operator)
        self._name = name

    def __enter__(self) -> None:
        self._build.name = self._name

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._build.name = self._outer_name
        if error is not None and isinstance(error, ModelError | UnsupportedError):
            prefix_node_name(error, self._name)


def prefix_node_name(error: Error, name: str) -> None:
    """Prefix the message of `error` with the node `name`, unless it already names an inner node."""
    if name and not hasattr(error, "node"):
        error.node = name  # type: ignore[attr-defined]
        error.args = (f"{escape_unprintable(name)}: {error}",)


def set_tensor_name(tensor: Operand, name: str) -> None:
    """Set the name of `tensor`, unless it is a constant or already has a name."""
    if not tensor.name and tensor.value is None:
        tensor.name = name


def create_symbolic_size(low: int = 0, high: int = dims.MAX_SIZE) -> Dim:
    """Return a new size that is known only at run time. The first tensor created with it becomes its source."""
    return dims.Symbol(low=low, high=high).dim


def create_tensor(dtype: np.dtype[Any], shape: Shape, name: str = "") -> Tensor:
    """Return a new tensor, and make it the source of each symbol in `shape` that has none."""
    _check_type(dtype, shape)
    return _create_unchecked_tensor(dtype, shape, name)


def _create_unchecked_tensor(dtype: np.dtype[Any], shape: Shape, name: str = "") -> Tensor:
    tensor = Tensor(name, dtype, shape)
    for size in shape:
        if type(size) is dims.Expr and type(symbol := size.atom) is dims.Symbol and symbol.source is None:
            symbol.source = tensor
    return tensor


def _check_type(dtype: np.dtype[Any], shape: Shape) -> None:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of type {dtype} are not supported")
    if len(shape) > limits.rank:
        raise UnsupportedError(f"a tensor has rank {len(shape)}; nnrt.limits.rank is {limits.rank}")
    nbytes, is_empty = dtype.itemsize, False
    for size in shape:
        if not isinstance(size, int):
            continue
        if size < 0:
            raise ModelError(f"a tensor has the negative size {size}")
        nbytes, is_empty = nbytes * (size or 1), is_empty or not size
    if nbytes > (dims.INT64_MAX if is_empty else limits.memory_bytes):
        raise ModelError(f"a {dtype} tensor of shape {shape} exceeds nnrt.limits.memory_bytes={limits.memory_bytes}")


def make_constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Return a constant tensor. An array is not copied, and must not be modified afterwards."""
    array = np.asarray(value, dtype)
    if array.nbytes > _MAX_SHARED_CONSTANT_BYTES:
        return _create_constant(array)
    constants, key = get_current_scope().build.constants, (array.dtype, array.shape, array.tobytes())
    if (constant := constants.get(key)) is None:
        constant = constants[key] = _create_constant(array)
    return constant


def _create_constant(array: np.ndarray) -> Tensor:
    _check_type(array.dtype, array.shape)
    return Tensor("", array.dtype, array.shape, Lifetime.CONSTANT_COPY, array)


def require(condition: Dim, message: str, *values: Dim) -> None:
    """Assert `condition`: raise ModelError if it is provably false, or else add a run-time check unless it is proved.

    Each `{}` in `message` is replaced by one of `values`.
    """
    if type(condition) is not dims.Expr and condition:
        return
    # A data-dependent index fails only if it is reached at run time, which a loop over an empty tensor never does.
    if not isinstance(condition, dims.Expr) and all(symbol.is_size for symbol in dims.find_symbols(values)):
        raise ModelError(format_message(message, values))
    if (checks := get_current_scope().build.checks) is not None:
        checks.append(RuntimeCheck(condition, message, values))
    else:
        emit("check", condition=condition, message=message, values=values)


def _infer_check(*, condition: Dim, message: str, values: tuple[Dim, ...]) -> list[TensorType]:
    require(condition, message, *values)
    return []


define_operation(
    "check",
    _infer_check,
    lambda **_: [],
    is_pure=False,
    attributes=CheckAttributes,
    description="No inputs or outputs. Fails with `message`, formatted with `values`, if `condition` is 0.",
)


def emit(kind: str, *inputs: Operand, **attributes: Any) -> Tensor:
    """Emit a core operation in the current scope, and return its only output."""
    results = _emit_operation(kind, inputs, attributes)
    return results[0] if results else None  # type: ignore[return-value]


def emit_multiple(kind: str, *inputs: Operand, **attributes: Any) -> list[Tensor]:
    """Emit a core operation and return its outputs. Attributes must be hashable, and may hold dimensions in tuples."""
    return list(_emit_operation(kind, inputs, attributes))


def _emit_operation(kind: str, inputs: tuple[Operand, ...], attributes: dict[str, Any]) -> Sequence[Any]:
    scope, definition = get_current_scope(), DEFINITIONS[kind]
    key = make_cse_key(kind, inputs, attributes)
    if definition.is_pure and (existing := scope.find_equivalent(kind, key)):
        return existing

    types, checks = _infer_types(scope, definition, inputs, attributes)
    if (results := _simplify(definition, inputs, attributes, types)) is not None:
        for check in checks:
            require(check.condition, check.message, *check.values)
        # The table must not keep weights alive, nor skip checks that belong to an enclosing shape rule.
        if scope.build.checks is None and not any(map(_is_large_constant, (*inputs, *results))):
            scope.cse_table[key] = results
            scope.simplified_inputs.append(inputs)
        return results

    outputs: list[Operand] = [_create_unchecked_tensor(dtype, shape) for dtype, shape in types]
    operation = Operation(kind, list(inputs), outputs, attributes, (), "", CORE, checks)
    scope.append(operation)
    scope.cse_table[key] = outputs
    return outputs


def emit_variant(original: Operation, kind: str, inputs: Sequence[Operand], attributes: dict[str, Any]) -> Tensor:
    """Append an operation that has the output type and the checks of `original`, without running its shape rule."""
    (output,) = original.outputs
    result = Tensor("", output.dtype, output.shape)
    get_current_scope().append(Operation(kind, list(inputs), [result], attributes, (), "", CORE, original.checks))
    return result


def _is_large_constant(x: Operand) -> bool:
    return x.value is not None and x.value.nbytes > _MAX_SHARED_CONSTANT_BYTES


def resimplify_operation(operation: Operation) -> Sequence[Operand] | None:
    """Apply CSE, folding and simplification to `operation`, whose inputs were replaced with others of equal types.

    Return the equivalent results, or None after updating its checks.
    """
    scope, definition = get_current_scope(), DEFINITIONS[operation.kind]
    inputs, attributes = operation.inputs, operation.attributes
    if existing := scope.find_equivalent(operation.kind, make_cse_key(operation.kind, inputs, attributes)):
        return existing
    types, checks = [(output.dtype, output.shape) for output in operation.outputs], operation.checks
    if not definition.is_data_movement and not _are_floats(inputs):
        types, checks = _infer_types(scope, definition, inputs, attributes)
    if (results := _simplify(definition, inputs, attributes, types)) is None:
        operation.checks = checks
    elif checks is not operation.checks:
        for check in checks:
            require(check.condition, check.message, *check.values)
    return results


def _are_floats(inputs: Sequence[Operand]) -> bool:
    """Whether every input is floating-point, in which case a shape rule reads no input's values."""
    return _FLOAT_DTYPES.issuperset(map(_get_dtype, inputs))


def _infer_types(
    scope: Scope, definition: OperationDefinition, inputs: Sequence[Operand], attributes: dict[str, Any]
) -> _Inference:
    """Apply the shape rule. Repeated layers share one result, if it depends on types alone and has no new symbol."""
    key = (definition.kind, *map(_get_type, inputs), *attributes.items())
    if inference := scope.inferences.get(key):
        return inference
    checks: list[RuntimeCheck] = []
    outer_checks, scope.build.checks = scope.build.checks, checks
    try:
        inferred = definition.infer(*inputs, **attributes)
    finally:
        scope.build.checks = outer_checks
    types = inferred if isinstance(inferred, list) else [inferred]
    is_reusable = definition.is_data_movement or definition.is_elementwise or (bool(inputs) and _are_floats(inputs))
    for dtype, shape in types:
        _check_type(dtype, shape)
        for symbol in dims.find_symbols(shape):
            is_reusable &= symbol.source is not None
    inference = types, tuple(checks)
    if is_reusable:
        scope.inferences[key] = inference
    return inference


def _simplify(
    definition: OperationDefinition, inputs: Sequence[Operand], attributes: dict[str, Any], types: list[TensorType]
) -> list[Tensor] | None:
    may_be_empty = bool(types) and 0 in types[0][1]
    if may_be_empty and all(0 in shape and dims.is_static(shape) for _, shape in types) and definition.is_pure:
        return [make_constant(np.empty(shape, dtype)) for dtype, shape in types]
    for x in inputs:
        if x.value is None and x.tracked_values is None:
            break
    else:
        if (results := _fold_constants(definition, inputs, attributes, types)) is not None:
            return results
    equivalent = definition.simplify(*inputs, **attributes) if definition.simplify else None
    return None if equivalent is None else [equivalent]


def make_cse_key(kind: str, inputs: Sequence[Operand], attributes: dict[str, Any]) -> Hashable:
    """Return a key that is equal for operations that compute the same results."""
    return (kind, *map(id, inputs), *attributes.items())


def _fold_constants(
    definition: OperationDefinition, inputs: Sequence[Operand], attributes: dict[str, Any], types: list[TensorType]
) -> list[Tensor] | None:
    """Evaluate an operation whose inputs are all constant or tracked, or return None."""
    if not definition.evaluate or not definition.is_foldable or dims.find_symbols([*attributes.values()]):
        return None
    size = 0
    for _, shape in types:
        size += math.prod([extent if type(extent) is int else dims.get_bounds(extent)[0] for extent in shape])
    values = [x.value for x in inputs if x.value is not None]
    if len(values) == len(inputs):
        if (
            definition.estimate_folding_work
            and definition.estimate_folding_work(*inputs, **attributes) > _MAX_FOLDING_WORK
        ):
            return None
        dtypes = [dtype for dtype, _ in types]
        if not _charge_folding_budget(inputs, size, dtypes):
            return None
        try:
            results = evaluate_operation(definition.kind, values, attributes, dtypes)
        except Error:
            return None  # Defer the error to an execution that reaches this operation.
        folded = list(map(make_constant, results))
        for tensor in folded:
            tensor.is_in_folding_budget = True
        return folded
    if definition.is_data_movement and dims.is_provably_true(size <= MAX_TRACKED_SIZE):
        symbolic_values = map(get_symbolic_values, inputs)
        return [make_dims_tensor(definition.evaluate(*symbolic_values, **attributes), types[0][0])]
    return None


def get_symbolic_values(x: Operand) -> Any:
    """Return the values of a constant or tracked integer tensor as an object array of dimensions, or else None."""
    return x.symbolic_value if x.value is None else x.value.astype(np.int64).astype(object)


def _charge_folding_budget(inputs: Sequence[Any], size: int, dtypes: Sequence[np.dtype[Any]]) -> bool:
    """Charge a result of `size` values to the folding budget, which is proportional to the weights, if it fits."""
    build = get_current_scope().build
    for x in inputs:
        if isinstance(x, Tensor) and not hasattr(x, "is_in_folding_budget"):
            x.is_in_folding_budget = True
            build.foldable_bytes += _FOLDED_BYTES_PER_BYTE * np.asarray(x.value).nbytes
    if size <= MAX_TRACKED_SIZE:
        return True
    nbytes = size * max(dtype.itemsize for dtype in dtypes)
    if size > _MAX_FOLDED_GROWTH + sum(x.size for x in set(inputs)) or nbytes > build.foldable_bytes:
        return False
    build.foldable_bytes -= nbytes
    return True


@np.errstate(all="ignore")
def evaluate_operation(
    kind: str, values: Sequence[Any], attributes: dict[str, Any], dtypes: Sequence[Any]
) -> list[np.ndarray]:
    """Return the results of a core operation, computed by its NumPy reference implementation."""
    function = DEFINITIONS[kind].evaluate
    if function is None:
        raise UnsupportedError(f"{kind} cannot be evaluated while planning")
    results = function(*values, **attributes)
    results = results if isinstance(results, list) else [results]
    return [np.asarray(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]


def make_dims_tensor(values: Any, dtype: DTypeLike = np.int64) -> Tensor:
    """Return an int32, int64 or boolean tensor that holds a dimension, or nested sequences of dimensions."""
    array = np.asarray(values, object)
    flat = tuple([value if type(value) is dims.Expr else int(value) for value in array.flat])
    tensor = emit("from_dims", values=flat, shape=array.shape, dtype=np.dtype(dtype))
    if tensor.value is None:
        tensor.tracked_values = flat
    return tensor


def _evaluate_from_dims(*, values: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    return np.array([dims.wrap_to_bits(value, 64) for value in values], np.int64).astype(dtype).reshape(shape)


define_operation(
    "from_dims",
    lambda *, values, shape, dtype: (dtype, shape),
    _evaluate_from_dims,
    attributes=FromDimsAttributes,
    description="No inputs. A tensor of `shape` and `dtype` that holds the dimensions `values`.",
)
