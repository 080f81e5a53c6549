"""Selects each kernel call's floating-point mode: whether it preserves subnormal numbers or flushes them to zero.

Arithmetic on a subnormal takes about 100 times as long on many processors. Flushing it changes a sum by under 1e-37,
but makes a logarithm or a quotient infinite and reverses a comparison. So a backward dataflow analysis finds the values
that can reach such an operation, and only the operations that compute or read those preserve subnormals.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from copy import replace

import numpy as np
from msgspec import Struct, field

from nnrt._core import FloatMode
from nnrt.backend.actions import Call
from nnrt.backend.lowering_context import KernelSelector, LoweringContext
from nnrt.devices.cpu.elementwise.fusion import FusedElementwiseAttributes, FusedExpression
from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.ir.registry import DEFINITIONS

# Relative to a value of this magnitude, a float32 subnormal is negligible even after multiplication by _MAX_GAIN.
_MIN_ABSORBING_MAGNITUDE = 2.0**-78
_MAX_GAIN = 2.0**24
_MAX_SEARCH_DEPTH = 10
_MAX_MODE_INDEPENDENT_SIZE = 1024  # For a smaller operation, two mode switches cost more than they save.

_PRODUCTS = frozenset(
    {"matmul", "conv", "masked_conv", "conv_transpose", "attention", "ranged_attention", "selected_product"}
)
_COPIES = frozenset(
    {
        "take",
        "pad",
        "update_cache",
        "store_cache",
        "store_slice",
        "unpack",
        "virtual_concat",
        "join",
        *(kind for kind, definition in DEFINITIONS.items() if definition.is_data_movement),
    }
)
_EXACT_FUNCTIONS = _COPIES | {"where", "abs", "negative"}
_SELECTIONS = frozenset({"minimum", "maximum", "min", "max", "clip", "sort"})
_COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal"})
_SENSITIVE_FUNCTIONS = frozenset(
    "sqrt sign floor ceil atan2 fmod remainder arg_reduce top_k nonzero bitcast callback native".split()
) | {"non_max_suppression", "tree_ensemble"}
_DEMANDING_FUNCTIONS = _SENSITIVE_FUNCTIONS | _COMPARISONS | {"log", "pow", "divide", "multiply"}
# For these, a subnormal argument gives the same result as zero.
_INSENSITIVE_FUNCTIONS = frozenset("exp sigmoid softmax exponentials cos cosh acos acosh round trunc square".split())


class _Demand(enum.IntEnum):
    """What the users of a value require of its subnormals."""

    NONE = enum.auto()
    OUTPUT = enum.auto()
    """The model returns it: preserved if a selection or a division computes it."""
    COMPARED = enum.auto()
    """Preserved, unless a matrix product or a convolution computes it."""
    SINGULAR = enum.auto()
    """Zero would give an infinity, so even a product preserves it."""


class _Node(Struct, eq=False):
    """An operation, or one node of a fused operation."""

    kind: str
    inputs: list[_Node] = field(default_factory=list)
    owner: Operation | None = None
    constant: np.ndarray | None = None
    is_float: bool = True
    demand: _Demand = _Demand.NONE
    is_absorbing: bool | None = None
    """The cached result of `_is_absorbing`."""


def mark_subnormal_expressions(main: Subgraph) -> None:
    """Mark the expressions that preserve subnormals, so that they are not fused into an epilogue, which flushes."""
    for operation in find_preserving_operations(main):
        if operation.kind == "fused_elementwise":
            expression = operation.get_attributes(FusedElementwiseAttributes)["expression"]
            expression = replace(expression, preserves_subnormals=True)
            operation.attributes = operation.attributes | {"expression": expression}


def add_float_modes(select_kernels: KernelSelector, main: Subgraph) -> KernelSelector:
    """Return `select_kernels`, extended to give each call in `main` its floating-point mode."""
    preserving = find_preserving_operations(main)

    def select_kernels_and_mode(context: LoweringContext) -> None:
        operation, start = context.operation, len(context.block.actions)
        select_kernels(context)
        mode = FloatMode.PRESERVE if operation in preserving else _choose_default_mode(operation)
        for action in context.block.actions[start:]:
            if isinstance(action, Call):
                action.float_mode = mode

    return select_kernels_and_mode


def _is_product(operation: Operation) -> bool:
    return operation.kind in _PRODUCTS or "epilogue" in operation.attributes


def _choose_default_mode(operation: Operation) -> FloatMode:
    if operation.kind in _COPIES:
        return FloatMode.ANY
    if _is_product(operation):
        return FloatMode.FLUSH
    operands = (*operation.inputs, *operation.outputs)
    is_small = all(dims.is_provably_true(x.size <= _MAX_MODE_INDEPENDENT_SIZE) for x in operands)
    return FloatMode.ANY if is_small else FloatMode.FLUSH


def find_preserving_operations(main: Subgraph) -> set[Operation]:
    graph = _DataflowGraph(main)
    for output in main.outputs:
        graph.get_node(output).demand = _Demand.OUTPUT
    # Any other node demands nothing of its inputs, until a user demands something of it.
    pending = [node for node in graph.nodes if node.demand > _Demand.NONE or node.kind in _DEMANDING_FUNCTIONS]
    input_demands = {}
    while pending:
        node = pending.pop()
        input_demands[node] = demands = list(_compute_input_demands(node))
        for source, demand in demands:
            if demand > source.demand:
                source.demand = demand
                pending.append(source)
    preserving = {node.owner for node, demands in input_demands.items() if node.owner and _must_preserve(node, demands)}
    for node in graph.nodes:  # A loop's cycle would keep weights alive until the next garbage collection.
        node.inputs.clear()
    return preserving


class _DataflowGraph:
    """The values of `main`, with fused operations expanded. A "join" merges the values of branches or iterations."""

    def __init__(self, main: Subgraph) -> None:
        self.nodes: list[_Node] = []
        self._operand_nodes: dict[Operand, _Node] = {}
        for operation in main.walk_operations():
            self._add_operation(operation, operation)

    def get_node(self, operand: Operand) -> _Node:
        if operand not in self._operand_nodes:
            self._operand_nodes[operand] = _Node("input", constant=operand.value, is_float=operand.dtype.kind == "f")
        return self._operand_nodes[operand]

    def _add_node(self, kind: str, inputs: Sequence[_Node], owner: Operation | None) -> _Node:
        is_square = kind in ("multiply", "dot") and inputs[0] is inputs[-1]
        self.nodes.append(_Node("square" if is_square else kind, list(inputs), owner))
        return self.nodes[-1]

    def _connect_sources(self, operand: Operand, *sources: _Node) -> None:
        node = self.get_node(operand)
        if node.kind == "input":
            self.nodes.append(node)
        node.kind = "join"
        node.inputs += sources

    def _add_operation(self, operation: Operation, owner: Operation) -> None:
        kind, attributes, inputs = operation.kind, operation.attributes, list(map(self.get_node, operation.inputs))
        if kind == "depth_first_group":
            for bound, source in zip(attributes["stage_inputs"], inputs, strict=True):
                if self.get_node(bound) is not source:
                    self._connect_sources(bound, source)
            for member in attributes["stages"]:
                self._add_operation(member, owner)
        elif kind == "if":
            for branch in operation.subgraphs:
                for output, result in zip(operation.outputs, branch.outputs, strict=True):
                    self._connect_sources(output, self.get_node(result))
        elif kind == "while":
            (body,) = operation.subgraphs
            carries = zip(inputs[1:], body.inputs, body.outputs[1:], operation.outputs, strict=True)
            for initial, carry, updated, output in carries:
                self._connect_sources(carry, initial, self.get_node(updated))
                self._connect_sources(output, self.get_node(carry))
        else:
            for output, node in zip(operation.outputs, self._expand_operation(operation, inputs, owner), strict=False):
                self._connect_sources(output, node)

    def _expand_operation(self, operation: Operation, inputs: list[_Node], owner: Operation) -> list[_Node]:
        """Return the node of each output."""
        kind, attributes = operation.kind, operation.attributes
        if kind == "fused_elementwise":
            return self._add_expression(
                operation.get_attributes(FusedElementwiseAttributes)["expression"], inputs, owner
            )
        if _is_product(operation):
            return [self._add_product(operation, inputs, owner)]
        if kind in ("reduce", "fused_reduce", "pool"):
            kind = attributes["function"]
        elif kind == "cast" and operation.outputs[0].dtype == bool:
            kind = "sign"
        elif kind == "normalize_rows" and attributes["epsilon"] < _MIN_ABSORBING_MAGNITUDE:
            variance = self._add_node("square", inputs[:1], owner)
            inputs = [*inputs, self._add_node("divide", [inputs[0], variance], owner)]
        return [self._add_node(kind, inputs, owner)] * len(operation.outputs)

    def _add_product(self, operation: Operation, inputs: list[_Node], owner: Operation) -> _Node:
        epilogue = operation.attributes.get("epilogue")
        if epilogue is None:
            return self._add_node("product", inputs, owner)
        expression_input_count = (
            sum(node.kind == "input" for node in epilogue.expression.nodes) - 1 if epilogue.expression else 0
        )
        split = len(inputs) - expression_input_count
        result = self._add_node("product", inputs[:split], owner)
        result = self._add_node("add", [result, inputs[2]], owner) if _is_absorbing(inputs[2]) else result
        if epilogue.hard_swish_shift is None and epilogue.affine_clamp.low > 0:
            result = self._add_node("maximum", [result, _create_constant(epilogue.affine_clamp.low)], owner)
        if not epilogue.expression:
            return result
        expression_inputs = inputs[split:]
        expression_inputs.insert(epilogue.result_index, result)
        return self._add_expression(epilogue.expression, expression_inputs, owner)[0]

    def _add_expression(self, expression: FusedExpression, inputs: list[_Node], owner: Operation) -> list[_Node]:
        nodes: list[_Node] = []
        for kind, arguments in expression.nodes:
            if kind in ("input", "constant"):
                nodes.append(inputs[arguments[0]] if kind == "input" else _create_constant(arguments[0]))
            else:
                nodes.append(self._add_node(kind, [nodes[index] for index in arguments], owner))
        return [nodes[index] for index in expression.outputs]


def _create_constant(value: float) -> _Node:
    return _Node("input", constant=np.array(value))


def _is_absorbing(node: _Node) -> bool:
    """Whether `node` is a constant that makes any subnormal negligible in a sum or a comparison."""
    if node.constant is None:
        return False
    if node.is_absorbing is None:
        node.is_absorbing = bool((np.abs(node.constant) >= np.float32(_MIN_ABSORBING_MAGNITUDE)).all())
    return node.is_absorbing


def _absorbs_inputs(node: _Node) -> bool:
    """Whether a constant input makes the result the same for a subnormal as for zero."""
    if node.kind in ("maximum", "clip"):
        limits = node.inputs[:2]
        return any(x.constant is not None and _is_absorbing(x) and bool((x.constant > 0).all()) for x in limits)
    return (node.kind in ("add", "subtract") or node.kind in _COMPARISONS) and any(map(_is_absorbing, node.inputs))


def _compute_input_demands(node: _Node) -> Iterator[tuple[_Node, _Demand]]:
    kind, demand, inputs = node.kind, node.demand, node.inputs
    if kind in _INSENSITIVE_FUNCTIONS or _absorbs_inputs(node):
        return
    propagated = demand if demand > _Demand.OUTPUT else _Demand.NONE
    selected = max(demand, _Demand.COMPARED) if demand > _Demand.NONE else _Demand.NONE
    if kind == "product":
        demands = [_Demand.COMPARED if demand == _Demand.SINGULAR else _Demand.NONE]
    elif kind == "log":
        demands = [_Demand.SINGULAR]
    elif kind == "pow":
        has_positive_exponent = inputs[1].constant is not None and (inputs[1].constant > 0).all()
        demands = [max(demand, _Demand.COMPARED) if has_positive_exponent else _Demand.SINGULAR, _Demand.COMPARED]
    elif kind == "divide":
        has_normal_divisor = _is_absorbing(inputs[1]) or (inputs[1].constant is None and _is_normal(inputs[1]))
        demands = [selected if has_normal_divisor else max(demand, _Demand.COMPARED), _Demand.SINGULAR]
    elif kind == "multiply":
        factors = [
            (abs(value.item()) if value.size == 1 else np.abs(value).max().item(), value.size)
            for x in inputs
            if (value := x.constant) is not None and value.size
        ]
        has_large_gain = any(magnitude > _MAX_GAIN for magnitude, _ in factors)
        # `replace_division_with_multiplication` rewrites a division into such a multiplication.
        is_division = any(size == 1 and math.frexp(magnitude)[0] == 0.5 for magnitude, size in factors)
        demands = [max(demand, _Demand.COMPARED) if has_large_gain else selected if is_division else propagated]
    elif kind in _COMPARISONS:
        demands = [_Demand.COMPARED if inputs[0] is not inputs[1] else _Demand.NONE]
    elif kind in _SENSITIVE_FUNCTIONS:
        demands = [max(demand, _Demand.COMPARED) if kind == "sqrt" else _Demand.COMPARED]
    elif kind in _SELECTIONS:
        demands = [demand if any(map(_is_absorbing, inputs)) else selected]
    else:
        demands = [demand if kind in _EXACT_FUNCTIONS else propagated]
    for index, source in enumerate(inputs):
        if source.is_float:
            yield source, demands[min(index, len(demands) - 1)]


def _is_normal(node: _Node, depth: int = _MAX_SEARCH_DEPTH, *, is_solved: bool = False) -> bool:
    """Whether `node` is never subnormal. With `is_solved`, the demands are final and tell which products flush."""
    if not node.is_float or node.kind in _COMPARISONS or node.kind in ("sign", "floor", "ceil", "round", "trunc"):
        return True
    if node.constant is not None:
        return not ((node.constant != 0) & (np.abs(node.constant) < np.float32(_MIN_ABSORBING_MAGNITUDE))).any()
    if node.kind == "product":
        return is_solved and node.demand < _Demand.SINGULAR
    if _absorbs_inputs(node):
        return True
    keeps_magnitude = node.kind in _EXACT_FUNCTIONS or node.kind in _SELECTIONS or node.kind == "sqrt"
    return keeps_magnitude and depth > 0 and all(_is_normal(x, depth - 1, is_solved=is_solved) for x in node.inputs)


def _must_preserve(node: _Node, demands: list[tuple[_Node, _Demand]]) -> bool:
    if node.kind in _COPIES:
        return False
    if node.demand >= _Demand.COMPARED and not _is_normal(node, is_solved=True):
        return True
    return any(demand >= _Demand.COMPARED and not _is_normal(x, is_solved=True) for x, demand in demands)
