"""Structural validation and dead-operand removal."""

import numpy as np
import pytest

import nnrt
from nnrt.graph import Lifetime, ModelGraph, Operand, Operation, Subgraph
from nnrt.graph.validation import validate_model


def build_subgraph(inputs, operations, outputs, *unused):
    used = [operand for operation in operations for operand in (*operation.inputs, *operation.outputs)]
    return Subgraph(inputs, outputs, operations, [*unused, *dict.fromkeys([*inputs, *used])])


def make_pool_constant(pool):
    return Operand(lifetime=Lifetime.CONSTANT_REFERENCE, value=pool.array("f4", ()), pool=pool)


def test_remove_dead_operands_drops_unreferenced_subgraphs_pools_and_extensions():
    pools = [nnrt.MemoryPool(4) for _ in range(3)]
    x, unused_input, y, inner, weight = (
        Operand("x"),
        Operand("idle"),
        Operand("y"),
        Operand("inner"),
        make_pool_constant(pools[2]),
    )
    inline = Operand(lifetime=Lifetime.CONSTANT_COPY, value=np.zeros(9))
    body = build_subgraph(
        [], [Operation("F", [weight, x], [inner], domain="used")], [inner], make_pool_constant(pools[0])
    )
    unreachable = build_subgraph([], [Operation("G", [make_pool_constant(pools[1])], [Operand()], domain="unused")], [])
    main = build_subgraph(
        [x, unused_input], [Operation("IF", [x], [y], subgraphs=[body])], [y], inline, Operand("dead")
    )
    model = validate_model(
        ModelGraph(main, (), (), referenced=[unreachable, body], pools=pools, extensions=["unused", "used"])
    )

    pruned = validate_model(nnrt.remove_dead_operands(model))
    assert pruned.main.operands == [x, unused_input, y]
    assert pruned.referenced == pruned.main.operations[0].subgraphs
    assert pruned.referenced[0].operands == [weight, x, inner]
    assert (pruned.pools, pruned.extensions) == ([pools[2]], ["used"])
    assert (len(model.main.operands), len(model.referenced), len(body.operands)) == (5, 2, 4)


def test_validation_rejects_malformed_graphs():
    x, y, z = Operand("x"), Operand("y"), Operand("z")
    recursive = Subgraph()
    recursive.operations.append(Operation("IF", [], [], subgraphs=[recursive]))
    deep = Subgraph()
    for _ in range(nnrt.limits.nesting + 1):
        deep = Subgraph(operations=[Operation("IF", [], [], subgraphs=[deep, deep])])
    for graph, message in (
        (build_subgraph([x], [Operation("F", [y], [z])], [z]), "'y', which is not an input"),
        (build_subgraph([x], [Operation("F", [x], [y]), Operation("G", [x], [y])], [y]), "already has a value"),
        (build_subgraph([x], [Operation("F", [z], [y]), Operation("G", [y], [z])], [y]), "before G"),
        (recursive, "references itself"),
        (deep, "nest deeper"),
    ):
        with pytest.raises(nnrt.ModelError, match=message):
            validate_model(ModelGraph(graph, (), ()))
