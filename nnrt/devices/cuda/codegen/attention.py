"""Attention with an online softmax, so that no score reaches memory.

A team computes a tile of queries, which share the loads of each key. Its groups of lanes take the keys in turn, and the
lanes of a group split the head.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnrt.devices.cuda.codegen.elements import GroupWriter, broadcast_index
from nnrt.devices.cuda.codegen.function_writer import VECTOR_WIDTH, Index
from nnrt.devices.cuda.codegen.prelude import THREAD_COUNT, WARP_SIZE
from nnrt.devices.cuda.codegen.reductions import format_combiner
from nnrt.devices.cuda.codegen.source_writer import format_literal, get_value_type
from nnrt.devices.cuda.codegen.teams import Team, count_available_threads, iterate_teams
from nnrt.devices.cuda.sizes import estimate_size
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import RangedAttentionAttributes
from nnrt.target.thresholds import thresholds

_ELEMENTS_PER_LANE = 8
_MAX_ELEMENTS_PER_LANE = 16  # Of the query, the key, the value and the sum, which all stay in registers.
_QUERY_TILE_SIZE = 4
_MAX_KEY_CHUNK_SIZE = 4
MAX_HEAD_SIZE = WARP_SIZE * _MAX_ELEMENTS_PER_LANE


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (max(value, 1) - 1).bit_length()


def write_attention(writer: GroupWriter, operation: Operation) -> None:
    """A `bias` of bool, which only `masked_attention` has, selects the keys."""
    query, key, value = operation.inputs[:3]
    head_size = max(estimate_size(query.shape[3]), estimate_size(value.shape[3]))
    lane_count = min(_round_up_to_power_of_two(-(-head_size // _ELEMENTS_PER_LANE)), WARP_SIZE)
    thread_count = writer.estimate_item_count(dims.product(query.shape[:3])) * lane_count
    is_tiled = (
        thread_count >= _QUERY_TILE_SIZE * thresholds.min_query_tile_threads
        and writer.estimate_item_count(query.shape[2]) >= _QUERY_TILE_SIZE
        and head_size <= lane_count * _ELEMENTS_PER_LANE
    )
    tile_size = _QUERY_TILE_SIZE if is_tiled else 1
    tile_grid = (*query.shape[:2], dims.ceil_divide(query.shape[2], tile_size))
    group_count = min(
        count_available_threads(writer) * tile_size // thread_count,
        estimate_size(key.shape[2]) // 2,
        THREAD_COUNT // lane_count,
    )
    team_size = lane_count << (max(group_count, 1).bit_length() - 1)
    tile_count = dims.product(tile_grid)
    with iterate_teams(writer, tile_count, team_size, has_adjacent_members=True) as team:
        # An inactive team repeats the first item, so that no load needs a condition.
        item = f"{team.is_active} ? {writer.format_dim(team.item)} : 0"
        # Adjacent teams have one head, so they read the same keys.
        batch, head, tile = writer.unravel_index(writer.bind_coordinate(item, tile_count), tile_grid).coordinates
        rows = [tile * tile_size + index for index in range(tile_size)]
        _TileWriter(writer, operation, team, lane_count, batch, head).write_tile(rows)


def _format_uniform_constant(x: Operand, selection: Any) -> str | None:
    """Return a literal if all the elements `x[selection]` are one constant, which saves a dependent load."""
    values = None if x.value is None else np.unique(x.value[selection])
    return format_literal(values[0], x.dtype) if values is not None and len(values) == 1 else None


class _Query(NamedTuple):
    """A row of the queries, and the variables of its state."""

    row: Dim
    is_stored: str
    vectors: str
    start: str
    stop: str
    softmax: str
    has_score: str


class _TileWriter:
    def __init__(
        self, writer: GroupWriter, operation: Operation, team: Team, lane_count: int, batch: Dim, head: Dim
    ) -> None:
        self._writer, self._operation, self._team, self._lane_count = writer, operation, team, lane_count
        query, key, value = operation.inputs[:3]
        self._attributes = operation.get_attributes(RangedAttentionAttributes)
        self._dtype = np.promote_types(query.dtype, np.float32)
        self._type = get_value_type(self._dtype)
        self._width = VECTOR_WIDTH if query.shape[3] % VECTOR_WIDTH == value.shape[3] % VECTOR_WIDTH == 0 else 1
        self._batch, self._head, self._key_head = batch, head, head // (query.shape[1] // key.shape[1])
        self._lane = writer.bind_coordinate(f"{team.member} % {lane_count}", lane_count)

    def _list_columns(self, size: Dim) -> list[Dim]:
        """Return the first column of each of this lane's vectors. The last may be past `size`."""
        return [self._lane * self._width + start for start in range(0, size, self._lane_count * self._width)]  # type: ignore[arg-type]

    def _load_vectors(self, x: Operand, head: Dim, row: Dim) -> str:
        """Return an array of this lane's vectors of a row."""
        writer, vector_type, vectors = self._writer, f"Vector<{self._type}, {self._width}>", []
        for column in self._list_columns(x.shape[3]):
            index = Index.from_coordinates((self._batch, head, row, column), x.shape)
            load = writer.format_vector_load(writer.get_view(x), index, -1, self._width, self._type)
            vectors.append(f"{writer.format_dim(column < x.shape[3])} ? {load} : {vector_type}{{}}")
        writer.emit(f"const {vector_type} {(name := writer.create_name())}[] = {{{', '.join(vectors)}}};")
        return name

    def _declare_query(self, unclamped_row: Dim) -> _Query:
        """A partial tile repeats its last row."""
        writer, (query, key, value, key_ranges, *_) = self._writer, self._operation.inputs
        is_stored = f"{self._team.is_active} && {writer.format_dim(unclamped_row < query.shape[2])}"
        row = writer.bind_coordinate(writer.format_dim(dims.minimum(unclamped_row, query.shape[2] - 1)), query.shape[2])
        bounds = (
            _format_uniform_constant(key_ranges, (..., side))
            or writer.read_coordinates(key_ranges, (self._batch, 0, row, side))
            for side in range(2)
        )
        start, stop = (
            writer.declare_value("u32", f"minimum<i64>(maximum<i64>({bound}, 0), {writer.format_dim(key.shape[2])})")
            for bound in bounds
        )
        softmax_type = f"OnlineSoftmax<{self._type}, {self._width}, {len(self._list_columns(value.shape[3]))}>"
        softmax, has_score = writer.declare_variable(softmax_type, "{}"), writer.declare_variable("bool", "false")
        return _Query(row, is_stored, self._load_vectors(query, self._head, row), start, stop, softmax, has_score)

    def _write_score(self, query: _Query, key_index: Dim, is_in_range: str, keys: str) -> str:
        writer, attributes, (queries, key, _, _, _, *biases) = self._writer, self._attributes, self._operation.inputs
        scale, softcap, masked_score, lowest = (
            format_literal(x, self._dtype)
            for x in (attributes["scale"], attributes["softcap"], attributes["masked_score"], -math.inf)
        )
        product, add = f"compute_dot({query.vectors}, {keys})", format_combiner("sum", self._dtype)
        score = writer.declare_variable(self._type, f"reduce_team<{self._lane_count - 1}>({product}, {add}) * {scale}")
        if attributes["softcap"]:
            writer.emit(f"{score} = tanh({score} / {softcap}) * {softcap};")
        for bias in biases:
            shape = (*queries.shape[:3], key.shape[2])
            index = Index.from_coordinates((self._batch, self._head, query.row, key_index), shape)
            term = writer.read_element(bias, broadcast_index(index, shape, bias.shape))
            writer.emit(f"if (!{term}) {score} = {lowest};" if bias.dtype == np.bool_ else f"{score} += {term};")
        writer.emit(f"{query.has_score} |= {is_in_range} & !({score} <= {masked_score});")
        return writer.declare_value(self._type, f"{is_in_range} ? {score} : {lowest}")

    def _add_keys(self, queries: Sequence[_Query], positions: Sequence[str]) -> None:
        """The sums are rescaled once for all `positions`. A key outside a query's range does not reach them."""
        writer, (_, key, value, *_) = self._writer, self._operation.inputs
        last_key = writer.format_dim(key.shape[2] - 1)
        key_indexes = [writer.bind_coordinate(f"minimum<u32>({x}, {last_key})", key.shape[2]) for x in positions]
        rows = []
        for position, key_index in zip(positions, key_indexes, strict=True):
            keys, row = self._load_vectors(key, self._key_head, key_index), []
            for query in queries:
                is_in_range = writer.declare_value("bool", f"{position} >= {query.start} & {position} < {query.stop}")
                row.append((is_in_range, self._write_score(query, key_index, is_in_range, keys)))
            rows.append(row)
        for query, column in zip(queries, zip(*rows, strict=True), strict=True):
            largest = functools.reduce("fmax({}, {})".format, (score for _, score in column))
            writer.emit(f"{query.softmax}.raise_largest({largest});")
        for key_index, row in zip(key_indexes, rows, strict=True):
            values = self._load_vectors(value, self._key_head, key_index)
            for query, (is_in_range, score) in zip(queries, row, strict=True):
                writer.emit(f"if ({is_in_range}) {query.softmax}.add_key({score}, {values});")

    def write_tile(self, rows: Sequence[Dim]) -> None:
        writer, team, (_, key, _, key_ranges, sinks, *_) = self._writer, self._team, self._operation.inputs
        queries, group_count = list(map(self._declare_query, rows)), team.size // self._lane_count
        start, stop = (
            writer.declare_value("u32", functools.reduce(f"{function}({{}}, {{}})".format, bounds))
            for function, bounds in (("minimum", [x.start for x in queries]), ("maximum", [x.stop for x in queries]))
        )
        key_count = f"max((int)({stop} - {start}), 0)"
        if not all(_format_uniform_constant(key_ranges, (..., side)) for side in range(2)):
            # The threads of a warp shuffle together, so they all loop over the longest of their ranges.
            key_count = f"reduce_team<{WARP_SIZE - 1}>({key_count}, {format_combiner('max', np.dtype('i4'))})"
        chunk_size = min(-(-estimate_size(key.shape[2]) // group_count), _MAX_KEY_CHUNK_SIZE)
        key_count_dim = writer.bind_coordinate(key_count, key.shape[2] + 1)
        with writer.iterate_range(key_count_dim, step=str(group_count * chunk_size)) as offset:
            first = f"{start} + {writer.format_dim(offset)} + {team.member} / {self._lane_count}"
            self._add_keys(
                queries, [writer.declare_value("u32", f"{first} + {i * group_count}") for i in range(chunk_size)]
            )
        sink = _format_uniform_constant(sinks, ...) or writer.read_coordinates(sinks, (0, self._head, 0, 0))
        for query in queries:
            self._write_result(query, sink)

    def _write_result(self, query: _Query, sink: str) -> None:
        writer, team, (result,) = self._writer, self._team, self._operation.outputs
        softmax, has_score, group_mask = query.softmax, query.has_score, team.mask & ~(self._lane_count - 1)
        writer.emit(f"{softmax}.merge_groups<{group_mask}>({sink});")
        writer.emit(f"{has_score} = reduce_team<{group_mask}, int>({has_score}, [](int a, int b) {{ return a | b; }});")
        if self._attributes["zeroes_nan_weights"]:
            writer.emit(f"{has_score} &= {softmax}.total > 0;")
        with writer.open_block(f"if ({query.is_stored} && {team.member} < {self._lane_count})"):
            factor = writer.declare_value(self._type, f"1 / {softmax}.total")
            for vector_index, first_column in enumerate(self._list_columns(result.shape[3])):
                with (
                    writer.open_block(f"if ({writer.format_dim(first_column < result.shape[3])})"),
                    writer.iterate_range(self._width, unroll=self._width) as offset,
                ):
                    coordinates = self._batch, query.row, self._head, first_column + offset
                    element = f"{softmax}.sums[{vector_index}].at[{writer.format_dim(offset)}] * {factor}"
                    index = Index.from_coordinates(coordinates, result.shape)
                    writer.write_epilogue(result, index, f"{has_score} ? {element} : 0")
