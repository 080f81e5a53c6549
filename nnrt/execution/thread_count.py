"""Resolves the number of threads that an execution may use."""

import os

from nnrt.errors import InputError
from nnrt.target.cgroups import count_usable_cores

MAX_THREADS = 256


def resolve_thread_count(requested: int | None) -> int:
    """Return `requested`, else NNRT_THREADS, else what the process's affinity and CPU quota allow.

    The result never exceeds `get_thread_limit()`.
    """
    count = (
        requested if requested is not None else os.environ.get("NNRT_THREADS") or min(count_usable_cores(), MAX_THREADS)
    )
    if not str(count).isdecimal() or not 1 <= int(count) <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, got {count!r}")
    return min(int(count), get_thread_limit())


def get_thread_limit() -> int:
    """Return the cores in the process's affinity. More threads would only preempt each other and repeat halo rows."""
    return min(os.process_cpu_count() or 1, MAX_THREADS)
