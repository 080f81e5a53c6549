"""Implements ONNX Runtime's `IOBinding`: inputs and outputs in the caller's memory, which a run uses in place."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnrt.compat.environment import require_cpu
from nnrt.compat.errors import Fail, InvalidArgument
from nnrt.compat.ort_value import ElementType, OrtValue, to_dtype, unwrap_value
from nnrt.compat.session_options import RunOptions

if TYPE_CHECKING:
    from nnrt.compat.session import InferenceSession


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`. Only the bound outputs are computed.

    Memory that is bound by its address must stay valid for as long as it is bound.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._buffers: dict[str, np.ndarray] = {}
        """The outputs for which the caller supplied memory."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Bind an array without a copy, so that each run reads its current values."""
        names = [spec.name for spec in self._session.runtime.inputs]
        if name not in names:
            raise Fail(f"no input is named {name!r}; the inputs are {names}")
        self._inputs[name] = unwrap_value(arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind the contiguous tensor at the address `buffer_ptr`."""
        require_cpu(device_type)
        self.bind_cpu_input(name, _view_memory(name, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind the contiguous tensor at the address `buffer_ptr`. Without an address, the run allocates the output."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._buffers.pop(name, None)
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output {name!r}: buffer_ptr requires element_type and shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(_view_memory(name, element_type, shape, buffer_ptr)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name], self._outputs[name] = ortvalue.numpy(), ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs without a copy, in the order in which they were bound."""
        return list(self._outputs.values())

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        """Return `get_outputs()`."""
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return copies of the outputs, in the order in which they were bound."""
        return [value._value.copy() if value.has_value() else None for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffers.clear()

    def synchronize_inputs(self) -> None:
        """Do nothing: runs are synchronous."""

    def synchronize_outputs(self) -> None:
        """Do nothing: runs are synchronous."""

    def _run_session(self, run_options: RunOptions | None) -> None:
        names = list(self._outputs)
        if not names:
            raise Fail("the IOBinding has no bound output")
        try:
            results = self._session._run_to_ort_values(names, self._inputs, run_options, self._buffers)
        except InvalidArgument as error:
            raise Fail(*error.args) from error
        for name, result in zip(names, results, strict=True):
            self._store_output(name, result)

    def _store_output(self, name: str, result: OrtValue) -> None:
        previous = self._outputs[name]
        if not (previous.is_tensor() and result.is_tensor()):
            self._outputs[name] = result
        elif (previous.shape(), previous.numpy().dtype) == (result.shape(), result.numpy().dtype):
            # As in ONNX Runtime, an output that an earlier run allocated is overwritten too.
            if previous.data_ptr() != result.data_ptr():
                previous.update_inplace(result)
        elif name in self._buffers:
            raise Fail(
                f"output {name!r} is bound as {previous.data_type()} of shape {previous.shape()}, "
                f"but is {result.data_type()} of shape {result.shape()}"
            )
        else:
            self._outputs[name] = result


def _view_memory(name: str, element_type: ElementType, shape: Sequence[int], address: int) -> np.ndarray:
    dtype, sizes = to_dtype(element_type), tuple(map(int, shape))
    byte_count = math.prod(sizes) * dtype.itemsize
    if dtype.hasobject or min(sizes, default=0) < 0 or (byte_count and address <= 0):
        raise Fail(f"cannot bind {name!r} as {dtype} of shape {sizes} at buffer_ptr={address}")
    if not byte_count:
        return np.empty(sizes, dtype)
    return np.ndarray(sizes, dtype, (ctypes.c_char * byte_count).from_address(address))
