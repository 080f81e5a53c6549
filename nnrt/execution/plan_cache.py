"""The plan cache: a model's programs in one file, an entry, and its packed weights in blobs. Later processes map both.

An entry is a prefix (magic, the header's length, a CRC-32 of all that follows), a JSON header, and the arrays that are
in no blob, at aligned offsets. An entry that is corrupt or stale, or lacks a blob, is ignored and rebuilt.
"""

import dataclasses
import functools
import json
import os
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from nnrt.errors import Error
from nnrt.execution.cached_weights import BlobLocation, CachedWeights
from nnrt.executor.memory import ALIGNMENT, round_up, view_as_bytes
from nnrt.executor.program import DebugInfo, Program, TensorBinding
from nnrt.extension_registry import EXTENSIONS
from nnrt.graph import ModelGraph, Quantization, TensorSpec, Variable
from nnrt.io import cache_directory
from nnrt.io.memory_map import MappedFile
from nnrt.io.model_source import ModelSource
from nnrt.io.permissions import get_cache_mode, restrict_mode
from nnrt.limits import limits
from nnrt.planner.plan import Extent, KernelCall, Plan, Step
from nnrt.target.cpu_target import CPU_TARGET
from nnrt.target.thresholds import thresholds
from nnrt.version import __version__

_PREFIX = struct.Struct("<8sII")
_MAGIC = b"nnrtplan"


class CachedPlan(NamedTuple):
    program: Program
    plan: Plan
    is_general: bool


class CacheContents(Struct, frozen=True):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variables: list[Variable]
    external_digests: dict[str, str]
    """The digest of each file of external data."""
    plans: list[CachedPlan]
    first_sizes: dict[tuple[int, int], int]
    varying: list[tuple[int, int]]

    @staticmethod
    def from_model(
        model: ModelGraph,
        plans: list[CachedPlan],
        first_sizes: dict[Any, int],
        varying: set[Any],
    ) -> CacheContents:
        files = model.source.external_files if model.source else {}
        external_digests = {name: file.digest for name, file in files.items()}
        return CacheContents(
            model.inputs,
            model.outputs,
            model.variables,
            external_digests,
            plans,
            first_sizes,
            sorted(varying),
        )


# The only classes that decoding an entry can instantiate.
_RECORD_CLASSES: dict[str, Any] = {
    record_class.__name__: record_class
    for record_class in (
        CacheContents,
        CachedPlan,
        TensorSpec,
        Quantization,
        Variable,
        Program,
        TensorBinding,
        DebugInfo,
        Plan,
        Step,
        KernelCall,
        Extent,
    )
}
_CONSTRUCTORS: dict[str, Any] = {"tuple": tuple, "dict": dict, "bytes": bytes.fromhex, "dtype": np.dtype}


class CacheEntry:
    """The plans of `source` for one `key`, under the process's settings at the time of construction."""

    def __init__(self, weights: CachedWeights, source: ModelSource, *key: object) -> None:
        self.weights, self._source, self._key, self._settings = weights, source, key, _get_planner_settings()
        full_key = _identify_installation(), CPU_TARGET, self._settings, source.digest, key
        self.path = weights.directory / f"{cache_directory.compute_sha256(repr(full_key).encode())[:40]}.plan"
        self._is_outdated = False
        self._blobs: dict[str, np.ndarray] = {}

    def derive_entry(self, detail: object) -> CacheEntry:
        return CacheEntry(self.weights, self._source, *self._key, detail)

    def is_current(self) -> bool:
        """Return whether the entry exists, and was built from the source's current external data."""
        if self.contents is None:
            return False
        opened_files = dict(self._source.external_files)
        if all(self._get_external_digest(name) == digest for name, digest in self.contents.external_digests.items()):
            for path in (self.path, *(self.weights.directory / f"{digest}.blob" for digest in self._blobs)):
                restrict_mode(path, self._get_mode())
            cache_directory.record_use(self.path)
            return True
        # Only the reader checks that a location stays inside the model's directory, so it must open these itself.
        for name in self._source.external_files.keys() - opened_files.keys():
            del self._source.external_files[name]
        self.contents = None
        return False

    def _get_external_digest(self, name: str) -> str | None:
        source = self._source
        directory = source.external_data_directory or (source.path and source.path.parent)
        if name in source.external_files:
            return source.external_files[name].digest
        try:
            is_file = directory and os.path.isfile(directory / name)
            return source.open_external_file(name, directory.joinpath).digest if directory and is_file else None
        except Error:
            return None

    def _get_mode(self) -> int:
        return get_cache_mode(all(file.is_public for file in (self._source, *self._source.external_files.values())))

    @functools.cached_property
    def contents(self) -> CacheContents | None:
        try:
            with self.path.open("rb") as file:
                data = memoryview(MappedFile(file))
            magic, length, checksum = _PREFIX.unpack_from(data)
        except OSError, struct.error:
            return None
        if magic != _MAGIC or zlib.crc32(data[_PREFIX.size :], length) != checksum:
            return None
        end = _PREFIX.size + length
        try:
            decode = functools.partial(self._decode_object, data[round_up(end) :])
            return json.loads(bytes(data[_PREFIX.size : end]), object_hook=decode)
        except FileNotFoundError:
            return None

    def _decode_object(self, arrays: memoryview, tagged: dict[str, Any]) -> Any:
        ((tag, value),) = tagged.items()
        if tag == "array":
            return np.ndarray(value[1], value[0], arrays, value[2])
        if tag == "constant":
            digest, offset, size = value
            if (blob := self.weights.open_blob(digest)) is None:
                raise FileNotFoundError(digest)
            return self._blobs.setdefault(digest, blob)[offset : offset + size]
        return _CONSTRUCTORS[tag](value) if tag in _CONSTRUCTORS else _RECORD_CLASSES[tag](*value)

    def write(self, contents: CacheContents) -> None:
        """Once the settings have changed, plans no longer match the key, and the entry is never written again."""
        self._is_outdated |= self._settings != _get_planner_settings()
        constants = {id(x): x for cached in contents.plans for x in cached.program.constants}.values()
        if self._is_outdated or sum(x.nbytes for x in constants) > cache_directory.get_max_bytes():
            return
        mode = self._get_mode()

        def encode_entry() -> list[Any]:
            encoder = _Encoder(self.weights.store_constants(constants, mode))
            header = json.dumps(encoder.encode(contents), separators=(",", ":")).encode()
            chunks = [header, bytes(-(_PREFIX.size + len(header)) % ALIGNMENT), *encoder.chunks]
            checksum = functools.reduce(lambda partial, chunk: zlib.crc32(chunk, partial), chunks, len(header))
            return [_PREFIX.pack(_MAGIC, len(header), checksum), *chunks]

        cache_directory.write_entry(self.path, mode, encode_entry)


@functools.cache
def _identify_installation() -> object:
    """Return a fingerprint of the installed code: each file's size and modification time, and the versions."""
    files, directories = [], [os.path.dirname(os.path.dirname(__file__))]
    while directories:
        for entry in os.scandir(directories.pop()):
            if entry.name.endswith((".py", ".so", ".json")):
                files.append((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns))
            elif entry.is_dir() and entry.name != "__pycache__":
                directories.append(entry.path)
    return sorted(files), __version__, np.__version__


def _get_planner_settings() -> object:
    """Return the mutable, process-wide state that a plan depends on.

    The names of extensions suffice, because a plan that calls one is never stored.
    """
    return dataclasses.astuple(limits), structs.astuple(thresholds), sorted(EXTENSIONS), os.environ.get("NNRT_SKIP")


class _Encoder:
    """Encodes values as JSON: every container is an object with one key, which names its type."""

    def __init__(self, locations: dict[int, BlobLocation]) -> None:
        self._locations = locations
        self.chunks: list[Any] = []
        self._offsets: dict[int, int] = {}
        self._size = 0

    def encode(self, value: Any) -> Any:
        if type(value).__name__ in _RECORD_CLASSES:
            fields = [getattr(value, name) for name in type(value).__match_args__]
            return {type(value).__name__: list(map(self.encode, fields))}
        if isinstance(value, np.ndarray):
            if location := self._locations.get(id(value)):
                return {"constant": [*location, value.nbytes]}
            return {"array": [value.dtype.str, value.shape, self._append_array(value)]}
        if isinstance(value, dict):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple | list):
            items = list(map(self.encode, value))
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, np.dtype | bytes):
            return {"bytes": value.hex()} if isinstance(value, bytes) else {"dtype": value.str}
        return value.item() if isinstance(value, np.generic) else value

    def _append_array(self, array: np.ndarray) -> int:
        if id(array) not in self._offsets:
            self._offsets[id(array)] = self._size
            self.chunks += [view_as_bytes(array), bytes(-array.nbytes % ALIGNMENT)]
            self._size += round_up(array.nbytes)
        return self._offsets[id(array)]
