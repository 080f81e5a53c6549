"""The operations that write to computed positions: top-k selection, nonzero, scatter and cache stores."""

import numpy as np

from nnrt.backend.buffers import View
from nnrt.devices.cuda.codegen.elements import GroupWriter, broadcast_index
from nnrt.devices.cuda.codegen.function_writer import Index
from nnrt.devices.cuda.codegen.reductions import iterate_rows
from nnrt.devices.cuda.codegen.scalar_functions import format_scalar_function
from nnrt.devices.cuda.codegen.source_writer import get_value_type
from nnrt.devices.cuda.sizes import estimate_size
from nnrt.graph import Dim, Operation, dims

_MAX_SELECTION_COUNT = 16
_MAX_SCATTER_PARTITIONS = 1024


def estimate_top_k_work(operation: Operation) -> Dim:
    (x,), count = operation.inputs, operation.attributes["count"]
    return x.size * (count if dims.is_provably_true(count <= _MAX_SELECTION_COUNT) else x.shape[-1])


def write_top_k(writer: GroupWriter, values: View, indices: View) -> None:
    """A few elements are selected in turn. Otherwise each element's rank is the number that precede it."""
    operation = writer.context.operation
    (x,), count, is_largest = operation.inputs, operation.attributes["count"], int(operation.attributes["largest"])
    order, ranked_type = f"precedes<{is_largest}, {is_largest}>", f"Ranked<{get_value_type(x.dtype)}>"

    def store_element(row: tuple[Dim, ...], rank: Dim, element: str) -> None:
        index = Index.from_coordinates((*row, rank), values.shape)
        writer.store_element(values, index, f"{element}.value")
        writer.store_element(indices, index, f"{element}.index")

    def read_ranked(row: tuple[Dim, ...], column: Dim) -> str:
        value = writer.read_coordinates(x, (*row, column))
        return writer.declare_value(ranked_type, f"{{{value}, (int){writer.format_dim(column)}}}")

    if dims.is_provably_true(count <= _MAX_SELECTION_COUNT):
        with iterate_rows(writer, x, [x.ndim - 1]) as row:
            previous = writer.declare_variable(ranked_type, "{0, -1}")
            with writer.iterate_range(count) as rank:
                writer.emit(f"{previous} = {row.find_first(order, previous)};")
                with row.team.open_leader_block():
                    store_element(row.kept.coordinates[:-1], rank, previous)
        return
    with writer.iterate_items(x.size) as flat:
        coordinates = writer.unravel_index(flat, x.shape).coordinates
        element, preceding_count = read_ranked(coordinates[:-1], coordinates[-1]), writer.declare_variable("int", "0")
        with writer.iterate_range(x.shape[-1], unroll=8) as column:
            writer.emit(f"{preceding_count} += {order}({read_ranked(coordinates[:-1], column)}, {element});")
        with writer.open_block(f"if ({preceding_count} < {writer.format_dim(count)})"):
            store_element(coordinates[:-1], writer.bind_coordinate(preceding_count, count), element)


def write_nonzero(writer: GroupWriter, indices: View, count: View) -> None:
    """`indices` has the size of the mask, and `count` receives the number of them that are written."""
    (mask,) = writer.context.operation.inputs
    with writer.iterate_items(dims.equal(mask.size, 0)):
        writer.store_element(count, Index((), 0), "0")
    with (
        iterate_rows(writer, mask, [0], is_scan=True) as row,
        row.scan_elements("sum", np.dtype(np.int32)) as (step, index, prefix),
    ):
        with writer.open_block(f"if ({writer.read_element(mask, index)})"):
            position = writer.bind_coordinate(f"{prefix} - 1", mask.size)
            writer.store_element(indices, Index((), position), writer.format_dim(step))
        with writer.open_block(f"if ({writer.format_dim(dims.equal(step + 1, mask.size))})"):
            writer.store_element(count, Index((), 0), prefix)


def write_cache_store(writer: GroupWriter, buffer: View) -> None:
    """`buffer` is one layer: (1, batch, heads, capacity, head size)."""
    operation = writer.context.operation
    (_, rows, starts), length = operation.inputs, operation.attributes["length"]
    with writer.iterate_items(rows.size) as flat:
        index = writer.unravel_index(flat, rows.shape)
        batch, head, row, column = index.coordinates
        start = writer.read_element(starts, broadcast_index(Index((batch,), batch), rows.shape[:1], starts.shape))
        # A negative start does not count from the end.
        position = f"{start} < 0 ? {start} - (i64){writer.format_dim(length)} : {start} + (i64){writer.format_dim(row)}"
        position = writer.check_index(position, length)
        with writer.open_block(f"if ({position} >= 0)"):
            coordinates = 0, batch, head, writer.bind_coordinate(position, length), column
            value = writer.read_element(rows, index)
            writer.store_element(buffer, Index.from_coordinates(coordinates, buffer.shape), value)


def write_scatter(writer: GroupWriter, target: View) -> None:
    """A thread owns one column of a partition of the rows, and applies their updates in order."""
    operation = writer.context.operation
    (x, indices, updates), reduction = operation.inputs, operation.attributes["reduction"]
    column_count = dims.product(x.shape[1:])
    partition_count = min(1 << (estimate_size(indices.size).bit_length() - 1), _MAX_SCATTER_PARTITIONS)
    with writer.iterate_items(partition_count * column_count) as item:
        partition, column = writer.unravel_index(item, (partition_count, column_count)).coordinates
        coordinates = writer.unravel_index(column, x.shape[1:]).coordinates
        with writer.iterate_range(indices.size, unroll=4) as step:
            row = writer.check_index(writer.read_coordinates(indices, (step,)), x.shape[0])
            with writer.open_block(f"if ({row} >= 0 && {row} % {partition_count} == {writer.format_dim(partition)})"):
                index = Index((), writer.bind_coordinate(row, x.shape[0]) * column_count + column)
                value = writer.read_coordinates(updates, (step, *coordinates))
                if reduction:
                    combined = format_scalar_function(reduction, (writer.load_element(target, index), value), x.dtype)
                    value = writer.declare_value(get_value_type(x.dtype), combined)
                writer.store_element(target, index, value)
