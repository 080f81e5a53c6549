"""Gpu: one CUDA device's context and memory, through the driver API."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver

from nnrt.errors import ExecutionError
from nnrt.executor.memory import view_as_bytes
from nnrt.io.cache_directory import compute_sha256

MIN_DRIVER_VERSION = 13000
_Attribute = driver.CUdevice_attribute


def call_driver(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a driver function, and return its result, or the list of several. Raise ExecutionError if it fails."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise create_driver_error(function.__name__, status)
    return results[0] if len(results) == 1 else results


def create_driver_error(function_name: str, status: int) -> ExecutionError:
    result = driver.CUresult(status)
    description = driver.cuGetErrorString(result)[1] or b""
    return ExecutionError(f"{function_name} failed with {result.name}: {description.decode()}")


@functools.cache
def _initialize_driver() -> int:
    """Return the id of the process that did it."""
    try:
        call_driver(driver.cuInit, 0)
    except RuntimeError as error:
        raise ExecutionError(f"cannot load the NVIDIA driver: {error}") from error
    if (version := call_driver(driver.cuDriverGetVersion)) < MIN_DRIVER_VERSION:
        raise ExecutionError(
            f"the NVIDIA driver supports CUDA {version // 1000}, expected {MIN_DRIVER_VERSION // 1000} or later"
        )
    return os.getpid()


def check_process() -> None:
    if _initialize_driver() != os.getpid():
        raise ExecutionError('CUDA cannot be used after fork: start the process with "spawn" or "forkserver"')


class Allocation:
    """Memory that is freed with this object. A host allocation has the same address on the GPU."""

    def __init__(self, gpu: Gpu, size: int, *, is_host: bool = False) -> None:
        self.size, self.is_host = size, is_host
        try:
            if is_host:
                address = call_driver(driver.cuMemHostAlloc, max(size, 1), driver.CU_MEMHOSTALLOC_DEVICEMAP)
            else:
                address = call_driver(driver.cuMemAlloc, max(size, 1))
        except ExecutionError as error:
            raise ExecutionError(
                f"cannot allocate {size} bytes {'for' if is_host else 'on'} {gpu.name}: {error}"
            ) from None
        self.address = int(address)
        gpu.release_with(self, driver.cuMemFreeHost if is_host else driver.cuMemFree, address)


class Gpu:
    """Driver calls for this GPU, and Allocations, are made inside `make_current`."""

    def __init__(self, index: int) -> None:
        if index >= (count := call_driver(driver.cuDeviceGetCount)):
            raise ExecutionError(f"there is no CUDA device with index={index}: the driver has {count}")
        self.index, device = index, call_driver(driver.cuDeviceGet, index)
        self.name = call_driver(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        major, minor, self.multiprocessor_count = (
            call_driver(driver.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                _Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        self.architecture = f"sm_{major}{minor}"
        self.context = call_driver(driver.cuDevicePrimaryCtxRetain, device)  # Other libraries share it.
        self._constants: weakref.WeakValueDictionary[str, Allocation] = weakref.WeakValueDictionary()
        with self.make_current():
            self.copy_stream = self.create_stream()

    @contextlib.contextmanager
    def make_current(self) -> Iterator[None]:
        """Make the context current on this thread, and restore the application's afterwards."""
        check_process()
        call_driver(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        """Call `release(handle)` when `owner` is collected, unless the process is exiting or is a forked child."""

        def release_handle() -> None:
            with contextlib.suppress(ExecutionError), self.make_current():
                release(handle)

        weakref.finalize(owner, release_handle).atexit = False

    def upload_constant(self, array: np.ndarray) -> Allocation:
        """Return device memory with the bytes of `array`. All plans share equal constants."""
        data = view_as_bytes(array)
        if not (allocation := self._constants.get(digest := compute_sha256(data))):
            allocation = Allocation(self, data.nbytes)
            self.copy_memory(allocation.address, data.ctypes.data, data.nbytes)
            self._constants[digest] = allocation
        return allocation

    def copy_memory(self, target: int, source: int, byte_count: int) -> None:
        """Copy between addresses on the host or on any GPU, and wait, since no step's stream is ordered after this."""
        with self.make_current():
            call_driver(driver.cuMemcpyAsync, target, source, byte_count, self.copy_stream)
            call_driver(driver.cuStreamSynchronize, self.copy_stream)

    def create_stream(self) -> Any:
        return call_driver(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)


_open_gpu = functools.cache(Gpu)


def open_gpu(index: int) -> Gpu:
    check_process()
    return _open_gpu(index)
