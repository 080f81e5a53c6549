"""FunctionWriter: writes one device function, which any number of blocks can run, and collects its arguments.

Addresses and outer symbols are parameters, so equal operations on different tensors share one function.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from nnrt.backend.buffers import Address, Buffer, View
from nnrt.devices.cuda.codegen.prelude import THREAD_COUNT
from nnrt.devices.cuda.codegen.source_writer import SourceWriter, get_index_type, get_storage_type, get_value_type
from nnrt.devices.cuda.sizes import TYPICAL_SIZE, estimate_size
from nnrt.graph import Dim, Shape, dims
from nnrt.target.thresholds import thresholds

VECTOR_WIDTH = 4
_MAX_BLOCK_COUNT = 1 << 16
_SYMBOLIC_BLOCK_COUNT = 256
_ITEMS_PER_THREAD = 4


class Index(NamedTuple):
    """One element of a tensor."""

    coordinates: tuple[Dim, ...]
    flat: Dim
    """Its position in row-major order."""

    @staticmethod
    def from_coordinates(coordinates: tuple[Dim, ...], shape: Shape) -> Index:
        flat: Dim = 0
        for coordinate, size in zip(coordinates, shape, strict=True):
            flat = flat * size + coordinate
        return Index(coordinates, flat)


class DeviceFunction(NamedTuple):
    definition: str
    """The parameter list and the body. They use `is_aligned`, a template parameter."""
    addresses: list[Address]
    symbols: list[dims.Symbol]
    vector_alignments: list[tuple[Address, int]]
    """`is_aligned` is whether each of these addresses is a multiple of its alignment in bytes."""
    block_count: int
    """The most blocks that it can use."""
    checks_indices: bool


class FunctionWriter(SourceWriter):
    def __init__(self, work: Dim) -> None:
        """`work` is the number of elements that the function reads. Small work stays in one block."""
        super().__init__()
        self.is_single_block = dims.is_provably_true(work <= thresholds.max_single_block_work)
        self.typical_size = TYPICAL_SIZE
        """The value of each symbol for which work items are assigned to threads. Any other is only slower."""
        self.local_flat: Dim | None = None
        """The position of the output element whose value is being written, if any."""
        self.nonlocal_buffers: set[Buffer] = set()
        """The buffers that a thread reads at a position other than `local_flat`, so no output can overwrite them."""
        self._pointers: dict[tuple[Address, str], str] = {}
        self._outer_symbols: dict[dims.Symbol, str] = {}
        self._local_symbols: dict[dims.Symbol, str] = {}
        self._vector_alignments: list[tuple[Address, int]] = []
        self._block_count, self.checks_indices = 1, False

    def get_symbol_name(self, symbol: dims.Symbol) -> str:
        return self._local_symbols.get(symbol) or self._outer_symbols.setdefault(symbol, f"s{len(self._outer_symbols)}")

    def estimate_item_count(self, item_count: Dim) -> int:
        return estimate_size(item_count, self.typical_size)

    def get_pointer(self, view: View) -> str:
        key = Address(view.buffer, view.offset), get_storage_type(view.dtype)
        return self._pointers.setdefault(key, f"p{len(self._pointers)}")

    def bind_coordinate(self, expression: str, size: Dim) -> Dim:
        """Return a dimension for `expression`, which must be in `range(size)` wherever the dimension is used."""
        if size == 1:
            return 0
        key = "coordinate", expression, size
        if cached := self.find_cached(key):
            return cached[0]
        symbol = dims.Symbol(high=max(dims.get_bounds(size)[1] - 1, 1))
        self._local_symbols[symbol] = self.declare_value(get_index_type(symbol), expression)
        return self.cache_value(key, (symbol.dim,))[0]

    def unravel_index(self, flat: Dim, shape: Shape) -> Index:
        coordinates, remaining = [], flat
        for axis in reversed(range(len(shape))):
            is_outermost = all(size == 1 for size in shape[:axis])
            coordinate = remaining if is_outermost else dims.modulo(remaining, shape[axis])
            coordinates.append(self.bind_coordinate(self.format_dim(coordinate), shape[axis]))
            remaining = 0 if is_outermost else dims.floor_divide(remaining, shape[axis])
        return Index(tuple(reversed(coordinates)), flat)

    def _format_offset(self, view: View, index: Index) -> str:
        strided_terms = (a * b for a, b in zip(index.coordinates, view.strides, strict=True))
        return self.format_dim(index.flat if view.is_dense else sum(strided_terms))

    def format_element(self, view: View, index: Index) -> str:
        """Return an lvalue."""
        if not (view.is_dense and self.local_flat is not None and index.flat == self.local_flat):
            self.nonlocal_buffers.add(view.buffer)
        return f"{self.get_pointer(view)}[{self._format_offset(view, index)}]"

    def load_element(self, view: View, index: Index) -> str:
        value_type = get_value_type(view.dtype)
        return self.declare_value(value_type, f"({value_type}){self.format_element(view, index)}")

    def store_element(self, view: View, index: Index, value: str) -> None:
        self.emit(f"{self.format_element(view, index)} = ({get_storage_type(view.dtype)}){value};")

    def format_vector_load(self, view: View, index: Index, axis: int, width: int, value_type: str) -> str:
        """Return a Vector of the `width` elements from `index` along `axis`, whose coordinate is a multiple of that."""
        is_vectorizable = width > 1 and all(
            stride == 1 if other_axis == axis % len(view.shape) else size == 1 or stride % width == 0
            for other_axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
        )
        if is_vectorizable:
            self._vector_alignments.append((Address(view.buffer, view.offset), min(width * view.dtype.itemsize, 16)))
        arguments = f"&{self.format_element(view, index)}, {self.format_dim(view.strides[axis])}"
        return f"load_vector<{value_type}, {width}, {'is_aligned' if is_vectorizable else 'false'}>({arguments})"

    def assume_aligned_pointers(self) -> None:
        """Let the compiler merge the accesses to adjacent elements, through each pointer that is used so far."""
        for (address, type_name), name in self._pointers.items():
            if address.offset % 16 == 0:
                self._vector_alignments.append((address, 16))
                self.lines.insert(0, f"  if (is_aligned) {name} = ({type_name}*)__builtin_assume_aligned({name}, 16);")

    def check_index(self, index: str, size: Dim) -> str:
        """Return `index` with `size` added if it is negative. If it is out of range, fail the step and return -1."""
        self.checks_indices = True
        return self.declare_value("int", f"check_index(state, error_index, {index}, {self.format_dim(size)})")

    def use_blocks(self, item_count: Dim, items_per_block: int) -> None:
        """Record that `item_count` work items are distributed over the blocks."""
        if not self.is_single_block:
            max_count = dims.get_bounds(item_count)[1]
            limit = _MAX_BLOCK_COUNT if isinstance(item_count, int) else _SYMBOLIC_BLOCK_COUNT
            self._block_count = max(self._block_count, min(-(-max_count // items_per_block), limit))

    @contextlib.contextmanager
    def iterate_range(self, size: Dim, start: str = "0", step: str = "1", *, unroll: int = 1) -> Iterator[Dim]:
        """Open a loop from `start` to `size`, and yield its counter."""
        name, stop = self.create_name(), self.format_dim(size)
        counter_type = get_index_type(size + THREAD_COUNT * _MAX_BLOCK_COUNT * _ITEMS_PER_THREAD)
        self.emit(f'_Pragma("unroll {unroll}")')
        with self.open_block(f"for ({counter_type} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield self.bind_coordinate(name, size)

    @contextlib.contextmanager
    def iterate_items(self, item_count: Dim) -> Iterator[Dim]:
        """Open a loop that gives each item to one thread."""
        self.use_blocks(item_count, THREAD_COUNT)
        with self.iterate_range(item_count, "block * THREAD_COUNT + threadIdx.x", "block_count * THREAD_COUNT") as item:
            yield item

    def finish(self) -> DeviceFunction:
        parameters = [
            *("State* state", "int error_index", "int block", "int block_count"),
            *(f"{type_name}* {name}" for (_, type_name), name in self._pointers.items()),
            *(f"{get_index_type(symbol)} {name}" for symbol, name in self._outer_symbols.items()),
        ]
        return DeviceFunction(
            "\n".join([f"({', '.join(parameters)}) {{", *self.lines, "}"]),
            [address for address, _ in self._pointers],
            list(self._outer_symbols),
            self._vector_alignments,
            self._block_count,
            self.checks_indices,
        )


def write_copy(source: View, target: View) -> DeviceFunction:
    writer = FunctionWriter(4 * source.size)
    if source.is_dense and target.is_dense:
        writer.use_blocks(source.nbytes, 16 * THREAD_COUNT)
        pointers = f"{writer.get_pointer(target)}, {writer.get_pointer(source)}"
        writer.emit(f"copy_bytes({pointers}, {writer.format_dim(source.nbytes)}, block, block_count);")
        return writer.finish()
    with writer.iterate_items(source.size) as flat:
        index = writer.unravel_index(flat, source.shape)
        writer.emit(f"{writer.format_element(target, index)} = {writer.format_element(source, index)};")
    return writer.finish()
