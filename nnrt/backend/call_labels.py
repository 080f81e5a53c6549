"""The operator, element type and shape that plans and profiles show for a call.

Labels are plain strings, so they keep no operand alive and are cheap to read from the plan cache.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from nnrt.backend.buffers import View
from nnrt.graph import Dim, Operand, Operation, Shape, dims
from nnrt.graph.node_names import get_operators

_MAX_OPERATORS = 3
_MAX_DIM_LENGTH = 24
_MAX_DIM_DEPTH = 2  # Every deeper expression is too long, and is slow to format.
# Core operations that passes recognize in decomposed form, where the node at the root of the pattern, such as a Div,
# would mislead. Each has its label, and a substring of the operator types that name it directly.
_RECOGNIZED_PATTERNS = {
    "attention": ("Attention", "attention"),
    "ranged_attention": ("Attention", "attention"),
    "normalize": ("Normalization", "norm"),
    "normalize_rows": ("Normalization", "norm"),
    "softmax": ("Softmax", "softmax"),
}


class CallLabel(NamedTuple):
    operator: str = ""
    dtype: str = ""
    shape: str = ""


def label_operation(operation: Operation) -> CallLabel:
    """Label a call of `operation` with the type of its first output."""
    return label_tensor(operation.name, operation.kind, operation.outputs[0] if operation.outputs else None)


def label_tensor(node_name: str, kind: str, tensor: Operand | View | None) -> CallLabel:
    """Label a call that writes `tensor`. `kind` is the operator if `node_name` carries none."""
    operator = _format_operators(get_operators(node_name) or (kind,), kind)
    if tensor is None:
        return CallLabel(operator)
    return CallLabel(operator, _get_dtype_name(tensor.dtype), _format_shape(tensor.shape))


@functools.cache
def _get_dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy computes it in Python.


def _format_operators(operators: tuple[str, ...], kind: str) -> str:
    if kind in _RECOGNIZED_PATTERNS:
        label, substring = _RECOGNIZED_PATTERNS[kind]
        if not any(substring in operator.lower() for operator in operators):
            return label
    if len(operators) > _MAX_OPERATORS:
        operators = (*operators[: _MAX_OPERATORS - 1], f"{len(operators) - _MAX_OPERATORS + 1} more")
    return "+".join(operators)


@dims.memoize_in_plan
def _format_shape(shape: Shape) -> str:
    return f"[{','.join(map(_format_dim, shape))}]"


def _format_dim(size: Dim) -> str:
    """Return "?" for a long expression, and for an anonymous symbol, whose number differs between processes."""
    if not isinstance(size, dims.Expr):
        return str(size)
    if dims.get_depth(size) > _MAX_DIM_DEPTH or not all(symbol.name for symbol in size.symbols):
        return "?"
    return text.replace(" ", "") if len(text := repr(size)) <= _MAX_DIM_LENGTH else "?"
