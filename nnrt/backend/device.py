"""Device: the interface through which the partitioner queries costs and delegates steps of a plan."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnrt.graph import ModelGraph, Operand, Operation
from nnrt.model import Model

if TYPE_CHECKING:
    from nnrt.backend.device_arrays import DeviceArray
    from nnrt.backend.interface import HostBackend

type StepFunction = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
"""Maps a step's input arrays, which are read-only and valid only during the call, to its output arrays."""


@dataclass(frozen=True)
class StepSettings:
    """The `Runtime` arguments that a device should apply. `Device.prepare` receives them as `model.details`."""

    threads: int | None = None
    """The thread count, or None for the default."""
    loop_timeout: float | None = 60.0
    """The maximum duration of one loop in seconds, or None for no limit."""
    cache_dir: Path | None = None
    """The directory of the plan cache, or None if there is none."""

    @staticmethod
    def from_model(model: ModelGraph) -> StepSettings:
        """Return the settings of a step model, or the defaults for any other model."""
        return model.details if isinstance(model, StepModel) else StepSettings()


@dataclass(eq=False, repr=False)
class StepModel(Model):
    """The operations of one step, as `Device.prepare` receives them."""

    details: StepSettings = field(default_factory=StepSettings)


class Device(abc.ABC):
    """The base class of devices, which execute parts of a model.

    A subclass implements `cost` and `prepare`. Pass instances to `Runtime(model, devices=[...])`: the partitioner
    assigns each operation to the device with the lowest cost, and groups each device's operations into steps.
    """

    name: str = "device"
    """The name that plans, warnings and errors show."""

    crossing_cost: float = 0.25
    """The fixed transfer overhead of one step. The unit is one small operation on `CpuDevice`."""

    runs_onnx_operators: bool = False
    """Whether it is a general fallback for ONNX operators that nnrt lacks. If so, errors suggest no other."""

    supports_stores: bool = False
    """Whether its steps write through to their inputs, as a Generator's loop does to its caches."""

    @abc.abstractmethod
    def cost(self, operation: Operation, preference: str) -> float | None:
        """Return the cost of `operation` relative to 1.0 on `CpuDevice`, or None if this device does not support it.

        `operation` is a core operation, with `kind`, `attributes`, `inputs` and `outputs`. `preference` is the
        Runtime's: "fast_single_answer", "sustained_speed" or "low_power". The cost must be non-negative.
        """

    def accepts_step(self, operations: Sequence[Operation], transferred: Sequence[Operand], threads: int) -> bool:
        """Return False to leave a step that `cost` has chosen to a listed `CpuDevice`, which has `threads` threads.

        `transferred` has the step's inputs and outputs. This is for costs that depend on the step as a whole.
        """
        return True

    @abc.abstractmethod
    def prepare(self, model: Model) -> StepFunction:
        """Compile one step, and return a function from its input arrays to its output arrays.

        Called once per step of each plan. `model` is valid input to `Runtime` and `Model.save`, and `model.details`
        is a `StepSettings`. The function's inputs are read-only and valid only during the call. Its outputs are
        checked for type and shape, and then copied. Concurrent executions call it concurrently.

        If this method or the function raises, a listed `CpuDevice` that supports the step runs it instead, with a
        RuntimeWarning. Otherwise the exception is reported as an ExecutionError.
        """

    def import_array(self, value: object) -> DeviceArray | None:
        """Return an input or an `out` array that is in this device's memory, or None for any other `value`."""
        return None

    def load_backend(self) -> HostBackend | None:
        """Return the backend that compiles this device's operations into the program, or None to use `prepare`."""
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"
