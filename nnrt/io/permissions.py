"""File modes for derived files, such as cache entries, that disclose a model's weights."""

import contextlib
import os
import stat
from pathlib import Path

_READABLE_BY_ALL = stat.S_IRGRP | stat.S_IROTH
_SEARCHABLE_BY_ALL = stat.S_IXGRP | stat.S_IXOTH


def is_world_readable(path: str | Path) -> bool:
    """Whether every user can open `path`: its mode and those of its directories allow it, and none has an ACL."""
    resolved = Path(os.path.realpath(path))
    required_bits = {resolved: _READABLE_BY_ALL} | dict.fromkeys(resolved.parents, _SEARCHABLE_BY_ALL)
    try:
        return all(entry.stat().st_mode & bits == bits and not _has_acl(entry) for entry, bits in required_bits.items())
    except OSError:
        return False


def _has_acl(path: Path) -> bool:
    with contextlib.suppress(OSError):  # It has no ACL, or the file system does not support them.
        return bool(os.getxattr(path, "system.posix_acl_access"))
    return False


def get_cache_mode(is_public: bool) -> int:
    """Cache files are read-only, because writing into one would corrupt the processes that have it mapped.

    A private model's are for their owner only: the model's group need not be the cache file's group.
    """
    return 0o444 if is_public else 0o400


def restrict_mode(path: Path, allowed_mode: int) -> None:
    """Clear the permission bits outside `allowed_mode`, if this user may."""
    with contextlib.suppress(OSError):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) and stat.S_IMODE(status.st_mode) & ~allowed_mode:
            path.chmod(status.st_mode & allowed_mode)
