"""Resolves external data locations, and rejects any that is outside the model's directory."""

import os
from pathlib import Path

from nnrt.errors import ModelError

_MAX_SYMLINK_DEPTH = 40
_BLOB_DIRECTORY_NAME = "blobs"
_SHARED_STORE_MARKER_NAME = ".huggingface-shared-blobs"


def resolve_external_data(location: str, model_path: Path | None, directory: Path | None = None) -> Path:
    """Return the real path of the file at `location` in `directory`, which defaults to that of `model_path`."""
    if directory is None:
        if model_path is None:
            raise ModelError(f"the model has external data in {location!r}: load it from its path, not from bytes")
        directory = model_path.parent
    path = Path(os.path.realpath(directory / location))
    is_relative = not os.path.isabs(location) and ".." not in Path(os.path.normpath(location)).parts
    if not is_relative or not (path.is_relative_to(directory.resolve()) or _is_stored_with_model(path, model_path)):
        raise ModelError(f"the external data {location!r} lies outside the model's directory {str(directory)!r}")
    if not os.path.isfile(path):
        raise ModelError(f"the external data {location!r} is not a file in {str(directory)!r}")
    return path


def _is_stored_with_model(path: Path, model_path: Path | None) -> bool:
    """Whether `model_path` is a symbolic link into the storage that holds the real file `path`.

    In the Hugging Face cache, each file of a snapshot links to `<cache>/<repository>/blobs/<etag>`. That is a
    regular file, or another link to `<cache>/blobs/<prefix>/<hash>` in the store that all repositories share.
    """
    target_directories = _list_link_target_directories(model_path) if model_path else []
    if path.parent in target_directories[-1:]:
        return True
    for directory in target_directories:
        shared_store = directory.parent.parent / _BLOB_DIRECTORY_NAME
        is_shared = path.parent.parent == shared_store and os.path.isfile(shared_store / _SHARED_STORE_MARKER_NAME)
        if directory.name == _BLOB_DIRECTORY_NAME and (path.parent == directory or is_shared):
            return True
    return False


def _list_link_target_directories(path: Path) -> list[Path]:
    """Return the real directory of each target in the chain of symbolic links that starts at `path`."""
    directories: list[Path] = []
    while path.is_symlink() and len(directories) < _MAX_SYMLINK_DEPTH:
        path = path.parent / path.readlink()
        directories.append(path.parent.resolve())
    return directories
