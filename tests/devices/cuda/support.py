"""Devices that give the GPU every step that it supports, and one that only compiles them."""

import functools
from unittest import mock

import pytest

import nnrt
from nnrt.devices.cuda.pipeline import plan_cuda_program
from nnrt.target.thresholds import Thresholds, override_thresholds
from tests.support import trace_function

pytest.importorskip("cuda.bindings")
pytest.importorskip("nvmath")


@functools.cache
def find_gpu_error():
    from nnrt.devices.cuda.runtime.driver import open_gpu

    try:
        open_gpu(0)
    except nnrt.ExecutionError as error:
        return str(error)
    return None


requires_gpu = pytest.mark.skipif(find_gpu_error() is not None, reason="there is no usable GPU")


class Remainder(nnrt.devices.CpuDevice):
    """Runs only what the GPU does not support, so that no step returns to the CPU, for its cost or after a failure."""

    def cost(self, operation, preference):
        is_supported = nnrt.devices.CudaDevice().cost(operation, preference) is not None
        return None if is_supported and not operation.subgraphs else 1.0


class CompilingDevice(nnrt.devices.CudaDevice):
    """Plans and compiles each step as the GPU would, and records its program. The CPU computes the results."""

    def __init__(self, *, compiles=True):
        super().__init__()
        self.programs, self._compiles = [], compiles

    def prepare(self, model):
        from nnrt.devices.cuda.runtime.compiler import compile_source

        self.programs.append(plan_cuda_program(model, model.details.loop_timeout))
        assert not self._compiles or compile_source(self.programs[-1].source, "sm_90").startswith(b"\x7fELF")
        return nnrt.devices.CpuDevice().prepare(model)


def list_gpu_devices():
    return [nnrt.devices.CudaDevice(), Remainder()]


def create_gpu_runtime(function, *arrays, symbolic=False, **options):
    """Return a runtime that has no CPU to fall back to."""
    model = trace_function(function, *arrays, symbolic=symbolic)
    return nnrt.Runtime(model, devices=[nnrt.devices.CudaDevice()], **options)


def forbid_host_copies():
    return mock.patch.multiple("nnrt.devices.cuda.runtime.arrays.CudaArray", download=None, upload=None)


def scale_thresholds(factor):
    """Return a context in which small tensors reach several blocks and cuBLAS, if `factor` is small."""
    return override_thresholds(Thresholds().scale(factor))
