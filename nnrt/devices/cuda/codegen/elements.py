"""Computes one element of an operation's result in one thread, from the elements of its inputs that it needs.

A fused group evaluates these recursively, so its intermediate tensors never reach memory.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cuda.codegen.function_writer import VECTOR_WIDTH, FunctionWriter, Index
from nnrt.devices.cuda.codegen.scalar_functions import SCALAR_KINDS, format_cast, format_scalar_function
from nnrt.devices.cuda.codegen.source_writer import format_literal, get_value_type
from nnrt.devices.cuda.codegen.windows import locate_window_element
from nnrt.graph import Dim, Operand, Operation, Shape, dims
from nnrt.ir.operations.grid_sampling import TAPS_PER_AXIS
from nnrt.ir.operations.random import GOLDEN_GAMMA
from nnrt.ir.operations.reduction import get_identity
from nnrt.ir.shapes import replace_axis
from nnrt.target.thresholds import thresholds

_MAX_UNROLLED_TAPS = 25
_BATCH_SIZE = 4
_SAMPLING_PADDINGS = {"zeros": "ZEROS", "border": "BORDER", "reflection": "REFLECTION"}


def broadcast_index(index: Index, shape: Shape, source_shape: Shape) -> Index:
    """Return the element of `source_shape` that broadcasts to `index` of `shape`."""
    if source_shape == shape:
        return index
    added_rank = len(shape) - len(source_shape)
    coordinates = tuple(
        coordinate if size == target else dims.select(dims.equal(size, 1), 0, coordinate)
        for coordinate, size, target in zip(
            index.coordinates[added_rank:], source_shape, shape[added_rank:], strict=True
        )
    )
    is_reshape = dims.product(source_shape) == dims.product(shape)
    return Index(coordinates, index.flat) if is_reshape else Index.from_coordinates(coordinates, source_shape)


class GroupWriter(FunctionWriter):
    """Writes the function of the context's operation. A result of `members` is recomputed where it is read."""

    def __init__(self, context: LoweringContext, work: Dim, members: Sequence[Operation] = ()) -> None:
        super().__init__(work)
        self.context = context
        self.input_views: dict[Operand, View] = {}
        self.output_views = {x: context.allocate_result(x) for x in context.operation.outputs if members}
        self._producers = {member.outputs[0]: member for member in members}
        self._known_values: dict[Operand, str] = {}

    def get_view(self, operand: Operand) -> View:
        return self.input_views.setdefault(operand, self.context.get_view(operand))

    def get_member(self, result: Operand) -> Operation | None:
        """Return the member that computes `result`, or None if it is in memory."""
        return self._producers.get(result)

    def read_element(self, operand: Operand, index: Index) -> str:
        """Return a variable with that element of `operand`."""
        if value := self._known_values.get(operand) or self.find_cached((operand, index)):
            return value
        value_type = get_value_type(operand.dtype)
        if producer := self._producers.get(operand):
            expression = ELEMENT_FUNCTIONS[producer.kind](self, producer, index)
        elif operand.value is not None and operand.size == 1:
            expression = format_literal(operand.value.flat[0], operand.dtype)
        elif operand.is_tracked and operand.size == 1:
            expression = self.format_dim(operand.get_scalar())
        else:
            expression = self.load_element(self.get_view(operand), index)
        return self.cache_value((operand, index), self.declare_value(value_type, expression))

    def read_coordinates(self, operand: Operand, coordinates: tuple[Dim, ...]) -> str:
        return self.read_element(operand, Index.from_coordinates(coordinates, operand.shape))

    def reshape_index(self, index: Index, shape: Shape, new_shape: Shape) -> Index:
        """Return the element of `new_shape` at the position of `index`. Axes that both shapes have need no division."""
        old = [(size, coordinate) for size, coordinate in zip(shape, index.coordinates, strict=True) if size != 1]
        new = [size for size in new_shape if size != 1]
        leading, trailing = list[Dim](), list[Dim]()
        for end, matched in ((0, leading), (-1, trailing)):
            while old and new and old[end][0] == new[end]:
                matched.append(old.pop(end)[1])
                new.pop(end)
        middle = Index.from_coordinates(tuple(coordinate for _, coordinate in old), tuple(size for size, _ in old))
        coordinates = iter([*leading, *self.unravel_index(middle.flat, tuple(new)).coordinates, *trailing[::-1]])
        return Index(tuple(0 if size == 1 else next(coordinates) for size in new_shape), index.flat)

    def compute_outputs(self, shape: Shape, index: Index) -> list[str]:
        """Return each output's value at the position of `index` in `shape`."""
        self.local_flat = index.flat
        values = [self.read_element(x, self.reshape_index(index, shape, x.shape)) for x in self.output_views]
        self.local_flat = None
        return values

    def store_outputs(self, flat: Dim, values: Sequence[str]) -> None:
        for view, value in zip(self.output_views.values(), values, strict=True):
            self.store_element(view, Index((), flat), value)

    def write_epilogue(self, result: Operand, index: Index, value: str) -> None:
        """Compute and store the outputs, given the `value` of the element `index` of `result`."""
        self._known_values[result] = self.declare_variable(get_value_type(result.dtype), value)
        self.store_outputs(index.flat, self.compute_outputs(result.shape, index))

    def list_in_place_pairs(self) -> list[tuple[View, View]]:
        """Return the (input, output) pairs in which each element is read only by the thread that then writes it."""
        partial_buffers = {view.buffer for view in self.input_views.values() if not view.is_whole}
        return [
            (view, output)
            for view in self.input_views.values()
            if view.buffer not in partial_buffers and view.buffer not in self.nonlocal_buffers
            for output in self.output_views.values()
            if (view.size, view.dtype.itemsize) == (output.size, output.dtype.itemsize) and not self.checks_indices
        ]


def _compute_elementwise(writer: GroupWriter, operation: Operation, index: Index) -> str:
    inputs, (result,) = operation.inputs, operation.outputs
    values = [writer.read_element(x, broadcast_index(index, result.shape, x.shape)) for x in inputs]
    if operation.kind == "cast":
        return format_cast(values[0], inputs[0].dtype, result.dtype)
    return format_scalar_function(operation.kind, values, inputs[-1].dtype)


def _compute_broadcast(writer: GroupWriter, operation: Operation, index: Index) -> str:
    (x,), (result,) = operation.inputs, operation.outputs
    return writer.read_element(x, broadcast_index(index, result.shape, x.shape))


def _compute_reshape(writer: GroupWriter, operation: Operation, index: Index) -> str:
    (x,), (result,) = operation.inputs, operation.outputs
    return writer.read_element(x, writer.reshape_index(index, result.shape, x.shape))


def _compute_transpose(writer: GroupWriter, operation: Operation, index: Index) -> str:
    coordinates = tuple(index.coordinates[axis] for axis in np.argsort(operation.attributes["axes"]))
    return writer.read_coordinates(operation.inputs[0], coordinates)


def _compute_slice(writer: GroupWriter, operation: Operation, index: Index) -> str:
    axes = zip(operation.attributes["starts"], operation.attributes["steps"], index.coordinates, strict=True)
    return writer.read_coordinates(operation.inputs[0], tuple(start + step * i for start, step, i in axes))


def _compute_positions(writer: GroupWriter, operation: Operation, index: Index) -> str:
    return (
        f"max({writer.check_index(writer.read_element(operation.inputs[0], index), operation.attributes['size'])}, 0)"
    )


def _compute_take(writer: GroupWriter, operation: Operation, index: Index) -> str:
    (x, indices), axis = operation.inputs, operation.attributes["axis"]
    before, after = index.coordinates[:axis], index.coordinates[axis + indices.ndim :]
    row = writer.read_coordinates(indices, index.coordinates[axis : axis + indices.ndim])
    row, value = writer.check_index(row, x.shape[axis]), writer.declare_variable(get_value_type(x.dtype), "0")
    with writer.open_block(f"if ({row} >= 0)"):
        element = writer.read_coordinates(x, (*before, writer.bind_coordinate(row, x.shape[axis]), *after))
        writer.emit(f"{value} = {element};")
    return value


def _compute_uniform(writer: GroupWriter, operation: Operation, index: Index) -> str:
    key = writer.read_coordinates(operation.inputs[0], (0,) * operation.inputs[0].ndim)
    return f"(mix_bits(mix_bits({key}) + {writer.format_dim(index.flat + 1)} * {GOLDEN_GAMMA}ull) >> 40) * 0x1p-24f"


def _compute_resample(writer: GroupWriter, operation: Operation, index: Index) -> str:
    (x, indices, weights), axis = operation.inputs, operation.attributes["axis"]
    total = writer.declare_variable(get_value_type(x.dtype), "0")
    with writer.iterate_range(indices.shape[1], unroll=4) as tap:
        row, weight = (writer.read_coordinates(table, (index.coordinates[axis], tap)) for table in (indices, weights))
        row = writer.check_index(row, x.shape[axis])
        with writer.open_block(f"if ({row} >= 0 && {weight} != 0)"):
            coordinates = replace_axis(index.coordinates, axis, writer.bind_coordinate(row, x.shape[axis]))
            writer.emit(f"{total} += {weight} * {writer.read_coordinates(x, coordinates)};")
    return total


def _compute_rotary(writer: GroupWriter, operation: Operation, index: Index) -> str:
    (x, *tables), pair_count = operation.inputs, operation.attributes["pair_count"]
    (*outer, column), value = index.coordinates, writer.read_element(x, index)
    result = writer.declare_variable(get_value_type(x.dtype), value)
    with writer.open_block(f"if ({writer.format_dim(column < 2 * pair_count)})"):
        if operation.attributes["is_interleaved"]:
            pair, is_second, distance = column // 2, column % 2, 1
        else:
            is_second, distance = dims.select(column < pair_count, 0, 1), pair_count
            pair = column - is_second * pair_count
        partner = writer.read_coordinates(x, (*outer, column + distance - 2 * is_second * distance))
        factors = []
        for table in tables:
            shape = (*x.shape[:3], table.shape[3])
            element = Index.from_coordinates((*outer, pair + is_second * (table.shape[3] - pair_count)), shape)
            factors.append(writer.read_element(table, broadcast_index(element, shape, table.shape)))
        signed_partner = f"({writer.format_dim(is_second)} ? {partner} : -{partner})"
        writer.emit(f"{result} = {value} * {factors[0]} + {signed_partner} * {factors[1]};")
    return result


def _compute_grid_sample(writer: GroupWriter, operation: Operation, index: Index) -> str:
    (x, grid), attributes, (batch, point, channel) = operation.inputs, operation.attributes, index.coordinates
    tap_count, total = TAPS_PER_AXIS[attributes["mode"]], writer.declare_variable("float", "0")
    options = f"{tap_count}, {_SAMPLING_PADDINGS[attributes['padding']]}, {int(attributes['align_corners'])}"
    locations = [writer.read_coordinates(grid, (batch, point, component)) for component in (1, 0)]
    with writer.iterate_range(tap_count**2, unroll=tap_count**2) as flat:
        axes = zip(locations, x.shape[1:3], writer.unravel_index(flat, (tap_count,) * 2).coordinates, strict=True)
        taps = [
            writer.declare_value(
                "Tap", f"locate_tap<{options}>({location}, {writer.format_dim(size)}, {writer.format_dim(offset)})"
            )
            for location, size, offset in axes
        ]
        weight = writer.declare_value("float", f"{taps[0]}.weight * {taps[1]}.weight")
        with writer.open_block(f"if ({weight} != 0)"):
            pixel = (writer.bind_coordinate(f"{tap}.index", size) for tap, size in zip(taps, x.shape[1:3], strict=True))
            writer.emit(f"{total} += {weight} * {writer.read_coordinates(x, (batch, *pixel, channel))};")
    return total


def _get_unroll_count(tap_count: Dim) -> int:
    return tap_count if isinstance(tap_count, int) and 0 < tap_count <= _MAX_UNROLLED_TAPS else 4


def _read_window(
    writer: GroupWriter, operation: Operation, position: tuple[Dim, ...], taps: tuple[Dim, ...], channel: Dim, fill: str
) -> tuple[str, str]:
    """Return the input element, or `fill` in the padding, and the condition that it is not in the padding."""
    x, (index, is_inside) = operation.inputs[0], locate_window_element(writer, operation, position, taps, channel)
    value = writer.declare_variable(get_value_type(x.dtype), fill)
    with writer.open_block(f"if ({is_inside})"):
        writer.emit(f"{value} = {writer.read_element(x, index)};")
    return value, is_inside


def _compute_pool(writer: GroupWriter, operation: Operation, index: Index) -> str:
    dtype, window = operation.inputs[0].dtype, operation.attributes["window"]
    is_max = operation.attributes["function"] == "max"
    identity = format_literal(get_identity("max" if is_max else "sum", dtype), dtype)
    total, count = writer.declare_variable(get_value_type(dtype), identity), writer.declare_variable("i64", "0")
    with writer.iterate_range(dims.product(window), unroll=_get_unroll_count(dims.product(window))) as tap:
        taps, (*position, channel) = writer.unravel_index(tap, window).coordinates, index.coordinates
        value, is_inside = _read_window(writer, operation, tuple(position), taps, channel, identity)
        writer.emit(f"{total} = maximum({total}, {value});" if is_max else f"{total} += {value};")
        writer.emit(f"{count} += {is_inside};")
    return total if is_max else f"{total} / maximum<i64>({count}, 1)"


def _compute_grouped_conv(writer: GroupWriter, operation: Operation, index: Index) -> str:
    filters, (*position, output) = operation.inputs[1], index.coordinates
    depth, filter_count = dims.product(filters.shape[:-1]), filters.shape[-1]
    first_channel = output // (filter_count // operation.attributes["groups"]) * filters.shape[-2]
    total = writer.declare_variable(get_value_type(filters.dtype), "0")
    with writer.iterate_range(depth, unroll=_get_unroll_count(depth)) as step:
        *taps, channel = writer.unravel_index(step, filters.shape[:-1]).coordinates
        value, _ = _read_window(writer, operation, tuple(position), tuple(taps), first_channel + channel, "0")
        weight = writer.read_element(filters, Index((*taps, channel, output), step * filter_count + output))
        product = format_scalar_function("multiply", (value, weight), filters.dtype)
        writer.emit(f"{total} += {product};")
    return total


def _compute_patches(writer: GroupWriter, operation: Operation, index: Index) -> str:
    position_rank = operation.inputs[0].ndim - 1
    position, (*taps, channel) = index.coordinates[:position_rank], index.coordinates[position_rank:]
    return _read_window(writer, operation, position, tuple(taps), channel, "0")[0]


ELEMENT_FUNCTIONS: dict[str, Callable[[GroupWriter, Operation, Index], str]] = {
    **dict.fromkeys(SCALAR_KINDS, _compute_elementwise),
    "broadcast": _compute_broadcast,
    "reshape": _compute_reshape,
    "transpose": _compute_transpose,
    "slice": _compute_slice,
    "iota": lambda writer, _, index: writer.format_dim(index.flat),
    "positions": _compute_positions,
    "take": _compute_take,
    "uniform": _compute_uniform,
    "resample": _compute_resample,
    "rotary": _compute_rotary,
    "grid_sample": _compute_grid_sample,
    "pool": _compute_pool,
    "conv": _compute_grouped_conv,
    "conv_transpose": _compute_grouped_conv,
    "patches": _compute_patches,
}
"""Each returns a C++ expression for the element `index` of the operation's result."""


def _write_vector_loop(writer: GroupWriter, shape: Shape) -> None:
    """Give adjacent elements to one thread, so that they share their index arithmetic and their memory accesses."""
    vector_shape = (*shape[:-1], shape[-1] // VECTOR_WIDTH)
    with writer.iterate_items(dims.product(vector_shape)) as item:
        *outer, vector = writer.unravel_index(item, vector_shape).coordinates
        indexes = [Index((*outer, vector * VECTOR_WIDTH + i), item * VECTOR_WIDTH + i) for i in range(VECTOR_WIDTH)]
        for index, values in [(index, writer.compute_outputs(shape, index)) for index in indexes]:
            writer.store_outputs(index.flat, values)
    writer.assume_aligned_pointers()


def write_elementwise_loop(writer: GroupWriter, shape: Shape) -> None:
    """Give each element of the outputs to one thread."""
    size = dims.product(shape)
    if not dims.is_provably_true(size >= thresholds.min_batched_elementwise_size):
        with writer.iterate_items(size) as flat:
            writer.store_outputs(flat, writer.compute_outputs(shape, writer.unravel_index(flat, shape)))
        return
    # A thread loads several elements before it stores any, since the compiler cannot move a load above a store.
    if shape and shape[-1] % VECTOR_WIDTH == 0:
        _write_vector_loop(writer, shape)
        return
    part_size = dims.ceil_divide(size, 32 * _BATCH_SIZE) * 32
    with writer.iterate_items(part_size) as item:
        flats = [item + part * part_size for part in range(_BATCH_SIZE)]
        clamped = [writer.bind_coordinate(writer.format_dim(dims.minimum(flat, size - 1)), size) for flat in flats]
        values = [writer.compute_outputs(shape, writer.unravel_index(flat, shape)) for flat in clamped]
        for flat, part_values in zip(flats, values, strict=True):
            with writer.open_block(f"if ({writer.format_dim(flat < size)})"):
                writer.store_outputs(flat, part_values)
