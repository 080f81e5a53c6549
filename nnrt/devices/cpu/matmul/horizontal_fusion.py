"""Horizontal fusion: merges small `dense` operations that read the same row, such as a recurrent cell's gates."""

import collections
import itertools
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.devices.cpu.matmul.dense import DenseAttributes, emit_dense
from nnrt.devices.cpu.matmul.epilogue import Epilogue
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.passes.expressions import strip_reshapes
from nnrt.passes.rewriting import Rule, UseCounts, apply_rules
from nnrt.target.thresholds import thresholds


def fuse_horizontally(main: Subgraph) -> None:
    """Merge the small `dense` operations of each subgraph that share a one-row input into one GEMV."""
    groups: dict[tuple[Subgraph, int], list[Operation]] = collections.defaultdict(list)
    for graph in main.walk_subgraphs():
        for operation in graph.operations:
            if operation.kind == "dense" and operation.get_attributes(DenseAttributes)["epilogue"] == Epilogue():
                x, weights, _ = operation.inputs
                if x.size == x.shape[-1] and weights.nbytes <= thresholds.max_merged_weight_bytes:
                    groups[graph, id(strip_reshapes(x))].append(operation)
    group_and_start: dict[Operation, tuple[list[Operation], int]] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        starts = itertools.accumulate((np.asarray(sibling.inputs[2].value).size for sibling in group), initial=0)
        group_and_start.update((sibling, (group, start)) for sibling, start in zip(group, starts, strict=False))
    merged: dict[Operation, Operand] = {}

    def merge_sibling_dense(operation: Operation, _: UseCounts) -> Any:
        """Rewrite `dense` operations that share a one-row input into slices of one with concatenated weights."""
        if operation not in group_and_start:
            return None
        group, start = group_and_start[operation]
        if group[0] not in merged:
            values: list[list[Any]] = [[sibling.inputs[index].value for sibling in group] for index in (1, 2)]
            weights, bias = (np.concatenate(parts, -1) for parts in values)
            merged[group[0]] = emit_dense(operation.inputs[0], weights, bias)
        return ops.slice_axis(merged[group[0]], -1, start, operation.inputs[2].size).reshape(operation.outputs[0].shape)

    if group_and_start:
        apply_rules(main, [Rule("merge_sibling_dense", ("dense",), merge_sibling_dense)], sweeps=1)
