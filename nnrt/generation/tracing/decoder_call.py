"""Calls a decoder on a range of tokens, with its caches in the caller's buffers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from nnrt import ops
from nnrt.generation.decoder_interface import BRANCH_INPUT, DecoderInterface, get_length_axis, get_present_name
from nnrt.graph import Dim, ModelGraph, Operand, Operation, TensorSpec
from nnrt.ir.builder import emit, get_current_scope, use_node_name
from nnrt.ir.operations.stores import load_buffer, store_slice
from nnrt.ir.shapes import replace_axis
from nnrt.ir.tensor import Tensor
from nnrt.tracing import call_model


def call_decoder(
    decoder: ModelGraph, token_ids: Tensor, start: Dim, padding: Tensor | None, others: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the outputs for `token_ids`, of shape (rows, count), which follow `start` cached tokens.

    A row's tokens begin at its index in `padding`, which is at most `start`.
    """
    row_count, count = token_ids.shape
    origins = ops.zeros((row_count, 1), np.int64) if padding is None else padding[:, None]
    positions = ops.arange(count) + start
    mask_shape = (row_count, start + count)
    values = {
        "input_ids": token_ids,
        "attention_mask": ops.ones(mask_shape) if padding is None else ops.arange(start + count) >= origins,
        "position_ids": positions - origins,
        "cache_position": positions,
        "token_type_ids": ops.zeros(token_ids.shape),
        **dict.fromkeys(("num_logits_to_keep", "logits_to_keep"), ops.asarray(count)),
        BRANCH_INPUT: ops.asarray(True),
        **others,
    }
    arguments = {spec.name: _conform_value(values[spec.name], spec) for spec in decoder.inputs if spec.name in values}
    return dict(zip((spec.name for spec in decoder.outputs), call_model(decoder, [arguments]), strict=True))


def _conform_value(x: Tensor, spec: TensorSpec) -> Tensor:
    return (x if x.ndim else x.reshape((1,) * len(spec.shape or ()))).astype(spec.dtype)


class StepResult(NamedTuple):
    logits: Tensor
    store_caches: Callable[[], list[Tensor]]
    """Stores the caches that were not appended in place, and returns all buffers. That overwrites what the decoder
    reads, so it belongs in a branch that depends on `logits`."""


def call_with_caches(
    decoder: ModelGraph, interface: DecoderInterface, inputs: Mapping[str, Tensor], token_ids: Tensor, start: Dim
) -> StepResult:
    """Run one step on the loop's `inputs`, and append to its caches."""
    pasts: dict[str, Tensor] = {}
    for spec, names in interface.caches:
        buffer, axis = load_buffer(inputs[spec.name]), get_length_axis(spec)
        shape = buffer.shape if axis is None else replace_axis(buffer.shape, axis, start)
        pasts |= {name: _read_layer(buffer, layer, shape[1:]) for layer, name in enumerate(names)}
    context = {spec.name: inputs[spec.name] for spec in interface.context}
    outputs = call_decoder(decoder, token_ids, start, inputs.get("padding"), pasts | context)

    appends, copies, buffers = {}, [], {}
    for spec, names in interface.caches:
        for layer, name in enumerate(names):
            present = outputs[get_present_name(name)]
            if present.producer and _is_append(present.producer, pasts[name], spec):
                appends[present.producer] = spec, layer
            else:
                copies.append((spec, layer, present))
    graph = get_current_scope().graph
    operations, graph.operations = graph.operations, []
    for operation in operations:
        if operation in appends:
            spec, layer = appends[operation]
            buffers[spec.name] = _append_in_place(operation, inputs[spec.name], layer)
        else:
            graph.operations.append(operation)

    def store_caches() -> list[Tensor]:
        stored = dict(buffers)
        for spec, layer, present in copies:
            stored[spec.name] = store_slice(inputs[spec.name], present[None], (layer, *[0] * present.ndim))
        return [stored[spec.name] for spec, _ in interface.caches]

    return StepResult(outputs[interface.logits_name], store_caches)


def _slice_layer(buffer: Tensor, layer: int, shape: tuple[Dim, ...]) -> Tensor:
    return ops.window(buffer, (layer, *[0] * len(shape)), (1, *shape))


def _read_layer(buffer: Tensor, layer: int, shape: tuple[Dim, ...]) -> Tensor:
    return ops.squeeze(_slice_layer(buffer, layer, shape), 0)


def _is_append(operation: Operation, past: Operand, spec: TensorSpec) -> bool:
    """Whether `operation` appends its second input to `past`, along the length axis of the buffer `spec`."""
    return (
        (operation.kind, len(operation.inputs)) in (("concat", 2), ("update_cache", 3))
        and operation.inputs[0] is past
        and operation.attributes["axis"] + 1 == get_length_axis(spec)
    )


def _append_in_place(operation: Operation, buffer: Tensor, layer: int) -> Tensor:
    """Emit a store in place of `operation`, redefine its result as a view of the buffer, and return the buffer."""
    (past, rows, *row_starts), (present,), axis = operation.inputs, operation.outputs, operation.attributes["axis"]
    with use_node_name(operation.name):
        if row_starts:
            buffer = emit("store_cache", buffer, rows, *row_starts, layer=layer, length=present.shape[axis])
        else:
            starts = replace_axis((0,) * past.ndim, axis, past.shape[axis])
            buffer = store_slice(buffer, ops.expand_dims(rows, 0), (layer, *starts))
        view = _slice_layer(buffer, layer, present.shape)
        get_current_scope().append(Operation("reshape", [view], [present], {"shape": present.shape}))
    return buffer
