"""Derives sessions that compute other outputs than a runtime's. They share its packed weights and its plan cache."""

import functools
from collections.abc import Callable, Sequence
from copy import replace

from nnrt.execution.session import Session
from nnrt.execution.variants import Variants
from nnrt.graph import ModelGraph, Operand, Subgraph, TensorSpec
from nnrt.runtime import Runtime


def select_outputs(runtime: Runtime, indices: Sequence[int]) -> Session:
    """Return a session of the outputs at `indices`. It omits every operation that they do not depend on."""

    def prune_graph(graph: Subgraph) -> Subgraph:
        outputs = [graph.outputs[index] for index in indices]
        live_operands, operations = set(outputs), []
        for operation in reversed(graph.operations):
            if not live_operands.isdisjoint(operation.outputs):
                operations.append(operation)
                live_operands.update(operation.get_used_operands())
        return replace(graph, outputs=outputs, operations=operations[::-1])

    specs = [runtime.outputs[index] for index in indices]
    return _derive_session(runtime, prune_graph, specs, ("outputs", *indices))


def append_outputs(runtime: Runtime, operands: Sequence[Operand], key: object) -> Session:
    """Return a session that also outputs `operands`, which `key` identifies. It shares the runtime's variables."""
    specs = [*runtime.outputs, *(TensorSpec(f"<{index}>", operand.dtype) for index, operand in enumerate(operands))]

    def extend_graph(graph: Subgraph) -> Subgraph:
        return replace(graph, outputs=[*graph.outputs, *operands])

    return _derive_session(runtime, extend_graph, specs, ("operands", key))


def _derive_session(
    runtime: Runtime, edit_graph: Callable[[Subgraph], Subgraph], specs: Sequence[TensorSpec], key: object
) -> Session:
    variants, model = runtime._variants, runtime._variants.model

    @functools.cache
    def read_model() -> ModelGraph:
        parsed = model.frontend_data() if model.format == "deferred" else model
        return replace(parsed, main=edit_graph(parsed.main), outputs=tuple(specs))

    # The model is deferred, so that it is not parsed if the plan cache has its plan.
    derived = ModelGraph(
        Subgraph(),
        model.inputs,
        tuple(specs),
        "deferred",
        variables=model.variables,
        frontend_data=read_model,
        source=model.source,
    )
    entry = variants.entry and variants.entry.derive_entry(key)
    return Session(Variants(derived, variants.options, variants.store, variants.lock, entry), runtime._state)
