"""Assigns each operation to a device by cost, and groups operations into partitions. The graph is not modified."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nnrt.backend.device import Device
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.planner.partition import costs
from nnrt.planner.partition.ordering import group_by_device
from nnrt.planner.partition.qdq_node_units import QdqNodeUnit

_STORE_KINDS = ("store_cache", "store_slice")
"""They modify an input of the program, and return an alias of it, which a step's output cannot be. So a device runs
them only within a loop or a branch of the main graph that it runs entirely."""
_USER_FUNCTION_KINDS = ("callback", "native")  # They may have side effects.


@dataclass(eq=False)
class DeviceAssignment:
    """The costs and the chosen device of one operation. A device is identified by its index in the user's list."""

    operation: Operation
    device_costs: list[float]
    """The cost on each device, including subgraphs."""
    native_cost: float
    """The cost in the native program: on the host device, or as control flow over partitioned subgraphs."""
    device_index: int | None
    """None for the native program."""
    subgraphs: list[GraphPlacement]
    kinds: set[str]
    """The kinds of the operation and of all those in its subgraphs."""
    is_unprofitable: bool = False
    node_unit: list[DeviceAssignment] = field(default_factory=list)
    """The members of its QDQ node unit, which share their costs equally."""

    @property
    def cost(self) -> float:
        return self.native_cost if self.device_index is None else self.device_costs[self.device_index]


class Partition(NamedTuple):
    """Consecutive operations on one device."""

    device_index: int | None
    assignments: list[DeviceAssignment]


@dataclass(eq=False)
class GraphPlacement:
    graph: Subgraph
    assignments: list[DeviceAssignment]
    partitions: list[Partition] = field(default_factory=list)

    def sum_costs(self, device_index: int) -> float:
        """Return the cost of running the whole graph on one device."""
        return sum(assignment.device_costs[device_index] for assignment in self.assignments)


def is_native(device: Device) -> bool:
    """Whether the operations of `device` are compiled into the native program."""
    return device.load_backend() is not None


def _is_finite_and_at_most(a: float, b: float) -> bool:
    return a < math.inf and a <= b * (1 + 1e-9)  # Sums of equal costs may round differently.


def _equalize_costs(node_unit: list[DeviceAssignment]) -> None:
    """Give all members the mean cost, so that they choose one device. Skip a unit that no device fully supports."""
    device_costs = [
        sum(member_costs) / len(node_unit)
        for member_costs in zip(*(assignment.device_costs for assignment in node_unit), strict=True)
    ]
    native_cost = sum(assignment.native_cost for assignment in node_unit) / len(node_unit)
    if min(device_costs) == math.inf:
        return
    for assignment in node_unit:
        assignment.device_costs, assignment.native_cost, assignment.node_unit = device_costs, native_cost, node_unit


class DevicePlacer:
    def __init__(
        self, devices: Sequence[Device], preference: str, node_units: Mapping[Operation, QdqNodeUnit], thread_count: int
    ) -> None:
        self._thread_count = thread_count
        self.devices, self._preference, self._node_units = devices, preference, node_units
        self.host_index = next((device_index for device_index, device in enumerate(devices) if is_native(device)), None)
        self.delegate_indexes = [device_index for device_index, device in enumerate(devices) if not is_native(device)]
        self.assignments: dict[Operation, DeviceAssignment] = {}

    def place_graph(self, graph: Subgraph, *, is_nested: bool = False) -> GraphPlacement:
        placement = GraphPlacement(graph, [self._compute_costs(operation) for operation in graph.operations])
        for node_unit in filter(None, dict.fromkeys(map(self._node_units.get, graph.operations))):
            _equalize_costs([self.assignments[operation] for operation in node_unit])
        for assignment in placement.assignments:
            if assignment.kinds.isdisjoint(_STORE_KINDS) or (assignment.subgraphs and not is_nested):
                self._choose_device(assignment)
        self._form_partitions(placement)
        return placement

    def get_fallback_device(self, partition: Partition) -> Device | None:
        """Return the host device if it is listed and supports every operation of `partition`, else None."""
        if self.host_index is None or any(
            assignment.device_costs[self.host_index] == math.inf for assignment in partition.assignments
        ):
            return None
        return self.devices[self.host_index]

    def is_rematerialized(self, operand: Operand, device_index: int) -> bool:
        """Whether a step on `device_index` recomputes `operand` from its dimensions instead of receiving it."""
        assignment = self.assignments.get(operand.producer) if operand.producer else None
        return (
            assignment is not None
            and assignment.operation.kind == "from_dims"
            and assignment.device_costs[device_index] < math.inf
        )

    def _compute_costs(self, operation: Operation) -> DeviceAssignment:
        own_costs = [costs.query_device_cost(device, operation, self._preference) for device in self.devices]
        for index in self.delegate_indexes if operation.kind in _STORE_KINDS else ():
            own_costs[index] = own_costs[index] if self.devices[index].supports_stores else math.inf
        subgraphs = [self.place_graph(graph, is_nested=True) for graph in operation.subgraphs]
        device_costs, native_cost = own_costs, math.inf if self.host_index is None else own_costs[self.host_index]
        if subgraphs:
            device_costs = [
                cost + costs.combine_subgraph_costs(operation, [inner.sum_costs(index) for inner in subgraphs])
                for index, cost in enumerate(own_costs)
            ]
            if native_cost == math.inf:
                # Without a host cost to compare with, the control flow's own cost must not penalize a device.
                native_cost = max((cost for cost in own_costs if cost < math.inf), default=1.0)
            native_cost += costs.combine_subgraph_costs(
                operation, [sum(assignment.cost for assignment in subgraph.assignments) for subgraph in subgraphs]
            )
        kinds = {operation.kind}.union(*(inner.kinds for subgraph in subgraphs for inner in subgraph.assignments))
        self.assignments[operation] = DeviceAssignment(operation, device_costs, native_cost, None, subgraphs, kinds)
        return self.assignments[operation]

    def _choose_device(self, assignment: DeviceAssignment) -> None:
        device_costs = assignment.device_costs
        best_index = min(self.delegate_indexes, key=device_costs.__getitem__, default=None)
        if assignment.operation.kind in costs.REGISTER_KINDS:
            assignment.native_cost, assignment.device_index = 0.0, self._choose_register_operation_device(assignment)
        elif best_index is not None and _is_finite_and_at_most(device_costs[best_index], assignment.native_cost):
            is_tie = self.host_index is not None and _is_finite_and_at_most(
                device_costs[self.host_index], device_costs[best_index]
            )
            assignment.device_index = None if is_tie else best_index

    def _choose_register_operation_device(self, assignment: DeviceAssignment) -> int | None:
        """Assign a "read" to the device of its input's producer, so that the step can go on to use the value."""
        producer = assignment.operation.inputs[0].producer if assignment.operation.kind == "read" else None
        device_index = self.assignments[producer].device_index if producer in self.assignments else None
        return device_index if device_index is not None and assignment.device_costs[device_index] < math.inf else None

    def _form_partitions(self, placement: GraphPlacement) -> None:
        assignments = placement.assignments
        producer_indexes = {
            output: index for index, assignment in enumerate(assignments) for output in assignment.operation.outputs
        }
        predecessors, last_effect, last_store = [], None, 0
        for index, assignment in enumerate(assignments):
            # A node unit starts when all of its inputs are ready, so that it falls in one step.
            node_unit = assignment.node_unit
            members = node_unit if node_unit and assignment is node_unit[0] else [assignment]
            dependencies = {
                producer_indexes[x]
                for member in members
                for x in self._get_dependencies(member)
                if producer_indexes.get(x, index) < index
            }
            if node_unit and assignment is not node_unit[0]:
                dependencies.add(index - 1)
            if not assignment.kinds.isdisjoint(_USER_FUNCTION_KINDS):
                dependencies |= set() if last_effect is None else {last_effect}
                last_effect = index
            if not assignment.kinds.isdisjoint(_STORE_KINDS):  # It must follow every reader of the old values.
                dependencies.update(range(last_store, index))
                last_store = index
            predecessors.append(sorted(dependencies))

        partitions = group_by_device([assignment.device_index for assignment in assignments], predecessors)
        partition_indexes = {
            index: partition_index for partition_index, (_, partition) in enumerate(partitions) for index in partition
        }
        boundary_indexes = {
            earlier
            for later, dependencies in enumerate(predecessors)
            for earlier in dependencies
            if partition_indexes[earlier] != partition_indexes[later]
        }
        boundary_indexes.update(
            producer_indexes[output] for output in placement.graph.outputs if output in producer_indexes
        )
        for device_index, indexes in partitions:
            partition = [assignments[index] for index in indexes]
            outputs = [
                output
                for index in indexes
                if index in boundary_indexes
                for output in assignments[index].operation.outputs
            ]
            if device_index is not None and not self._is_profitable(device_index, partition, outputs):
                device_index = None
                for assignment in partition:
                    assignment.device_index, assignment.is_unprofitable = None, True
            placement.partitions.append(Partition(device_index, partition))

    def _get_dependencies(self, assignment: DeviceAssignment) -> list[Operand]:
        dependencies, device_index = assignment.operation.get_dependencies(), assignment.device_index
        if device_index is None:
            return dependencies
        # The sources of a rematerialized operand's symbols are already dependencies.
        return [operand for operand in dependencies if not self.is_rematerialized(operand, device_index)]

    def _is_profitable(self, device_index: int, partition: list[DeviceAssignment], outputs: list[Operand]) -> bool:
        """Whether `partition` saves more than its transfer overhead, relative to the host device."""
        if all(assignment.operation.kind in costs.REGISTER_KINDS for assignment in partition):
            return False
        if self.host_index is None:
            return True
        saving = sum(assignment.device_costs[self.host_index] - assignment.cost for assignment in partition)
        if saving == math.inf:
            return True
        device, operations = self.devices[device_index], [assignment.operation for assignment in partition]
        inputs = [operand for operand in Subgraph(operations=operations).get_captures() if operand.value is None]
        return saving > costs.estimate_transfer_overhead(device, outputs) and device.accepts_step(
            operations, inputs + outputs, self._thread_count
        )
