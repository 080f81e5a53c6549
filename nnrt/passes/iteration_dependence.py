"""Dependence analysis for `iteration_batching`: which operations of a loop can be vectorized over iterations.

The analysis does not modify the loop.
"""

import math
from typing import NamedTuple

from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import FromDimsAttributes
from nnrt.ir.operations.branches import uses_inner_symbol
from nnrt.passes.hoisting import has_data_dependent_indexes
from nnrt.passes.induction_variables import find_induction_variables
from nnrt.passes.use_def import UseDefMap
from nnrt.passes.vectorization import can_vectorize
from nnrt.target.thresholds import thresholds

_MATMUL_KINDS = ("matmul", "conv", "conv_transpose")
VIEW_KINDS = ("reshape", "transpose", "slice", "broadcast", "from_dims")
_MAX_BLOCK_SIZE, _MIN_BLOCK_SIZE = 128, 6
_ASSUMED_DIM_SIZE = 4  # Replaces a symbolic size when the block size is chosen.


class SlidingWindow(NamedTuple):
    """A window that moves along `axis` by `stride` in each iteration."""

    axis: int
    start: Dim
    stride: int


class IterationDependence:
    def __init__(self, loop: Operation) -> None:
        self.loop, (self.body,) = loop, loop.subgraphs
        self.inner = self.body.get_defined_operands()
        self.next_values = dict(zip(self.body.inputs, self.body.outputs[1:], strict=True))
        self._counters = find_induction_variables(loop)
        self.limits, self.is_counted = self._find_trip_count_bounds()
        self.head: list[Operation | Operand] = []
        """The operations and carries that depend only on induction variables."""
        self.scan_writes: dict[Operand, Operation] = {}
        """The carries that are scan outputs, each with the `update_slice` that writes it."""
        self.tail: list[Operation] = []
        """The operations whose results only reach scan outputs."""
        if self._counters:
            self._find_head()
            self._trim_head()
            self._find_tail()

    def get_stride(self, dim: Dim) -> int | None:
        """Return the increment of `dim` per iteration, or None if it is not constant."""
        if any(symbol.source in self.inner and symbol not in self._counters for symbol in dims.find_symbols(dim)):
            return None
        increment = (
            dims.substitute(dim, {symbol: symbol.dim + counter.step for symbol, counter in self._counters.items()})
            - dim
        )
        return increment if isinstance(increment, int) else None

    def _find_trip_count_bounds(self) -> tuple[list[Dim], bool]:
        """Return bounds on the remaining trip count, including this iteration, and whether they alone end the loop."""
        condition = self.body.outputs[0]
        limits, parts = (
            [],
            dims.split_conjunction(condition.get_scalar()) if condition.is_tracked else [0],
        )
        for atom in map(dims.as_atom, parts):
            if isinstance(atom, dims.Application) and atom.function in ("less", "less_equal"):
                smaller, larger = atom.arguments
                if self.get_stride(larger - smaller) == -1:
                    # A bound near the limit of int64 stands for "no bound", and must not overflow.
                    larger = dims.minimum(larger, 1 << 62)
                    limits.append(larger - smaller + 1 + (atom.function == "less_equal"))
        return limits, len(limits) == len(parts)

    def match_sliding_window(self, operation: Operation) -> SlidingWindow | None:
        """Return the window that a `slice` or `update_slice` moves, if it has size 1 or tiles the axis."""
        starts = operation.attributes.get("starts", ())
        moving_axes = [axis for axis, start in enumerate(starts) if uses_inner_symbol(start, self.inner)]
        window = operation.outputs[0] if operation.kind == "slice" else operation.inputs[-1]
        if len(moving_axes) != 1 or uses_inner_symbol((window.shape, operation.attributes.get("steps")), self.inner):
            return None
        (axis,) = moving_axes
        stride, size = self.get_stride(starts[axis]), window.shape[axis]
        has_unit_step = operation.attributes.get("steps", (1,) * len(starts))[axis] == 1
        return (
            SlidingWindow(axis, starts[axis], stride)
            if stride and (size == 1 or (has_unit_step and size == stride))
            else None
        )

    def is_seed(self, operation: Operation) -> bool:
        """Whether `operation` starts the head: it reads an induction variable or a sliding window of an invariant."""
        if operation.kind == "from_dims":
            (result,), values = operation.outputs, operation.get_attributes(FromDimsAttributes)["values"]
            return len(values) == 1 and result.dtype != bool and bool(self.get_stride(values[0]))
        return (
            operation.kind == "slice"
            and operation.inputs[0] not in self.inner
            and bool(self.match_sliding_window(operation))
        )

    def _is_uniform(self, operation: Operation) -> bool:
        """Whether the shapes and attributes of `operation` are loop-invariant."""
        shapes = [x.shape for x in (*operation.inputs, *operation.outputs)]
        return not operation.subgraphs and not uses_inner_symbol(
            (shapes, list(operation.attributes.values())), self.inner
        )

    def _find_head(self) -> None:
        """Fill `head` in topological order. A carry that only delays a batched value by one iteration is included."""
        batched = {carry for carry in self.next_values if carry.is_tracked and self.get_stride(carry.get_scalar())}
        self.head += [carry for carry in self.next_values if carry in batched]
        visited: set[Operation] = set()
        while True:
            for operation in self.body.operations:
                is_batched = [x in batched for x in operation.inputs]
                can_batch = (
                    operation not in visited
                    and any(is_batched)
                    and all(
                        is_input_batched or x not in self.inner
                        for x, is_input_batched in zip(operation.inputs, is_batched, strict=True)
                    )
                    and self._is_uniform(operation)
                    and can_vectorize(operation, is_batched)
                    and (self.is_counted or not has_data_dependent_indexes(operation))  # It would be speculative.
                )
                if can_batch or (operation not in visited and self.is_seed(operation)):
                    visited.add(operation)
                    self.head.append(operation)
                    batched.update(operation.outputs)
            delayed = [
                carry
                for carry, next_value in self.next_values.items()
                if next_value in batched
                and carry not in batched
                and carry.shape == next_value.shape
                and not carry.is_tracked
            ]
            if not delayed:
                return
            self.head += delayed
            batched.update(delayed)

    def _trim_head(self) -> None:
        """Remove from `head` the operations that only expand a value. In the loop they fuse, and use no memory."""
        required: set[Operand] = set()
        retained: list[Operation | Operand] = []
        for item in reversed(self.head):
            if isinstance(item, Operand):
                if item in required:
                    retained.append(item)
                    required.update([self.next_values[item]] * (not item.is_tracked))
            elif (
                item.kind in _MATMUL_KINDS
                or required.intersection(item.outputs)
                or _is_cheap_to_materialize(item, self.inner)
            ):
                retained.append(item)
                required.update(item.inputs)
        self.head = retained[::-1]

    def _find_tail(self) -> None:
        get_users = UseDefMap(self.body.operations, self.body.outputs).get_users
        scan_writes = {
            carry: write
            for carry, next_value in self.next_values.items()
            if (write := next_value.producer) and write.kind == "update_slice" and write.inputs[0] is carry
            if get_users(carry) == [write] and get_users(next_value) == [None] and write.inputs[1] in self.inner
            if (window := self.match_sliding_window(write)) and abs(window.stride) == write.inputs[1].shape[window.axis]
        }
        tail, head = set(scan_writes.values()), set(self.head)
        for operation in reversed(self.body.operations):
            is_collected = operation.outputs and all(set(get_users(x)) <= tail for x in operation.outputs)
            is_batched = [x in self.inner for x in operation.inputs]
            if (
                is_collected
                and operation not in head
                and any(is_batched)
                and self._is_uniform(operation)
                and can_vectorize(operation, is_batched)
            ):
                tail.add(operation)
        if any(operation.kind in _MATMUL_KINDS for operation in tail):
            self.scan_writes = scan_writes
            self.tail = [
                operation
                for operation in self.body.operations
                if operation in tail and operation not in set(scan_writes.values())
            ]

    def choose_block_size(self) -> int | None:
        """Return the number of iterations per block, or None if batching is unprofitable."""
        work = [
            operation
            for operation in (*self.head, *self.tail)
            if isinstance(operation, Operation) and operation.kind not in VIEW_KINDS
        ]
        block_size = min(
            _MAX_BLOCK_SIZE,
            thresholds.iteration_block_bytes
            // max((_estimate_bytes(operation.outputs[0]) for operation in work), default=1),
        )
        if any(operation.kind in _MATMUL_KINDS for operation in work):
            weight_bytes = max(
                _estimate_bytes(x) for operation in work for x in operation.inputs if operation.kind in _MATMUL_KINDS
            )
            block_size = max(
                block_size, 32 * (weight_bytes > 8 * max(_estimate_bytes(operation.outputs[0]) for operation in work))
            )
        elif len(work) < 3:
            return None
        max_trip_count = self._get_max_trip_count()
        if block_size < _MIN_BLOCK_SIZE or max_trip_count < _MIN_BLOCK_SIZE:
            return None
        return block_size if max_trip_count <= block_size else block_size - block_size % _MIN_BLOCK_SIZE

    def _get_max_trip_count(self) -> int:
        """Return an upper bound on the trip count of the whole loop."""
        limits = dims.substitute(
            tuple(self.limits), {symbol: counter.first for symbol, counter in self._counters.items()}
        )
        return min((limit for limit in limits if isinstance(limit, int)), default=dims.MAX_SIZE)


def _estimate_bytes(x: Operand) -> int:
    return max(
        1, x.dtype.itemsize * math.prod(size if isinstance(size, int) else _ASSUMED_DIM_SIZE for size in x.shape)
    )


def _is_cheap_to_materialize(operation: Operation, inner: set[Operand]) -> bool:
    varying = [_estimate_bytes(x) for x in operation.inputs if x in inner]
    return operation.kind not in VIEW_KINDS and _estimate_bytes(operation.outputs[0]) <= max(256, sum(varying))
