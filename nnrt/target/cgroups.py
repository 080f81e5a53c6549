"""The cores that this process can use, given its affinity and its CPU quota under cgroups v1 and v2."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def count_usable_cores() -> int:
    """Return how many threads can run at once without being preempted or throttled."""
    return max(1, int(min(os.process_cpu_count() or 1, read_cpu_quota())))


def read_cpu_quota(proc_directory: Path = Path("/proc/self")) -> float:
    """Return the lowest quota, in cores, of the process's cgroup and its visible ancestors; infinity if none is set."""
    try:
        return min((_read_quota(*cgroup) for cgroup in _find_cgroups(proc_directory)), default=math.inf)
    except OSError, ValueError:  # /proc is not mounted, or a sandbox imitates it in part.
        return math.inf


def _find_cgroups(proc_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the file system type and directory of each cgroup that can limit the process's CPU time."""
    cgroup_paths = {}
    for line in _read_lines(proc_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_lines(proc_directory / "mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, *_, options = file_system_fields.split(" ")
        if file_system in cgroup_paths and (file_system == "cgroup2" or "cpu" in options.split(",")):
            mount_root, mount_point = map(_unescape, mount_fields.split(" ")[3:5])
            cgroup_path = cgroup_paths[file_system]
            # If the path is outside the mounted subtree, as across cgroup namespaces, only the mount's root is known.
            is_visible = cgroup_path.is_relative_to(mount_root) and ".." not in cgroup_path.parts
            relative_path = cgroup_path.relative_to(mount_root) if is_visible else PurePosixPath()
            for ancestor in (relative_path, *relative_path.parents):
                yield file_system, Path(mount_point, ancestor)


def _read_lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines()))


def _unescape(field: str) -> str:
    """mountinfo writes white space and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_quota(file_system: str, directory: Path) -> float:
    with contextlib.suppress(OSError, ValueError):  # The controller is disabled, or the quota is "max".
        quota, period = map(int, " ".join((directory / name).read_text() for name in _QUOTA_FILES[file_system]).split())
        if quota > 0 and period > 0:
            return quota / period
    return math.inf
