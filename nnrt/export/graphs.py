"""Writes subgraphs of core operations, including their control flow, as ONNX graphs."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from nnrt.errors import UnsupportedError, escape_unprintable
from nnrt.export.block_weights import BlockWeights
from nnrt.export.expansions import EXPANSIONS
from nnrt.export.operators import TRANSLATIONS
from nnrt.export.sizes import SizeWriter
from nnrt.export.writer import BOOL, INT64, ExportContext, OnnxValue
from nnrt.graph import Lifetime, Operand, Operation, Subgraph, dims
from nnrt.ir.builder import Scope, prefix_node_name
from nnrt.ir.tensor import Tensor

# The kinds whose runtime checks are exported. For the others, the ONNX operator fails on the same inputs.
_KINDS_WITH_EXPORTED_CHECKS = frozenset(("broadcast", "check", "extension", "iota", "pad", "slice", "update_slice"))


def make_value_info(value: OnnxValue, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _get_static_sizes(operand: Operand) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in operand.shape]


def _is_moved_dequantization(operand: Operand) -> bool:
    source = operand
    while source.producer and source.producer.kind in ("pool", "reshape", "slice", "transpose"):
        source = source.producer.inputs[0]
    return source is not operand and source.producer is not None and source.producer.kind == "dequantize"


class GraphWriter(SizeWriter):
    def __init__(self, context: ExportContext, parent: GraphWriter | None = None) -> None:
        super().__init__(context, parent)
        self.block_weights: dict[Operand, BlockWeights] = parent.block_weights if parent else {}
        """The weights that are written as part of the products that read them."""
        self._values: ChainMap[Operand, OnnxValue] = parent._values.new_child() if parent else ChainMap()

    def bind_operand(self, operand: Operand, value: OnnxValue) -> None:
        self._values[operand] = value
        self.define_symbols(operand, value)

    def get_value(self, operand: Operand) -> OnnxValue:
        return self._values[operand] if operand.value is None else self.context.add_constant(operand.value)

    def write_operations(self, operations: Sequence[Operation]) -> None:
        outer_label = self.context.label
        for operation in operations:
            if operation.kind == "dequantize_blocks" and operation.outputs[0] in self.block_weights:
                continue
            self.context.label = operation.name or outer_label
            try:
                results = self._write_operation(operation)
            except UnsupportedError as error:
                prefix_node_name(error, operation.name)
                raise
            for output, result in zip(operation.outputs, results, strict=True):
                self.bind_operand(output, result)
        self.context.label = outer_label

    def _write_operation(self, operation: Operation) -> list[OnnxValue]:
        if operation.kind in _KINDS_WITH_EXPORTED_CHECKS:
            for check in operation.checks:
                self.emit_check(check)
        if operation.kind in ("if", "while"):
            return (self._write_if if operation.kind == "if" else self._write_while)(operation)[
                : len(operation.outputs)
            ]
        if operation.kind == "matmul" and (weights := self.block_weights.get(operation.inputs[1])):
            return [weights.emit_product(self, self.get_value(operation.inputs[0]))]
        translate = TRANSLATIONS.get(operation.kind)
        results = translate(self, operation, **operation.attributes) if translate else None
        if results is None:
            return self._expand_operation(operation)
        return [results] if isinstance(results, OnnxValue) else results

    def _expand_operation(self, operation: Operation) -> list[OnnxValue]:
        if operation.kind not in EXPANSIONS:
            operator_name = operation.attributes.get("name", operation.kind)
            raise UnsupportedError(f"{escape_unprintable(str(operator_name))} cannot be exported to ONNX")
        may_fold = operation.kind != "dequantize_blocks"  # Constant folding would expand its weights to floats.
        inputs = [self._make_placeholder(operand, may_fold) for operand in operation.inputs]
        with Scope() as scope:
            result = EXPANSIONS[operation.kind](*inputs, **operation.attributes)
        self.write_operations(scope.graph.operations)
        return list(map(self.get_value, result if isinstance(result, list) else [result]))

    def _make_placeholder(self, operand: Operand, may_fold: bool) -> Tensor:
        """Return a copy of `operand` with no producer, so that the builder's simplifications cannot bypass it."""
        if operand.value is not None and may_fold:
            return Tensor("", operand.dtype, operand.shape, Lifetime.CONSTANT_COPY, operand.value)
        tensor = Tensor("", operand.dtype, operand.shape)
        self.bind_operand(tensor, self.get_value(operand))
        return tensor

    def _write_if(self, operation: Operation) -> list[OnnxValue]:
        if_true, if_false = (self._write_subgraph(graph, [], min_output_count=1) for graph in operation.subgraphs)
        dtypes = [output.dtype for output in operation.outputs] or [BOOL]
        return self.add_node(
            "If", [self.get_value(operation.inputs[0])], dtypes, then_branch=if_true, else_branch=if_false
        )

    def _write_while(self, operation: Operation) -> list[OnnxValue]:
        # An ONNX Loop needs at least one loop-carried value.
        dummy_carries = [] if operation.outputs else [self.context.add_constant(False)]
        body = self._write_subgraph(
            operation.subgraphs[0], [INT64, BOOL, *(x.dtype for x in dummy_carries)], min_output_count=2
        )
        condition, *carries = map(self.get_value, operation.inputs)
        return self.add_node(
            "Loop", [None, condition, *carries, *dummy_carries], [x.dtype for x in carries + dummy_carries], body=body
        )

    def _write_subgraph(
        self, graph: Subgraph, unused_dtypes: Sequence[np.dtype[Any]], min_output_count: int
    ) -> onnx.GraphProto:
        """Write `graph` with leading scalar inputs of `unused_dtypes`, padded to `min_output_count` outputs."""
        for operand in filter(_is_moved_dequantization, graph.get_captures()):
            # ONNX Runtime 1.32 aborts when it propagates QDQ nodes into a subgraph. A one-input Sum blocks that.
            if operand in self._values:
                self._values[operand] = self.emit_operator("Sum", self.get_value(operand))
        inner_writer, make_unique_name = GraphWriter(self.context, self), self.context.make_unique_name
        inputs = [make_value_info(OnnxValue(make_unique_name("unread"), dtype), ()) for dtype in unused_dtypes]
        for operand in graph.inputs:
            inner_writer.bind_operand(operand, OnnxValue(make_unique_name("carry"), operand.dtype))
            inputs.append(make_value_info(inner_writer.get_value(operand), _get_static_sizes(operand)))
        inner_writer.write_operations(graph.operations)
        results = [(inner_writer.get_value(output), _get_static_sizes(output)) for output in graph.outputs]
        results += [(self.context.add_constant(False), [])] * (min_output_count - len(results))
        outputs = [make_value_info(inner_writer.emit_operator("Identity", value), shape) for value, shape in results]
        return helper.make_graph(inner_writer.nodes, make_unique_name("graph"), inputs, outputs)


def is_exportable(operation: Operation) -> bool:
    """Return whether `operation` can be exported. The operations in its subgraphs are not examined."""
    if operation.subgraphs:
        return True
    try:
        _DryRunWriter(ExportContext()).write_operations([operation])
    except UnsupportedError:
        return False
    return True


class _DryRunWriter(GraphWriter):
    """Writes one operation in isolation, with placeholders for its inputs and sizes."""

    def __init__(self, context: ExportContext) -> None:
        super().__init__(context)
        self._values = ChainMap(_PlaceholderValues())

    def emit_size(self, dim: dims.Dim) -> OnnxValue:
        return OnnxValue("size", INT64)


class _PlaceholderValues(dict[Operand, OnnxValue]):
    def __missing__(self, operand: Operand) -> OnnxValue:
        return OnnxValue("input", operand.dtype)
