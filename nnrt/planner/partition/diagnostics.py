"""Reports why each node was assigned to its device, and which operations no device supports."""

import math
from collections.abc import Iterator

from nnrt.errors import UnsupportedError, escape_unprintable
from nnrt.graph import Operation
from nnrt.planner.partition.costs import REGISTER_KINDS
from nnrt.planner.partition.placement import DeviceAssignment, DevicePlacer, GraphPlacement


def _format_kind(operation: Operation) -> str:
    return escape_unprintable(operation.attributes.get("name", operation.kind))


def _walk_assignments(placement: GraphPlacement) -> Iterator[DeviceAssignment]:
    """Yield the effective assignments, which excludes those inside control flow that one device takes whole."""
    for assignment in placement.assignments:
        if assignment.operation.kind not in REGISTER_KINDS:
            yield assignment
        if assignment.device_index is None:
            for inner in assignment.subgraphs:
                yield from _walk_assignments(inner)


def check_all_supported(placer: DevicePlacer, placement: GraphPlacement) -> None:
    """Raise one UnsupportedError that lists every operation kind that no device supports."""
    unsupported = [
        assignment.operation
        for assignment in _walk_assignments(placement)
        if assignment.cost == math.inf and not assignment.subgraphs
    ]
    if not unsupported:
        return
    first_nodes = {_format_kind(operation): operation.name for operation in reversed(unsupported)}
    kind_list = ", ".join(
        f"{kind} (in {escape_unprintable(name)})" if name else kind for kind, name in sorted(first_nodes.items())
    )
    message = f"none of the devices {[device.name for device in placer.devices]} runs {kind_list}"
    if placer.host_index is None and any(operation.kind != "extension" for operation in unsupported):
        message += ": list nnrt.devices.CpuDevice() too"
    elif not any(device.runs_onnx_operators for device in placer.devices) and all(
        map(_has_onnxruntime_kernel, unsupported)
    ):
        message += ": list nnrt.devices.OnnxRuntimeDevice() too"
    raise UnsupportedError(message)


def _has_onnxruntime_kernel(operation: Operation) -> bool:
    return "onnx" in operation.attributes and operation.attributes["onnx"].has_onnxruntime_kernel()


def explain_placement(placer: DevicePlacer, placement: GraphPlacement) -> dict[str, str]:
    """Return, per node, why it was not assigned to a device that is cheaper or listed earlier."""
    reasons: dict[str, dict[str, None]] = {}  # A node lowers to several operations, each with a reason.
    for assignment in _walk_assignments(placement):
        candidates = (
            _explain_rejection(placer, assignment, device_index)
            for device_index in range(len(placer.devices))
            if device_index != assignment.device_index
        )
        for reason in filter(None, candidates):
            reasons.setdefault(assignment.operation.name or assignment.operation.kind, {})[reason] = None
    return {node: "; ".join(node_reasons) for node, node_reasons in reasons.items()}


def _explain_rejection(placer: DevicePlacer, assignment: DeviceAssignment, device_index: int) -> str | None:
    selected_index = placer.host_index if assignment.device_index is None else assignment.device_index
    name, cost = placer.devices[device_index].name, assignment.device_costs[device_index]
    if device_index == selected_index:
        return None
    if cost == math.inf and (assignment.device_index is None or device_index < assignment.device_index):
        subject = "quantized layer" if assignment.node_unit else _format_kind(assignment.operation)
        return f"{name} does not support {'all of this ' * bool(assignment.subgraphs or assignment.node_unit)}{subject}"
    if assignment.is_unprofitable and cost < assignment.cost:
        return f"a step on {name} would save less than its transfer overhead"
    if selected_index is None or device_index < selected_index:
        return f"it costs {cost:.3g} on {name}, and {assignment.cost:.3g} on the selected device"
    return None
