"""Fusion groups grow backwards from their root, and the use-def map follows each fusion."""

import numpy as np

import nnrt
from nnrt import ops
from nnrt.graph import Operation
from nnrt.passes.fusion_groups import fuse_groups


def fuse_kinds(function, *kinds):
    """Fuse the operations of `kinds` wherever that is legal. Return the kinds of the resulting operations."""
    graph = nnrt.trace(function, np.ones(3, np.float32)).main

    def fuse_group(group):
        while group.frontier:
            candidate = group.pop_candidate()
            if not group.is_used_before_root(candidate.outputs[0]):
                group.add_member(candidate)
        return Operation("+".join(member.kind for member in group.members), [], [])

    candidates = [operation for operation in graph.operations if operation.kind in kinds]
    return [operation.kind for operation in fuse_groups(graph.operations, graph.outputs, candidates, fuse_group)]


def test_group_takes_index_of_its_root():
    assert fuse_kinds(lambda x: ops.sin(x) + ops.cos(x), "sin", "add") == ["cos", "sin+add"]


def test_producer_with_earlier_external_user_is_not_fused():
    assert fuse_kinds(lambda x: (y := ops.sin(x)) + ops.cos(y), "sin", "add") == ["sin", "cos", "add"]


def test_fused_user_counts_at_index_of_its_root():
    def compute_outputs(x):
        shared = ops.sin(x)
        first, second = ops.cos(shared), ops.exp(shared)
        return second, ops.tanh(first)

    assert fuse_kinds(compute_outputs, "sin", "cos", "exp", "tanh") == ["sin+exp", "cos+tanh"]
