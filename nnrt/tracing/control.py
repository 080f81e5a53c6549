"""Structured control flow with JAX's signatures. Functions may be traced repeatedly, so must have no side effects."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, dims
from nnrt.ir.operations.branches import build_if
from nnrt.ir.operations.creation import TensorLike, promote_operands
from nnrt.ir.operations.loops import build_counted_loop, build_while
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor
from nnrt.tracing.trees import Tree, flatten_like, flatten_tree, unflatten_tree


def cond(pred: TensorLike, true_fun: Callable[..., Tree], false_fun: Callable[..., Tree], *operands: Tree) -> Tree:
    """Return `true_fun(*operands) if pred else false_fun(*operands)`. The results may differ in size, but not rank."""
    results: list[Tree] = []

    def trace_branch(function: Callable[..., Tree]) -> list[Any]:
        results.append(function(*operands))
        return flatten_like(results[0], results[-1], "the results of the branches")

    values = build_if(pred, functools.partial(trace_branch, true_fun), functools.partial(trace_branch, false_fun))
    return unflatten_tree(results[0], values)


def switch(index: TensorLike, branches: Sequence[Callable[..., Tree]], *operands: Tree) -> Tree:
    """Return `branches[index](*operands)`, with `index` clamped to the valid range."""
    if not branches:
        raise ModelError("switch needs at least one branch")
    if len(branches) == 1:
        return branches[0](*operands)
    half, position = len(branches) // 2, to_dim(ops.asarray(index))
    return cond(
        position < half,
        functools.partial(switch, position, branches[:half]),
        functools.partial(switch, position - half, branches[half:]),
        *operands,
    )


def while_loop(cond_fun: Callable[[Tree], TensorLike], body_fun: Callable[[Tree], Tree], init_val: Tree) -> Tree:
    """Apply `body_fun` to the carry while `cond_fun` holds, and return the final carry. Its sizes may change."""
    initial = [ops.asarray(leaf) for leaf in flatten_tree(init_val)]
    finals = build_while(
        lambda carries: cond_fun(unflatten_tree(init_val, carries)),
        lambda carries: _flatten_next_carries(init_val, carries, body_fun(unflatten_tree(init_val, carries))),
        initial,
        key=_make_loop_key(body_fun, initial),
    )
    return unflatten_tree(init_val, finals)


def fori_loop(lower: TensorLike, upper: TensorLike, body_fun: Callable[[Tensor, Tree], Tree], init_val: Tree) -> Tree:
    """Compute `carry = body_fun(i, carry)` for each `i` in `range(lower, upper)`, and return the final carry."""
    first, last = promote_operands(lower, upper)

    @functools.wraps(body_fun)
    def run_iteration(carry: tuple[Tensor, Tree]) -> tuple[Tensor, Tree]:
        return carry[0] + 1, body_fun(*carry)

    return while_loop(lambda carry: carry[0] < last, run_iteration, (first, init_val))[1]


def scan(
    f: Callable[[Tree, Tree], tuple[Tree, Tree]],
    init: Tree,
    xs: Tree = None,
    length: TensorLike = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Tree, Tree]:
    """Compute `carry, y = f(carry, x)` for each `x` along the first axis of `xs`. Return the carry and the stacked `y`.

    `unroll` has no effect: the executor's overhead per iteration is too small for unrolling to be profitable.
    """
    sequences, initial = ([ops.asarray(leaf) for leaf in flatten_tree(tree)] for tree in (xs, init))
    trip_count = _infer_scan_length(sequences, length)
    stacked: Tree = None

    def build_iteration(iteration: Dim, carries: list[Tensor]) -> list[Any]:
        nonlocal stacked
        index = trip_count - 1 - iteration if reverse else iteration
        rows = [ops.zeros(x.shape[1:], x.dtype) if trip_count == 0 else x[index] for x in sequences]
        result = f(unflatten_tree(init, carries), unflatten_tree(xs, rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ModelError(
                "the function passed to scan must return a pair: write `return carry, y`, or `carry, None`"
            )
        stacked = result[1]
        return _flatten_next_carries(init, carries, result[0]) + flatten_tree(stacked)

    finals = build_counted_loop(trip_count, build_iteration, initial, key=_make_loop_key(f, initial))
    stacks = [ops.flip(stack, 0) if reverse else stack for stack in finals[len(initial) :]]
    return unflatten_tree(init, finals), unflatten_tree(stacked, stacks)


def _infer_scan_length(sequences: list[Tensor], length: TensorLike) -> Dim:
    if any(not x.ndim for x in sequences):
        raise ModelError("scan runs along the first axis of `xs`, but one of them is a scalar")
    lengths = [x.shape[0] for x in sequences] + ([] if length is None else [to_dim(length)])
    if not lengths:
        raise ModelError("scan needs `xs` or `length`")
    return dims.maximum(functools.reduce(lambda a, b: unify_sizes(a, b, "the lengths passed to scan"), lengths), 0)


def _flatten_next_carries(template: Tree, carries: list[Tensor], result: Tree) -> list[Any]:
    """Return the leaves of the body's `result`. A constant takes the dtype of its carry if it fits."""
    values = flatten_like(template, result, "the initial carry and the one that the body returns")
    return [
        value if isinstance(value, Operand) else promote_operands(value, Tensor("", carry.dtype, ()))[0]
        for carry, value in zip(carries, values, strict=True)
    ]


def _make_loop_key(function: Callable[..., Any], initial: list[Tensor]) -> tuple[Any, ...]:
    """Return a key that is stable across retraces of one source loop, although each creates new closures."""
    function = getattr(function, "__wrapped__", function)
    sizes = tuple(size if isinstance(size, int) else None for x in initial for size in x.shape)
    return getattr(function, "__code__", type(function)), sizes, tuple(x.dtype for x in initial)
