"""List scheduling of operations, so that each device's operations form few steps."""

import heapq
from collections import defaultdict
from collections.abc import Sequence


def group_by_device(
    device_indexes: Sequence[int | None], predecessors: Sequence[Sequence[int]]
) -> list[tuple[int | None, list[int]]]:
    """Return (device index, operation indexes) partitions in topological order.

    Operation `i` runs on `device_indexes[i]`, where None is the executor, and depends on the earlier `predecessors[i]`.
    A partition takes every operation of its device that is or becomes ready. The executor goes first, since its
    partitions have no overhead, and then the device with the most steps on its critical path. With one device, the
    step count is minimal.
    """
    successors: list[list[int]] = [[] for _ in device_indexes]
    critical_path_steps = [0] * len(device_indexes)
    for later in reversed(range(len(device_indexes))):
        for earlier in predecessors[later]:
            successors[earlier].append(later)
            is_new_step = device_indexes[later] is not None and device_indexes[later] != device_indexes[earlier]
            critical_path_steps[earlier] = max(critical_path_steps[earlier], critical_path_steps[later] + is_new_step)

    pending_counts = [len(indexes) for indexes in predecessors]
    ready: dict[int | None, list[int]] = defaultdict(list)
    priority: dict[int | None, int] = defaultdict(int)

    def mark_ready(operation: int) -> None:
        heapq.heappush(ready[device_indexes[operation]], operation)
        priority[device_indexes[operation]] = max(priority[device_indexes[operation]], critical_path_steps[operation])

    for operation, count in enumerate(pending_counts):
        if not count:
            mark_ready(operation)
    partitions: list[tuple[int | None, list[int]]] = []
    while ready:
        device_index = None if None in ready else max(ready, key=priority.__getitem__)
        partition = []
        while ready[device_index]:
            partition.append(heapq.heappop(ready[device_index]))
            for successor in successors[partition[-1]]:
                pending_counts[successor] -= 1
                if not pending_counts[successor]:
                    mark_ready(successor)
        del ready[device_index], priority[device_index]
        partitions.append((device_index, partition))
    return partitions
