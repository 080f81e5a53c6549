"""Passes share use counts, and rewrites delete operations by them."""

import weakref

import numpy as np
import pytest

import nnrt
from nnrt import ops, passes
from nnrt.ir.scalars import to_dim
from nnrt.passes.rewriting import Rule, make_rewrite_pass
from tests.support import generate_normal

DROP_ADDEND = make_rewrite_pass("drop_addend", [Rule("drop_addend", ("add",), lambda add, _: add.inputs[0])])


def trace_graph(function, *arrays):
    graph = nnrt.trace(function, *arrays).main
    graph.operands.clear()
    return graph


def list_kinds(graph):
    return [operation.kind for operation in graph.walk_operations()]


def test_next_pass_sees_neither_unused_operations_nor_their_weights():
    graph = trace_graph(lambda x: x + ops.tanh(x @ generate_normal(64, 64)), generate_normal(64, 64))
    weights_reference, observations = weakref.ref(graph.operations[0].inputs[1].value), []

    def observe_graph(graph, analyses):
        observations.append((list_kinds(graph), analyses.kinds, weights_reference()))

    passes.run_passes(graph, [DROP_ADDEND, passes.Pass("observe", observe_graph, uses_analyses=True)])
    assert observations == [([], frozenset(), None)]


def test_source_of_a_symbol_is_deleted_only_with_its_last_use():
    def compute(x, first, second):
        return ops.slice_axis(x, 0, to_dim(first), 1) + ops.slice_axis(x, 0, to_dim(second), 1)

    graph = trace_graph(compute, generate_normal(4), np.int64(1), np.int64(2))
    assert list_kinds(graph).count("read") == 2
    passes.run_passes(graph, [DROP_ADDEND])
    assert [kind for kind in list_kinds(graph) if kind != "check"] == ["read", "slice"]


def test_carry_that_a_rewrite_leaves_unused_is_deleted():
    def compute(x, count):
        kept, dropped = nnrt.fori_loop(0, count, lambda _, pair: (ops.tanh(pair[0]), ops.exp(pair[1])), (x, -x))
        return kept + dropped

    graph = trace_graph(compute, generate_normal(4), np.int64(3))
    passes.run_passes(graph, [DROP_ADDEND])
    assert {"tanh", "exp", "negative"}.intersection(list_kinds(graph)) == {"tanh"}


def test_operands_that_a_new_subgraph_captures_are_kept():
    def replace_with_branch(operation, _):
        a, b = operation.inputs
        return nnrt.cond(ops.sum(a) > 0, lambda: a, lambda: -b)

    graph = trace_graph(lambda x: x + ops.tanh(x), generate_normal(4))
    passes.run_passes(graph, [make_rewrite_pass("branch", [Rule("branch", ("add",), replace_with_branch)])])
    assert {"if", "tanh", "negative"} <= set(list_kinds(graph))


def test_verifier_rejects_a_pass_that_leaves_stale_analyses():
    def bypass_operations(graph, analyses):
        assert analyses.uses[graph.outputs[0]] == 1
        graph.outputs = graph.inputs

    graph = trace_graph(ops.tanh, generate_normal(4))
    with pytest.raises(AssertionError, match="bypass left stale analyses"):
        passes.run_passes(graph, [passes.Pass("bypass", bypass_operations, uses_analyses=True)])
