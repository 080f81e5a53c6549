"""Lowerings of control-flow and resource-variable operators."""

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.tflite.flatbuffer import get_entry
from nnrt.frontends.tflite.lowering import Node, get_resource_name, register_lowering
from nnrt.graph import Variable
from nnrt.ir.operations.branches import build_if
from nnrt.ir.operations.loops import build_while
from nnrt.ir.variables import assign_variable, read_variable
from nnrt.ops import Tensor


@register_lowering("IF")
def _lower_if(node: Node) -> list[Tensor]:
    inputs = node.get_inputs(1)
    return build_if(
        node[0], lambda: node.call_subgraph(0, inputs), lambda: node.call_subgraph(1, inputs), defer_errors=True
    )


@register_lowering("WHILE")
def _lower_while(node: Node) -> list[Tensor]:
    initial, (condition, body) = node.get_inputs(), node.operation.subgraphs
    if not len(initial) == len(body.inputs) == len(body.outputs) or len(condition.outputs) != 1:
        raise ModelError(
            f"expected a body with {len(initial)} inputs and outputs and a condition with 1 output, got a body with "
            f"{len(body.inputs)} inputs and {len(body.outputs)} outputs and a condition with {len(condition.outputs)}"
        )
    # TFLite has no captures: the body passes loop-invariant values through unchanged.
    carried_indices = [index for index, operand in enumerate(body.inputs) if body.outputs[index] is not operand]

    def merge_carries(carries: list[Tensor]) -> list[Tensor]:
        updated = dict(zip(carried_indices, carries, strict=True))
        return [updated.get(index, value) for index, value in enumerate(initial)]

    def lower_body(carries: list[Tensor]) -> list[Tensor]:
        results = node.call_subgraph(1, merge_carries(carries))
        return [results[index] for index in carried_indices]

    final_carries = build_while(
        lambda carries: node.call_subgraph(0, merge_carries(carries))[0],
        lower_body,
        [initial[index] for index in carried_indices],
        key=node.operation,
        defer_errors=True,
    )
    return merge_carries(final_carries)


@register_lowering("STABLEHLO_COMPOSITE")
def _lower_composite(node: Node) -> list[Tensor]:
    return node.call_subgraph(0, node.get_inputs())


@register_lowering("CALL_ONCE")
def _lower_call_once(node: Node) -> list[Tensor]:
    """Emit nothing: `find_state` evaluates the initialization subgraph at load time."""
    return []


@register_lowering("VAR_HANDLE")
def _lower_var_handle(node: Node) -> Tensor:
    return ops.asarray(node.state.handles.get(get_resource_name(node.get_option), -1), np.int32)


def _get_variable(node: Node) -> Variable:
    return get_entry(node.state.resources, node.get_axis(0), "variable")


@register_lowering("READ_VARIABLE")
def _lower_read_variable(node: Node) -> Tensor:
    return read_variable(_get_variable(node))


@register_lowering("ASSIGN_VARIABLE")
def _lower_assign_variable(node: Node) -> list[Tensor]:
    assign_variable(_get_variable(node), node[1])
    return []
