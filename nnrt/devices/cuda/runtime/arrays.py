"""CudaArray: an array in a GPU's memory, which is another library's tensor or holds a variable."""

import functools
import math
from typing import Any

import numpy as np
from cuda.bindings import driver

from nnrt.backend.device_arrays import DeviceArray
from nnrt.devices.cuda.runtime.driver import Gpu, call_driver
from nnrt.errors import InputError

_MAX_POOLED_BYTES = 1 << 30


@functools.cache
def _create_pool(gpu: Gpu) -> Any:
    """A variable is allocated in each call, which takes a microsecond from a pool that keeps its memory."""
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu.index
    pool = call_driver(driver.cuMemPoolCreate, properties)
    attribute = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call_driver(driver.cuMemPoolSetAttribute, pool, attribute, driver.cuuint64_t(_MAX_POOLED_BYTES))
    return pool


class CudaArray(DeviceArray):
    def __init__(self, gpu: Gpu, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], view: Any) -> None:
        """`view` is the DLPack view that keeps another library's memory alive, or None."""
        self._gpu, self._view, self.is_writable = gpu, view, not (view and view.readonly)
        self.address, self.dtype, self.shape = address, dtype, shape

    @staticmethod
    def allocate(gpu: Gpu, dtype: np.dtype[Any], shape: tuple[int, ...]) -> CudaArray:
        """The memory may be used after the next `Gpu.copy_memory`, which is ordered after the allocation."""
        with gpu.make_current():
            size = max(math.prod(shape) * dtype.itemsize, 1)
            address = call_driver(driver.cuMemAllocFromPoolAsync, size, _create_pool(gpu), gpu.copy_stream)
        array = CudaArray(gpu, int(address), dtype, shape, None)
        gpu.release_with(array, lambda address: driver.cuMemFreeAsync(address, gpu.copy_stream), address)
        return array

    @staticmethod
    def from_dlpack(gpu: Gpu, tensor: Any) -> CudaArray:
        """Wait for the work that the tensor's library has queued on it."""
        from cuda.core.utils import StridedMemoryView

        with gpu.make_current():
            try:
                view = StridedMemoryView.from_dlpack(tensor, int(gpu.copy_stream))
                dtype, shape = np.dtype(view.dtype), tuple(view.shape)
            except (BufferError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"cannot import a GPU tensor through DLPack: {error}") from error
            call_driver(driver.cuStreamSynchronize, gpu.copy_stream)
        dense_strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        strides = zip(shape, view.strides or (), dense_strides, strict=False)
        if 0 not in shape and any(size > 1 and stride != expected for size, stride, expected in strides):
            raise InputError(f"a GPU tensor must be contiguous, got shape {shape} with strides {view.strides}")
        return CudaArray(gpu, view.ptr, dtype, shape, view)

    def download(self, target: np.ndarray) -> None:
        self._gpu.copy_memory(target.ctypes.data, self.address, target.nbytes)

    def fill_zeros(self) -> None:
        byte_count, stream = math.prod(self.shape) * self.dtype.itemsize, self._gpu.copy_stream
        with self._gpu.make_current():
            call_driver(driver.cuMemsetD8Async, self.address, 0, byte_count, stream)
            call_driver(driver.cuStreamSynchronize, stream)

    def upload(self, source: np.ndarray) -> None:
        self._gpu.copy_memory(self.address, source.ctypes.data, source.nbytes)
