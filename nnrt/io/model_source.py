"""ModelSource: an immutable snapshot of a model's file and external data, whose format is detected by content."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct, field

from nnrt.errors import ModelError
from nnrt.io.cache_directory import compute_sha256, resolve_cache_directory
from nnrt.io.file_snapshot import take_snapshot
from nnrt.io.memory_map import MappedFile
from nnrt.io.permissions import is_world_readable
from nnrt.io.pickle_records import reduce_to_record

type ModelSourceLike = str | os.PathLike[str] | bytes | bytearray | memoryview

_HEAD_BYTES = 512
_NON_MODEL_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    b"<!doctype html": "an HTML page: the download probably failed",
    b"<html": "an HTML page: the download probably failed",
    b"<?xml": "an XML document",
    b"\x1f\x8b": "a gzip archive: unpack it first",
    b"\xfd7zxz": "an xz archive: unpack it first",
    b"bzh": "a bzip2 archive: unpack it first",
    b"\x89hdf": "an HDF5 file, such as a Keras checkpoint: export it to ONNX or TFLite",
    b"gguf": "a GGUF file",
    b"\x93numpy": "a NumPy array",
    **{
        bytes([0x80, protocol]): "a pickle, such as a PyTorch checkpoint: export it to ONNX" for protocol in range(2, 6)
    },
}


class ModelSource(Struct, frozen=True, eq=False, dict=True, weakref=True):
    """A model file's bytes, which never change, and its path if it has one."""

    data: memoryview
    path: Path | None = None
    cache_dir: Path | None = None
    external_files: dict[str, ModelSource] = field(default_factory=dict)
    """The external data files opened so far, by their locations in the model."""
    external_data_directory: Path | None = None
    """The directory of the external data files, if not that of `path`."""
    expected_digests: dict[str, str] = field(default_factory=dict)
    """After unpickling, the digest that each external data file had in the pickled runtime."""
    is_public: bool = False
    """Whether the bytes came from a file that every user could read."""

    @staticmethod
    def open(
        source: ModelSourceLike, cache_dir: Path | None = None, while_copying: Callable[[str], object] | None = None
    ) -> ModelSource:
        """Take a snapshot. If that needs a private copy, `while_copying` is called meanwhile with the format."""
        if isinstance(source, bytes | bytearray | memoryview):
            return ModelSource(memoryview(bytes(source)))
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"expected a model's path or bytes, got {type(source).__name__}")
        path = Path(source).absolute()
        with _open_file(path, os.fspath(source)) as file:
            other_work = None
            if file.seekable():  # So that a checkpoint of gigabytes is refused before it is copied.
                format_name = detect_format(ModelSource(memoryview(os.pread(file.fileno(), _HEAD_BYTES, 0)), path))
                other_work = while_copying and functools.partial(while_copying, format_name)
            return _snapshot_source(file, path, resolve_cache_directory(cache_dir), other_work)

    def open_external_file(self, name: str, locate: Callable[[str], Path]) -> ModelSource:
        """Return the snapshot of external data file `name`, which is taken on first use at `locate(name)`."""
        if name not in self.external_files:
            path = locate(name)
            with _open_file(path, name) as file:
                external_file = _snapshot_source(file, path, self.cache_dir)
            if name in self.expected_digests and external_file.digest != self.expected_digests[name]:
                raise ModelError(f"the external data {str(path)!r} differs from that of the model that was pickled")
            self.external_files[name] = external_file
        return self.external_files[name]

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 digest of `data`. That of a blob is its name, so its bytes are not read."""
        mapping = self.data.obj
        if isinstance(mapping, MappedFile) and mapping.blob_path and self.data.nbytes == memoryview(mapping).nbytes:
            return mapping.blob_path.stem
        return compute_sha256(self.data)

    def release_pages(self) -> None:
        """Drop the resident pages of the mapped files, which are not needed once their weights are packed."""
        for file in (self, *self.external_files.values()):
            if isinstance(file.data.obj, MappedFile):
                file.data.obj.release_pages()

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to_record(
            "file",
            data=bytes(self.data),
            path=self.path and os.fspath(self.path),
            external_data_directory=self.external_data_directory and os.fspath(self.external_data_directory),
            external_sha256={location: file.digest for location, file in self.external_files.items()},
        )

    def __str__(self) -> str:
        return repr(self.path.name) if self.path else "the model"


@contextlib.contextmanager
def _open_file(path: Path, name: str) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name!r}: {getattr(error, 'strerror', None) or error}") from error
    except MemoryError:
        raise ModelError(f"cannot read {name!r}: it does not fit in memory") from None


def _snapshot_source(
    file: BinaryIO, path: Path, cache_dir: Path | None, while_copying: Callable[[], object] | None = None
) -> ModelSource:
    is_public = is_world_readable(path)
    data = take_snapshot(file, cache_dir, is_public=is_public, while_copying=while_copying)
    return ModelSource(data, path, cache_dir, is_public=is_public)


def detect_format(file: ModelSource) -> str:
    head = bytes(file.data[:_HEAD_BYTES])
    if head[4:8] == b"TFL3":
        return "tflite"
    if not head:
        raise ModelError(f"{file} is empty")
    description = next(
        (text for magic, text in _NON_MODEL_FORMATS.items() if head.lstrip().lower().startswith(magic)), None
    )
    if head.startswith(b"PK\x03\x04"):
        description = "a PyTorch checkpoint: export it to ONNX" if b".pkl" in head else "a zip archive: unpack it first"
    elif _is_tar_header(head):
        description = "a tar archive: unpack it first"
    elif head[8:10] == b'{"' and head[4:8] == bytes(4):
        description = "a safetensors file, which holds weights but no graph"
    if description:
        raise ModelError(f"{file} is not an ONNX or TFLite model but {description}")
    return "onnx"


def _is_tar_header(head: bytes) -> bool:
    """A model can hold the magic bytes by chance, so the header's checksum decides."""
    if head[257:262] != b"ustar":
        return False
    import tarfile

    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
