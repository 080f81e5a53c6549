"""A command's output: a report, as text or strict JSON, for standard output, and progress for standard error."""

import contextlib
import itertools
import json
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnrt.errors import escape_unprintable
from nnrt.io.text_format import Column

PROGRESS_SECONDS = 1.0
OUTPUT_NAME_COLUMN = Column("output", min_width=16, keeps_suffix=True)


class Report(NamedTuple):
    data: dict[str, Any]
    text: str
    succeeded: bool = True

    def format_json(self) -> str:
        return json.dumps(_convert_to_json(self.data), indent=2, allow_nan=False)


def _convert_to_json(value: Any) -> Any:
    """Convert named tuples to objects, and infinities and NaNs, which JSON lacks, to null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_tensor_type(dtype: np.dtype[Any], shape: Sequence[int | str | None] | None) -> str:
    sizes = "..." if shape is None else ", ".join("?" if size is None else str(size) for size in shape)
    return f"{'string' if dtype == np.dtype(object) else dtype}[{sizes}]"


@contextlib.contextmanager
def show_progress(activity: str) -> Iterator[None]:
    """After PROGRESS_SECONDS, print `activity`: with the elapsed time on a terminal, and otherwise once."""
    finished, label = threading.Event(), escape_unprintable(activity)

    def print_progress() -> None:
        for tick in itertools.count(1):
            if finished.wait(PROGRESS_SECONDS):
                break
            if not sys.stderr.isatty():
                print(f"{label}...", file=sys.stderr)
                return
            print(f"\r{label}... {tick * PROGRESS_SECONDS:.0f} s", end="", file=sys.stderr, flush=True)
        if tick > 1:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=print_progress, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
