"""Fuses elementwise operations into float32 expressions, each of which is evaluated in one pass over memory.

An expression has at most MAX_NODES nodes. It runs at the position of its last operation, so an intermediate result may
have other users only after that position.
"""

import math
from typing import Any, NamedTuple, TypedDict

import numpy as np
from msgspec import Struct

from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.graph.node_names import fuse_names
from nnrt.kernels.elementwise.fused import MAX_NODES
from nnrt.kernels.elementwise.fused_conversion import StorageType
from nnrt.passes.fusion_groups import FusionGroup, fuse_groups
from nnrt.passes.rewriting import get_uniform_value

_FLOAT32 = np.dtype(np.float32)
STORAGE_TYPES = {np.dtype(member.name.lower()): member for member in StorageType} | {np.dtype(bool): StorageType.UINT8}
"""The element types that a fused expression can load."""
_EXACT_TYPES = STORAGE_TYPES.keys() - {np.dtype(np.float16), np.dtype(np.int32)}
"""The types of intermediate values. Keeping one in a float32 lane loses no bits and skips no rounding."""
_ARITHMETIC_KINDS = frozenset(
    "add subtract multiply divide pow negative abs sqrt floor ceil round trunc".split()
    + "exp expm1 log log1p tanh sigmoid erf sin cos".split()
)
_COMPARE_SELECT_KINDS = frozenset("minimum maximum equal not_equal less less_equal where".split())
_LOGICAL_EQUIVALENTS = {"bitwise_and": "minimum", "bitwise_or": "maximum", "bitwise_xor": "not_equal"}
# Up to this element count, an extra kernel call costs more than recomputing a broadcast operand per element, or than
# widening 8- and 16-bit integers, of which an unfused kernel processes 2 or 4 times as many per vector.
_MAX_SMALL_SIZE = 128


class ExpressionNode(NamedTuple):
    """The argument of an "input" is an input index, and of a "constant" a float. Others take earlier nodes' indices."""

    kind: str
    arguments: tuple[Any, ...]


class FusedExpression(Struct, frozen=True):
    """The `expression` attribute of a "fused_elementwise" operation, whose inputs broadcast to its outputs' shape."""

    nodes: tuple[ExpressionNode, ...]
    outputs: tuple[int, ...]
    preserves_subnormals: bool = False
    """If true, the expression is not fused into a GEMM or convolution epilogue, which flushes subnormals."""


class FusedElementwiseAttributes(TypedDict):
    expression: FusedExpression


def is_small(operation: Operation) -> bool:
    return dims.is_provably_true(operation.outputs[0].size <= _MAX_SMALL_SIZE)


def is_fusible(operation: Operation) -> bool:
    """Return whether a fused expression can evaluate `operation` in float32 lanes."""
    kind, input_types = operation.kind, [x.dtype for x in operation.inputs]
    if kind in _ARITHMETIC_KINDS:
        return input_types[0] == _FLOAT32
    if kind in _COMPARE_SELECT_KINDS:
        return input_types[-1] == _FLOAT32 or (input_types[-1] in _EXACT_TYPES and is_small(operation))
    if kind in _LOGICAL_EQUIVALENTS or kind == "bitwise_invert":
        return input_types[0] == bool
    if kind == "cast":
        result_type = operation.outputs[0].dtype
        if input_types[0] == _FLOAT32:
            return result_type in (np.float16, bool)
        return (input_types[0] in STORAGE_TYPES and result_type == _FLOAT32) or (
            input_types[0] == bool and result_type in _EXACT_TYPES
        )
    return (kind == "dequantize" and input_types[0] in STORAGE_TYPES) or (
        kind == "quantize" and operation.outputs[0].dtype in _EXACT_TYPES
    )


def fuse_elementwise(main: Subgraph, *, skip_grouping: bool = False) -> None:
    """Rewrite groups of fusible elementwise operations into `fused_elementwise` operations.

    With `skip_grouping`, each operation becomes a separate expression.
    """

    def fuse_group(group: FusionGroup) -> Operation:
        if not skip_grouping:
            _grow_group(group)
        return _create_fused_operation(group)

    for graph in main.walk_subgraphs():
        candidates = filter(is_fusible, graph.operations)
        graph.operations = fuse_groups(graph.operations, graph.outputs, candidates, fuse_group)


def _grow_group(group: FusionGroup) -> None:
    """Add producers to `group`, up to MAX_NODES expression nodes. A broadcast result cannot be a group output."""
    root = group.root
    node_count = _count_nodes(root)
    while group.frontier:
        candidate = group.pop_candidate()
        (result,) = candidate.outputs
        if (
            result.dtype not in _EXACT_TYPES
            or node_count + _count_nodes(candidate) > MAX_NODES
            or group.is_used_before_root(result)
        ):
            continue
        if result.shape == root.outputs[0].shape or (
            not group.find_external_users(result) and (is_small(root) or result.size == root.outputs[0].size)
        ):
            group.add_member(candidate)
            node_count += _count_nodes(candidate)


def _count_nodes(operation: Operation) -> int:
    """Return the cost of `operation` against MAX_NODES. A `where` spills its condition even if that is an input."""
    return {"quantize": 5, "dequantize": 2, "where": 2}.get(operation.kind, 1)


def _create_fused_operation(group: FusionGroup) -> Operation:
    nodes: dict[ExpressionNode, int] = {}
    inputs: list[Operand] = []
    values: dict[Operand, int] = {}

    def add_node(kind: str, *arguments: Any) -> int:
        return nodes.setdefault(ExpressionNode(kind, arguments), len(nodes))

    def add_constant(value: float) -> int:
        return add_node("constant", float(value), math.copysign(1, value))  # The sign distinguishes 0 from -0.

    def get_value_index(operand: Operand) -> int:
        if operand not in values and (scalar := get_uniform_value(operand)) is not None:
            values[operand] = add_constant(scalar)
        elif operand not in values:
            values[operand] = add_node("input", len(inputs))
            inputs.append(operand)
        return values[operand]

    for operation in group.members:
        kind, arguments, (result,) = operation.kind, list(map(get_value_index, operation.inputs)), operation.outputs
        if kind == "cast":
            value = add_node("not_equal", *arguments, add_constant(0)) if result.dtype == bool else arguments[0]
        elif kind == "dequantize":
            value = add_node("multiply", add_node("subtract", arguments[0], arguments[2]), arguments[1])
        elif kind == "quantize":
            quantized = add_node("add", add_node("round", add_node("divide", *arguments[:2])), arguments[2])
            limits = np.iinfo(result.dtype)
            value = add_node(
                "minimum", add_node("maximum", quantized, add_constant(limits.min)), add_constant(limits.max)
            )
        elif kind == "negative":
            value = add_node("multiply", *arguments, add_constant(-1))
        elif kind == "bitwise_invert":
            value = add_node("equal", *arguments, add_constant(0))
        else:
            value = add_node(_LOGICAL_EQUIVALENTS.get(kind, kind), *arguments)
        values[result] = value

    root, results = group.root, [member.outputs[0] for member in group.members]
    outputs = [result for result in results if result is root.outputs[0] or group.find_external_users(result)]
    expression = FusedExpression(tuple(nodes), tuple(values[output] for output in outputs))
    checks = tuple(check for operation in group.members for check in operation.checks)
    name = fuse_names(root.name, (operation.name for operation in group.members))
    fused = Operation("fused_elementwise", inputs, outputs, {"expression": expression}, name=name, checks=checks)
    for output in outputs:
        output.producer = fused
    return fused
