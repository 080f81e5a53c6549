"""CudaDevice: the public handle of an NVIDIA GPU. It imports NVIDIA's packages only to prepare a step."""

import importlib.util
import operator
from collections.abc import Sequence
from typing import Any

from nnrt.backend.device import Device, StepFunction, StepSettings
from nnrt.backend.device_arrays import DeviceArray
from nnrt.errors import InputError, UnsupportedError
from nnrt.graph import ModelGraph, Operand, Operation

_NOMINAL_COST = 0.5
_DLPACK_CUDA = 2  # kDLCUDA


class CudaDevice(Device):
    """Runs steps on the NVIDIA GPU `index`, each as one CUDA graph with its loops. Requires the extra `cuda`.

    If `CpuDevice` is listed too, a step moves to the GPU only if that is estimated to be faster, transfers included.
    """

    name = "cuda"
    supports_stores = True

    def __init__(self, index: int = 0) -> None:
        self.index = operator.index(index)
        if self.index < 0:
            raise InputError(f"index must not be negative, got {index}")
        if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("nvmath")):
            raise UnsupportedError("CudaDevice requires NVIDIA's packages: install nnrt with its extra `cuda`")

    def cost(self, operation: Operation, preference: str) -> float | None:
        """Return one cost for every supported operation, so that steps are as large as possible, or else None."""
        from nnrt.devices.cuda.backend import is_supported

        return _NOMINAL_COST if is_supported(operation) else None

    def accepts_step(self, operations: Sequence[Operation], transferred: Sequence[Operand], threads: int) -> bool:
        """Return whether the step's work outweighs its launch and transfers."""
        from nnrt.devices.cuda.costs import is_faster_than_cpu

        return is_faster_than_cpu(operations, transferred, threads)

    def import_array(self, value: Any) -> DeviceArray | None:
        """Return `value` without a copy if it is a DLPack tensor on a GPU, or else None."""
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] != _DLPACK_CUDA:
            return None
        from nnrt.devices.cuda.runtime.arrays import CudaArray
        from nnrt.devices.cuda.runtime.driver import open_gpu

        return CudaArray.from_dlpack(open_gpu(self.index), value)

    def prepare(self, model: ModelGraph) -> StepFunction:
        """Generate and compile the step's kernels, and copy its constants to the GPU."""
        from nnrt.devices.cuda.pipeline import plan_cuda_program
        from nnrt.devices.cuda.runtime.driver import open_gpu
        from nnrt.devices.cuda.runtime.step import CudaStep

        gpu, settings = open_gpu(self.index), StepSettings.from_model(model)
        return CudaStep(gpu, model, plan_cuda_program(model, settings.loop_timeout), settings.cache_dir)
