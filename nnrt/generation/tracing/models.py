"""Wraps the files of a directory in the models that a Generator plans."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnrt import ops
from nnrt.errors import UnsupportedError
from nnrt.frontends.function import ModelFunction
from nnrt.generation.decoder_interface import (
    BRANCH_INPUT,
    ENCODER_MASK,
    ENCODER_STATES,
    analyze_decoder,
    get_present_name,
)
from nnrt.generation.directory import ModelDirectory
from nnrt.generation.loop_inputs import STATE_SPECS, describe_loop_inputs
from nnrt.generation.tracing.decoder_call import call_decoder
from nnrt.generation.tracing.loop import trace_loop
from nnrt.generation.tracing.sizes import require_nonempty
from nnrt.graph import ModelGraph, Subgraph, TensorSpec
from nnrt.ir.tensor import Tensor
from nnrt.tracing import call_model


def _wrap_model(
    callee: ModelGraph,
    function: Callable[[Mapping[str, Tensor]], Sequence[Tensor]],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> ModelGraph:
    if callee.variables:
        raise UnsupportedError(f"{callee.source} has state of its own: {[x.name for x in callee.variables]}")
    data = ModelFunction(function, callee)
    return ModelGraph(Subgraph(), tuple(inputs), tuple(outputs), "function", frontend_data=data, source=callee.source)


def create_loop_model(decoder: ModelGraph, directory: ModelDirectory) -> ModelGraph:
    interface = analyze_decoder(decoder, directory)
    function = functools.partial(trace_loop, decoder, interface)
    return _wrap_model(decoder, function, describe_loop_inputs(interface), STATE_SPECS)


def create_encoder_model(encoder: ModelGraph) -> ModelGraph:
    """Return the encoder for one unpadded sequence. Its outputs have the names of the decoder's inputs."""
    specs = [spec for spec in encoder.inputs if spec.name != "attention_mask" and not spec.optional]
    if len(specs) != 1 or not (shape := specs[0].shape):
        raise UnsupportedError(
            "expected an encoder with one batched input besides 'attention_mask', "
            f"got {', '.join(f'{spec.name!r} of shape {spec.shape}' for spec in specs)}"
        )

    def encode(inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        require_nonempty(inputs.values())
        (x,) = inputs.values()
        masks = {s.name: ops.ones((1, x.shape[0]), s.dtype) for s in encoder.inputs if s.name == "attention_mask"}
        return call_model(encoder, [{specs[0].name: x[None], **masks}])

    outputs = [
        TensorSpec(spec.name if index else ENCODER_STATES, spec.dtype) for index, spec in enumerate(encoder.outputs)
    ]
    return _wrap_model(encoder, encode, [TensorSpec(specs[0].name, specs[0].dtype, shape[1:])], outputs)


def create_first_step_model(first: ModelGraph, decoder: ModelGraph, directory: ModelDirectory) -> ModelGraph:
    """Return the model that computes the caches with which `decoder` starts, for one sequence, by running `first`.

    With an encoder, they are the cross-attention caches. Otherwise they are those of a prompt, stacked by type.
    """
    interface = analyze_decoder(decoder, directory)
    if directory.encoder:
        caches = [spec for spec in interface.context if spec.name not in (ENCODER_MASK, ENCODER_STATES)]
        outputs = [TensorSpec(get_present_name(spec.name), spec.dtype) for spec in caches]
        states = next((spec for spec in first.inputs if spec.name == ENCODER_STATES), None)
        if states is None:
            raise UnsupportedError(f"{first.source} has no input {ENCODER_STATES!r}")
        width = states.shape[-1] if states.shape else None
        inputs = [TensorSpec(ENCODER_STATES, states.dtype, (1, "encoder_length", width))]
    else:
        inputs = [TensorSpec("tokens", "int64", (1, "length"))]
        outputs = [TensorSpec(spec.name, spec.dtype) for spec, _ in interface.caches]
    shapes = {name: spec.shape[1:] for spec, names in interface.caches for name in names if spec.shape}
    shapes |= {spec.name: spec.shape for spec in interface.context if spec.shape}

    def compute_caches(arguments: Mapping[str, Tensor]) -> Sequence[Tensor]:
        require_nonempty(arguments.values())
        values = {
            name: ops.zeros((1, *(size if isinstance(size, int) else 0 for size in shape[1:])))
            for name, shape in shapes.items()
        }
        values[BRANCH_INPUT] = ops.asarray(False)
        if (x := arguments.get(ENCODER_STATES)) is not None:
            values |= {ENCODER_STATES: x, ENCODER_MASK: ops.ones(x.shape[:2])}
        results = call_decoder(first, arguments.get("tokens", ops.zeros((1, 1), np.int64)), 0, None, values)

        def get_result(name: str) -> Tensor:
            if name not in results:
                raise UnsupportedError(f"{first.source} has no output {name!r}")
            return results[name]

        if directory.encoder:
            return [get_result(spec.name) for spec in outputs]
        return [ops.stack([get_result(get_present_name(name)) for name in names]) for _, names in interface.caches]

    return _wrap_model(first, compute_caches, inputs, outputs)
