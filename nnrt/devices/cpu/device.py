"""CpuDevice: the public handle of the CPU backend."""

from typing import TYPE_CHECKING

from nnrt.backend.device import Device, StepFunction, StepSettings
from nnrt.execution.model_loader import ModelLoader, open_session
from nnrt.execution.thread_count import resolve_thread_count
from nnrt.graph import ModelGraph, Operation
from nnrt.planner.options import PlannerOptions

if TYPE_CHECKING:
    from nnrt.backend.interface import HostBackend


class CpuDevice(Device):
    """nnrt's own CPU kernels: the default device, and the reference for other devices' costs.

    The kernels run inside the native program, so a step has no transfer overhead. In a `devices` list it wins
    ties in cost, and is the fallback for a device that fails.
    """

    name = "cpu"

    def cost(self, operation: Operation, preference: str) -> float | None:
        """Return 1.0, or None for an "extension" operation, which has no kernel."""
        return None if operation.kind == "extension" else 1.0

    def prepare(self, model: ModelGraph) -> StepFunction:
        """Plan `model` with the settings in `model.details`, and return a function that executes it."""
        settings = StepSettings.from_model(model)
        options = PlannerOptions(
            CpuDevice(), resolve_thread_count(settings.threads), loop_timeout=settings.loop_timeout
        )
        return open_session(ModelLoader(model, options, None)).execute

    def load_backend(self) -> HostBackend | None:
        """A subclass that overrides `prepare` runs its steps through it, and has no backend."""
        from nnrt.devices.cpu.backend import CpuBackend

        return CpuBackend() if type(self).prepare is CpuDevice.prepare else None
