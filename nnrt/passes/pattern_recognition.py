"""Recognizes normalization, softmax, GELU and one-hot lookups in the decomposed forms that exporters emit.

Products are compared as sets of factors, so the exporter's operand order and association do not matter.
"""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import ReduceAttributes
from nnrt.ir.builder import emit, make_constant
from nnrt.passes.expressions import (
    FactoredProduct,
    factor_product,
    find_operations_between,
    match_polynomial,
    match_scalar_operation,
    strip_reshapes,
)
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule


class _Statistic(Struct, frozen=True, eq=False):
    """A reduction of `x` along `axes`."""

    x: Operand
    axes: tuple[int, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Statistic) and self.x is other.x and self.axes == other.axes

    __ne__ = object.__ne__

    def is_broadcast_aligned(self, value: Operand) -> bool:
        """Whether `value`, which holds this statistic in some shape, broadcasts back along the axes."""
        keepdims_shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape))
        return (1,) * (len(keepdims_shape) - value.ndim) + value.shape == keepdims_shape


def _match_reduction(value: Operand, function: str) -> _Statistic | None:
    """Match `value` as a float reduction with `function`, ignoring reshapes."""
    reduce = match_producer(strip_reshapes(value), "reduce")
    if not reduce or reduce.get_attributes(ReduceAttributes)["function"] != function or value.dtype.kind != "f":
        return None
    return _Statistic(reduce.inputs[0], reduce.get_attributes(ReduceAttributes)["axes"])


def _match_mean(value: Operand) -> _Statistic | None:
    total, factor = match_scalar_operation(strip_reshapes(value), "multiply", "divide")
    if factor is None or not (statistic := _match_reduction(total, "sum")):
        return _match_reduction(value, "mean")
    count = dims.product(statistic.x.shape[axis] for axis in statistic.axes)
    return statistic if isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=1e-6) else None


def _match_centered(value: Operand) -> _Statistic | None:
    """Match `value` as `x - mean(x)`."""
    difference = match_producer(value, "subtract")
    mean = _match_mean(difference.inputs[1]) if difference else None
    return (
        mean
        if difference and mean and mean.x is difference.inputs[0] and mean.is_broadcast_aligned(difference.inputs[1])
        else None
    )


def _match_square(value: Operand) -> Operand | None:
    square = match_producer(strip_reshapes(value), "multiply")
    return square.inputs[0] if square and square.inputs[0] is square.inputs[1] else None


def _match_mean_square(value: Operand) -> _Statistic | None:
    mean = _match_mean(value)
    root = _match_square(mean.x) if mean else None
    return _Statistic(root, mean.axes) if mean and root is not None and root.shape == mean.x.shape else None


def _match_second_moment(value: Operand) -> tuple[_Statistic, bool] | None:
    """Match `value` as a variance or a mean square. The flag is True for a variance."""
    unclamped, floor = match_scalar_operation(strip_reshapes(value), "maximum")
    value = strip_reshapes(unclamped if floor == 0 else value)
    difference = match_producer(value, "subtract")
    squares = _match_mean_square(difference.inputs[0] if difference else value)
    if not squares:
        return None
    if difference:  # mean(x * x) - mean(x) ** 2
        root = _match_square(difference.inputs[1])
        if root is None or _match_mean(root) != squares or any(x.shape != value.shape for x in difference.inputs):
            return None
    centered = _match_centered(squares.x)
    return (centered, True) if centered and centered.axes == squares.axes else (squares, bool(difference))


class _InverseDeviation(Struct, frozen=True):
    """A factor `1 / sqrt(moment + epsilon)`."""

    factor: tuple[Operand, int]
    statistic: _Statistic
    center: bool
    epsilon: float

    def emit_normalize(self) -> Operand:
        return emit("normalize", self.statistic.x, axes=self.statistic.axes, epsilon=self.epsilon, center=self.center)


def _find_deviation(product: FactoredProduct) -> _InverseDeviation | None:
    for factor, power in product.factors:
        value, exponent = strip_reshapes(factor), power
        if (inverse := match_producer(value, "divide")) and get_uniform_value(inverse.inputs[0]) == 1:
            value, exponent = strip_reshapes(inverse.inputs[1]), -power
        if exponent == -1 and (root := match_producer(value, "sqrt")):
            moment, epsilon = match_scalar_operation(strip_reshapes(root.inputs[0]), "add")
            match = _match_second_moment(moment)
            if match and match[0].is_broadcast_aligned(factor) and (epsilon or 0) >= 0:
                return _InverseDeviation((factor, power), *match, float(epsilon or 0))
    return None


@rule("recognise_normalization", kinds=("multiply", "divide"), requires=("sqrt",))
def recognise_normalization(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `(x - mean) / deviation` or `x / rms`, times any other factors, with `normalize`."""
    (result,) = operation.outputs
    if not (deviation := _find_deviation(factor_product(result))):
        return None
    x = deviation.statistic.x
    product = factor_product(result, atom=x)
    for factor, _power in product.factors:
        is_numerator = _match_centered(factor) == deviation.statistic if deviation.center else factor is x
        if is_numerator and (remaining := product.remove_factors((factor, 1), deviation.factor)):
            return remaining.emit_product(deviation.emit_normalize())
    return None


@rule("recognise_folded_normalization", kinds=("add", "subtract"), requires=("sqrt",))
def recognise_folded_normalization(operation: Operation, _: UseCounts) -> Any:
    """Rewrite Keras's and TensorFlow's `x * scale + (shift - mean * scale)` with `normalize`.

    `scale` includes the reciprocal of the standard deviation.
    """
    for first, second in (operation.inputs, operation.inputs[::-1])[: 1 + (operation.kind == "add")]:
        deviation = _find_deviation(factor_product(first)) if match_producer(first, "multiply", "divide") else None
        if not deviation or not deviation.center:
            continue
        statistic = deviation.statistic
        scale = factor_product(first, atom=statistic.x).remove_factors((statistic.x, 1), deviation.factor)
        options: list[tuple[Operand, int, Operand | None]] = [(second, 1 if operation.kind == "add" else -1, None)]
        if operation.kind == "add" and (inner := match_producer(second, "add", "subtract")):
            a, b = inner.inputs
            options += [(b, -1, a)] if inner.kind == "subtract" else [(b, 1, a), (a, 1, b)]
        for term, sign, shift in options:
            mean = next(
                (
                    x
                    for x, _ in factor_product(term).factors
                    if _match_mean(x) == statistic and statistic.is_broadcast_aligned(x)
                ),
                None,
            )
            remaining = None if mean is None else factor_product(term).remove_factors((mean, 1), deviation.factor)
            if (
                scale
                and remaining
                and remaining.remove_factors(*scale.factors) == FactoredProduct(-sign * scale.coefficient, ())
            ):
                scaled = scale.emit_product(deviation.emit_normalize())
                return scaled if shift is None else ops.add(scaled, shift)
    return None


def _strip_max_shift(value: Operand, axes: tuple[int, ...]) -> Operand:
    """Return `x` if `value` is `x - max(x)` along `axes`, else `value`."""
    if not (difference := match_producer(value, "subtract")):
        return value
    x, shift = difference.inputs
    unclamped, floor = match_scalar_operation(strip_reshapes(shift), "maximum")
    maximum = _match_reduction(unclamped if floor == -math.inf else shift, "max")
    return x if maximum and maximum == _Statistic(x, axes) and maximum.is_broadcast_aligned(shift) else value


def _match_sum_of_exponentials(value: Operand, aligned: Operand) -> _Statistic | None:
    """Match `value` as `sum(exp(x))` along one axis. `aligned` is the sum in the shape in which it is used."""
    total = _match_reduction(value, "sum")
    exponential = (
        match_producer(total.x, "exp")
        if total and len(total.axes) == 1 and total.is_broadcast_aligned(aligned)
        else None
    )
    return _Statistic(exponential.inputs[0], total.axes) if total and exponential else None


@rule("recognise_softmax", kinds=("multiply", "divide"), requires=("exp",))
def recognise_softmax(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `exp(x) / sum(exp(x))`, with or without subtracting the maximum, as `softmax`."""
    product = factor_product(operation.outputs[0])
    for factor, power in product.factors:
        logits = _match_sum_of_exponentials(factor, factor) if power == -1 else None
        if logits and (remaining := product.remove_factors((ops.exp(logits.x), 1), (factor, -1))):
            return remaining.emit_product(ops.softmax(_strip_max_shift(logits.x, logits.axes), logits.axes[0]))
    return None


@rule("recognise_log_softmax", kinds=("subtract",), requires=("log",))
def recognise_log_softmax(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `x - log(sum(exp(x)))` as `log_softmax`."""
    shifted, correction = operation.inputs
    logarithm = match_producer(strip_reshapes(correction), "log")
    logits = _match_sum_of_exponentials(logarithm.inputs[0], correction) if logarithm else None
    if not logits or logits.x is not shifted:
        return None
    return ops.log_softmax(_strip_max_shift(shifted, logits.axes), logits.axes[0])


@rule("recognise_gelu", kinds=("multiply", "divide"), requires=("erf", "tanh"))
def recognise_gelu(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite GELU, `x * (a + b * f(c * x + d * x**3))` with `f` erf or tanh, in the fewest operations.

    The coefficients are the model's own.
    """
    (result,) = operation.outputs
    for gate, power in factor_product(result).factors:
        scaled, offset = match_scalar_operation(gate, "add")
        activation, amplitude = match_scalar_operation(scaled, "multiply")
        function = uses.match_sole_producer(activation, "erf", "tanh")
        if not function or not offset or power != 1:
            continue
        for x in _list_product_operands(result):
            remaining = factor_product(result, atom=x).remove_factors((x, 1), (gate, 1))
            terms = match_polynomial(function.inputs[0], x) if remaining and not remaining.factors else None
            if not remaining or not terms or set(terms) not in ({1}, {1, 3}):
                continue
            kinds = [member.kind for member in find_operations_between(x, result)]
            if len(kinds) <= (8 if 3 in terms else 5) and "divide" not in kinds:
                return None
            inner = ops.multiply(x, ops.square(x) * terms[3] + terms[1] if 3 in terms else terms[1])
            amplitude = remaining.coefficient * (1 if amplitude is None else amplitude)
            return (emit(function.kind, inner) * amplitude + remaining.coefficient * offset) * x
    return None


def _list_product_operands(value: Operand, max_depth: int = 3) -> list[Operand]:
    """Return the operands of the product `value` at every depth up to `max_depth`."""
    producer = match_producer(value, "multiply", "divide") if max_depth else None
    return (
        [operand for x in producer.inputs for operand in (x, *_list_product_operands(x, max_depth - 1))]
        if producer
        else []
    )


@rule("recognise_one_hot_product", kinds=("matmul",), requires=("equal",))
def recognise_one_hot_product(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `one_hot(i) @ W` as a lookup of row `i` of `W`, which gives zeros if `i` is out of range."""
    one_hot, weights = operation.inputs
    unflattened = strip_reshapes(one_hot)  # A tensordot flattens it first.
    source = match_producer(unflattened, "cast", "where") if unflattened.shape[-1:] == one_hot.shape[-1:] else None
    if not source or weights.value is None or weights.ndim != 2:
        return None
    comparison = match_producer(source.inputs[0], "equal")
    if not comparison or [get_uniform_value(x) for x in source.inputs[1:]] not in ([], [1, 0]):
        return None
    depth, columns = weights.value.shape
    for indexes, classes in (comparison.inputs, comparison.inputs[::-1]):
        if classes.value is None or indexes.dtype.kind not in "iu" or indexes.shape != (*unflattened.shape[:-1], 1):
            continue
        if np.array_equal(classes.value.reshape(-1), np.arange(depth)) and np.isfinite(weights.value).all():
            int64_indexes = ops.astype(ops.reshape(indexes, one_hot.shape[:-1]), np.int64)
            table = np.concatenate([weights.value, np.zeros((1, columns), weights.dtype)])
            return ops.take(
                make_constant(table), ops.clip(int64_indexes, -1, depth), 0
            )  # -1 and `depth` index the zero row.
    return None


RULES = [
    recognise_normalization,
    recognise_folded_normalization,
    recognise_softmax,
    recognise_log_softmax,
    recognise_gelu,
    recognise_one_hot_product,
]
