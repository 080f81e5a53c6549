"""Implements ONNX Runtime's `InferenceSession` on top of `nnrt.Runtime`."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from nnrt.compat import model_info, model_overrides
from nnrt.compat.environment import CPU_PROVIDER, OrtEpDevice, OrtMemoryInfo
from nnrt.compat.errors import Fail, InvalidArgument, raise_converted
from nnrt.compat.io_binding import IOBinding
from nnrt.compat.model_info import ModelMetadata, NodeArg
from nnrt.compat.ort_value import OrtValue, unwrap_value
from nnrt.compat.output_selection import select_outputs
from nnrt.compat.session_options import ARENA_SHRINKAGE_KEY, RunOptions, SessionOptions
from nnrt.compat.session_profiler import SessionProfiler
from nnrt.errors import Error, InputError
from nnrt.execution.async_execution import submit
from nnrt.execution.session import Session
from nnrt.execution.thread_count import MAX_THREADS
from nnrt.io.model_source import ModelSource, ModelSourceLike, detect_format
from nnrt.model import read_model
from nnrt.outputs import Outputs
from nnrt.runtime import Runtime
from nnrt.target.c_runtime import release_free_memory

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
_MAX_OUTPUT_SUBSETS = 8
"""The number of subsets of a model's outputs that get plans of their own. Others are taken from all outputs."""


class InferenceSession:
    """Runs the ONNX model `path_or_bytes` on the CPU, with the interface of `onnxruntime.InferenceSession`.

    A provider other than `CPUExecutionProvider` causes a warning. `provider_options` and other keyword arguments
    are ignored. The attribute `runtime` is the underlying `nnrt.Runtime`.
    """

    def __init__(
        self,
        path_or_bytes: ModelSourceLike,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: Any,
    ) -> None:
        options = sess_options or SessionOptions()
        _warn_about_other_providers(providers or options._providers)
        profiler = SessionProfiler(options.profile_file_prefix) if options.enable_profiling else None
        try:
            self.runtime = _open_runtime(path_or_bytes, options)
        except Error as error:
            raise_converted(error)
        self._output_indices = {spec.name: index for index, spec in enumerate(self.runtime.outputs)}
        self._sessions_by_outputs: dict[tuple[int, ...], Session] = {}
        self._selections: dict[tuple[str, ...], tuple[Session, list[int]]] = {}
        self._profiler, self._profiling_start_time_ns = profiler, profiler.start_time_ns if profiler else 0
        if profiler:
            profiler.record_initialization()
            self._write_profile = weakref.finalize(self, profiler.write_file)
        # Libraries read these private attributes of ONNX Runtime's sessions.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = None if is_path else path_or_bytes
        self._sess_options, self._providers = options, [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Run on `input_feed`, and compute the outputs in `output_names`, or all outputs if it is None or empty."""
        if not output_names:
            return list(self._execute(self.runtime, input_feed, run_options))
        session, indices = self._selections.get(tuple(output_names)) or self._select_outputs(output_names)
        outputs = tuple(self._execute(session, input_feed, run_options))
        return [outputs[index] for index in indices]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, then call `callback(outputs, user_data, error)`. `error` is empty on success."""
        session, indices = self._select_outputs(output_names)

        def invoke_callback(future: Future[Outputs]) -> None:
            try:
                outputs, error_message = [future.result()[index] for index in indices], ""
            except Exception as error:
                outputs, error_message = [], str(error)
            callback(outputs, user_data, error_message)

        cancel_flag = None if run_options is None else run_options.cancelled
        submit(session, _unwrap_inputs(input_feed), None, None, cancel_flag).add_done_callback(invoke_callback)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but take and return `OrtValue`s."""
        return self._run_to_ort_values(output_names, _unwrap_inputs(input_dict_ort_values), run_options, {})

    def io_binding(self) -> IOBinding:
        """Return an empty `IOBinding` for this session."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run on the inputs that are bound in `iobinding`, and store its bound outputs."""
        if iobinding._session is not self:
            raise InvalidArgument("the IOBinding belongs to another session")
        iobinding._run_session(run_options)

    def _run_to_ort_values(
        self,
        output_names: Sequence[str] | None,
        inputs: Mapping[str, Any],
        run_options: RunOptions | None,
        buffers: Mapping[str, np.ndarray],
    ) -> list[OrtValue]:
        session, indices = self._select_outputs(output_names)
        out = [None if spec.encoding else buffers.get(spec.name) for spec in session.outputs] if buffers else None
        outputs = self._execute(session, inputs, run_options, out)
        return [OrtValue(outputs[index], session.outputs[index].type_name) for index in indices]

    def _execute(self, session: Session, inputs: Any, options: RunOptions | None, out: Any = None) -> Outputs:
        try:
            if options is None and self._profiler is None:
                return session.execute(inputs, out=out)
            return self._execute_with_options(session, inputs, options or RunOptions(), out)
        except InputError as error:
            # Unwrapping on this path keeps its cost out of ordinary calls.
            if not isinstance(inputs, Mapping) or not any(x is None or type(x) is OrtValue for x in inputs.values()):
                raise_converted(error)
        except Error as error:
            raise_converted(error)
        return self._execute(session, _unwrap_inputs(inputs), options, out)

    def _execute_with_options(self, session: Session, inputs: Any, options: RunOptions, out: Any) -> Outputs:
        if options.terminate:
            raise Fail("the execution was cancelled: RunOptions.terminate is set")
        if profiler := self._profiler:
            outputs = profiler.execute(session, inputs, out, options.cancelled)
        else:
            outputs = session._execute(inputs, out, None, options.cancelled)
        if options._entries.get(ARENA_SHRINKAGE_KEY):
            for executable in session._variants.executables:
                executable.free_idle_frames()
            release_free_memory()
        return outputs

    def _select_outputs(self, names: Sequence[str] | None) -> tuple[Session, list[int]]:
        """Return a session that computes the outputs `names`, and their indices among its outputs."""
        names = tuple(names or self._output_indices)
        if selection := self._selections.get(names):
            return selection
        if unknown_names := [name for name in names if name not in self._output_indices]:
            raise InvalidArgument(
                f"no output is named {unknown_names[0]!r}; the outputs are {list(self._output_indices)}"
            )
        indices, sessions = [self._output_indices[name] for name in names], self._sessions_by_outputs
        subset = tuple(sorted(set(indices)))
        if len(subset) == len(self._output_indices):
            selection = self.runtime, indices
        elif subset in sessions or len(sessions) < _MAX_OUTPUT_SUBSETS:
            session = sessions.get(subset) or sessions.setdefault(subset, select_outputs(self.runtime, subset))
            selection = session, list(map(subset.index, indices))
        else:
            return self.runtime, indices
        return self._selections.setdefault(names, selection)

    @functools.cached_property
    def _input_descriptions(self) -> tuple[list[NodeArg], list[NodeArg]]:
        return model_info.describe_inputs(self.runtime._variants.model)

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return model_info.describe_outputs(self.runtime._variants.model)

    @functools.cached_property
    def _model_meta(self) -> ModelMetadata:
        return model_info.read_metadata(_get_file(self.runtime))

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that have no initializer."""
        return list(self._input_descriptions[0])

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have an initializer as their default value."""
        return list(self._input_descriptions[1])

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs, in the model's order."""
        return list(self._outputs_meta)

    def get_modelmeta(self) -> ModelMetadata:
        """Return the metadata of the model file."""
        return self._model_meta

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return the CPU's memory, once for each input."""
        return [OrtMemoryInfo() for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return the CPU's memory, once for each output."""
        return [OrtMemoryInfo() for _ in self.get_outputs()]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        """Return the CPU, once for each input."""
        return [OrtEpDevice() for _ in self.get_inputs()]

    def get_session_options(self) -> SessionOptions:
        """Return the options that the session was created with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Return `["CPUExecutionProvider"]`."""
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options of each provider, which are empty."""
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Warn if `providers` names a provider other than the CPU. The session is unchanged."""
        _warn_about_other_providers(providers)

    def disable_fallback(self) -> None:
        """Do nothing: the CPU is the only provider."""

    def enable_fallback(self) -> None:
        """Do nothing: the CPU is the only provider."""

    def end_profiling(self) -> str:
        """Stop profiling, write the profile and return its path, which is empty if the session is not profiling.

        A session that is still profiling writes the file when it is destroyed.
        """
        profiler, self._profiler = self._profiler, None
        return (self._write_profile() or "") if profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        """Return the time since the epoch at which profiling started, or 0 without `enable_profiling`."""
        return self._profiling_start_time_ns


def _open_runtime(source: ModelSourceLike, options: SessionOptions) -> Runtime:
    thread_count = min(options.intra_op_num_threads, MAX_THREADS) if options.intra_op_num_threads > 0 else None
    if model_overrides.has_overrides(options):
        file = model_overrides.apply_overrides(ModelSource.open(source), options)
        runtime = Runtime(read_model(file, None), threads=thread_count)
    else:
        runtime = Runtime(source, threads=thread_count)  # It parses the file only if the plan cache lacks it.
    if detect_format(file := _get_file(runtime)) != "onnx":
        raise InvalidArgument(f"{file} is not an ONNX model: use Interpreter or nnrt.Runtime")
    if options.optimized_model_filepath:
        model_overrides.save_model(file, options)
    return runtime


def _get_file(runtime: Runtime) -> ModelSource:
    file = runtime._variants.model.source
    assert file is not None
    return file


def _unwrap_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """As in ONNX Runtime, None omits an input, even under a name that the model lacks."""
    return {name: value for name, wrapped in inputs.items() if (value := unwrap_value(wrapped)) is not None}


def _warn_about_other_providers(providers: Providers | None) -> None:
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    if other_providers := [name for name in names if name != CPU_PROVIDER]:
        warnings.warn(
            f"nnrt.compat runs only on the CPU; for {', '.join(other_providers)}, "
            "use nnrt.Runtime with an OnnxRuntimeDevice",
            stacklevel=3,
        )
