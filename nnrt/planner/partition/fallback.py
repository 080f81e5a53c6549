"""Falls back to the host device when another device fails to prepare or run a step."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnrt.backend.device import Device, StepFunction
from nnrt.backend.native_step import NativeStep
from nnrt.errors import DeadlineError, ExecutionError
from nnrt.model import Model
from nnrt.planner.partition.output_validation import add_output_validation


class FallbackHandler:
    """Prepares steps with a fallback, and warns once per failing device."""

    def __init__(self) -> None:
        self._warned_device_ids: set[int] = set()

    def prepare_step(self, device: Device, model: Model, step_name: str, host: Device | None) -> dict[str, Any] | None:
        """Return the attributes of the step's "callback" operation, or None if `host` must compile the step instead.

        `host` is None if it is not listed or does not support the step. A failure then raises ExecutionError.
        """
        try:
            function = device.prepare(model)
            if not callable(function):
                raise TypeError(f"prepare must return a function, got {function!r}")
        except Exception as error:
            message = f"device {device.name!r} failed to prepare {step_name}: {error!r}"
            if host is None:
                raise ExecutionError(message) from error
            self._warn_once(device, message)
            return None
        if isinstance(function, NativeStep):
            return {"function": function, "create_runner": function.create_runner, "calls": function.calls}
        function = add_output_validation(function, model)
        if host is None:
            return {"function": function}
        step_with_fallback = _StepWithFallback(
            function,
            lambda: host.prepare(model),
            lambda error: self._warn_once(device, f"device {device.name!r} failed to run {step_name}: {error!r}"),
        )
        return {"function": step_with_fallback.run_step, "recover": step_with_fallback.run_fallback}

    def _warn_once(self, device: Device, message: str) -> None:
        if id(device) not in self._warned_device_ids:
            self._warned_device_ids.add(id(device))
            warnings.warn(f"{message}; the CPU runs it instead", RuntimeWarning, stacklevel=2)


class _StepWithFallback:
    def __init__(
        self, function: StepFunction, prepare_on_host: Callable[[], StepFunction], warn: Callable[[BaseException], None]
    ) -> None:
        self._function, self._prepare_on_host, self._warn_once = function, prepare_on_host, warn
        self._host_function: StepFunction | None = None

    def run_step(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        return self._function(arrays)

    def run_fallback(self, error: BaseException, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        if isinstance(error, DeadlineError) or not isinstance(error, Exception):
            raise error
        self._host_function = self._host_function or self._prepare_on_host()
        results = self._host_function(arrays)  # If this also raises, the inputs are at fault, so the device is kept.
        self._function = self._host_function
        self._warn_once(error)
        return results
