"""Implements ONNX Runtime's option classes.

An option that only tunes its internals is accepted. One that can change a result is implemented or rejected.
"""

import enum
import operator
import re
from collections.abc import Buffer, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnrt.compat.environment import OrtEpDevice, OrtExecutionProviderDevicePolicy
from nnrt.compat.errors import Fail, InvalidArgument
from nnrt.compat.ort_value import OrtValue
from nnrt.errors import UnsupportedError

EXTERNAL_DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
OPTIMIZED_DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"
ARENA_SHRINKAGE_KEY = "memory.enable_memory_arena_shrinkage"

# Keys for threads, memory, logging, other providers and optimizations. A key that only permits a less accurate
# result is among them, since the accurate result satisfies it.
_TUNING_KEYS = re.compile(
    r"(ep|memory|mlas|optimization)\..*|session\.("
    r"(intra|inter)_op[._].*|force_spinning_stop|dynamic_block_base|use_per_session_threads|execution_mode|log_.*"
    r"|disable_(prepacking|cpu_ep_fallback|quant_qdq|double_qdq_remover|qdq_constant_folding|aot_function_inlining)"
    r"|enable_(cpu_mem_arena|mem_pattern|quant_qdq_cleanup|dq_matmulnbits_fusion)|graph_optimization.*|prepack\..*"
    r"|use_(env_allocators|device_allocator_for_initializers|ort_model_bytes_.*|deterministic_compute)"
    r"|qdqisint8allowed|qdq_matmulnbits_accuracy_level|x64quantprecision|external_data_loader\..*"
    r"|allow_released_opsets_only|strict_shape_type_inference|save_external_.*|optimized_model_external_initializers_.*"
    r"|use_external_initializer_file_buffers_directly|disable_model_compile|fail_on_suboptimal_compiled_model"
    r"|function_expansion_.*|kernel_dispatch_policy|qdq_matmulnbits_block_size|enable_saved_runtime_optimizations"
    r"|.*layer_assignment.*|node_partition_config_file|resource_cuda_partitioning_settings|strict_workspace_.*"
    r")"
)
_DEFAULT_ENTRIES = {
    "session.set_denormal_as_zero": "0",
    "session.load_model_format": "ONNX",
    "session.save_model_format": "ONNX",
}


class GraphOptimizationLevel(enum.IntEnum):
    """Values of `SessionOptions.graph_optimization_level`. nnrt optimizes fully at every level."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Values of `SessionOptions.execution_mode`, which has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Values of `SessionOptions.execution_order`, which has no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _CommonOptions:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Fail(f"{type(self).__name__} has no configuration entry with the key {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_CommonOptions):
    """Options for an `InferenceSession`.

    Of the attributes, only `intra_op_num_threads`, `optimized_model_filepath` and those for profiling have an effect.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _providers: list[str] = field(default_factory=list, repr=False)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    _external_files: dict[str, memoryview] = field(default_factory=dict, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set `key` to `value`. Raise UnsupportedError for an unknown key or an unimplemented setting."""
        is_default = _DEFAULT_ENTRIES.get(key) == value
        if not (is_default or key == EXTERNAL_DATA_DIRECTORY_KEY or _TUNING_KEYS.fullmatch(key)):
            raise UnsupportedError(f"nnrt.compat does not implement the session configuration entry {key}={value!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Return the value of `key`. Raise a RuntimeError if it was not set."""
        return self._get_entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every input dimension called `name` to `size`."""
        self._sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix every input dimension with this `denotation`, compared case-insensitively, to `size`."""
        self._sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replace the value of the model's initializer `name`. It must have the same type and shape."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Call `add_initializer` for each pair. The external data that they replace need not exist."""
        _require_equal_lengths(names, values)
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Buffer], lengths: Sequence[int]
    ) -> None:
        """Supply the contents of the external data files at the locations `names`."""
        _require_equal_lengths(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_files[name] = memoryview(buffer).cast("B")[:length]

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """Request a provider, as the `providers` argument of `InferenceSession` does."""
        self._providers.append(name)

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> None:
        """Request the provider of `devices`, which come from `get_ep_devices`."""
        self._providers += [device.ep_name for device in devices]

    def has_providers(self) -> bool:
        """Return whether a provider was added."""
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Do nothing: every policy selects the CPU."""

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Any]) -> None:
        """Do nothing: the CPU is the only device to select."""

    def set_load_cancellation_flag(self, value: bool) -> None:
        """Do nothing: as in ONNX Runtime, a load may complete despite the request."""

    def register_custom_ops_library(self, path: str) -> None:
        """Do not load the library. A model that needs one of its operators is refused, with the operator's name."""


@dataclass(slots=True, eq=False)
class RunOptions(_CommonOptions):
    """Options for a run. Of the attributes, only `terminate` has an effect: setting it, from any thread,
    cancels the runs that use it.
    """

    only_execute_path_to_fetches: bool = False
    cancelled: bytearray = field(default_factory=lambda: bytearray(1), repr=False)
    """The flag that the executor reads."""

    @property
    def terminate(self) -> bool:
        """Whether the runs that use these options are cancelled."""
        return bool(self.cancelled[0])

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self.cancelled[0] = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set `key` to `value`. `memory.enable_memory_arena_shrinkage` frees the working memory after each run.

        The other run entries configure only ONNX Runtime's providers.
        """
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Return the value of `key`. Raise a RuntimeError if it was not set."""
        return self._get_entry(key)


def _require_equal_lengths(*arguments: Sequence[Any]) -> None:
    lengths = list(map(len, arguments))
    if len(set(lengths)) > 1:
        raise InvalidArgument(f"expected lists of equal lengths, got the lengths {lengths}")
