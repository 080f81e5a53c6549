"""The cache key of a model that was built in code, and so has no file."""

import hashlib
import pickle
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnrt.execution.cached_weights import locate_in_blob
from nnrt.graph import ModelGraph


class _DigestPickler(pickle.Pickler):
    """Its output is only hashed. Weights that are views of a blob are identified by location, and are not read."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return NotImplemented
        if location := locate_in_blob(value):
            return tuple, ((value.dtype.str, value.shape, value.strides, location[0].stem, location[1]),)
        return tuple, ((value.dtype.str, value.shape, hashlib.sha256(np.ascontiguousarray(value).data).digest()),)


def compute_model_digest(model: ModelGraph) -> bytes | None:
    """Return a digest of the graph and its weights. None if they include shared memory or objects of this process."""
    if model.pools or any(operation.kind == "extension" for operation in model.main.walk_operations()):
        return None
    digest = hashlib.sha256()
    try:
        _DigestPickler(SimpleNamespace(write=digest.update), protocol=5).dump(model)
    except pickle.PicklingError, TypeError, AttributeError, RecursionError:
        return None
    return digest.digest()
