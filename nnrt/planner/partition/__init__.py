"""Partitions a graph of core operations across devices.

`qdq_node_units` finds the operations that must stay together, `costs` is the cost model, and `placement` assigns
devices and groups operations into steps. `step_extraction` copies a step into a model of its own, and `rewriting`
replaces it with a "callback" operation. `output_validation` and `fallback` wrap the device's calls.
"""

from nnrt.planner.partition.rewriting import partition_graph

__all__ = ["partition_graph"]
