"""Keeps a call's arguments and a state's variables in device memory, where only that device's steps access them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt.backend.device import Device
from nnrt.backend.device_arrays import DeviceArray, ResidentArray
from nnrt.backend.native_step import NativeStep
from nnrt.errors import InputError
from nnrt.execution import arguments
from nnrt.executor.executable import Executable
from nnrt.executor.program import Program
from nnrt.graph import TensorSpec
from nnrt.planner.options import MAX_SPECIALIZED_BYTES

MAX_HOST_VARIABLE_BYTES = MAX_SPECIALIZED_BYTES
"""A guard may compare the value of a variable of this size, and copying it takes less time than keeping it resident."""


def _allocate_like(program: Program, callback: int, array: np.ndarray) -> DeviceArray:
    step = program.callbacks[callback].function
    assert isinstance(step, NativeStep)
    return step.allocate_array(array.dtype, array.shape)


def make_resident(program: Program, index: int, array: np.ndarray, *, is_zero: bool = False) -> np.ndarray:
    """Return `array` with a copy on the device whose steps alone access the input `index`, if there is one."""
    binding = program.inputs[index]
    if not binding or not binding.step_tensors or isinstance(array, ResidentArray):
        return array
    array = np.ascontiguousarray(array)
    device_array = _allocate_like(program, binding.step_tensors[0].callback, array)
    if is_zero:
        device_array.fill_zeros()
    else:
        device_array.upload(array)
    return ResidentArray.wrap(array, device_array, is_stale=False)


class DeviceResidence:
    """The slow path of a Session that has a device with its own arrays. It holds no state of a call."""

    def __init__(self, devices: Sequence[Device], executables: list[Executable], outputs: Sequence[TensorSpec]) -> None:
        self._devices, self._executables, self._output_specs = devices, executables, outputs

    def _import_array(self, value: Any) -> DeviceArray | None:
        return next(filter(None, (device.import_array(value) for device in self._devices)), None)

    @staticmethod
    def synchronize_arrays(arrays: Sequence[np.ndarray | None]) -> None:
        for array in arrays:
            if isinstance(array, ResidentArray):
                array.synchronize()

    def convert_input(self, index: int, value: Any, spec: TensorSpec) -> np.ndarray | None:
        if isinstance(value, ResidentArray) and value.device_array and value.dtype == spec.dtype:
            return value
        if not (device_array := self._import_array(value)):
            return arguments.convert_input(value, spec)
        array = ResidentArray.wrap(np.empty(device_array.shape, device_array.dtype), device_array)
        if array.dtype != spec.dtype:
            return arguments.convert_input(array.copy(), spec)
        if any((binding := x.program.inputs[index]) and binding.value for x in self._executables):
            array.synchronize()  # A guard compares its value.
        return array

    def begin_call(
        self, program: Program, runners: Sequence[Any], arrays: Sequence[Any], targets: Any, variables: list[np.ndarray]
    ) -> list[DeviceArray | None]:
        """Tell the steps' `runners` which tensors are on the device. Return the `out` arrays that are."""
        input_addresses: dict[int, dict[int, int]] = {index: {} for index, runner in enumerate(runners) if runner}
        first_variable = len(arrays) - len(variables)
        for index, (array, binding) in enumerate(zip(arrays, program.inputs, strict=True)):
            if not binding or not binding.step_tensors or not array.flags.c_contiguous:
                self.synchronize_arrays([array])
                continue
            if index >= first_variable and type(array) is np.ndarray and array.nbytes > MAX_HOST_VARIABLE_BYTES:
                array = variables[index - first_variable] = make_resident(program, index, array)
            if isinstance(array, ResidentArray) and array.device_array:
                for callback, position in binding.step_tensors:
                    input_addresses[callback][position] = array.device_array.address
        device_targets = [None if isinstance(x, np.ndarray | None) else self._import_array(x) for x in targets or ()]
        retained: dict[int, set[int]] = {index: set() for index in input_addresses}
        for index in self._list_retained_outputs(program, device_targets, variables):
            callback, position = program.outputs[index].step_tensors[0]
            retained[callback].add(position)
        for callback, addresses in input_addresses.items():
            runners[callback].set_residence(addresses, retained[callback])
        return device_targets

    def _list_retained_outputs(
        self, program: Program, device_targets: Sequence[DeviceArray | None], variables: Sequence[np.ndarray]
    ) -> list[int]:
        """A variable stays on the device once it is there."""
        on_device = [index for index, target in enumerate(device_targets) if target] + [
            index
            for index, variable_index in enumerate(program.updated_variables, len(self._output_specs))
            if isinstance(variables[variable_index], ResidentArray)
        ]
        return [index for index in on_device if program.outputs[index].step_tensors]

    def finish_call(
        self,
        program: Program,
        runners: Sequence[Any],
        device_targets: list[DeviceArray | None],
        outputs: Sequence[np.ndarray],
        new_variables: list[np.ndarray] | None,
        variables: Sequence[np.ndarray],
    ) -> None:
        """Fill `device_targets`. Wrap each of `new_variables` that is retained, and is so far only a placeholder."""
        results = [*outputs, *(new_variables or ())]
        retained = self._list_retained_outputs(program, device_targets, variables)
        for index, (target, spec) in enumerate(zip(device_targets, self._output_specs, strict=False)):
            if target:
                _check_target(target, results[index], spec)
                if index not in retained:
                    target.upload(results[index])
        for index in retained:
            (callback, position), result = program.outputs[index].step_tensors[0], results[index]
            target = device_targets[index] if index < len(self._output_specs) else None
            target = target or _allocate_like(program, callback, result)
            runners[callback].copy_retained_output(position, target.address, result.nbytes)
            if new_variables and index >= len(outputs):
                variable = ResidentArray.wrap(result, target)
                is_small = result.nbytes <= MAX_HOST_VARIABLE_BYTES
                new_variables[index - len(outputs)] = variable.copy() if is_small else variable


def _check_target(target: DeviceArray, result: np.ndarray, spec: TensorSpec) -> None:
    if not target.is_writable:
        raise InputError(f"out for {spec.name!r} must be writable, got a read-only array on a device")
    if (target.dtype, target.shape) != (result.dtype, result.shape):
        raise InputError(
            f"out for {spec.name!r} is {target.dtype}{target.shape} on a device, expected {result.dtype}{result.shape}"
        )
