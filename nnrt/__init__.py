"""nnrt: a neural-network runtime that keeps loops, branches and streams out of Python."""

from typing import TYPE_CHECKING

from nnrt.errors import DeadlineError, Error, ExecutionError, InputError, ModelError, UnsupportedError
from nnrt.graph import Quantization, TensorSpec
from nnrt.io.pickle_records import restore_pickle
from nnrt.lazy_names import make_lazy_getattr
from nnrt.limits import limits
from nnrt.model import Model, load, remove_dead_operands, trace
from nnrt.outputs import Outputs
from nnrt.planner.plan import Plan
from nnrt.runtime import Runtime
from nnrt.serialization import format_1, pickling  # noqa: F401  It registers the restorers.
from nnrt.stream import Stream
from nnrt.version import __version__ as __version__

if TYPE_CHECKING:
    from nnrt import devices, nnapi, ops
    from nnrt.devices import Device
    from nnrt.execution.profiling import Profile
    from nnrt.extensions import Extension, register_extension, unregister_extension
    from nnrt.generation import GenerationSession, Generator
    from nnrt.graph.pools import MemoryPool
    from nnrt.tracing import cond, fori_loop, scan, switch, while_loop

__all__ = [
    "DeadlineError",
    "Device",
    "Error",
    "ExecutionError",
    "Extension",
    "GenerationSession",
    "Generator",
    "InputError",
    "MemoryPool",
    "Model",
    "ModelError",
    "Outputs",
    "Plan",
    "Profile",
    "Quantization",
    "Runtime",
    "Stream",
    "TensorSpec",
    "UnsupportedError",
    "cond",
    "devices",
    "fori_loop",
    "limits",
    "load",
    "nnapi",
    "ops",
    "register_extension",
    "remove_dead_operands",
    "restore_pickle",
    "scan",
    "switch",
    "trace",
    "unregister_extension",
    "while_loop",
]  # fmt: skip

# Imported on first use, since a start from the plan cache needs none of them.
_SUBPACKAGES = ("devices", "nnapi", "ops")
_LAZY_NAME_MODULES = {
    "Device": "devices",
    "MemoryPool": "graph.pools",
    "Profile": "execution.profiling",
    **dict.fromkeys(("Extension", "register_extension", "unregister_extension"), "extensions"),
    **dict.fromkeys(("GenerationSession", "Generator"), "generation"),
    **dict.fromkeys(("cond", "fori_loop", "scan", "switch", "while_loop"), "tracing"),
}

format_1.register_globals()


__getattr__ = make_lazy_getattr(__name__, _SUBPACKAGES, _LAZY_NAME_MODULES)


def __dir__() -> list[str]:
    return __all__
