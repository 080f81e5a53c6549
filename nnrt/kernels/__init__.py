"""Kernel dispatch. Each instruction set has its own build under `builds/`, and `CPU_TARGET` selects one at import.

A kernel is a `cdef api` function with the signature in abi.pxd. Its name is unique, and plans and profiles show it.
"""

import functools
import importlib
import os

from nnrt.kernels.signatures import get_signature
from nnrt.target.c_runtime import get_capsule_address
from nnrt.target.cpu_target import CPU_TARGET, list_supported_isas

SUPPORTED_ISAS = list_supported_isas()
ISA, LANES, BUILDS = CPU_TARGET.instruction_set, CPU_TARGET.lane_count, CPU_TARGET.builds


def list_build_directories(package: str) -> list[str]:
    """Return the directories that hold the compiled modules of `package`, in order of preference."""
    return [os.path.join(os.path.dirname(__file__), "builds", build, *package.split(".")[2:]) for build in BUILDS]


__path__ += list_build_directories(__name__)


@functools.cache
def get_kernel_address(kernel: str) -> int:
    module = get_signature(kernel).module
    return get_capsule_address(importlib.import_module(module).__pyx_capi__[kernel])
