"""Replaces each partition that is assigned to a delegate device with one "callback" operation."""

import functools
from collections.abc import Sequence

import numpy as np

import nnrt.extensions  # noqa: F401  Defines the "callback" operation.
from nnrt.backend.device import Device, StepModel, StepSettings
from nnrt.errors import escape_unprintable
from nnrt.graph import Operand, Operation, RuntimeCheck, Subgraph, dims
from nnrt.ir.builder import create_symbolic_size, create_tensor
from nnrt.ir.tensor import Tensor
from nnrt.planner.partition.diagnostics import check_all_supported, explain_placement
from nnrt.planner.partition.fallback import FallbackHandler
from nnrt.planner.partition.output_validation import find_derived_axes
from nnrt.planner.partition.placement import DevicePlacer, GraphPlacement, Partition, is_native
from nnrt.planner.partition.qdq_node_units import isolate_node_units
from nnrt.planner.partition.step_extraction import StepExtraction


def partition_graph(
    graph: Subgraph,
    devices: Sequence[Device],
    preference: str,
    settings: StepSettings | None = None,
    fallback_handler: FallbackHandler | None = None,
) -> dict[str, str]:
    """Partition `graph` in place. Return, per node, why it was not assigned to a preferred device.

    Operations outside the "callback" operations stay in the native program. Calls that share `fallback_handler` warn
    once per failing device.
    """
    settings, node_units = settings or StepSettings(), {} if all(map(is_native, devices)) else isolate_node_units(graph)
    placer = DevicePlacer(devices, preference, node_units, settings.threads or 1)
    placement = placer.place_graph(graph)
    check_all_supported(placer, placement)
    rewriter = _PartitionRewriter(
        placer, settings, fallback_handler or FallbackHandler(), explain_placement(placer, placement)
    )
    rewriter.rewrite_graph(placement)
    return rewriter.reasons


class _PartitionRewriter:
    def __init__(
        self, placer: DevicePlacer, settings: StepSettings, fallback_handler: FallbackHandler, reasons: dict[str, str]
    ) -> None:
        self._placer, self._settings, self._fallback_handler = placer, settings, fallback_handler
        self.reasons = reasons

    def rewrite_graph(self, placement: GraphPlacement) -> None:
        """Rewrite the partitions in reverse order, so that a step's live outputs are known when it is extracted."""
        graph = placement.graph
        live_operands = {*graph.outputs, *dims.find_sources([output.get_dims() for output in graph.outputs])}
        reversed_operations: dict[Operation, None] = {}
        later_from_dims: set[Operation] = set()
        for partition in reversed(placement.partitions):
            operations = [assignment.operation for assignment in partition.assignments]
            if partition.device_index is None:
                for assignment in partition.assignments:
                    for subgraph in assignment.subgraphs:
                        self.rewrite_graph(subgraph)
            else:
                operations = self._create_step(partition, partition.device_index, live_operands) or operations
            for operation in reversed(operations):
                if operation.kind == "from_dims":
                    later_from_dims.add(operation)
                    if operation.outputs[0] not in live_operands:
                        continue
                # A device rematerializes `from_dims`, so its partition may precede one. After a fallback, the
                # host device needs that `from_dims` first.
                hoisted = [
                    x.producer for x in operation.get_used_operands() if x.producer and x.producer in later_from_dims
                ]
                for scheduled in (operation, *hoisted):
                    live_operands.update(scheduled.get_dependencies())
                    reversed_operations.pop(scheduled, None)
                    reversed_operations[scheduled] = None
        graph.operations = list(reversed(reversed_operations))

    def _create_step(
        self, partition: Partition, device_index: int, live_operands: set[Operand]
    ) -> list[Operation] | None:
        """Return the step's "callback" and its supporting operations, or None to fall back to the host device."""
        placer, operations = self._placer, [assignment.operation for assignment in partition.assignments]
        step = StepExtraction(
            operations, live_operands, functools.partial(placer.is_rematerialized, device_index=device_index)
        )
        model = StepModel.from_graph(step.model, details=self._settings)
        device, name = placer.devices[device_index], _format_step_name(operations)
        callback_attributes = self._fallback_handler.prepare_step(
            device, model, f"the step {escape_unprintable(name)!r}", placer.get_fallback_device(partition)
        )
        if callback_attributes is None:
            self.reasons.update(
                (operation.name or operation.kind, f"{device.name} failed to prepare it") for operation in operations
            )
            return None
        scalars = [_materialize_symbol(symbol) for symbol in step.symbols]
        inputs = step.inputs + [scalar.outputs[0] for scalar in scalars]
        attributes = {"name": name, "device": device.name, "model": model, **callback_attributes}
        checks = _hoist_checks(operations)  # It reads the symbols' sources, which the callback's outputs take over.
        outputs, reshapes = _create_callback_outputs(step.outputs, name)
        callback = Operation("callback", inputs, outputs, attributes, name=name).attach_outputs()
        return [*checks, *scalars, callback, *reshapes]


def _format_step_name(operations: list[Operation]) -> str:
    first, last = (operation.name or operation.kind for operation in (operations[0], operations[-1]))
    return first if first == last else f"{first} to {last}"


def _materialize_symbol(symbol: dims.Symbol) -> Operation:
    """Return an operation that materializes `symbol` as an int64 scalar."""
    scalar = Tensor("", np.dtype(np.int64), ())
    scalar.tracked_values = (symbol.dim,)
    attributes = {"values": (symbol.dim,), "shape": (), "dtype": scalar.dtype}
    return Operation("from_dims", [], [scalar], attributes).attach_outputs()


def _hoist_checks(operations: list[Operation]) -> list[Operation]:
    """Return the checks that can run before the step, so that an invalid input is reported for its node."""
    produced = {output for operation in operations for output in operation.outputs}
    first_operations: dict[RuntimeCheck, Operation] = {}
    for operation in operations:
        for check in operation.checks:
            if produced.isdisjoint(dims.find_sources(check)):
                first_operations.setdefault(check, operation)
    return [
        Operation("check", [], [], check._asdict(), name=operation.name, checks=(check,))
        for check, operation in first_operations.items()
    ]


def _create_callback_outputs(outputs: list[Operand], name: str) -> tuple[list[Operand], list[Operation]]:
    """Return the outputs of the "callback" operation, and the reshapes that convert them to `outputs`.

    The executor computes the expected sizes before the call. A derived size, such as `n + 1` where the step computes
    `n`, is instead received as a new symbol, which `output_validation` checks.
    """
    step_outputs, callback_outputs, reshapes = set(outputs), [], []
    derived_axes = [find_derived_axes(output, step_outputs) for output in outputs]  # Before any source changes.
    for output, derived in zip(outputs, derived_axes, strict=True):
        if not derived:
            callback_outputs.append(output)
            continue
        shape = tuple(create_symbolic_size() if axis in derived else size for axis, size in enumerate(output.shape))
        for symbol, index in output.get_defined_symbols().items():
            if index < output.ndim:
                symbol.source = None
        callback_outputs.append(create_tensor(output.dtype, shape))
        reshapes.append(
            Operation("reshape", callback_outputs[-1:], [output], {"shape": output.shape}, name=name).attach_outputs()
        )
    return callback_outputs, reshapes
