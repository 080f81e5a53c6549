"""Matrix products and ungrouped convolutions. A team computes a tile of the result, and its members split the depth.

Splitting the depth fills the GPU when the result is small, as in a decoding step. Large products go to cuBLAS.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnrt.backend.buffers import View
from nnrt.devices.cuda.codegen.elements import GroupWriter
from nnrt.devices.cuda.codegen.function_writer import VECTOR_WIDTH, Index
from nnrt.devices.cuda.codegen.prelude import WARP_SIZE
from nnrt.devices.cuda.codegen.source_writer import get_value_type
from nnrt.devices.cuda.codegen.teams import choose_team_size, count_available_threads, iterate_teams
from nnrt.devices.cuda.codegen.windows import locate_window_element
from nnrt.devices.cuda.sizes import estimate_size
from nnrt.graph import Dim, Operand, Operation, Shape, dims

_TILES = ((8, 4), (4, 4), (4, 2), (2, 2), (2, 1), (1, 1))
_ROW_TILES_PER_PANEL = 8  # Consecutive teams cover a panel of rows, so that a block reads each weight once.
_MAX_LOADS_IN_FLIGHT = 16

type RowLoader = Callable[[Dim, int, str], str]
"""Maps a depth, a vector width and an element type to the expression that loads that Vector of a row."""


@dataclass
class _Contraction:
    result: Operand
    batch_shape: Shape
    row_count: Dim
    weights: View
    """The right operand, as (*batch_shape, depth, columns)."""
    can_vectorize: bool
    locate_row: Callable[[tuple[Dim, ...], Dim], RowLoader]
    """Takes the batch coordinates and a row."""
    row_indices: Operand | None = None
    """If the left operand is a lookup, its indices."""


def _get_weight_view(writer: GroupWriter, weights: Operand, shape: Shape) -> View:
    """Return `weights` in `shape`. A constant is stored with its depth, the second to last axis, contiguous."""
    if weights.value is None:
        view = writer.context.get_reshaped_view(weights, shape)
        writer.nonlocal_buffers.add(view.buffer)
        return view
    transposed = np.ascontiguousarray(weights.value.reshape(shape).swapaxes(-1, -2))  # type: ignore[arg-type]
    return writer.context.add_constant(transposed).transpose((*range(len(shape) - 2), -1, -2))


def _locate_table_row(writer: GroupWriter, lookup: Operation, _: tuple[Dim, ...], row: Dim) -> RowLoader:
    table, indices = writer.get_view(lookup.inputs[0]), lookup.inputs[1]
    index = writer.check_index(writer.read_coordinates(indices, (row,)), table.shape[0])
    table_row = writer.bind_coordinate(f"max({index}, 0)", table.shape[0])
    return lambda step, width, value_type: writer.format_vector_load(
        table, Index.from_coordinates((table_row, step), table.shape), -1, width, value_type
    )


def write_matmul(writer: GroupWriter, operation: Operation) -> None:
    (a, b), (result,) = operation.inputs, operation.outputs
    batch_shape, (row_count, depth) = result.shape[:-2], a.shape[-2:]
    weights, can_vectorize = _get_weight_view(writer, b, b.shape), depth % VECTOR_WIDTH == 0
    if lookup := writer.get_member(a):
        locate_table_row = functools.partial(_locate_table_row, writer, lookup)
        _write_contraction(
            writer, _Contraction(result, (), row_count, weights, can_vectorize, locate_table_row, lookup.inputs[1])
        )
        return
    rows = writer.get_view(a)
    if dims.product(b.shape[:-2]) == 1 and (merged := rows.try_reshape((dims.product(a.shape[:-1]), depth))):
        batch_shape, row_count, rows = (), merged.shape[0], merged
        weights = View(weights.buffer, weights.offset, b.dtype, b.shape[-2:], weights.strides[-2:])
    rows, weights = (view.broadcast((*batch_shape, *view.shape[-2:])) for view in (rows, weights))

    def locate_row(batch: tuple[Dim, ...], row: Dim) -> RowLoader:
        return lambda step, width, value_type: writer.format_vector_load(
            rows, Index.from_coordinates((*batch, row, step), rows.shape), -1, width, value_type
        )

    _write_contraction(writer, _Contraction(result, batch_shape, row_count, weights, can_vectorize, locate_row))


def write_conv(writer: GroupWriter, operation: Operation) -> None:
    (x, filters), (result,) = operation.inputs, operation.outputs
    weights = _get_weight_view(writer, filters, (dims.product(filters.shape[:-1]), filters.shape[-1]))
    image = writer.get_view(x)

    def locate_row(_: tuple[Dim, ...], row: Dim) -> RowLoader:
        position = writer.unravel_index(row, result.shape[:-1]).coordinates

        def load_patch(step: Dim, width: int, value_type: str) -> str:
            *taps, channel = writer.unravel_index(step, filters.shape[:-1]).coordinates
            index, is_inside = locate_window_element(writer, operation, position, tuple(taps), channel)
            load = writer.format_vector_load(image, index, -1, width, value_type)
            return f"({is_inside} ? {load} : Vector<{value_type}, {width}>{{}})"

        return load_patch

    row_count, can_vectorize = dims.product(result.shape[:-1]), filters.shape[-2] % VECTOR_WIDTH == 0
    _write_contraction(writer, _Contraction(result, (), row_count, weights, can_vectorize, locate_row))


def _choose_tile(
    writer: GroupWriter, contraction: _Contraction, step_count: Dim, is_depth_contiguous: bool
) -> tuple[int, int]:
    """Return the largest tile with which teams of at most a warp fill half of the available threads."""
    batch_count, row_count, column_count = map(
        writer.estimate_item_count,
        (dims.product(contraction.batch_shape), contraction.row_count, contraction.weights.shape[-1]),
    )
    team_size = min(estimate_size(step_count), WARP_SIZE)
    for rows, columns in _TILES:
        rows, columns = min(rows, 1 << (row_count - 1).bit_length()), columns if is_depth_contiguous else 1
        thread_count = batch_count * -(-row_count // rows) * -(-column_count // columns) * team_size
        if columns <= column_count and 2 * thread_count >= count_available_threads(writer):
            break
    return rows, columns


def _write_contraction(writer: GroupWriter, contraction: _Contraction) -> None:
    weights, row_count, dtype = contraction.weights, contraction.row_count, contraction.result.dtype
    depth, column_count = weights.shape[-2:]
    is_depth_contiguous = weights.strides[-2] == 1 or column_count == 1
    width = VECTOR_WIDTH if is_depth_contiguous and contraction.can_vectorize else 1
    step_count = depth // width
    tile_rows, tile_columns = _choose_tile(writer, contraction, step_count, is_depth_contiguous)
    row_tile_count = dims.ceil_divide(row_count, tile_rows)
    panel_size = dims.clamp(row_tile_count, 1, _ROW_TILES_PER_PANEL) if is_depth_contiguous else 1
    tile_grid = (
        *contraction.batch_shape,
        *(dims.ceil_divide(row_tile_count, panel_size), dims.ceil_divide(column_count, tile_columns), panel_size),
    )
    team_size = choose_team_size(writer, dims.product(tile_grid), step_count, is_depth_contiguous, width)
    value_type = "u64" if dtype.kind in "iu" else get_value_type(dtype)  # Unsigned sums wrap.
    with iterate_teams(writer, dims.product(tile_grid), team_size, is_depth_contiguous) as team:
        *batch, panel, column_tile, row_tile = writer.unravel_index(team.item, tile_grid).coordinates
        first_row, first_column = (panel * panel_size + row_tile) * tile_rows, column_tile * tile_columns
        # A partial tile repeats its last row and column.
        rows, columns = (
            [writer.bind_coordinate(writer.format_dim(dims.minimum(first + i, count - 1)), count) for i in range(size)]
            for first, size, count in ((first_row, tile_rows, row_count), (first_column, tile_columns, column_count))
        )
        sums, sum_count = writer.create_name(), tile_rows * tile_columns
        writer.emit(f"{value_type} {sums}[{sum_count}] = {{}};")
        with writer.open_block(f"if ({team.is_active})"):
            if contraction.row_indices is not None:
                for row in rows:  # All loads precede the checks, which would serialize them.
                    writer.read_coordinates(contraction.row_indices, (row,))
            row_loaders = [contraction.locate_row(tuple(batch), row) for row in rows]
            with team.iterate_steps(step_count, max(_MAX_LOADS_IN_FLIGHT // (tile_rows + tile_columns), 1)) as step:
                row_vectors = [load_row(step * width, width, value_type) for load_row in row_loaders]
                indexes = [Index.from_coordinates((*batch, step * width, column), weights.shape) for column in columns]
                column_vectors = [writer.format_vector_load(weights, index, -2, width, value_type) for index in indexes]
                for name, vectors in (("a", row_vectors), ("b", column_vectors)):
                    writer.emit(f"const Vector<{value_type}, {width}> {name}[] = {{{', '.join(vectors)}}};")
                writer.emit(f"accumulate_tile({sums}, a, b);")
        first_sum = writer.declare_variable("int", f"reduce_and_scatter<{team.mask}, {sum_count}>({sums})")
        kept_count = max(sum_count >> (team.mask % WARP_SIZE).bit_count(), 1)
        with (
            writer.open_block(f"if ({team.is_active} && {first_sum} >= 0)"),
            writer.iterate_range(kept_count, unroll=kept_count) as offset,
        ):
            element = writer.bind_coordinate(f"{first_sum} + {writer.format_dim(offset)}", sum_count)
            row, column = first_row + element // tile_columns, first_column + element % tile_columns
            with writer.open_block(f"if ({writer.format_dim(dims.all_of(row < row_count, column < column_count))})"):
                shape, result = (*contraction.batch_shape, row_count, column_count), contraction.result
                index = writer.reshape_index(Index.from_coordinates((*batch, row, column), shape), shape, result.shape)
                writer.write_epilogue(result, index, f"{sums}[{writer.format_dim(offset)}]")
