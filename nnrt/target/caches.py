"""Data cache sizes, read from sysfs. A level that the system does not report has the size that nnrt was tuned on."""

import contextlib
import os
from typing import Literal, NamedTuple

KIB, MIB = 1 << 10, 1 << 20
# sysconf is not used: on AMD processors it can report the L3 of the whole package, of which a core reaches one slice.
_SYSFS_DIRECTORY = "/sys/devices/system/cpu/cpu0/cache"


class CacheSizes(NamedTuple):
    """The capacity of each data cache that one core reaches. The defaults are the smallest that nnrt was tuned on."""

    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    l3_bytes: int = 32 * MIB

    def fit_to_level(self, level: Literal[1, 2, 3], tuned_size: int) -> int:
        """Scale `tuned_size` down in proportion if cache `level` is smaller than its default. It never grows."""
        return max(min(tuned_size, tuned_size * self[level - 1] // CacheSizes()[level - 1]), 1)


def read_cache_sizes(directory: str = _SYSFS_DIRECTORY) -> CacheSizes:
    """Read the `index*` entries of `directory`, ignoring instruction caches and incomplete entries."""
    sizes = {}
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(directory)):
            with contextlib.suppress(OSError, ValueError):
                if name.startswith("index") and _read_attribute(directory, name, "type") != b"Instruction":
                    level = int(_read_attribute(directory, name, "level"))
                    sizes[level] = int(_read_attribute(directory, name, "size").removesuffix(b"K")) * KIB
    return CacheSizes(*(sizes.get(level) or default for level, default in enumerate(CacheSizes(), 1)))


def _read_attribute(*path_parts: str) -> bytes:
    with open(os.path.join(*path_parts), "rb", buffering=0) as file:
        return file.read().strip()
