"""Implements ONNX Runtime's module functions and its descriptions of devices and memory, for the CPU only."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nnrt.compat.errors import Fail
from nnrt.version import __version__

ONNXRUNTIME_VERSION = "1.32.0"
"""The release whose interface this follows. Programs compare it to choose which of its features to use."""
CPU_PROVIDER = "CPUExecutionProvider"
_OTHER_PROVIDER_PREFIXES = (
    "Tensorrt CUDA MIGraphX OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML Dml Rknpu WebNN WebGpu Xnnpack CANN Azure"
).split()


class OrtHardwareDeviceType(enum.IntEnum):
    """Values of `OrtHardwareDevice.type`."""

    CPU = 0
    GPU = 1
    NPU = 2


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    """Arguments of `SessionOptions.set_provider_selection_policy`."""

    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


class OrtAllocatorType(enum.IntEnum):
    """Values of `OrtMemoryInfo.allocator_type`."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    """Values of `OrtMemoryInfo.mem_type`."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtHardwareDevice:
    """The processor, as `OrtEpDevice.device`."""

    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    """A provider with its device, as returned by `get_ep_devices`."""

    ep_name: str = CPU_PROVIDER
    ep_vendor: str = "nnrt"
    ep_metadata: dict[str, str] = field(default_factory=dict)
    ep_options: dict[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)


@dataclass(frozen=True)
class OrtMemoryInfo:
    """The description of an allocator."""

    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT


class OrtArenaCfg:
    """The settings of ONNX Runtime's arena allocator, which have no effect."""

    def __init__(self, *settings: int | Mapping[str, int]) -> None: ...


class OrtDevice:
    """The CPU, which holds every `OrtValue`."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """Return the device, whose name must be `"cpu"`."""
        require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return OrtHardwareDeviceType.CPU


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Fail(f"nnrt.compat has no memory on the device {device_type!r}: expected 'cpu'")


def get_available_providers() -> list[str]:
    """Return `["CPUExecutionProvider"]`."""
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    """Return the provider names that ONNX Runtime defines, against which programs validate their arguments."""
    return [*(f"{prefix}ExecutionProvider" for prefix in _OTHER_PROVIDER_PREFIXES), CPU_PROVIDER]


def get_ep_devices() -> list[OrtEpDevice]:
    """Return the CPU provider's device."""
    return [OrtEpDevice()]


def get_version_string() -> str:
    """Return the version of ONNX Runtime whose interface is implemented, not the version of nnrt."""
    return ONNXRUNTIME_VERSION


def get_build_info() -> str:
    """Return a line that names the version of nnrt."""
    return f"ORT Build Info: nnrt {__version__}, with the interface of ONNX Runtime {ONNXRUNTIME_VERSION}"


def print_debug_info() -> None:
    """Print `get_build_info()`."""
    print(get_build_info())


def get_device() -> str:
    """Return `"CPU"`."""
    return "CPU"


def has_collective_ops() -> bool:
    """Return False."""
    return False


def register_execution_provider_library(registration_name: str, library_path: str) -> None:
    """Raise a RuntimeError: providers are plug-ins of ONNX Runtime."""
    raise Fail(f"nnrt.compat cannot load the provider {registration_name!r}: use nnrt.Runtime with OnnxRuntimeDevice")


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Do nothing: sessions need no GPU libraries."""


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None) -> None:
    """Do nothing: each plan has an arena of the exact size."""


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Do nothing: all sessions share one thread pool, and each uses `intra_op_num_threads` of its threads."""


def set_default_logger_severity(severity: int) -> None:
    """Do nothing: nnrt writes no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing: nnrt writes no log."""


def set_default_logger_callback(callback: Callable[..., Any] | None, severity: int = 2) -> None:
    """Do nothing: nnrt writes no log."""


def enable_telemetry_events() -> None:
    """Do nothing: nnrt has no telemetry."""


def disable_telemetry_events() -> None:
    """Do nothing: nnrt has no telemetry."""
