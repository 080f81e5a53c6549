"""Numbers the strings of a model, so that a tensor of strings is a tensor of indices."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.graph import Subgraph
from nnrt.graph.specs import STRING

_DEFAULT_STRINGS = ("", "_Unused", "0.f")  # Those that operators produce without an attribute.


class StringTable(Struct, eq=False, dict=True):
    """The distinct strings in the constants and attributes of `main`, which are collected on first use."""

    main: Subgraph

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        strings = dict.fromkeys(_DEFAULT_STRINGS)
        for value in self._iterate_values():
            if isinstance(value, np.ndarray) and value.dtype == STRING:
                strings |= dict.fromkeys(value.flat)
            elif isinstance(value, str):
                strings[value] = None
            elif isinstance(value, tuple) and value and isinstance(value[0], str):
                strings |= dict.fromkeys(value)
        return {string: index for index, string in enumerate(strings)}

    def _iterate_values(self) -> Iterator[Any]:
        for graph in self.main.walk_subgraphs():
            yield from (operand.value for operand in graph.operands)
            yield from (value for operation in graph.operations for value in operation.attributes.values())

    def list_strings(self) -> tuple[str, ...]:
        return tuple(self._indices)

    def encode(self, strings: np.ndarray) -> np.ndarray:
        """Return the index of each of the model's `strings`."""
        return np.fromiter(map(self._indices.__getitem__, strings.flat), np.int64, strings.size).reshape(strings.shape)
