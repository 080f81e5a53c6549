"""The cache directory: blobs named by their content, stamps that spare reading them, and eviction.

A blob is an immutable file, `DIGEST.blob`. A stamp is an empty file, `DIGEST.IDENTITY.stamp`, which records that the
file with that identity had that SHA-256 digest. An identity covers the inode, size, modification and change times, and
the system's boot, so after any write, replacement or power loss a file is hashed again before it is trusted.
"""

import contextlib
import functools
import os
import re
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from nnrt.errors import InputError
from nnrt.io.atomic_write import open_atomic_write
from nnrt.io.memory_map import MappedFile
from nnrt.io.permissions import restrict_mode

DEFAULT_MAX_BYTES = 10 << 30
_MAX_STAMPS_PER_BLOB = 64
_CHUNK_BYTES = 1 << 16
_SECOND = 10**9
_ABANDONED_NANOSECONDS = 3600 * _SECOND
# The directory may hold other files too, and only these are ever removed.
_FILE_NAME = re.compile(r"[0-9a-f]{40}\.(plan|cubin)|[0-9a-f]{64}\.(blob|[0-9a-f]{32}\.stamp)|\.[0-9a-f]{16}\.partial")


def resolve_cache_directory(cache_dir: str | os.PathLike[str] | None) -> Path | None:
    """Return `cache_dir`, or else NNRT_CACHE_DIR, as an absolute path. None if neither is set."""
    if cache_dir is None and not (cache_dir := os.environ.get("NNRT_CACHE_DIR")):
        return None
    return Path(cache_dir).expanduser().absolute()


def get_max_bytes() -> int:
    text = os.environ.get("NNRT_CACHE_MAX_BYTES") or str(DEFAULT_MAX_BYTES)
    if not text.isdecimal():
        raise InputError(f"NNRT_CACHE_MAX_BYTES must be a non-negative integer, got {text!r}")
    return int(text)


def compute_sha256(*chunks: Any) -> str:
    import hashlib  # It loads OpenSSL, 3.7 MiB that a process without a cache does not need.

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def hash_file(file: BinaryIO) -> str:
    """Return the SHA-256 digest of `file`. It is read in chunks, since a mapping would count as resident memory."""
    import hashlib

    digest, offset = hashlib.sha256(), 0
    while chunk := os.pread(file.fileno(), _CHUNK_BYTES, offset):
        digest.update(chunk)
        offset += len(chunk)
    return digest.hexdigest()


def get_file_digest(directory: Path, file: BinaryIO) -> str:
    """Return the SHA-256 digest of `file` from its stamp in `directory`, or else compute it and add a stamp."""
    status = os.fstat(file.fileno())
    suffix = _get_stamp_suffix(status)
    for name in os.listdir(directory):
        if name.endswith(suffix):
            record_use(directory / name)
            return name.removesuffix(suffix)
    # Timestamps advance in ticks, and a write in the same tick as the previous one leaves the identity unchanged.
    tick = 2 * _SECOND if status.st_mtime_ns % _SECOND == 0 else _SECOND // 50
    is_settled = abs(time.time_ns() - status.st_mtime_ns) > tick
    digest = hash_file(file)
    if is_settled and _get_stamp_suffix(os.fstat(file.fileno())) == suffix:
        _add_stamp(directory / f"{digest}{suffix}")
    return digest


def open_blob(directory: Path, digest: str) -> MappedFile | None:
    """Map the blob `digest`. Return None if it is missing, unreadable or damaged."""
    path = directory / f"{digest}.blob"
    with contextlib.suppress(OSError), path.open("rb") as file:
        if get_file_digest(directory, file) == digest:
            return _map_blob(file, path)
    return None


def store_blob(directory: Path, digest: str, mode: int, write: Callable[[BinaryIO], object]) -> MappedFile:
    """Map the blob `digest`, which `write` first fills unless it exists. `mode` is the most that it may permit."""
    path = directory / f"{digest}.blob"
    restrict_mode(path, mode)
    if blob := open_blob(directory, digest):
        return blob
    with open_atomic_write(path, mode=mode) as file:
        write(file)
        file.flush()
        # With a modification time in the past, any later write changes the identity, so it can be stamped at once.
        backdated_time = time.time_ns() - 3 * _SECOND
        os.utime(file.fileno(), ns=(backdated_time, backdated_time))
        blob, written_status = _map_blob(file, path), os.fstat(file.fileno())
    status = path.stat()  # Renaming has changed its change time.
    if os.path.samestat(status, written_status) and status.st_mtime_ns == written_status.st_mtime_ns:
        _add_stamp(directory / f"{digest}{_get_stamp_suffix(status)}")
    return blob


def write_entry(path: Path, mode: int, encode: Callable[[], Iterable[Any]]) -> None:
    """Write the chunks that `encode` returns to `path`, and evict older files. An OSError becomes a RuntimeWarning.

    `encode` is called once the directory exists, so it may store blobs there.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        chunks = encode()
        with open_atomic_write(path, mode=mode) as file:
            file.writelines(chunks)
        record_use(path)
        evict_files(path.parent)
    except OSError as error:
        warnings.warn(f"cannot write the plan cache in {str(path.parent)!r}: {error}", RuntimeWarning, stacklevel=3)


def record_use(path: Path) -> None:
    """Move the entry or stamp at `path` to the end of the eviction order, if this user may."""
    with contextlib.suppress(OSError):
        now = time.time_ns()
        os.utime(path, ns=(now, now))


def evict_files(directory: Path, reserved_bytes: int = 0) -> None:
    """Remove the least recently used entries and blobs until the rest and `reserved_bytes` fit in the size limit."""
    statuses: dict[str, os.stat_result] = {}
    for name in filter(_FILE_NAME.fullmatch, os.listdir(directory)):
        with contextlib.suppress(OSError):
            statuses[name] = (directory / name).lstat()
    groups: dict[str, list[str]] = {}  # Each entry, and each blob with its stamps, in order of last use.
    for name in sorted(statuses, key=lambda name: statuses[name].st_mtime_ns):
        if not name.endswith(".partial"):
            key = name.partition(".")[0]
            groups[key] = [*groups.pop(key, ()), name]
        elif time.time_ns() - statuses[name].st_ctime_ns > _ABANDONED_NANOSECONDS:
            _remove_files(directory, [name])
    excess_bytes = sum(statuses[name].st_size for names in groups.values() for name in names)
    excess_bytes += reserved_bytes - get_max_bytes()
    for names in groups.values():
        if excess_bytes > 0:
            excess_bytes -= sum(statuses[name].st_size for name in names)
            _remove_files(directory, names)
        else:
            _remove_files(directory, [name for name in names if name.endswith(".stamp")][:-_MAX_STAMPS_PER_BLOB])


def _remove_files(directory: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            (directory / name).unlink()


def _map_blob(file: BinaryIO, path: Path) -> MappedFile:
    blob = MappedFile(file)
    blob.blob_path = path
    return blob


def _add_stamp(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.touch(0o400)
        record_use(path)


def _get_stamp_suffix(status: os.stat_result) -> str:
    identity = _read_boot_id(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return f".{compute_sha256(repr(identity).encode())[:32]}.stamp"


@functools.cache
def _read_boot_id() -> bytes:
    """Where the system has no identifier for its boot, stamps are valid only in the process that made them."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return os.urandom(16)
