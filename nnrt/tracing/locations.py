"""Attributes traced operations and errors to the source line in the user's code."""

import contextlib
import inspect
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from nnrt.errors import Error
from nnrt.ir.builder import BuildState

_LIBRARIES = ("nnrt", "numpy", "contextlib")


class _SourceLocation(str):
    """A node name that is a source location, "file:line"."""


def _find_user_location(innermost_first: Iterable[tuple[FrameType, int]]) -> _SourceLocation:
    for frame, line in innermost_first:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return _SourceLocation(f"{os.path.basename(frame.f_code.co_filename)}:{line}")
    return _SourceLocation()


class TracingBuildState(BuildState):
    """Names each operation after the source line that emits it, unless it comes from a node of a model file."""

    @property
    def name(self) -> str:
        return self._node_name or _find_user_location(traceback.walk_stack(inspect.currentframe()))

    @name.setter
    def name(self, name: str) -> None:
        self._node_name = "" if isinstance(name, _SourceLocation) else name


@contextlib.contextmanager
def prefix_errors_with_location() -> Iterator[None]:
    """Prefix the message of any nnrt error with the innermost source location in the user's code."""
    try:
        yield
    except Error as error:
        line = _find_user_location(reversed(list(traceback.walk_tb(error.__traceback__))))
        if line and not str(error).startswith(line):
            error.args = (f"{line}: {error}",)
        raise
