"""Resolves the activation names in the attributes of recurrent and fused operators."""

from collections.abc import Callable, Sequence

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites.recurrent import Activation
from nnrt.ir.tensor import Tensor
from nnrt.ops.activations import softsign, thresholded_relu

# Maps a lowercase name to its function and the defaults of its alpha and beta parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (softsign, ()),
    "elu": (ops.elu, (1.0,)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "thresholdedrelu": (thresholded_relu, (1.0,)),
    "hardsigmoid": (ops.hard_sigmoid, (0.2, 0.5)),
    "parametricsoftplus": (lambda x, alpha, beta: ops.softplus(x * beta) * alpha, (1.0, 1.0)),
    "selu": (lambda x, alpha, gamma: ops.elu(x, alpha) * gamma, (1.6732632, 1.050701)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
}


def resolve_activations(names: Sequence[str], *parameters: Sequence[float]) -> list[Activation]:
    """Return a function per name. Each consumes the next alpha and beta of `parameters`, if it has them."""
    parameter_iterators, activations = list(map(iter, parameters)), []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"{name!r} is not an activation: expected one of {list(_ACTIVATIONS)}")
        function, defaults = _ACTIVATIONS[name.lower()]
        activations.append(_bind_parameters(function, *map(next, parameter_iterators, defaults, strict=False)))
    return activations


def _bind_parameters(function: Callable[..., Tensor], *parameters: float) -> Activation:
    return lambda x: function(x, *parameters)
