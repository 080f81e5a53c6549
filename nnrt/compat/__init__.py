"""Implements the Python interfaces of ONNX Runtime and LiteRT.

A program migrates by changing its import, or unchanged, after `install` or under `python -m nnrt.compat`.
"""

from nnrt.compat.environment import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtEpDevice,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_ep_devices,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    register_execution_provider_library,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
)
from nnrt.compat.errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, InvokeError, NoSuchFile
from nnrt.compat.interpreter import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)
from nnrt.compat.io_binding import IOBinding
from nnrt.compat.model_info import ModelMetadata, NodeArg
from nnrt.compat.model_overrides import set_seed
from nnrt.compat.ort_value import OrtValue, SparseTensor, copy_tensors
from nnrt.compat.redirection import install, uninstall
from nnrt.compat.session import InferenceSession
from nnrt.compat.session_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)

__version__ = get_version_string()
__all__ = [
    "Delegate", "ExecutionMode", "ExecutionOrder", "Fail", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "Interpreter", "InterpreterWithCustomOps", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "InvokeError",
    "ModelMetadata", "NoSuchFile", "NodeArg", "OpResolverType", "OrtAllocatorType", "OrtArenaCfg", "OrtDevice",
    "OrtEpDevice", "OrtExecutionProviderDevicePolicy", "OrtHardwareDevice", "OrtHardwareDeviceType", "OrtMemType",
    "OrtMemoryInfo", "OrtValue", "RunOptions", "SessionOptions", "SignatureRunner", "SparseTensor", "copy_tensors",
    "create_and_register_allocator", "disable_telemetry_events", "enable_telemetry_events", "get_all_providers",
    "get_available_providers", "get_build_info", "get_device", "get_ep_devices", "get_version_string",
    "has_collective_ops", "install", "load_delegate", "preload_dlls", "print_debug_info",
    "register_execution_provider_library", "set_default_logger_callback", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed", "uninstall",
]  # fmt: skip
