"""Flattens the values that are not numeric arrays, so that the commands can summarize, compare and save them."""

from typing import Any

import numpy as np

from nnrt.cli.report import format_tensor_type
from nnrt.graph.specs import STRING, get_storage_dtype


def convert_to_array(value: Any) -> np.ndarray:
    """Return an array of one of NumPy's own types: a row for each of a list of dicts, or a list's arrays joined."""
    if value is None:
        return np.zeros(0, np.float32)
    if not isinstance(value, list):
        array = np.asarray(value)
        return array.astype(str if array.dtype == STRING else get_storage_dtype(array.dtype), copy=False)
    if value and not isinstance(value[0], dict):
        return np.concatenate([convert_to_array(item).ravel() for item in value])
    return np.array([list(row.values()) for row in value], np.float32)


def format_value_type(value: Any) -> str:
    """Describe the type of `value`, with its shapes or keys."""
    if isinstance(value, list):
        return f"{len(value)} x " + ", ".join(dict.fromkeys(map(format_value_type, value))) if value else "empty list"
    if isinstance(value, dict):
        return f"map of {list(value)}"
    return "None" if value is None else format_tensor_type(value.dtype, value.shape)
