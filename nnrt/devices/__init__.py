"""The devices that execute the steps of a plan. Importing this package imports neither ONNX nor ONNX Runtime."""

from typing import TYPE_CHECKING

from nnrt.backend.device import Device, StepSettings
from nnrt.devices.cpu.device import CpuDevice
from nnrt.lazy_names import make_lazy_getattr

if TYPE_CHECKING:
    from nnrt.devices.cuda.device import CudaDevice
    from nnrt.devices.onnxruntime import OnnxRuntimeDevice
else:
    __getattr__ = make_lazy_getattr(__name__, (), {"CudaDevice": "cuda.device", "OnnxRuntimeDevice": "onnxruntime"})

__all__ = ["CpuDevice", "CudaDevice", "Device", "OnnxRuntimeDevice", "StepSettings"]


def __dir__() -> list[str]:
    return __all__
