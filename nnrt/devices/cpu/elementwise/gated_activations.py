"""Finds SiLU, GELU and ELU in a fused expression, for the functions of kernels/elementwise/gated_activations.pyx."""

import math
from collections.abc import Sequence

from msgspec import Struct

from nnrt.devices.cpu.elementwise.fusion import ExpressionNode, FusedExpression

_TANH_GELU_SCALE = math.sqrt(2 / math.pi)
_TANH_GELU_CUBIC = 0.044715
_TOLERANCE = 2e-7  # A model's constants are rounded to float32, and so are their products.

type Polynomial = dict[tuple[int, ...], float]
"""The coefficient of each product of nodes, whose indices are sorted."""


class GatedForm(Struct, frozen=True):
    """`x * (offset + amplitude * function(linear * x + cubic * x**3))`."""

    name: str
    function: str
    offset: float
    amplitude: float
    linear: float
    cubic: float = 0.0


_FORMS = (
    GatedForm("silu", "sigmoid", 0, 1, 1),
    GatedForm("gelu", "erf", 0.5, 0.5, math.sqrt(0.5)),
    GatedForm("tanh_gelu", "tanh", 0.5, 0.5, _TANH_GELU_SCALE, _TANH_GELU_SCALE * _TANH_GELU_CUBIC),
    GatedForm("tanh_gelu", "sigmoid", 0, 1, 2 * _TANH_GELU_SCALE, 2 * _TANH_GELU_SCALE * _TANH_GELU_CUBIC),
)


def replace_gated_activations(expression: FusedExpression) -> list[ExpressionNode]:
    """Return the nodes of `expression`, in which the last node of each SiLU, GELU or ELU is a unary node."""
    nodes = list(expression.nodes)
    is_gated = not expression.preserves_subnormals and any(node.kind in ("sigmoid", "erf", "tanh") for node in nodes)
    for index, node in enumerate(expression.nodes):
        if is_gated and node.kind == "multiply":
            nodes[index] = _match_activation(expression.nodes, index) or node
        elif node.kind == "where" and _is_elu(expression.nodes, *node.arguments):
            nodes[index] = ExpressionNode("elu", node.arguments[2:])
    return nodes


def _is_elu(nodes: Sequence[ExpressionNode], condition: int, negative: int, x: int) -> bool:
    kind, arguments = nodes[condition]
    return (
        (kind, arguments[0]) == ("less", x)
        and nodes[arguments[1]].kind == "constant"
        and nodes[arguments[1]].arguments[0] == 0
        and nodes[negative] == ExpressionNode("expm1", (x,))
    )


def _match_activation(nodes: Sequence[ExpressionNode], index: int) -> ExpressionNode | None:
    for x in _list_factors(nodes, index):
        product = _expand_polynomial(nodes, index, x)
        gate = max((factor for factors in product for factor in factors), default=x)
        for form in _FORMS:
            if (
                nodes[gate].kind == form.function
                and _is_close(product, {(x,): form.offset, (x, gate): form.amplitude})
                and _is_close(
                    _expand_polynomial(nodes, nodes[gate].arguments[0], x), {(x,): form.linear, (x, x, x): form.cubic}
                )
            ):
                return ExpressionNode(form.name, (x,))
    return None


def _list_factors(nodes: Sequence[ExpressionNode], index: int, max_depth: int = 2) -> list[int]:
    if not max_depth or nodes[index].kind != "multiply":
        return []
    return [factor for x in nodes[index].arguments for factor in (x, *_list_factors(nodes, x, max_depth - 1))]


def _expand_polynomial(nodes: Sequence[ExpressionNode], index: int, x: int, max_depth: int = 4) -> Polynomial:
    """Expand the sums and products that compute node `index`, without expanding node `x`."""
    kind, arguments = nodes[index]
    if kind == "constant":
        return {(): arguments[0]}
    if index <= x or not max_depth or kind not in ("add", "multiply"):
        return {(index,): 1}
    left, right = (_expand_polynomial(nodes, argument, x, max_depth - 1).items() for argument in arguments)
    terms = [*left, *right] if kind == "add" else [(a + b, p * q) for a, p in left for b, q in right]
    result: Polynomial = {}
    for factors, coefficient in terms:
        key = tuple(sorted(factors))
        result[key] = result.get(key, 0) + coefficient
    return result


def _is_close(actual: Polynomial, expected: Polynomial) -> bool:
    return actual.keys() == {key for key, value in expected.items() if value} and all(
        math.isclose(value, expected[key], rel_tol=_TOLERANCE) for key, value in actual.items()
    )
