"""CachedWeights: stores the constants of plans in the cache's blobs, so that entries share them."""

import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnrt.executor.memory import ALIGNMENT, get_memory_owner, round_up
from nnrt.io import cache_directory
from nnrt.io.memory_map import MappedFile
from nnrt.io.permissions import restrict_mode

MIN_BLOB_BYTES = 1 << 20

type BlobLocation = tuple[str, int]
"""The digest of a blob, and an offset in it."""


def locate_in_blob(array: np.ndarray) -> tuple[Path, int] | None:
    """Return the path of the mapped blob that `array` is a view of, and the offset of its first element."""
    base = get_memory_owner(array)
    if not isinstance(base, MappedFile) or base.blob_path is None:
        return None
    return base.blob_path, _get_address(array) - _get_address(np.frombuffer(base, np.uint8))


def _get_address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class CachedWeights:
    """The blobs of one model's entries: those of its signatures and streams."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._blobs: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._stored: dict[tuple[int, int], tuple[weakref.ref[np.ndarray], BlobLocation]] = {}
        """The location of each constant that was stored, by address and size. It holds while that constant lives."""
        self.unadopted_constants: list[np.ndarray] = []
        """Constants that were loaded, and that the ConstantStore has not seen: it would read their pages."""

    def open_blob(self, digest: str) -> np.ndarray | None:
        """Return the bytes of the blob `digest`, or None if it is missing or damaged."""
        if (data := self._blobs.get(digest)) is None and (blob := cache_directory.open_blob(self.directory, digest)):
            data = self._blobs[digest] = np.frombuffer(blob, np.uint8)
        return data

    def store_constants(self, constants: Iterable[np.ndarray], mode: int) -> dict[int, BlobLocation]:
        """Write those of `constants` that are in no blob to a new one, and return each one's location by its `id`.

        If the new ones are too small for a blob, they get no location.
        """
        arrays = {id(array): array for array in constants}
        self._stored = {key: value for key, value in self._stored.items() if value[0]() is not None}
        locations = {key: location for key, array in arrays.items() if (location := self._find_location(array))}
        digests = {digest for digest, _ in locations.values()}
        for digest in digests:
            restrict_mode(self.directory / f"{digest}.blob", mode)
        lost_digests = {digest for digest in digests if not cache_directory.open_blob(self.directory, digest)}
        locations = {key: location for key, location in locations.items() if location[0] not in lost_digests}
        new_arrays = [array for key, array in arrays.items() if key not in locations]
        if sum(array.nbytes for array in new_arrays) >= MIN_BLOB_BYTES:
            chunks = [chunk for array in new_arrays for chunk in (array, bytes(-array.nbytes % ALIGNMENT))]
            digest, offset = cache_directory.compute_sha256(*chunks), 0
            cache_directory.store_blob(self.directory, digest, mode, lambda file: file.writelines(chunks))
            for array in new_arrays:
                locations[id(array)] = digest, offset
                self._stored[_get_address(array), array.nbytes] = weakref.ref(array), (digest, offset)
                offset += round_up(array.nbytes)
        return locations

    def _find_location(self, array: np.ndarray) -> BlobLocation | None:
        if stored := self._stored.get((_get_address(array), array.nbytes)):
            return stored[1]
        location = locate_in_blob(array)
        return (location[0].stem, location[1]) if location and location[0].parent == self.directory else None
