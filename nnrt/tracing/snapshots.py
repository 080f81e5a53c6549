"""Copies the mutable arrays that a traced function uses, because the builder does not copy constants."""

from collections.abc import Hashable

import numpy as np


class ArraySnapshots:
    """The immutable copies of the arrays that one trace has captured."""

    def __init__(self) -> None:
        self._latest_by_view: dict[Hashable, np.ndarray] = {}

    def capture_array(self, array: np.ndarray) -> np.ndarray:
        """Return an immutable array with the current contents of `array`. Unchanged contents share one copy."""
        if not _is_mutable(array):
            return array
        view = (array.ctypes.data, array.dtype, array.shape, array.strides)
        snapshot = self._latest_by_view.get(view)
        if snapshot is None or snapshot.tobytes() != array.tobytes():
            snapshot = self._latest_by_view[view] = np.array(array)
            snapshot.flags.writeable = False
        return snapshot


def _is_mutable(array: np.ndarray) -> bool:
    return array.flags.writeable or (isinstance(array.base, np.ndarray) and _is_mutable(array.base))
