"""Loops and branches. Blocks pass on (time, batch, features). Conditions depend only on integers and inputs."""

import nnrt
from nnrt import ops
from nnrt.frontends.composites import recurrent
from tests.differential.generator import GraphFamily


def create_sequence(graph):
    return graph.create_strided_input(
        graph.draw_size(1, graph.choose(5, 20)), graph.choose(1, 1, 2, 3), graph.choose(3, 8, 17, 48)
    )


FAMILY = GraphFamily("looping", create_sequence, view_axes=(0, 2))


def create_count(graph, low, high):
    return graph.create_input(dtype=graph.choose("int32", "int64"), limits=(low, high))


def create_gate(graph, features, units):
    weights = (
        graph.draw_weights(features, units).T,
        graph.draw_weights(units, units).T * 0.7,
        graph.draw_normal(units, scale=0.3),
    )
    return recurrent.Gate(*map(ops.asarray, weights))


@FAMILY.register("GRU", "bidirectional", "lengths")
def add_recurrent_layer(graph, x, variant):
    features, units = x.shape[2], graph.choose(1, 4, 8, 19)
    if variant == "GRU":
        return recurrent.build_gru(x, *(create_gate(graph, features, units) for _ in range(3)))[0]
    lengths = graph.create_input(x.shape[1], dtype="int32", limits=(0, graph.get_range(x.shape[0])[0]))
    options = {"lengths": lengths} if variant == "lengths" else {}
    directions = [
        recurrent.build_rnn(x, create_gate(graph, features, units), reverse=direction, **options)
        for direction in (False, True)
    ]
    graph.add_outputs(directions[0][1])
    return ops.concat([direction[0] for direction in directions], -1)


@FAMILY.register("LSTM", "invariant", "projection", "views")
def add_scan(graph, x, variant):
    units, context = graph.choose(2, 8, 16, 21), graph.create_strided_input(*x.shape[1:])

    def run_iteration(state, row):
        hidden, cell = state
        if variant == "LSTM":
            gates = ops.split(graph.apply_dense(ops.concat([row, hidden], -1), 4 * units), 4, -1)
            cell = ops.sigmoid(gates[0]) * cell + ops.sigmoid(gates[1]) * ops.tanh(gates[2])
            hidden = ops.sigmoid(gates[3]) * ops.tanh(cell)
        elif variant == "views":
            hidden, cell = (
                ops.flip(cell, 1),
                ops.tanh(ops.flip(hidden, graph.choose(0, 1)) + graph.apply_dense(row, units)),
            )
        else:
            other = graph.apply_activation(graph.apply_dense(context if variant == "invariant" else row, units))
            hidden, cell = ops.tanh(graph.apply_dense(hidden, units) * 0.7 + other + row[:, :1]), hidden
        return (hidden, cell), graph.apply_dense(hidden, 5) if variant == "projection" else hidden

    initial = ops.zeros((x.shape[1], units)), graph.create_strided_input(x.shape[1], units)
    state, rows = nnrt.scan(graph.freeze_choices(run_iteration), initial, x, reverse=graph.draw_boolean(0.3))
    graph.add_outputs(graph.choose(*state))
    return rows


@FAMILY.register("back", "front", "queue", "attention")
def add_growing_carry(graph, x, variant):
    axis = 1 if variant == "attention" else graph.choose(0, 1, 2)

    def run_iteration(_, cache):
        last = ops.slice_axis(cache, axis, cache.shape[axis] - 1, 1)
        if variant == "attention":
            last = ops.softmax(last @ cache.mT * 0.3) @ cache
        parts = [
            ops.slice_axis(cache, axis, 1, cache.shape[axis] - 1) if variant == "queue" else cache,
            ops.sin(last + 1),
        ]
        return ops.concat(parts[:: -1 if variant == "front" else 1], axis)

    graph.add_outputs(nnrt.fori_loop(0, create_count(graph, 0, 6), run_iteration, x))


@FAMILY.register("concat", "select", "mask", "overwrite", "read back")
def add_row_update(graph, x, variant):
    length = x.shape[0] + 65  # A shorter mask is computed in registers.

    def run_iteration(index, table):
        row = ops.tanh(x[index] + table[(index + 1) % length])[None]
        if variant == "concat":
            return ops.concat([table[: index + 1], row, table[index + 2 :]], 0)
        if variant == "select":
            return ops.where((ops.arange(length) == index)[:, None, None], row, table)
        if variant == "mask":
            mask, value = (
                ops.update_slice(ops.zeros(table.shape), update, (index, 0, 0)) for update in (row * 0 + 1, row)
            )
            return table * (1 - mask) + value
        table = ops.update_slice(table, row, (index, 0, 0))
        row = ops.window(table, (index, 0, 0), row.shape) if variant == "read back" else row
        return ops.update_slice(table, row * 0.5, (index, 0, 0))

    table = nnrt.fori_loop(0, x.shape[0], run_iteration, ops.concat([x, graph.create_input(65, *x.shape[1:])], 0))
    graph.add_outputs(table)
    return table[:-64]


@FAMILY.register()
def add_decoder(graph):
    table, units = graph.draw_normal(11, graph.choose(16, 50)), graph.choose(8, 48)

    def run_iteration(carry):
        index, token, hidden = carry
        hidden = ops.tanh(graph.apply_dense(ops.concat([ops.take(table, token), hidden], -1), units))
        return index + 1, (token * 3 + 1) % 11, hidden

    count, token = create_count(graph, 0, 7), graph.create_input(2, dtype="int64", limits=(0, 10))
    initial = 0, token, graph.create_input(2, units)
    return nnrt.while_loop(lambda carry: carry[0] < count, graph.freeze_choices(run_iteration), initial)[2][None]


@FAMILY.register("branch", "switch", "nested", "swap")
def add_control_flow(graph, x, variant):
    selector = create_count(graph, 0, 3)
    branches = [
        graph.freeze_choices(function)
        for function in (
            lambda y: ops.tanh(graph.apply_dense(y, x.shape[2])),
            lambda y: ops.flip(y, graph.choose(0, 2)),
            lambda y: graph.apply_activation(y * 0.5 + ops.mean(x, 0) * 0.3),
            lambda y: y,
        )
    ]
    graph.random.shuffle(branches)
    if variant == "branch":
        return nnrt.cond(graph.create_input() > 0, *branches[:2], x)
    if variant == "switch":
        return nnrt.switch(selector, branches, x)
    if variant == "swap":
        return ops.add(*nnrt.fori_loop(0, selector, lambda _, pair: (branches[0](pair[1]), pair[0]), (x, x * 0.5)))

    def run_iteration(index, y):
        return nnrt.fori_loop(0, index, lambda inner, z: nnrt.cond((index + inner) % 2 == 0, *branches[:2], z), y)

    return nnrt.fori_loop(0, selector + 1, run_iteration, x)


@FAMILY.register("scan", "indexed")
def add_random_body(graph, x, variant):
    """A body whose operations read the carries, the current row and invariants in any combination."""
    features, invariant = x.shape[2], ops.tanh(x[-1])

    def run_iteration(carries, row):
        values = [invariant, row, *carries]
        for _ in range(graph.draw_integer(1, 4)):
            y = graph.choose(
                lambda a, b: graph.apply_dense(a, features) + b,
                lambda a, b: graph.apply_expression(a) - b,
                lambda a, b: ops.concat([a[:, 1:], b[:, :1]], 1),
                lambda a, b: ops.softmax(a, graph.choose(0, 1)) * b,
                lambda a, b: a - ops.mean(b, graph.choose(0, 1), keepdims=True),
            )(graph.choose(*values), graph.choose(*values))
            values.append(ops.tanh(y * 0.5))
        return (values[-1], graph.choose(*values)), graph.choose(*values)

    run_iteration, initial = graph.freeze_choices(run_iteration), (x[0], invariant)
    if variant == "scan":
        carries, rows = nnrt.scan(run_iteration, initial, x, reverse=graph.draw_boolean())
        graph.add_outputs(graph.choose(*carries))
        return rows
    first, stride = graph.choose(0, 1), graph.choose(1, 2, -1)
    end = x.shape[0] - create_count(graph, 0, 2)
    carries = nnrt.fori_loop(
        first, end, lambda index, state: run_iteration(state, x[index * stride % x.shape[0]])[0], initial
    )
    return ops.stack(carries)
