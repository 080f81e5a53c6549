"""The envelope of nnrt's pickles: a format version, a kind and fields of built-in types."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from nnrt.errors import UnsupportedError

FORMAT_VERSION = 2

type Fields = dict[str, Any]
type Reduction = tuple[Callable[..., Any], tuple[int, str, Fields]]

RESTORERS: dict[str, Callable[[Fields], Any]] = {}
"""The function that rebuilds each kind. `import nnrt` fills it."""


def restore_pickle(format_version: int, kind: str, fields: Fields) -> Any:
    """Rebuild a pickled object. `pickle` calls this function, whose name and signature never change."""
    if format_version != FORMAT_VERSION or kind not in RESTORERS:
        raise UnsupportedError(
            f"cannot unpickle a {kind!r} of format version {format_version!r}: this release of nnrt reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade nnrt"
        )
    return RESTORERS[kind](fields)


restore_pickle.__module__ = "nnrt"  # The module name that pickles record.


def reduce_to_record(kind: str, /, **fields: Any) -> Reduction:
    return restore_pickle, (FORMAT_VERSION, kind, fields)


class Record(NamedTuple):
    """Unpickles as the object that it describes."""

    kind: str
    fields: Fields

    def __reduce__(self) -> Reduction:
        return reduce_to_record(self.kind, **self.fields)


def convert_optional(convert: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else convert(value)


def encode_arrays(arrays: Iterable[np.ndarray]) -> list[tuple[str, tuple[int, ...], bytes]]:
    return [(array.dtype.str, array.shape, array.tobytes()) for array in arrays]
