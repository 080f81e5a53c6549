"""Prints the microseconds per iteration of a loop around one small kernel, in each form that a loop can take."""

import contextlib
from unittest import mock

import numpy as np

import nnrt
from benchmarks.cuda.worker import measure_median
from nnrt.devices.cuda.codegen import graph_layout

_ITERATION_COUNT = 2000


class _HostLoopDevice(nnrt.devices.CudaDevice):
    """Declines loops, so that the executor launches the body in each iteration and reads its condition back."""

    def cost(self, operation, preference):
        return None if operation.kind == "while" else super().cost(operation, preference)


def _force_conditional_nodes():
    return mock.patch.object(graph_layout, "_fits_one_kernel", lambda actions: not actions[-1].get_blocks())


def measure_iteration(device, size, context):
    def count_up(x):
        return nnrt.while_loop(lambda x: x[0] < _ITERATION_COUNT, lambda x: x + 1, x)

    with context:
        runtime = nnrt.Runtime(nnrt.trace(count_up, nnrt.TensorSpec("x", "float32", (size,))), devices=[device])
    x = np.zeros(size, np.float32)
    assert (runtime.execute(x)[0] == _ITERATION_COUNT).all()
    return 1e6 * measure_median(runtime.execute, x) / _ITERATION_COUNT


if __name__ == "__main__":
    gpu, unchanged = nnrt.devices.CudaDevice(), contextlib.nullcontext()
    for name, *arguments in (
        ("One block", gpu, 256, unchanged),
        ("A persistent grid", gpu, 1 << 16, unchanged),
        ("A conditional WHILE node", gpu, 256, _force_conditional_nodes()),
        ("A loop on the host", _HostLoopDevice(), 256, unchanged),
    ):
        print(f"| {name} | {measure_iteration(*arguments):.2f} |")
