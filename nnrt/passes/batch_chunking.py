"""Tiles a large batch into chunks, so that the activations between layers stay in the cache.

The batch is the first axis of a tensor, which may hold several rows per item. A region of operations that treat the
items independently becomes a loop. The chunk size does not depend on the thread count, so neither do the results.
"""

from typing import Any

from msgspec import Struct, field

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, Shape, Subgraph, dims
from nnrt.ir.attributes import AxisAttributes, PadAttributes, SliceAttributes, TransposeAttributes, WhileAttributes
from nnrt.ir.builder import Scope, emit, get_current_scope, use_node_name
from nnrt.ir.operations.movement import update_slice
from nnrt.ir.registry import DEFINITIONS
from nnrt.ir.tensor import Tensor
from nnrt.passes.dead_code import is_pure, remove_dead_code
from nnrt.passes.rewriting import match_producer
from nnrt.target.thresholds import thresholds

_MAX_RECOMPUTE_RATIO = 1.03  # The last chunk ends with a static batch, so it may recompute some items.
_LAYER_KINDS = ("conv", "conv_transpose", "matmul")
_AXIS_KINDS = ("reduce", "arg_reduce", "cumulate", "softmax", "normalize", "resample")
# These kinds fuse into their users, so they are rematerialized on each side of the loop boundary that reads them.
_REMATERIALIZED_KINDS = ("dequantize", "transpose", "reshape", "pad", "broadcast")
_MAX_REMATERIALIZATION_DEPTH = 8
_TYPICAL_BATCH_SIZE = 64  # The assumed value of a symbolic batch size.


class _Batch:
    """The batch axis, whose `size` is a constant or one symbol. Layers share the results for a size or a type."""

    def __init__(self, size: Dim) -> None:
        self.size, self.symbols = size, dims.find_symbols(size)
        self.typical_size = dims.estimate_value(size, _TYPICAL_BATCH_SIZE)
        self._item_row_counts: dict[Shape, int] = {}
        self._element_counts: dict[Shape, int] = {}
        self._batched_inputs: dict[Operation, list[bool]] = {}

    def get_batched_inputs(self, operation: Operation) -> list[bool]:
        if operation not in self._batched_inputs:
            self._batched_inputs[operation] = _find_batched_inputs(operation, self)
        return self._batched_inputs[operation]

    def count_item_rows(self, x: Operand) -> int:
        """Return the number of rows of `x` for each item, or 0 if its first axis is not a multiple of the batch."""
        if x.shape not in self._item_row_counts:
            count = dims.estimate_value(x.shape[0], _TYPICAL_BATCH_SIZE) // self.typical_size if x.ndim else 0
            self._item_row_counts[x.shape] = count if count and x.shape[0] == count * self.size else 0
        return self._item_row_counts[x.shape]

    def estimate_bytes(self, x: Operand) -> int:
        """Return the size of `x` for a typical batch, or its minimum if it depends on another symbol."""
        if x.shape not in self._element_counts:
            is_typical = dims.find_symbols(x.shape) <= self.symbols
            count = dims.estimate_value(x.size, _TYPICAL_BATCH_SIZE) if is_typical else dims.get_bounds(x.size)[0]
            self._element_counts[x.shape] = count
        return self._element_counts[x.shape] * x.dtype.itemsize


def _find_batched_inputs(operation: Operation, batch: _Batch) -> list[bool]:
    """Return which inputs are sliced with the result. None are, unless the batch items are independent."""
    kind, attributes, inputs = operation.kind, operation.attributes, operation.inputs
    if (
        kind not in DEFINITIONS
        or len(operation.outputs) != 1
        or not inputs
        or operation.checks
        or operation.get_symbols() - batch.symbols
    ):
        return []
    (result,), x = operation.outputs, inputs[0]
    if not batch.count_item_rows(result) or not dims.is_static(result.shape[1:]) or 0 in result.shape:
        return []
    if result.is_tracked:
        return []
    if kind == "matmul" and result.ndim == 2:
        return [True, False]
    if (
        DEFINITIONS[kind].is_elementwise
        or kind in ("matmul", "broadcast", "rotary", "ranged_attention")
        or (kind == "concat" and operation.get_attributes(AxisAttributes)["axis"])
    ):
        return [operand.ndim == result.ndim and operand.shape[0] == result.shape[0] for operand in inputs]
    if kind == "take" and operation.get_attributes(AxisAttributes)["axis"] == 0:
        return [False, True]
    if kind == "reshape":
        is_independent = batch.count_item_rows(x) > 0
    elif kind == "transpose":
        is_independent = operation.get_attributes(TransposeAttributes)["axes"][0] == 0
    elif kind == "slice":
        window = operation.get_attributes(SliceAttributes)
        is_independent = (window["sizes"][0], window["steps"][0]) == (x.shape[0], 1)
    elif kind == "pad":
        is_independent = operation.get_attributes(PadAttributes)["pads"][0] == (0, 0)
    elif kind in (*_AXIS_KINDS, "take"):
        is_independent = 0 not in attributes.get("axes", [attributes.get("axis")])
    else:
        is_independent = kind in (*_LAYER_KINDS, "pool")
    return [is_independent] + [False] * (len(inputs) - 1)


def _choose_chunk_size(batch: _Batch, max_result_bytes: int) -> int:
    batch_size = batch.typical_size
    max_size = min(max(thresholds.batch_chunk_bytes * batch_size // max(max_result_bytes, 1), 1), batch_size)
    return next(
        size for size in range(max_size, 0, -1) if -(-batch_size // size) * size <= _MAX_RECOMPUTE_RATIO * batch_size
    )


def _has_large_weights(layer: Operation, batch: _Batch, max_result_bytes: int) -> bool:
    """Whether rereading the weights of `layer` for each chunk would cost more than chunking saves."""
    weight_bytes = batch.estimate_bytes(layer.inputs[1]) * (not batch.get_batched_inputs(layer)[1])
    activation_bytes = (
        (batch.estimate_bytes(layer.inputs[0]) + batch.estimate_bytes(layer.outputs[0]))
        * _choose_chunk_size(batch, max_result_bytes)
        // batch.typical_size
    )
    return weight_bytes > max(activation_bytes, thresholds.light_weight_bytes)


class _ChunkRegion(Struct):
    batch: _Batch
    members: dict[Operand, Operation] = field(default_factory=dict)
    """The operations, keyed by result."""
    max_result_bytes: int = 0

    def try_add_member(self, operation: Operation, batched_inputs: list[bool]) -> bool:
        """Add `operation` if it can join the region, and return whether it did."""
        if not batched_inputs or any(
            x in self.members and not is_batched for x, is_batched in zip(operation.inputs, batched_inputs, strict=True)
        ):
            return False
        (result,) = operation.outputs
        max_result_bytes = max(
            self.max_result_bytes, self.batch.estimate_bytes(result) * (operation.kind != "broadcast")
        )
        if operation.kind in _LAYER_KINDS and _has_large_weights(operation, self.batch, max_result_bytes):
            return False
        self.members[result], self.max_result_bytes = operation, max_result_bytes
        return True

    def find_loop_results(self, live_out: list[Operand]) -> list[Operand]:
        """Return the results that the loop must produce, if `live_out` are read after it."""
        required = set(live_out)
        for result, operation in reversed(self.members.items()):
            if result in required and operation.kind in _REMATERIALIZED_KINDS:
                required.remove(result)
                required.update(operation.inputs)
        return [result for result in self.members if result in required]

    def is_profitable(self, results: list[Operand]) -> bool:
        """Whether the saved memory traffic outweighs one more copy of `results`."""
        layers = [operation for operation in self.members.values() if operation.kind in _LAYER_KINDS]
        if len(layers) < 2 or 3 * _choose_chunk_size(self.batch, self.max_result_bytes) > self.batch.typical_size:
            return False
        activation_bytes = sum(self.batch.estimate_bytes(layer.outputs[0]) for layer in layers)
        if activation_bytes <= 3 * sum(map(self.batch.estimate_bytes, results)):
            return False
        return not any(_has_large_weights(layer, self.batch, self.max_result_bytes) for layer in layers)


def chunk_batches(main: Subgraph) -> None:
    """Rewrite consecutive layers over a large batch as a loop over cache-sized chunks of the batch."""
    batch = _Batch(next((x.shape[0] for x in main.inputs if x.ndim > 1), 0))
    if not (isinstance(batch.size, int) or dims.as_symbol(batch.size)) or batch.typical_size < 3:
        return
    if all(
        batch.estimate_bytes(x) <= thresholds.batch_chunk_bytes
        for operation in main.operations
        for x in operation.outputs
    ):
        return
    if any(operation.kind == "fit_quantization" for operation in main.operations):
        return  # A loop boundary would prevent its fusion with the layers that it quantizes.
    operations, main.operations = main.operations, []
    last_reads = {x: index for index, operation in enumerate(operations) for x in operation.get_used_operands()}
    last_reads |= dict.fromkeys(main.outputs, len(operations))
    varying, region = set(main.inputs), _ChunkRegion(batch)
    with Scope(None, main):
        for index, operation in enumerate(operations):
            batched_inputs, reads = batch.get_batched_inputs(operation), operation.get_used_operands()
            if not any(
                is_batched and x in varying for x, is_batched in zip(operation.inputs, batched_inputs, strict=False)
            ):
                batched_inputs = []
            if not varying.isdisjoint(reads):
                varying.update(operation.outputs)
            if region.try_add_member(operation, batched_inputs):
                continue
            if not is_pure(operation) or any(x in region.members for x in reads):
                _emit_region(region, [x for x in region.members if last_reads.get(x, -1) >= index])
                region = _ChunkRegion(batch)
            if not region.try_add_member(operation, batched_inputs):
                main.operations.append(operation)  # It precedes the region, which it does not depend on.
        _emit_region(region, main.outputs)
    remove_dead_code(main)


def _emit_region(region: _ChunkRegion, live_out: list[Operand]) -> None:
    """Append `region` to the graph. If a loop is profitable, it produces the results, and most members become dead."""
    graph, results = get_current_scope().graph, region.find_loop_results(live_out)
    if not results or not region.is_profitable(results):
        graph.operations += region.members.values()
        return
    from nnrt.ir.operations.loops import build_counted_loop  # Many models have no loop.

    chunk_size = _choose_chunk_size(region.batch, region.max_result_bytes)

    def build_body(iteration: Dim, outputs: list[Any]) -> list[Any]:
        start, batch_size = iteration * chunk_size, region.batch.size
        if isinstance(batch_size, int):
            cloner = _ChunkCloner(region.batch, chunk_size, dims.minimum(start, batch_size - chunk_size))
        else:  # The last chunk is shorter. Chunks of one item have static shapes.
            cloner = _ChunkCloner(region.batch, dims.clamp(batch_size - start, 1, chunk_size), start)
        for operation in region.members.values():
            cloner.clone_operation(operation)
        return [cloner.store_chunk(x, output) for x, output in zip(results, outputs, strict=True)]

    with use_node_name("batch chunk loop"):
        empty = [emit("empty", shape=x.shape, dtype=x.dtype) for x in results]
        build_counted_loop(dims.ceil_divide(region.batch.size, chunk_size), build_body, empty, key=results[0])
    loop = graph.operations[-1]
    loop.get_attributes(WhileAttributes)["is_user_loop"] = False
    loop.outputs[-len(results) :] = results
    for result in results:
        result.producer = loop
    graph.operations += (operation for result, operation in region.members.items() if result.producer is not loop)


class _ChunkCloner:
    """Clones operations for the `chunk_size` batch items that begin at `start`."""

    def __init__(self, batch: _Batch, chunk_size: Dim, start: Dim) -> None:
        self._batch, self._chunk_size, self._start = batch, chunk_size, start
        self._chunks: dict[Operand, Operand] = {}

    def clone_operation(self, operation: Operation, max_depth: int = _MAX_REMATERIALIZATION_DEPTH) -> None:
        (result,), batched_inputs = operation.outputs, self._batch.get_batched_inputs(operation)
        pairs = zip(operation.inputs, batched_inputs, strict=True)
        inputs = [self._get_chunk(x, max_depth) if is_batched else x for x, is_batched in pairs]
        shape = (self._batch.count_item_rows(result) * self._chunk_size, *result.shape[1:])
        if operation.kind in _LAYER_KINDS or DEFINITIONS[operation.kind].is_elementwise:  # Nothing would simplify.
            self._chunks[result] = chunk = Tensor("", result.dtype, shape)
            get_current_scope().append(
                Operation(operation.kind, inputs, [chunk], operation.attributes, name=operation.name)
            )
            return
        attributes = operation.attributes | {name: shape for name in ("shape", "sizes") if name in operation.attributes}
        with use_node_name(operation.name):
            self._chunks[result] = emit(operation.kind, *inputs, **attributes)

    def store_chunk(self, x: Operand, output: Operand) -> Operand:
        return update_slice(
            output, self._chunks[x], (self._batch.count_item_rows(x) * self._start, *[0] * (x.ndim - 1))
        )

    def _get_chunk(self, x: Operand, max_depth: int) -> Operand:
        if x not in self._chunks:
            if (
                max_depth
                and (producer := match_producer(x, *_REMATERIALIZED_KINDS))
                and any(self._batch.get_batched_inputs(producer))
            ):
                self.clone_operation(producer, max_depth - 1)
            else:
                rows = self._batch.count_item_rows(x)
                self._chunks[x] = ops.slice_axis(x, 0, rows * self._start, rows * self._chunk_size)
        return self._chunks[x]
