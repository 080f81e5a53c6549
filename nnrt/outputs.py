"""Outputs: the tuple that an execution returns, indexable by position or by name."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from nnrt.io.pickle_records import reduce_to_record


class Outputs(tuple[Any, ...]):
    """A tuple of results in the model's output order, also indexable by output name. `names` lists the names."""

    __slots__ = ()
    names: ClassVar[tuple[str, ...]] = ()
    _aliases: ClassVar[tuple[tuple[str, ...], ...]] = ()
    _indexes: ClassVar[dict[str, int]] = {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._indexes:
                raise KeyError(f"no output is named {key!r}; the outputs are {list(self.names)}")
            key = self._indexes[key]
        return tuple.__getitem__(self, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to_record("outputs", names=self.names, aliases=self._aliases, values=tuple(self))


def get_outputs_class(names: Sequence[str], aliases: Sequence[tuple[str, ...]] = ()) -> type[Outputs]:
    """Return the Outputs subclass for `names`. The class stores them, so an instance costs only a tuple."""
    return _create_outputs_class(tuple(names), tuple(aliases))


@functools.lru_cache(maxsize=256)
def _create_outputs_class(names: tuple[str, ...], aliases: tuple[tuple[str, ...], ...]) -> type[Outputs]:
    indexes = {alias: index for index, output_aliases in enumerate(aliases) for alias in output_aliases}
    indexes.update((name, index) for index, name in enumerate(names))
    return type("Outputs", (Outputs,), {"__slots__": (), "names": names, "_aliases": aliases, "_indexes": indexes})
