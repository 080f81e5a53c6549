"""Session: the base class of Runtime and Stream, which implements the slow paths of the native `execute`."""

import itertools
from typing import Any

import numpy as np

from nnrt.backend.device import Device
from nnrt.errors import InputError
from nnrt.execution import arguments
from nnrt.execution.input_variants import Arrays
from nnrt.execution.variants import Variants
from nnrt.executor import session
from nnrt.executor.executable import Executable
from nnrt.executor.state import State
from nnrt.graph import TensorSpec
from nnrt.outputs import get_outputs_class


def make_read_only_view(array: np.ndarray) -> np.ndarray:
    """Return a dense, read-only view, which states can share because no call writes to it."""
    view = np.require(array, requirements=["C", "A", "E"]).view()
    view.flags.writeable = False
    return view


class Session(session.Session):
    """The native `execute` calls the private methods to reorder or convert arguments, and to plan."""

    def __init__(self, variants: Variants, state: State, *, counts_repeats: bool = True) -> None:
        self._variants, model = variants, variants.model
        self._configure(
            variants.executables,
            variants.repeat_counter if counts_repeats else None,
            variants.input_specs,
            get_outputs_class([spec.name for spec in model.outputs], [spec.aliases for spec in model.outputs]),
            state,
            variants.options.threads,
            variants.options.loop_timeout,
            variants.options.release_gil,
        )
        if devices := [x for x in variants.options.devices or () if type(x).import_array is not Device.import_array]:
            from nnrt.execution.device_residence import MAX_HOST_VARIABLE_BYTES, DeviceResidence

            self._max_host_variable_bytes = MAX_HOST_VARIABLE_BYTES
            self._residence = DeviceResidence(devices, variants.executables, model.outputs)
        if any(spec.encoding for spec in (*model.inputs, *model.outputs)):
            from nnrt.execution.encodings import create_decoder, create_encoder

            self._set_converters(tuple(map(create_encoder, model.inputs)), tuple(map(create_decoder, model.outputs)))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype, shape and quantization of each input that `execute` takes, in order."""
        return self._variants.model.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype, shape and quantization of each output that `execute` returns, in order."""
        return self._variants.model.outputs

    def _order_inputs(self, inputs: Any) -> tuple[Any, ...]:
        return arguments.order_arguments(inputs, self.inputs, "input")

    def _order_outputs(self, out: Any) -> tuple[Any, ...]:
        return arguments.order_arguments(out, self.outputs, "output")

    def _require_disjoint(self, targets: tuple[Any, ...]) -> None:
        arrays = [(spec.name, x) for spec, x in zip(self.outputs, targets, strict=True) if isinstance(x, np.ndarray)]
        for (first, a), (second, b) in itertools.combinations(arrays, 2):
            if np.shares_memory(a, b):
                raise InputError(f"the out arrays for {first!r} and {second!r} overlap")

    def _reject_converted_targets(self, targets: tuple[Any, ...]) -> None:
        for spec, target in zip(self.outputs, targets, strict=True):
            if spec.encoding and target is not None:
                raise InputError(f"out for {spec.name!r} must be None: only a plain numeric tensor is written in place")

    def _convert_input(self, index: int, value: Any) -> np.ndarray | None:
        if self._residence:
            return self._residence.convert_input(index, value, self.inputs[index])
        return arguments.convert_input(value, self.inputs[index])

    def _copy_output(self, index: int, result: np.ndarray, target: Any) -> np.ndarray:
        return arguments.copy_output(result, target, self.outputs[index])

    def _gather_inputs(self, inputs: Any) -> Arrays:
        return self._synchronize_arrays(super()._gather_inputs(inputs))

    def _synchronize_arrays(self, arrays: Arrays) -> Arrays:
        """The planner may read any input's value."""
        if self._residence:
            self._residence.synchronize_arrays(arrays)
        return arrays

    def _plan_executable(
        self, arrays: Arrays, timeout: float | None, cancel_flag: bytearray | None, *, is_exact: bool = False
    ) -> Executable:
        self._synchronize_arrays(arrays)
        if timeout is None and cancel_flag is None:
            return self._variants.get_or_plan(arrays, is_exact=is_exact)
        return self._variants.wait_for_executable(arrays, timeout, cancel_flag, is_exact=is_exact)

    def _plan_in_background(self, arrays: Arrays) -> None:
        self._variants.plan_in_background(arrays)

    def _should_retry_exactly(self, arrays: Arrays, is_new_plan: bool) -> bool:
        """Return whether a call that failed on a general plan runs again on an exact one.

        An exact plan omits the operations whose results are empty, with their checks. And planning it names the
        shapes that the model cannot run on, in an InputError, which is worth the time in a call that planned anyway.
        """
        general = self._variants.find_accepting(arrays)
        pairs = zip(arrays, general.program.inputs if general else (), strict=False)
        has_empty_axis = any(
            x.shape[axis] == 0 for x, binding in pairs if x is not None and binding for axis in binding.empty_axes
        )
        return not self._variants.is_frozen and (is_new_plan or has_empty_axis)
