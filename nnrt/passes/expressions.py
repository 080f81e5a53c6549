"""Matches float expressions in a graph as products and polynomials, regardless of how they are associated."""

import collections
from typing import Any

from msgspec import Struct

from nnrt import ops
from nnrt.graph import Operand, Operation
from nnrt.passes.rewriting import match_producer

_MAX_DEPTH = 4  # The depth to which a product is factored. No exporter nests deeper, and each level doubles the work.
_MAX_SCALAR_MAGNITUDE = 1e12  # Scalars within this factor of 1 can be reassociated without overflow or underflow.


def _get_scalar_constant(x: Operand) -> Any:
    return x.value.item() if x.value is not None and x.value.size == 1 else None


def find_operations_between(x: Operand, value: Operand) -> set[Operation]:
    """Return the operations that compute `value`, which depends only on `x` and constants."""
    operations, worklist = set(), [value]
    while worklist:
        operand = worklist.pop()
        if operand is not x and operand.producer and operand.producer not in operations:
            operations.add(operand.producer)
            worklist += operand.producer.inputs
    return operations


def strip_reshapes(value: Operand) -> Operand:
    while reshape := match_producer(value, "reshape"):
        value = reshape.inputs[0]
    return value


def match_scalar_operation(value: Operand, *kinds: str) -> tuple[Operand, float | None]:
    """Match `value` as `operand <kind> scalar`, else return `(value, None)`. A divisor is returned inverted."""
    producer = match_producer(value, *kinds)
    if producer and value.dtype.kind == "f":
        scalar = _get_scalar_constant(producer.inputs[1])
        if scalar is not None and (scalar or producer.kind != "divide"):
            return producer.inputs[0], 1 / scalar if producer.kind == "divide" else scalar
    return value, None


class FactoredProduct(Struct, frozen=True):
    coefficient: float
    factors: tuple[tuple[Operand, int], ...]
    """Each factor with its exponent, 1 or -1."""

    def remove_factors(self, *factors: tuple[Operand, int]) -> FactoredProduct | None:
        """Return the product without `factors`, or None if one of them is absent."""
        remaining = list(self.factors)
        for factor, power in factors:
            index = next((i for i, (x, own_power) in enumerate(remaining) if x is factor and own_power == power), None)
            if index is None:
                return None
            del remaining[index]
        return FactoredProduct(self.coefficient, tuple(remaining))

    def emit_product(self, value: Any) -> Any:
        """Emit the product of `value` and this product."""
        for factor, power in self.factors:
            value = ops.multiply(value, factor) if power == 1 else ops.divide(value, factor)
        return value if self.coefficient == 1 else ops.multiply(value, self.coefficient)


def factor_product(value: Operand, atom: Operand | None = None) -> FactoredProduct:
    """Decompose `value` into a coefficient and factors. `atom` is not decomposed."""
    coefficient, factors, worklist = 1.0, [], [(value, 1, _MAX_DEPTH)]
    while worklist:
        x, power, max_depth = worklist.pop()
        producer = match_producer(x, "multiply", "divide", "negative") if max_depth and x is not atom else None
        scalar = _get_scalar_constant(x)
        if scalar is not None and 1 / _MAX_SCALAR_MAGNITUDE < abs(scalar) < _MAX_SCALAR_MAGNITUDE:
            coefficient *= scalar**power
        elif not producer or x.dtype.kind != "f":
            factors.append((x, power))
        else:
            coefficient *= -1 if producer.kind == "negative" else 1
            powers = (power, -power if producer.kind == "divide" else power)
            worklist += [(operand, sign, max_depth - 1) for operand, sign in zip(producer.inputs, powers, strict=False)]
    return FactoredProduct(coefficient, tuple(factors))


def match_polynomial(value: Operand, x: Operand, max_depth: int = 2 * _MAX_DEPTH) -> dict[int, float] | None:
    """Return the coefficient of each power of `x`, or None if `value` is not a polynomial in `x`."""
    if value is x:
        return {1: 1.0}
    if (scalar := _get_scalar_constant(value)) is not None:
        return {0: scalar}
    source, factor = match_scalar_operation(value, "divide")
    producer = match_producer(value, "add", "multiply")
    if not max_depth or not (producer or factor):
        return None
    first = match_polynomial(producer.inputs[0] if producer else source, x, max_depth - 1)
    second = first and (match_polynomial(producer.inputs[1], x, max_depth - 1) if producer else {0: factor or 0})
    if not first or not second:
        return None
    terms = [(i + j, a * b) for i, a in first.items() for j, b in second.items()]
    total: dict[int, float] = collections.defaultdict(float)
    for power, coefficient in [*first.items(), *second.items()] if producer and producer.kind == "add" else terms:
        total[power] += coefficient
    return dict(total)
