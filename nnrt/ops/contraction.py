"""Lowers Einstein summation to transposes and batched matrix products."""

import collections
import re
from collections.abc import Sequence

from nnrt.errors import ModelError
from nnrt.graph import dims
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike, promote_operands
from nnrt.ir.operations.linear import matmul
from nnrt.ir.operations.movement import broadcast_to, permute_dims, reshape, slice_axis
from nnrt.ir.shapes import broadcast_shapes, unify_sizes
from nnrt.ir.tensor import Tensor

Labels = list[str]
"""A name for each axis: a letter, or for an axis of the ellipsis, its distance from the ellipsis's end."""
_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """Evaluate the Einstein summation `equation` as NumPy does, contracting `operands` from left to right."""
    tensors = promote_operands(*operands)
    terms, result = _parse_equation("".join(equation.split()), [x.ndim for x in tensors])
    x, labels = _take_diagonals(tensors[0], terms[0])
    for index in range(1, len(tensors)):
        live_labels = set(result).union(*terms[index + 1 :])
        x, labels = _contract_pair(x, labels, *_take_diagonals(tensors[index], terms[index]), live_labels)
    x, labels = _sum_dead_axes(x, labels, set(result))
    return _permute_to_labels(x, labels, result)


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    if not re.fullmatch(f"{_TERM}(?:,{_TERM})*(?:->{_TERM})?", equation) or equation.count(",") + 1 != len(ranks):
        raise ModelError(f"{equation!r} is not an equation for {len(ranks)} operands")
    left, arrow, right = equation.partition("->")
    input_terms = left.split(",")
    ellipsis_ranks = [rank - len(term.replace("...", "")) for term, rank in zip(input_terms, ranks, strict=True)]
    if any(
        ellipsis_rank < 0 or (ellipsis_rank and "..." not in term)
        for term, ellipsis_rank in zip(input_terms, ellipsis_ranks, strict=True)
    ):
        raise ModelError(f"{equation!r} does not fit the ranks {list(ranks)}")
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    terms, result = (
        list(map(_expand_labels, input_terms, ellipsis_ranks, strict=True)),
        _expand_labels(right, max(ellipsis_ranks)),
    )
    if len(set(result)) != len(result) or not set(result) <= set().union(*terms):
        raise ModelError(f"the result of {equation!r} must name axes of the operands, each once")
    return terms, result


def _expand_labels(term: str, ellipsis_rank: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, range(ellipsis_rank if ellipsis else 0, 0, -1)), *after]


def _permute_to_labels(x: Tensor, labels: Labels, target_labels: Labels) -> Tensor:
    return permute_dims(x, [labels.index(label) for label in target_labels])


def _take_diagonals(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """Take the diagonal of each set of axes that share a label."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            other_axes = [axis for axis in range(x.ndim) if axis not in pair]
            size = unify_sizes(x.shape[pair[0]], x.shape[pair[1]], f"the sizes of the axes {label!r}")
            flat = reshape(permute_dims(x, other_axes + pair), (*(x.shape[axis] for axis in other_axes), size * size))
            x, labels = slice_axis(flat, -1, 0, size, size + 1), [*(labels[axis] for axis in other_axes), label]
    return x, labels


def _sum_dead_axes(x: Tensor, labels: Labels, live_labels: set[str]) -> tuple[Tensor, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in live_labels]
    return reduction.sum(x, axes) if axes else x, [label for label in labels if label in live_labels]


def _contract_pair(
    a: Tensor, a_labels: Labels, b: Tensor, b_labels: Labels, live_labels: set[str]
) -> tuple[Tensor, Labels]:
    a, a_labels = _sum_dead_axes(a, a_labels, live_labels.union(b_labels))
    b, b_labels = _sum_dead_axes(b, b_labels, live_labels.union(a_labels))
    batch = [label for label in a_labels if label in b_labels and label in live_labels]
    inner = [label for label in a_labels if label not in live_labels]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]
    a, b = (
        _permute_to_labels(a, a_labels, batch + rows + inner),
        _permute_to_labels(b, b_labels, batch + inner + columns),
    )
    a_end, b_start = len(batch) + len(rows), len(batch) + len(inner)
    height, width = a.shape[len(batch) : a_end], b.shape[b_start:]
    depth = broadcast_shapes(a.shape[a_end:], b.shape[len(batch) : b_start])

    def reshape_to_matrices(x: Tensor, first: Sequence[dims.Dim], second: Sequence[dims.Dim]) -> Tensor:
        leading = x.shape[: len(batch)]
        return reshape(
            broadcast_to(x, (*leading, *first, *second)), (*leading, dims.product(first), dims.product(second))
        )

    a, b = reshape_to_matrices(a, height, depth), reshape_to_matrices(b, depth, width)
    product = matmul(a, b) if inner else a * b
    return reshape(product, (*product.shape[:-2], *height, *width)), batch + rows + columns
