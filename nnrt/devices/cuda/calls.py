"""The CUDA device's kinds of call in a schedule."""

from collections.abc import Sequence

from nnrt.backend.actions import Action, Call
from nnrt.backend.buffers import Buffer, View
from nnrt.devices.cuda.codegen.function_writer import DeviceFunction


class GeneratedCall(Call, kw_only=True):
    function: DeviceFunction
    modified_inputs: Sequence[Buffer] = ()
    """The step's inputs that it stores to. The memory planner expects only its own buffers in `writes`."""


class LibraryCall(Call, kw_only=True):
    """A cuBLAS product. The views have rank 3, a unit stride on one of their last two axes, and host-known layouts."""

    a: View
    b: View
    result: View


def list_writes(action: Action) -> list[Buffer]:
    return [*action.writes, *(action.modified_inputs if isinstance(action, GeneratedCall) else ())]
