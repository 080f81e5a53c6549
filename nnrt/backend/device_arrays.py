"""Arrays in a device's memory, and the host arrays that stand for them in the executor."""

import abc
from typing import Any

import numpy as np


class DeviceArray(abc.ABC):
    """A dense array at `address` in a device's memory."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_writable: bool

    @abc.abstractmethod
    def download(self, target: np.ndarray) -> None:
        """Fill the dense host array `target`."""

    @abc.abstractmethod
    def upload(self, source: np.ndarray) -> None:
        """Copy the dense host array `source` to the start of this array."""

    @abc.abstractmethod
    def fill_zeros(self) -> None:
        """Set every byte to 0."""


class ResidentArray(np.ndarray):
    """A host array whose value is in `device_array`.

    The executor binds it as any other. Its own memory is valid, but is neither touched nor current until `synchronize`.
    """

    device_array: DeviceArray | None = None
    is_stale = False

    @staticmethod
    def wrap(placeholder: np.ndarray, device_array: DeviceArray, *, is_stale: bool = True) -> ResidentArray:
        array = placeholder.view(ResidentArray)
        array.device_array, array.is_stale = device_array, is_stale
        return array

    def synchronize(self) -> None:
        if self.is_stale and self.device_array:
            self.device_array.download(self)
            self.is_stale = False

    def release(self) -> np.ndarray:
        """Return the host's memory as a plain array, with the value that a step may have stored on the device."""
        self.is_stale = True
        self.synchronize()
        return self.view(np.ndarray)

    def copy(self, order: Any = "C") -> Any:
        """Return a plain array with the current value. State reads its variables only through this method."""
        self.synchronize()
        return np.array(self, order=order)
