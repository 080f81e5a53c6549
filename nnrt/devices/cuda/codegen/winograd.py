"""The transforms of Winograd's F(2x2, 3x3), around 16 products that cuBLAS computes. A thread has a tile's channel.

Each output is a sum of terms from its own window only, so unlike larger tiles it needs no guard against outliers.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from nnrt.devices.cuda.codegen.elements import GroupWriter
from nnrt.devices.cuda.codegen.function_writer import Index
from nnrt.graph import Operation, dims

INPUT_TILE_SIZE, OUTPUT_TILE_SIZE = 4, 2
_FILTER_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_INPUT_FORMATS = ("{0} - {2}", "{1} + {2}", "{2} - {1}", "{1} - {3}")
_OUTPUT_FORMATS = ("{0} + {1} + {2}", "{1} - {2} - {3}")


def transform_filters(filters: np.ndarray) -> np.ndarray:
    """Return (3, 3, inputs, outputs) `filters` as 16 matrices."""
    matrices = np.tensordot(np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM), filters.reshape(9, *filters.shape[2:]), 1)
    return matrices.astype(filters.dtype)


def _transform_tile(writer: GroupWriter, read_element: Callable[[int, int], str], formats: Sequence[str]) -> list[str]:
    """Apply `formats` along both axes of a tile, and return the elements in row-major order."""
    tile = [[read_element(row, column) for column in range(INPUT_TILE_SIZE)] for row in range(INPUT_TILE_SIZE)]
    for _ in range(2):  # Each pass transposes.
        tile = [[writer.declare_value("float", text.format(*row)) for row in tile] for text in formats]
    return list(itertools.chain(*tile))


def write_winograd_input(writer: GroupWriter, operation: Operation) -> None:
    """The result is (16, batch, tile rows, tile columns, channels)."""
    (x,), (result,) = operation.inputs, operation.outputs
    top, left = operation.attributes["padding"]
    with writer.iterate_items(dims.product(result.shape[1:])) as item:
        batch, tile_row, tile_column, channel = position = writer.unravel_index(item, result.shape[1:]).coordinates

        def read_pixel(row: int, column: int) -> str:
            pixel = tile_row * OUTPUT_TILE_SIZE + row - top, tile_column * OUTPUT_TILE_SIZE + column - left
            bounds = (dims.all_of(i >= 0, i < size) for i, size in zip(pixel, x.shape[1:3], strict=True))
            value = writer.declare_variable("float", "0")
            with writer.open_block(f"if ({writer.format_dim(dims.all_of(*bounds))})"):
                writer.emit(f"{value} = {writer.read_coordinates(x, (batch, *pixel, channel))};")
            return value

        for index, value in enumerate(_transform_tile(writer, read_pixel, _INPUT_FORMATS)):
            writer.write_epilogue(result, Index.from_coordinates((index, *position), result.shape), value)


def write_winograd_output(writer: GroupWriter, operation: Operation) -> None:
    (x,), (result,) = operation.inputs, operation.outputs
    with writer.iterate_items(dims.product(x.shape[1:])) as item:
        batch, tile_row, tile_column, channel = position = writer.unravel_index(item, x.shape[1:]).coordinates
        values = _transform_tile(
            writer,
            lambda row, column: writer.read_coordinates(x, (row * INPUT_TILE_SIZE + column, *position)),
            _OUTPUT_FORMATS,
        )
        for offsets, value in zip(np.ndindex(OUTPUT_TILE_SIZE, OUTPUT_TILE_SIZE), values, strict=True):
            row, column = tile_row * OUTPUT_TILE_SIZE + offsets[0], tile_column * OUTPUT_TILE_SIZE + offsets[1]
            is_inside = dims.all_of(row < result.shape[1], column < result.shape[2])
            with writer.open_block(f"if ({writer.format_dim(is_inside)})"):
                writer.write_epilogue(
                    result, Index.from_coordinates((batch, row, column, channel), result.shape), value
                )


WINOGRAD_FUNCTIONS = {"winograd_input": write_winograd_input, "winograd_output": write_winograd_output}
