"""Releases each operation's source weights once they are packed, so that planning holds the weights about once."""

import contextlib
from collections.abc import Hashable, Iterator

from nnrt.executor.memory import (
    MIN_ADOPTED_BYTES,
    MIN_LARGE_CONSTANT_BYTES,
    ConstantWriter,
    get_memory_owner,
    is_mapped,
)
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.io.memory_map import MappedFile
from nnrt.target.c_runtime import release_free_memory

_MAX_RESIDENT_SOURCE_BYTES = 2 << 20
_MIN_PREFAULTED_BYTES = 4 << 20
_MAX_UNTRIMMED_BYTES = 32 << 20


def _is_large_constant(operand: Operand) -> bool:
    return operand.value is not None and operand.value.nbytes >= MIN_LARGE_CONSTANT_BYTES


def _list_weights_to_pack(operation: Operation) -> Iterator[tuple[Hashable, int]]:
    """Yield the address and size of each mapped weight that will probably be packed into a ConstantWriter's block."""
    for x in operation.inputs if operation.kind != "take" else ():  # A table is read in place.
        if x.value is not None and _is_large_constant(x) and x.value.nbytes < MIN_ADOPTED_BYTES and is_mapped(x.value):
            yield x.value.__array_interface__["data"], x.value.nbytes


@contextlib.contextmanager
def prefault_packed_weights(graph: Subgraph, writer: ConstantWriter) -> Iterator[None]:
    """Within the block, the memory for the packed weights of `graph` is faulted in, starting during the passes."""
    sizes = dict(item for operation in graph.walk_operations() for item in _list_weights_to_pack(operation))
    source_bytes = sum(sizes.values())
    with writer.enable_prefaulting(source_bytes):
        writer.prefault_bytes(source_bytes // 2)
        yield


class WeightReleaser:
    """Weights are either views of a mapped file, or arrays that constant folding or a rewrite has computed."""

    def __init__(self, graph: Subgraph, writer: ConstantWriter | None) -> None:
        self._files: set[MappedFile] = set()
        self._pending_sizes: dict[Hashable, int] = {}
        for operation in graph.walk_operations():
            if constants := [x.value for x in operation.inputs if x.value is not None and _is_large_constant(x)]:
                self._files.update(owner for owner in map(get_memory_owner, constants) if isinstance(owner, MappedFile))
                self._pending_sizes.update(_list_weights_to_pack(operation))
        self._untrimmed_bytes = 0
        self._writer = writer
        self._pending_bytes = sum(self._pending_sizes.values())
        self._release_pages()

    def release_weights(self, operation: Operation) -> None:
        """Release the large constants of `operation`, whose kernels have been selected."""
        self._pending_bytes -= sum(self._pending_sizes.pop(key, 0) for key, _ in _list_weights_to_pack(operation))
        # The pending weights will take at least half their size, so using that much early does not raise the peak.
        if self._writer:
            self._writer.prefault_bytes(max(self._pending_bytes // 2, _MIN_PREFAULTED_BYTES))
        for index, x in enumerate(operation.inputs):
            if x.value is None or not _is_large_constant(x):
                continue
            self._read_bytes += x.value.nbytes
            self._untrimmed_bytes += x.value.nbytes
            if not operation.subgraphs:
                operation.inputs[index] = Operand(x.name, x.dtype, x.shape)
        # Releasing interrupts the helper thread, so it is done in batches.
        if self._read_bytes > max(_MAX_RESIDENT_SOURCE_BYTES, self._pending_bytes // 8):
            self._release_pages()
        if self._untrimmed_bytes > _MAX_UNTRIMMED_BYTES:  # The C allocator keeps freed arrays resident.
            self._untrimmed_bytes = 0
            release_free_memory()

    def _release_pages(self) -> None:
        self._read_bytes = 0
        for file in self._files:
            file.release_pages()
