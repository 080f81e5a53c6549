"""Atomic file replacement: a reader sees either the old file or the complete new one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def create_temporary_file(directory: Path, mode: int) -> BinaryIO:
    """Create a uniquely named file in `directory`, open for reading and writing regardless of `mode`."""
    return open(
        directory / f".{os.urandom(8).hex()}.partial", "xb+", opener=lambda name, flags: os.open(name, flags, mode)
    )


@contextlib.contextmanager
def open_atomic_write(path: Path, *, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path` on success. Existing mappings of the old file stay valid.

    `mode` defaults to that of the file that is replaced, so that a private file stays private. The umask applies.
    """
    if mode is None:
        mode = path.stat().st_mode & 0o777 if path.is_file() else 0o666
    with create_temporary_file(path.parent, mode) as file:
        try:
            yield file
            file.flush()
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)
