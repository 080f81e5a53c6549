"""The C++ expression of each elementwise operation. `{0}`, `{1}` and `{2}` are its inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt.devices.cuda.codegen.source_writer import get_value_type

_MATH_FUNCTIONS = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log1p sin sinh sqrt tan tanh trunc".split()
)
_COMMON_FORMATS = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "minimum": "minimum({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "where": "{0} ? {1} : {2}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "fmod": "truncate_modulo({0}, {1})",
    "remainder": "modulo({0}, {1})",
}
_FLOAT_FORMATS = {
    **{name: f"{name}({{0}})" for name in _MATH_FUNCTIONS},
    "abs": "fabs({0})",
    "add": "{0} + {1}",
    "atan2": "atan2({0}, {1})",
    "divide": "{0} / {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "pow": "pow({0}, {1})",
    "round": "rint({0})",
    "sigmoid": "sigmoid({0})",
    "subtract": "{0} - {1}",
}
# Unsigned arithmetic wraps, and the compiler narrows it to the result's width.
_INTEGER_FORMATS = {
    "abs": "{0} < 0 ? -(u64){0} : {0}",
    "add": "(u64){0} + {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_invert": "~{0}",
    "bitwise_left_shift": "(u64){1} < 8 * sizeof({0}) ? (u64){0} << {1} : 0",
    "bitwise_or": "{0} | {1}",
    "bitwise_right_shift": "(u64){1} < 8 * sizeof({0}) ? {0} >> {1} : {0} < 0 ? -1 : 0",
    "bitwise_xor": "{0} ^ {1}",
    "floor_divide": "floor_divide({0}, {1})",
    "multiply": "(u64){0} * {1}",
    "negative": "-(u64){0}",
    "pow": "integer_power({0}, {1})",
    "subtract": "(u64){0} - {1}",
    "truncate_divide": "truncate_divide({0}, {1})",
}
SCALAR_KINDS = frozenset(("cast", *_COMMON_FORMATS, *_FLOAT_FORMATS, *_INTEGER_FORMATS))


def format_scalar_function(kind: str, arguments: Sequence[str], dtype: np.dtype[Any]) -> str:
    """Return the operation `kind` on variables whose last has `dtype`. The caller converts it to the result's type."""
    if kind == "bitwise_invert" and dtype == np.bool_:
        return f"!{arguments[0]}"
    formats = _FLOAT_FORMATS if dtype.kind == "f" else _INTEGER_FORMATS
    return (_COMMON_FORMATS.get(kind) or formats[kind]).format(*arguments)


def format_cast(value: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
    if target == np.float16:
        return f"(float)f16(({'float' if source in (np.float16, np.float32) else 'double'}){value})"
    wraps = source.kind == "f" and target.kind in "iu" and target != np.uint64
    return f"({get_value_type(target)}){'(i64)' * wraps}{value}"
