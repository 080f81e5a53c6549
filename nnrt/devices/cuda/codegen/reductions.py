"""The operations along axes: reductions, softmax, normalization and scans. A team processes each row."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnrt.devices.cuda.codegen.elements import GroupWriter
from nnrt.devices.cuda.codegen.function_writer import Index
from nnrt.devices.cuda.codegen.scalar_functions import format_scalar_function
from nnrt.devices.cuda.codegen.source_writer import format_literal, get_value_type
from nnrt.devices.cuda.codegen.teams import Team, choose_team_size, iterate_teams
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.operations.reduction import get_identity

_SCALAR_KINDS = {"sum": "add", "mean": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
_UNROLL_COUNT = 8
_MAX_SCAN_TEAM_SIZE = 64  # Each member combines the totals of all preceding ones.


def format_combiner(function: str, dtype: np.dtype[Any]) -> str:
    value_type, expression = get_value_type(dtype), format_scalar_function(_SCALAR_KINDS[function], "ab", dtype)
    return f"[]({value_type} a, {value_type} b) -> {value_type} {{ return {expression}; }}"


@dataclass
class Row:
    """The elements of `x` along `axes` that a team processes."""

    writer: GroupWriter
    team: Team
    x: Operand
    axes: Sequence[int]
    kept: Index
    """The row's index in the shape of `x` with size 1 along `axes`."""
    size: Dim

    def locate_element(self, step: Dim) -> Index:
        inner = self.writer.unravel_index(step, tuple(self.x.shape[axis] for axis in self.axes)).coordinates
        inner_by_axis = dict(zip(self.axes, inner, strict=True))
        coordinates = tuple(inner_by_axis.get(axis, outer) for axis, outer in enumerate(self.kept.coordinates))
        return Index.from_coordinates(coordinates, self.x.shape)

    @contextlib.contextmanager
    def iterate_elements(self) -> Iterator[tuple[Dim, Index, str]]:
        """Open a loop that gives each element to one member. Yield its step in the row, its index and its value."""
        with self.team.iterate_steps(self.size, _UNROLL_COUNT) as step:
            index = self.locate_element(step)
            yield step, index, self.writer.read_element(self.x, index)

    def reduce_elements(self, function: str, term_format: str = "{0}") -> str:
        """Return a variable with the reduction of the terms in every member. `{0}` in `term_format` is the element."""
        dtype, writer = self.x.dtype, self.writer
        combine = writer.declare_value("auto", format_combiner(function, dtype))
        total = writer.declare_variable(get_value_type(dtype), format_literal(get_identity(function, dtype), dtype))
        with self.iterate_elements() as (_, _, value):
            writer.emit(f"{total} = {combine}({total}, {term_format.format(value)});")
        self.team.reduce_variable(total, combine)
        if function == "mean":
            writer.emit(f"{total} /= {writer.format_dim(self.size)};")
        return total

    def find_first(self, order: str, predecessor: str | None = None) -> str:
        """Return the first Ranked element by the function `order`, of those that follow `predecessor`."""
        writer, ranked_type = self.writer, f"Ranked<{get_value_type(self.x.dtype)}>"
        first = writer.declare_variable(ranked_type, "{0, -1}")
        with self.iterate_elements() as (step, _, value):
            element = writer.declare_value(ranked_type, f"{{{value}, (int){writer.format_dim(step)}}}")
            follows = f"{element}.index != {predecessor}.index && {order}({predecessor}, {element})"
            is_candidate = f"({predecessor}.index < 0 || ({follows}))" if predecessor else "true"
            writer.emit(f"if ({is_candidate} && {order}({element}, {first})) {first} = {element};")
        self.team.reduce_variable(first, f"[]({ranked_type} a, {ranked_type} b) {{ return {order}(a, b) ? a : b; }}")
        return first

    @contextlib.contextmanager
    def scan_elements(self, function: str, dtype: np.dtype[Any]) -> Iterator[tuple[Dim, Index, str]]:
        """Open a loop that yields each element's step, index and inclusive prefix. Members take consecutive ranges."""
        writer, team = self.writer, self.team
        identity = format_literal(get_identity(function, dtype), dtype)
        combine = writer.declare_value("auto", format_combiner(function, dtype))
        total = writer.declare_variable(get_value_type(dtype), identity)
        range_size = dims.ceil_divide(self.size, team.size)
        start = writer.bind_coordinate(team.member, team.size) * range_size

        @contextlib.contextmanager
        def accumulate_range() -> Iterator[tuple[Dim, Index, str]]:
            stop = dims.minimum(start + range_size, self.size)
            with (
                writer.open_block(f"if ({team.is_active})"),
                writer.iterate_range(dims.maximum(stop - start, 0), unroll=4) as offset,
            ):
                step = writer.bind_coordinate(writer.format_dim(start + offset), self.size)
                index = self.locate_element(step)
                writer.emit(f"{total} = {combine}({total}, {writer.read_element(self.x, index)});")
                yield step, index, total

        if team.size > 1:
            with accumulate_range():
                pass
            writer.emit(f"{total} = scan_team<{team.mask}>({total}, {identity}, {combine});")
        with accumulate_range() as element:
            yield element


@contextlib.contextmanager
def iterate_rows(writer: GroupWriter, x: Operand, axes: Sequence[int], *, is_scan: bool = False) -> Iterator[Row]:
    axes = sorted(axes)
    kept_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    row_count, size = dims.product(kept_shape), dims.product(x.shape[axis] for axis in axes)
    is_contiguous = all(size == 1 for size in kept_shape[max(axes, default=0) :])
    team_size = choose_team_size(writer, row_count, size, is_contiguous)
    team_size = min(team_size, _MAX_SCAN_TEAM_SIZE) if is_scan else team_size
    with iterate_teams(writer, row_count, team_size, is_contiguous) as team:
        yield Row(writer, team, x, axes, writer.unravel_index(team.item, kept_shape), size)


def _write_reduce(writer: GroupWriter, operation: Operation) -> None:
    with iterate_rows(writer, operation.inputs[0], operation.attributes["axes"]) as row:
        total = row.reduce_elements(operation.attributes["function"])
        with row.team.open_leader_block():
            writer.write_epilogue(operation.outputs[0], row.kept, total)


def _write_arg_reduce(writer: GroupWriter, operation: Operation) -> None:
    with iterate_rows(writer, operation.inputs[0], [operation.attributes["axis"]]) as row:
        first = row.find_first(f"precedes<{int(operation.attributes['function'] == 'max')}, true>")
        with row.team.open_leader_block():
            writer.write_epilogue(operation.outputs[0], row.kept, f"{first}.index")


def _write_softmax(writer: GroupWriter, operation: Operation) -> None:
    with iterate_rows(writer, operation.inputs[0], [operation.attributes["axis"]]) as row:
        largest = row.reduce_elements("max")
        total = row.reduce_elements("sum", f"exp({{0}} - {largest})")
        is_log = operation.attributes["log"]
        factor = writer.declare_value("auto", f"log({total})" if is_log else f"1 / {total}")
        with row.iterate_elements() as (_, index, value):
            result = f"{value} - {largest} - {factor}" if is_log else f"exp({value} - {largest}) * {factor}"
            writer.write_epilogue(operation.outputs[0], index, result)


def _write_normalize(writer: GroupWriter, operation: Operation) -> None:
    (x,), attributes = operation.inputs, operation.attributes
    epsilon = format_literal(attributes["epsilon"], np.promote_types(x.dtype, np.float32))
    with iterate_rows(writer, x, attributes["axes"]) as row:
        deviation = "{0}"
        if attributes["center"]:
            # The mean is relative to the first element, so its rounding error is proportional to the spread.
            pivot = writer.declare_variable(get_value_type(x.dtype), "0")
            with writer.open_block(f"if ({row.team.is_active} && {writer.format_dim(row.size)} > 0)"):
                writer.emit(f"{pivot} = {writer.read_element(x, row.locate_element(0))};")
            deviation = f"({{0}} - {pivot} - {row.reduce_elements('mean', f'{{0}} - {pivot}')})"
        variance = row.reduce_elements("mean", f"{deviation} * {deviation}")
        scale = writer.declare_value("auto", f"1 / sqrt({variance} + {epsilon})")
        with row.iterate_elements() as (_, index, value):
            writer.write_epilogue(operation.outputs[0], index, f"{deviation.format(value)} * {scale}")


def _write_cumulate(writer: GroupWriter, operation: Operation) -> None:
    (x,), attributes = operation.inputs, operation.attributes
    with (
        iterate_rows(writer, x, [attributes["axis"]], is_scan=True) as row,
        row.scan_elements(attributes["function"], x.dtype) as (_, index, prefix),
    ):
        writer.write_epilogue(operation.outputs[0], index, prefix)


ROW_FUNCTIONS: dict[str, Callable[[GroupWriter, Operation], None]] = {
    "reduce": _write_reduce,
    "arg_reduce": _write_arg_reduce,
    "softmax": _write_softmax,
    "normalize": _write_normalize,
    "cumulate": _write_cumulate,
}
