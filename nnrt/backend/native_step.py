"""NativeStep: a device's step function that the executor runs without Python."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt.backend.device_arrays import DeviceArray
from nnrt.errors import InputError
from nnrt.executor.program import TensorBinding
from nnrt.executor.step_runner import StepRunner
from nnrt.graph import ModelGraph, TensorSpec


class NativeStep(abc.ABC):
    """Its failures are errors, and do not fall back to the CPU."""

    def __init__(self, model: ModelGraph, calls: Sequence[Any]) -> None:
        self._input_specs, self._output_specs = model.inputs, model.outputs
        self.calls = calls
        """The KernelCall of each of its kernels, for plans."""

    @abc.abstractmethod
    def create_runner(self, inputs: Sequence[TensorBinding], outputs: Sequence[TensorBinding]) -> StepRunner:
        """Return the runner for one frame, which serves one execution at a time."""

    @abc.abstractmethod
    def allocate_array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> DeviceArray:
        """Return an uninitialized array in the memory of the step's device."""

    def __call__(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        """Run the step on a new runner, for a caller that wraps `Device.prepare`."""
        register_indexes = itertools.count()

        def create_binding(spec: TensorSpec) -> TensorBinding:
            sizes = tuple(size if isinstance(size, int) else None for size in spec.shape or ())
            address_register, *size_registers = itertools.islice(register_indexes, 1 + len(sizes))
            unknown_axes = tuple(axis for axis, size in enumerate(sizes) if size is None)
            return TensorBinding(spec.dtype, address_register, tuple(size_registers), sizes, -1, None, unknown_axes)

        inputs, outputs = (list(map(create_binding, specs)) for specs in (self._input_specs, self._output_specs))
        registers = np.array([x or 0 for binding in (*inputs, *outputs) for x in (0, *binding.sizes)], np.int64)
        arrays = [np.require(array, requirements="C") for array in arrays]
        for binding, array in zip(inputs, arrays, strict=True):
            sizes = zip(binding.sizes, array.shape, strict=False)
            if (array.dtype, array.ndim) != (binding.dtype, len(binding.sizes)) or any(
                a not in (None, b) for a, b in sizes
            ):
                raise InputError(f"expected an input of {binding.dtype}{binding.sizes}, got {array.dtype}{array.shape}")
            registers[[binding.address_register, *binding.size_registers]] = array.ctypes.data, *array.shape
        runner = self.create_runner(inputs, outputs)
        runner.run_phase(registers, is_launch=True)
        results = [np.empty(registers[list(binding.size_registers)], binding.dtype) for binding in outputs]
        registers[[binding.address_register for binding in outputs]] = [result.ctypes.data for result in results]
        runner.run_phase(registers, is_launch=False)
        return results
