"""OnnxRuntimeDevice: delegates steps to ONNX Runtime, for its execution providers and the operators nnrt lacks."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnrt.backend.device import Device, StepFunction, StepSettings
from nnrt.errors import DeadlineError, UnsupportedError
from nnrt.graph import ModelGraph, Operation
from nnrt.io.onnxruntime_library import create_session_options, import_onnxruntime

_CPU_PROVIDER = "CPUExecutionProvider"
_CPU_PROVIDER_COST, _ACCELERATOR_COST = 2.0, 0.25


class OnnxRuntimeDevice(Device):
    """Exports each step as an ONNX model and runs it in an ONNX Runtime session. Requires `onnxruntime`.

    `providers` and `session_options` are passed to `InferenceSession`. If the first provider is unavailable,
    `prepare` fails rather than falling back to another provider. `name` is the device's name in plans.

    `cost` is the relative cost of every supported operation. It defaults to 2.0 if the first provider is
    "CPUExecutionProvider", which then takes only the operations that `CpuDevice` lacks, and to 0.25 otherwise.
    """

    crossing_cost = 4.0
    runs_onnx_operators = True

    def __init__(
        self,
        providers: Sequence[str | tuple[str, dict[str, Any]]] = (_CPU_PROVIDER,),
        *,
        cost: float | None = None,
        session_options: Any = None,
        name: str = "onnxruntime",
    ) -> None:
        import_onnxruntime()
        self.providers = [providers] if isinstance(providers, str) else list(providers or [_CPU_PROVIDER])
        self.name, self._options = name, session_options
        self._provider_names = [provider if isinstance(provider, str) else provider[0] for provider in self.providers]
        default_cost = _CPU_PROVIDER_COST if self._provider_names[0] == _CPU_PROVIDER else _ACCELERATOR_COST
        self._cost = default_cost if cost is None else cost

    def cost(self, operation: Operation, preference: str) -> float | None:
        """Return the constructor's `cost`, or None if `operation` cannot be exported or has no kernel."""
        from nnrt.export import is_exportable

        is_untimed_loop = operation.kind == "while" and not _is_timed_loop(operation)
        if is_untimed_loop and any(map(_is_timed_loop, operation.subgraphs[0].walk_operations())):
            return None  # `loop_timeout` applies to each frame of a stream, but a step has only one timer.
        return self._cost if is_exportable(operation) and self._has_kernel(operation) else None

    def _has_kernel(self, operation: Operation) -> bool:
        """Test an operator that nnrt lacks by creating a session. Accelerators start too slowly, and are not tested."""
        if "onnx" not in operation.attributes or self._provider_names != [_CPU_PROVIDER]:
            return True
        try:
            self._create_session(operation.attributes["onnx"].model.SerializeToString(), StepSettings(threads=1))
        except Exception:
            return False
        return True

    def prepare(self, model: ModelGraph) -> StepFunction:
        """Return a function that runs `model` in a new session. `loop_timeout` limits a step that has a loop."""
        from nnrt.export import ExportedModel

        exported, settings = ExportedModel(model), StepSettings.from_model(model)
        if exported.fits_one_file:
            session = self._create_session(exported.to_bytes(), settings)
        else:
            import tempfile  # Slow to import, and every start imports this module.

            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                exported.write_file(path := Path(directory, "step.onnx"))
                session = self._create_session(path, settings)
        inputs, outputs, timeout = exported.inputs, exported.outputs, settings.loop_timeout
        if timeout is None or not any(map(_is_timed_loop, model.main.walk_operations())):
            return lambda arrays: session.run(outputs, dict(zip(inputs, arrays, strict=True)))
        options = import_onnxruntime().RunOptions
        return lambda arrays: _run_with_timeout(timeout, session, options(), dict(zip(inputs, arrays, strict=True)))

    def _create_session(self, source: bytes | Path, settings: StepSettings) -> Any:
        library = import_onnxruntime()
        # ONNX Runtime would silently replace an unavailable provider with its CPU provider.
        available_providers = library.get_available_providers()
        if self._provider_names[0] not in available_providers:
            raise UnsupportedError(
                f"this ONNX Runtime has no {self._provider_names[0]}: expected a provider in {available_providers}"
            )
        options = self._options or create_session_options(settings.threads)
        session = library.InferenceSession(source, options, self.providers, enable_fallback=False)
        if self._provider_names[0] not in session.get_providers():
            raise UnsupportedError(f"ONNX Runtime failed to initialize the provider {self._provider_names[0]}")
        return session


def _is_timed_loop(operation: Operation) -> bool:
    return operation.kind == "while" and bool(operation.attributes.get("is_user_loop", True))


def _run_with_timeout(timeout: float, session: Any, options: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), setattr, (options, "terminate", True))
    timer.start()
    try:
        return session.run(None, inputs, options)
    except Exception as error:
        if options.terminate:
            raise DeadlineError(f"a step with a loop exceeded loop_timeout={timeout} s on ONNX Runtime") from error
        raise
    finally:
        timer.cancel()
