"""Compiles a FusedExpression into instructions for the accumulator machine in kernels/elementwise/fused.pxd.

Each node is computed once, and spilled if it has several uses. Consecutive affine or clamp instructions are merged.
"""

import collections
import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.devices.cpu.elementwise.fusion import STORAGE_TYPES, ExpressionNode, FusedExpression
from nnrt.devices.cpu.elementwise.gated_activations import replace_gated_activations
from nnrt.graph import Dim, dims
from nnrt.kernels.elementwise.fused import MAX_INSTRUCTIONS, MAX_NODES, Opcode, OperandMode
from nnrt.kernels.elementwise.fused_conversion import StorageType
from nnrt.kernels.elementwise.generic import Function

_SWAPPED_OPCODES = {
    "subtract": Opcode.REVERSE_SUBTRACT,
    "divide": Opcode.REVERSE_DIVIDE,
    "pow": Opcode.REVERSE_POW,
    "less": Opcode.GREATER,
    "less_equal": Opcode.GREATER_EQUAL,
}
_DIRECT_MODES: dict[tuple[StorageType, Dim], OperandMode] = {
    (StorageType.FLOAT32, 1): OperandMode.CONTIGUOUS,
    (StorageType.FLOAT32, 0): OperandMode.BROADCAST,
    **{(StorageType[name], 1): OperandMode.INTEGERS for name in ("INT8", "UINT8", "INT16", "INT32")},
}
"""The modes that avoid the general conversion routine, by storage type and column stride in elements."""


class Instruction(Struct):
    opcode: Opcode
    mode: OperandMode | None = None
    """None for a memory operand, whose mode depends on its type and strides."""
    operand: int | None = None
    """The memory operand's index in the expression's inputs followed by its outputs."""
    slot: int = 0
    condition_slot: int = 0
    first_immediate: float = 0.0
    second_immediate: float = 0.0


def describe_instructions(
    instructions: Sequence[Instruction], views: Sequence[View], strides: Sequence[Sequence[Dim]]
) -> list[Fields]:
    """Return each instruction's struct fields. `strides` holds each view's row and column strides, in elements."""
    structs: list[Fields] = []
    for instruction in instructions:
        mode, storage_type = instruction.mode or OperandMode.CONTIGUOUS, StorageType.FLOAT32
        memory_fields: Fields = {"data": None, "row_stride": 0, "column_stride": 0}
        if instruction.operand is not None:
            view, (row_stride, column_stride) = views[instruction.operand], strides[instruction.operand]
            storage_type = STORAGE_TYPES[view.dtype]
            mode = _DIRECT_MODES.get((storage_type, column_stride), OperandMode.CONVERTED)
            item_size = view.dtype.itemsize
            memory_fields = {
                "data": view,
                "row_stride": row_stride * item_size,
                "column_stride": column_stride * item_size,
            }
        elif mode is OperandMode.BROADCAST:
            memory_fields = {**memory_fields, "data": np.array(instruction.first_immediate, np.float32)}
        structs.append(
            {
                "opcode": instruction.opcode,
                "mode": mode,
                "storage_type": storage_type,
                "slot": instruction.slot,
                "condition_slot": instruction.condition_slot,
                "first_immediate": instruction.first_immediate,
                "second_immediate": instruction.second_immediate,
                **memory_fields,
            }
        )
    return structs


@dims.memoize_in_plan
def compile_instructions(expression: FusedExpression, input_count: int) -> Sequence[Instruction]:
    """Return instructions that store every output of `expression`, terminated by END."""
    compiler = _ExpressionCompiler(expression, input_count)
    for node in sorted(set(expression.outputs)):
        if node not in compiler.stored_nodes:
            compiler.load_node(node)
    assert len(compiler.instructions) < MAX_INSTRUCTIONS and len(compiler.spill_slots) <= MAX_NODES
    return (*compiler.instructions, Instruction(Opcode.END))


class _ExpressionCompiler:
    def __init__(self, expression: FusedExpression, input_count: int) -> None:
        nodes = replace_gated_activations(expression)
        self._nodes = [self._match_leaky_relu(nodes, node) for node in nodes]
        self._outputs: dict[int, list[int]] = collections.defaultdict(list)
        for output_index, node in enumerate(expression.outputs):
            self._outputs[node].append(input_count + output_index)
        self._use_counts: collections.Counter[int] = collections.Counter()
        for index in reversed(range(len(self._nodes))):
            if (self._use_counts[index] or index in self._outputs) and not self._is_leaf(index):
                self._use_counts.update(self._nodes[index].arguments)
        self.spill_slots: dict[int, int] = {}
        self._accumulator_node: int | None = None
        self.stored_nodes: set[int] = set()
        self.instructions: list[Instruction] = []

    @staticmethod
    def _match_leaky_relu(nodes: Sequence[ExpressionNode], node: ExpressionNode) -> ExpressionNode:
        """Return a "leaky_relu" node if `node` is `where(x < 0, x * slope, x)`, and otherwise `node`."""
        if node.kind == "where":
            comparison, scaled, x = nodes[node.arguments[0]], nodes[node.arguments[1]], node.arguments[2]
            if (comparison.kind, scaled.kind) == ("less", "multiply") and comparison.arguments[0] == scaled.arguments[
                0
            ] == x:
                zero, slope = nodes[comparison.arguments[1]], nodes[scaled.arguments[1]]
                if zero.kind == slope.kind == "constant" and zero.arguments[0] == 0:
                    return ExpressionNode("leaky_relu", (x, scaled.arguments[1]))
        return node

    def _is_leaf(self, index: int) -> bool:
        return self._nodes[index].kind in ("input", "constant")

    def _is_addressable(self, index: int) -> bool:
        return self._is_leaf(index) or index in self.spill_slots

    def _get_immediate(self, index: int) -> float | None:
        node = self._nodes[index]
        return node.arguments[0] if node.kind == "constant" and not math.isnan(node.arguments[0]) else None

    def _emit_with_operand(self, opcode: Opcode, index: int, condition_slot: int = 0) -> None:
        node = self._nodes[index]
        if node.kind == "input":
            self.instructions.append(Instruction(opcode, None, node.arguments[0], condition_slot=condition_slot))
        elif node.kind == "constant":
            self.instructions.append(
                Instruction(
                    opcode, OperandMode.BROADCAST, condition_slot=condition_slot, first_immediate=node.arguments[0]
                )
            )
        else:
            self.instructions.append(
                Instruction(opcode, OperandMode.SPILLED, slot=self.spill_slots[index], condition_slot=condition_slot)
            )

    def _spill_node(self, index: int) -> int:
        if index not in self.spill_slots:
            self.load_node(index)
        if index not in self.spill_slots:
            self.spill_slots[index] = len(self.spill_slots)
            self.instructions.append(Instruction(Opcode.SPILL, OperandMode.SPILLED, slot=self.spill_slots[index]))
        return self.spill_slots[index]

    def load_node(self, index: int) -> None:
        """Emit instructions that leave node `index` in the accumulator, and store or spill it as its uses require."""
        is_new = not self._is_addressable(index) and self._accumulator_node != index
        if is_new:
            self._emit_node(self._nodes[index])
        elif self._accumulator_node != index:
            self._emit_with_operand(Opcode.LOAD, index)
        self._accumulator_node = index
        if index in self._outputs and index not in self.stored_nodes:
            self.stored_nodes.add(index)
            self.instructions += [Instruction(Opcode.STORE, None, operand) for operand in self._outputs[index]]
        if is_new and self._use_counts[index] > (index not in self._outputs):
            self._spill_node(index)

    def _emit_node(self, node: ExpressionNode) -> None:
        kind, arguments = node
        if len(arguments) == 1:
            self.load_node(arguments[0])
            name = kind.upper()
            self.instructions.append(
                Instruction(Opcode[name])
                if name in Opcode.__members__
                else Instruction(Opcode.CALL, slot=Function[name])
            )
        elif kind == "where":
            condition_slot = self._spill_node(arguments[0])
            self._emit_binary(Opcode.WHERE, Opcode.WHERE_NOT, arguments[1], arguments[2], condition_slot)
        elif not self._try_emit_with_immediate(kind, *arguments):
            self._emit_binary(Opcode[kind.upper()], _SWAPPED_OPCODES.get(kind, Opcode[kind.upper()]), *arguments)

    def _emit_binary(self, opcode: Opcode, swapped_opcode: Opcode, a: int, b: int, condition_slot: int = 0) -> None:
        if not self._is_addressable(a) and not self._is_addressable(b):
            self._spill_node(min(a, b))
        if not self._is_addressable(b) or (self._accumulator_node == b and self._is_addressable(a)):
            a, b, opcode = b, a, swapped_opcode
        self.load_node(a)
        self._emit_with_operand(opcode, b, condition_slot)

    def _try_emit_with_immediate(self, kind: str, a: int, b: int) -> bool:
        value, is_right_operand = self._get_immediate(b), True
        if value is None:
            a, value, is_right_operand = b, self._get_immediate(a), False
        if value is None:
            return False
        encodings = {
            "add": (Opcode.AFFINE, 1.0, value),
            "subtract": (Opcode.AFFINE, 1.0, -value) if is_right_operand else (Opcode.AFFINE, -1.0, value),
            "multiply": (Opcode.AFFINE, value, -0.0),
            "maximum": (Opcode.CLAMP, value, math.inf),
            "minimum": (Opcode.CLAMP, -math.inf, value),
            "leaky_relu": (Opcode.LEAKY_RELU, value, 0.0),
        }
        if kind not in encodings:
            return False
        self.load_node(a)
        opcode, first_immediate, second_immediate = encodings[kind]
        previous = self.instructions[-1]
        if opcode == previous.opcode == Opcode.AFFINE and first_immediate == 1 and previous.second_immediate == 0:
            previous.second_immediate = second_immediate
        elif opcode == previous.opcode == Opcode.CLAMP and first_immediate == -math.inf:
            previous.second_immediate = min(previous.second_immediate, second_immediate)
        elif (opcode, first_immediate, second_immediate) != (Opcode.AFFINE, 1, 0) or kind == "add":
            self.instructions.append(
                Instruction(opcode, first_immediate=first_immediate, second_immediate=second_immediate)
            )
        return True
