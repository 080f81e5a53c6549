"""Builds the `while` operation.

Its inputs are the condition for the first iteration, then the carries' initial values. Its subgraph takes the
carries, and returns the condition for the next iteration, then their next values. Its outputs are the final carries.
Conditions and integer scalar carries have symbolic values, so they stay in registers.

The body is traced under optimistic assumptions: shapes are loop-invariant or else change together, and counters are
nondecreasing and do not overflow. An assumption that a trace violates is weakened, and the body is traced again until a
fixed point.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from msgspec import Struct, field

from nnrt.errors import ModelError, UnsupportedError
from nnrt.graph import Dim, Operand, Operation, Variable, dims
from nnrt.ir.builder import (
    Scope,
    create_symbolic_size,
    create_tensor,
    emit,
    get_current_scope,
    make_dims_tensor,
    require,
)
from nnrt.ir.operations.branches import to_boundary_value, to_condition, uses_inner_symbol
from nnrt.ir.operations.creation import TensorLike, asarray, zeros
from nnrt.ir.operations.induction import Induction, compute_last_index, compute_step_bounds
from nnrt.ir.operations.movement import concat, expand_dims, reshape, update_slice
from nnrt.ir.scalars import define_value_symbols, is_scalar_integer, to_dim
from nnrt.ir.tensor import Tensor
from nnrt.ir.variables import assign_variable, read_variable

Condition = Callable[[list[Tensor]], TensorLike]
Body = Callable[[list[Tensor]], Sequence[TensorLike]]
_MAX_PEELED_ITERATIONS = 3


class _Assumptions(Struct):
    """The optimistic assumptions about a loop's carries, keyed by carry index."""

    varying_sizes: set[tuple[int, int]] = field(default_factory=set)
    """(carry, axis) of each size that is not loop-invariant."""
    size_classes: dict[tuple[int, int], int] = field(default_factory=dict)
    """Separates the varying sizes that start equal but then differ. Within a class, such sizes share one symbol."""
    directions: dict[int, int] = field(default_factory=dict)
    """-1 for a nonincreasing scalar and 0 for a nonmonotonic one. The others are nondecreasing."""
    bounds: dict[int, int | None] = field(default_factory=dict)
    """The bound of a scalar in its direction, or None for no bound. The others have the default bound."""
    is_invariant: dict[int, bool] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)


class _RankChangeError(UnsupportedError):
    pass


def build_while(
    condition: Condition,
    body: Body,
    initial: Sequence[TensorLike],
    *,
    key: Hashable,
    trip_count: Dim | None = None,
    defer_errors: bool = False,
) -> list[Tensor]:
    """Emit a loop. Return the final carries, then the stacked values of the further results of `body`.

    `key` identifies the loop in its source, so that a nested loop keeps its assumptions when the outer one is retraced.
    `trip_count` is the exact trip count, if the caller knows it. With `defer_errors`, a body that is invalid for these
    shapes fails only in an execution that enters it.
    """
    carries = [asarray(value) for value in initial]
    for _ in range(_MAX_PEELED_ITERATIONS):
        entry_condition = to_condition(condition(carries))
        try:
            return _LoopBuilder(condition, body, carries, key).build(entry_condition, trip_count)
        except ModelError as error:
            if not defer_errors or dims.is_provably_true(entry_condition):
                raise
            require(dims.negate(entry_condition), str(error))
            return carries
        except _RankChangeError:
            # Peel an iteration that provably executes, after which the ranks may be stable.
            if not dims.is_provably_true(entry_condition) or len(peeled := body(carries)) != len(carries):
                raise
            carries, trip_count = [asarray(value) for value in peeled], None
    raise UnsupportedError("a loop's carries change rank in every iteration")


def build_counted_loop(
    trip_count: Dim,
    body: Callable[[Dim, list[Tensor]], Sequence[TensorLike]],
    initial: Sequence[TensorLike],
    *,
    key: Hashable,
) -> list[Tensor]:
    """Like `build_while`, for `trip_count` iterations. `body` also takes the iteration index."""
    if trip_count == 1:
        results = [asarray(result) for result in body(0, [asarray(value) for value in initial])]
        return results[: len(initial)] + [expand_dims(result, 0) for result in results[len(initial) :]]

    def build_iteration(carries: list[Tensor]) -> list[TensorLike]:
        return [carries[0] + 1, *body(to_dim(carries[0]), carries[1:])]

    return build_while(
        lambda carries: carries[0] < trip_count,
        build_iteration,
        [0, *initial],
        key=key,
        trip_count=dims.maximum(trip_count, 0),
    )[1:]


class _LoopBuilder:
    def __init__(self, condition: Condition, body: Body, initial: list[Tensor], key: Hashable) -> None:
        self._condition, self._body, self._carry_count = condition, body, len(initial)
        self._outer = get_current_scope()
        self._explicit_initial = initial
        self._final_sizes: dict[Dim, Dim] = {}
        signature = (key, self._outer.depth, tuple(x.ndim for x in initial))
        self._assumptions: _Assumptions = self._outer.build.loop_assumptions.setdefault(signature, _Assumptions())

    def build(self, entry_condition: Dim, trip_count: Dim | None) -> list[Tensor]:
        while not self._trace_body():
            pass
        varying_indexes = [
            index for index in range(len(self._initial)) if not self._assumptions.is_invariant.get(index)
        ]
        with self._scope:
            self._scope.graph.outputs = [
                make_dims_tensor(self._continue_condition, bool),
                *(to_boundary_value(self._next[i]) for i in varying_indexes),
            ]
        self._operation = Operation(
            "while", [make_dims_tensor(entry_condition, bool)], [], subgraphs=[self._scope.graph]
        )
        finals = list(self._initial)
        for index in varying_indexes:
            finals[index] = self._add_carry(self._initial[index], self._carries[index])
        stacks = [self._add_stack(value, trip_count) for value in self._stacked]
        self._outer.append(self._operation)
        for variable, value in zip(self._assumptions.variables, finals[self._carry_count :], strict=True):
            assign_variable(variable, value)
        return finals[: self._carry_count] + [get_stack() for get_stack in stacks]

    def _trace_body(self) -> bool:
        """Trace the body once, and return whether the assumptions held."""
        assumptions = self._assumptions
        self._initial = [
            to_boundary_value(x) for x in (*self._explicit_initial, *map(read_variable, assumptions.variables))
        ]
        self._scope = Scope(self._outer)
        self._shared_sizes: dict[Hashable, Dim] = {}
        self._carries = [self._add_carry_input(index, x) for index, x in enumerate(self._initial)]
        self._scope.assigned.update(zip(assumptions.variables, self._carries[self._carry_count :], strict=True))
        self._apply_condition_bounds()
        self._unproved_bounds = self._assume_bounds()
        with self._scope:
            results = [asarray(result) for result in self._body(self._carries[: self._carry_count])]
            if len(results) < self._carry_count:
                raise ModelError(f"the loop has {self._carry_count} carries, but its body returns {len(results)}")
            self._next, self._stacked = results[: self._carry_count], results[self._carry_count :]
            self._check_types()
            self._continue_condition = to_condition(self._condition(list(self._next)))
            self._next += map(read_variable, assumptions.variables)
            if new_variables := [
                variable for variable in self._scope.assigned if variable not in assumptions.variables
            ]:
                assumptions.variables += new_variables
                return False
            if self._split_size_classes():
                return False
            revised_indexes = self._revise_bounds()
            weakened = [
                self._weaken_assumptions(index) for index in range(len(self._carries)) if index not in revised_indexes
            ]
        return not revised_indexes and not any(weakened)

    def _get_direction(self, index: int) -> int:
        return self._assumptions.directions.get(index, int(self._initial[index].dtype != bool))

    def _get_symbol(self, index: int) -> dims.Symbol | None:
        """Return the symbol for the value of carry `index` in the body, if that is an integer scalar that changes."""
        carry = self._carries[index]
        is_changing_scalar = carry is not self._initial[index] and is_scalar_integer(carry)
        return dims.as_symbol(carry.get_scalar()) if is_changing_scalar else None

    def _get_varying_size(self, index: int, axis: int) -> Dim:
        """Return the symbol of a size in the body. Carries that start with one shape, as caches do, may share it."""
        key = (self._initial[index].shape, axis, self._assumptions.size_classes.get((index, axis), 0))
        if key not in self._shared_sizes:
            self._shared_sizes[key] = create_symbolic_size()
        return self._shared_sizes[key]

    def _split_size_classes(self) -> bool:
        """Separate the sizes that share a symbol but whose next values differ, and return whether there were any."""
        classes, next_sizes = self._assumptions.size_classes, dict[Dim, Dim]()
        first_new_class, new_classes = max(classes.values(), default=0) + 1, dict[tuple[Dim, Dim], int]()
        for index, axis in sorted(self._assumptions.varying_sizes):
            if self._carries[index] is not self._initial[index]:
                size, next_size = self._carries[index].shape[axis], self._next[index].shape[axis]
                if next_sizes.setdefault(size, next_size) != next_size:
                    classes[index, axis] = new_classes.setdefault((size, next_size), first_new_class + len(new_classes))
        return bool(new_classes)

    def _add_carry_input(self, index: int, initial: Tensor) -> Tensor:
        if self._assumptions.is_invariant.get(index):
            return initial
        shape = [
            self._get_varying_size(index, axis) if (index, axis) in self._assumptions.varying_sizes else size
            for axis, size in enumerate(initial.shape)
        ]
        carry = self._scope.add_input(initial.dtype, shape)
        if is_scalar_integer(carry):
            (symbol,) = define_value_symbols(carry)
            low, high = dims.get_bounds(to_dim(initial))
            direction = self._get_direction(index)
            if direction > 0:
                symbol.low = max(symbol.low, low)
            elif direction < 0:
                symbol.high, symbol.ceiling = min(symbol.high, high), to_dim(initial)
            _refresh_symbolic_value(carry, symbol)
        return carry

    def _apply_condition_bounds(self) -> None:
        """Bound the counters by the condition, which holds whenever the body starts."""
        with Scope(self._scope) as scratch:
            conjuncts = dims.split_conjunction(to_condition(self._condition(self._carries[: self._carry_count])))
        inner = self._scope.graph.get_defined_operands() | scratch.graph.get_defined_operands()
        for conjunct in map(dims.as_atom, conjuncts):
            if not isinstance(conjunct, dims.Application) or conjunct.function not in ("less", "less_equal"):
                continue
            (smaller, larger), gap = conjunct.arguments, int(conjunct.function == "less")
            if (symbol := dims.as_symbol(smaller)) and symbol.source in inner and not uses_inner_symbol(larger, inner):
                symbol.high = max(symbol.low, min(symbol.high, dims.get_bounds(larger)[1] - gap))
                symbol.ceiling = larger - gap
            elif (
                (symbol := dims.as_symbol(larger)) and symbol.source in inner and not uses_inner_symbol(smaller, inner)
            ):
                symbol.low = min(symbol.high, max(symbol.low, dims.get_bounds(smaller)[0] + gap))
            if symbol and symbol.source in inner and not symbol.is_size:
                _refresh_symbolic_value(symbol.source, symbol)

    def _assume_bounds(self) -> dict[int, int]:
        """Bound each counter in its direction, and return the bounds that the condition does not already imply."""
        unproved_bounds = {}
        for index, initial in enumerate(self._initial):
            if not (symbol := self._get_symbol(index)) or not (direction := self._get_direction(index)):
                continue
            # These are magnitudes in `direction`. The default allows a step of 1 in int32, and more in int64.
            start, current = (dims.get_bounds(dim * direction)[1] for dim in (to_dim(initial), symbol.dim))
            maximum = int(np.iinfo(initial.dtype).max)
            default = maximum - 1 if initial.dtype == np.int32 else (max(start, 0) + maximum) // 2
            bound = self._assumptions.bounds.get(index, default * direction if start < default else None)
            if bound is not None and start <= bound * direction < current:
                symbol.low, symbol.high = sorted((bound, symbol.low if direction > 0 else symbol.high))
                _refresh_symbolic_value(self._carries[index], symbol)
                unproved_bounds[index] = bound
        return unproved_bounds

    def _find_inductions(self, simplify: Callable[[Dim], Dim]) -> dict[dims.Symbol, Induction]:
        inductions = {}
        for index, (initial, next_value) in enumerate(zip(self._initial, self._next, strict=True)):
            if (symbol := self._get_symbol(index)) and is_scalar_integer(next_value):
                step_bounds = compute_step_bounds(to_dim(next_value) - symbol.dim, simplify)
                inductions[symbol] = Induction(to_dim(initial), step_bounds)
        return inductions

    def _compute_bounds(self, simplify: Callable[[Dim], Dim]) -> dict[int, int]:
        """Return the bound of each counter in its direction, if `simplify` preserves values."""
        inductions, inner = self._find_inductions(simplify), self._scope.graph.get_defined_operands()
        last_index = compute_last_index(
            self._continue_condition, inductions, lambda dim: not uses_inner_symbol(dim, inner), simplify
        )
        return {
            index: inductions[symbol].compute_bound(self._get_direction(index), last_index)
            for index in self._unproved_bounds
            if (symbol := self._get_symbol(index)) in inductions
        }

    def _revise_bounds(self) -> set[int]:
        """Replace each assumed bound that the trace does not prove, and return the indexes of those carries.

        The default bound is replaced by one that would hold without wrapping, and that one by no bound.
        """
        if not self._unproved_bounds:
            return set()
        proved, proposed = self._compute_bounds(lambda dim: dim), self._compute_bounds(_remove_wrapping)
        revised_indexes = set()
        for index in proved:
            bound, direction = self._unproved_bounds[index], self._get_direction(index)
            if (proved[index] - bound) * direction <= 0:
                continue
            is_first_revision, next_value = index not in self._assumptions.bounds, to_dim(self._next[index])
            if is_first_revision and self._is_length_counter(index):
                require(next_value <= bound, "a loop counter that determines a size overflows at {}", next_value)
                continue
            self._assumptions.bounds[index] = proposed[index] if is_first_revision else None
            if not dims.fits_bits(proposed[index], 8 * self._initial[index].dtype.itemsize):
                self._weaken_assumptions(index)  # No bound helps, so test the direction now and save a trace.
            revised_indexes.add(index)
        return revised_indexes

    def _is_length_counter(self, index: int) -> bool:
        """Whether carry `index` determines a tensor's size, starts far below MAX_SIZE, and has a step of 0 or 1.

        Its bound is checked at run time: if it could wrap to a negative index, each write would copy a whole list.
        """
        symbol = self._get_symbol(index)
        assert symbol
        initial, step_bounds = self._find_inductions(lambda dim: dim)[symbol]
        shapes = [x.shape for operation in self._scope.graph.walk_operations() for x in operation.outputs]
        is_increasing = self._get_direction(index) > 0 and step_bounds in ((0, 1), (1, 1))
        return (
            is_increasing
            and dims.is_provably_true(initial <= dims.MAX_SIZE // 2)
            and symbol in dims.find_symbols(shapes)
        )

    def _check_types(self) -> None:
        for index, (before, after) in enumerate(zip(self._carries, self._next, strict=False)):
            if before.dtype != after.dtype:
                raise ModelError(
                    f"carry {index} enters the loop as {before.dtype} but its body returns {after.dtype}: "
                    f"start it as {after.dtype}, or convert the result with .astype('{before.dtype}')"
                )
            if before.ndim != after.ndim:
                raise _RankChangeError(
                    f"carry {index} enters the loop with shape {before.shape} but its body returns {after.shape}: "
                    "its sizes may change but not its rank, so reshape one of them"
                )

    def _weaken_assumptions(self, index: int) -> bool:
        """Update the assumptions about carry `index` to match the trace, and return whether to retrace."""
        assumptions, before, after = self._assumptions, self._carries[index], self._next[index]
        is_same = after is before or (after.is_tracked and before.is_tracked and after.get_dims() == before.get_dims())
        if (
            assumptions.is_invariant.get(index, not is_same) != is_same
            and assumptions.is_invariant.get(index) is not False
        ):
            assumptions.is_invariant[index] = is_same
            if is_same or before is self._initial[index]:
                return True
        if is_same:
            return False
        changed_sizes = {
            (index, axis) for axis, (m, n) in enumerate(zip(before.shape, after.shape, strict=True)) if m != n
        }
        if changed_sizes - assumptions.varying_sizes:
            assumptions.varying_sizes |= changed_sizes
            return True
        direction = self._get_direction(index)
        if not is_scalar_integer(before) or not direction:
            return False
        step = to_dim(after) - to_dim(before)
        if dims.is_provably_true(step * direction >= 0):
            return False
        is_decreasing = dims.is_provably_true(step <= 0) or compute_step_bounds(step, _remove_wrapping)[1] <= 0
        assumptions.directions[index] = -1 if direction > 0 and is_decreasing else 0
        assumptions.bounds.pop(index, None)
        return True

    def _add_carry(self, initial: Operand, carry: Operand) -> Tensor:
        for size in carry.shape:
            if uses_inner_symbol(size, {carry}):
                self._final_sizes[size] = create_symbolic_size()
        final = create_tensor(carry.dtype, tuple(self._final_sizes.get(size, size) for size in carry.shape))
        if is_scalar_integer(final):
            define_value_symbols(final)
        self._operation.inputs.append(initial)
        self._operation.outputs.append(final)
        return final

    def _add_scalar(self, update: Callable[[Dim], Dim]) -> tuple[Dim, Dim]:
        """Add a nonnegative carry that starts at 0, and return its value in the body and after the loop."""
        carry = self._scope.add_input("int64", ())
        (symbol,) = define_value_symbols(carry)
        symbol.low, symbol.high = 0, dims.MAX_SIZE
        _refresh_symbolic_value(carry, symbol)
        with self._scope:
            self._scope.graph.outputs.append(make_dims_tensor(update(symbol.dim)))
        return symbol.dim, to_dim(self._add_carry(asarray(0), carry))

    def _add_stack(self, value: Tensor, trip_count: Dim | None) -> Callable[[], Tensor]:
        """Add the carries that stack `value`. Return a function to call for the result after the loop is appended."""
        iteration, count = self._add_scalar(lambda iteration: iteration + 1)
        is_ragged = uses_inner_symbol(value.shape, self._scope.graph.get_defined_operands())
        sizes = [self._add_scalar(lambda _, size=size: size) for size in value.shape] if is_ragged else []  # type: ignore[misc]
        row_shape = () if is_ragged else value.shape
        if trip_count is None or is_ragged or trip_count == 1:
            initial, stack = (
                zeros((0, *row_shape), value.dtype),
                self._scope.add_input(value.dtype, (create_symbolic_size(), *row_shape)),
            )
        else:
            initial = emit("empty", shape=(trip_count, *row_shape), dtype=value.dtype)
            stack = self._scope.add_input(value.dtype, initial.shape)
        with self._scope:
            for (before, _), size in zip(sizes, value.shape, strict=False):
                is_size_consistent = dims.any_of(dims.equal(iteration, 0), dims.equal(before, size))
                require(is_size_consistent, "a loop stacks values of sizes {} and {}", before, size)
            rows = reshape(value, (value.size,)) if is_ragged else expand_dims(value, 0)
            if stack.shape != initial.shape:
                self._scope.graph.outputs.append(concat([stack, rows]))
            else:
                self._scope.graph.outputs.append(
                    stack if trip_count == 0 else update_slice(stack, rows, (iteration, *[0] * value.ndim))
                )
        final = self._add_carry(initial, stack)
        return lambda: emit("reshape", final, shape=(count, *(after for _, after in sizes))) if is_ragged else final


def _remove_wrapping(dim: Dim) -> Dim:
    """Return `dim` without wrapping. This is unsound, and serves only to choose the next assumption."""
    return dims.unwrap(dims.unwrap(dim, 32), 64)


def _refresh_symbolic_value(carry: Operand | None, symbol: dims.Symbol) -> None:
    """Rebuild the symbolic value of `carry`, which caches the bounds of `symbol`."""
    if carry is not None and carry.is_tracked and carry.size == 1:
        carry.tracked_values = (symbol.dim,)
