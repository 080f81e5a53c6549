"""User-defined operations: one registry for ONNX custom domains, TFLite custom operators and NNAPI extensions.

An extension lowers to one of three core operations. Each has the attributes `name` and `types`, the (dtype, shape) of
each output, with None for a size that is known only at run time:

    callback   `function(list of input arrays) -> sequence of output arrays`, called with the GIL held
    native     the `address` of a `NativeFunction`, which `owner` keeps alive
    extension  no implementation: a device must support it
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnrt import ops  # noqa: F401  Shape rules use the operators of Tensor, which it installs.
from nnrt.errors import Error, ExecutionError, InputError, ModelError, escape_unprintable
from nnrt.extension_registry import EXTENSIONS
from nnrt.graph import Operand
from nnrt.ir.attributes import CallbackAttributes, ExtensionAttributes, NativeAttributes, OutputTypes
from nnrt.ir.builder import create_symbolic_size, emit_multiple, make_constant
from nnrt.ir.operations.creation import TensorLike, asarray, require_sizes
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.scalars import require_static_dim, to_dim
from nnrt.ir.tensor import Tensor


class NativeTensor(ctypes.Structure):
    """The C descriptor of a dense, row-major tensor that is passed to a native function."""

    _fields_ = (("data", ctypes.c_void_p), ("rank", ctypes.c_int64), ("shape", ctypes.POINTER(ctypes.c_int64)))


NativeFunction = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(NativeTensor), ctypes.c_int64, ctypes.POINTER(NativeTensor), ctypes.c_int64
)
"""(inputs, input_count, outputs, output_count) -> 0 on success, or a nonzero error status."""


@dataclass(frozen=True, eq=False)
class Extension:
    """A registered operation. Call it on traced tensors, with its attributes as keywords."""

    name: str
    shape_rule: Callable[..., Any]
    function: Any
    address: int | None
    attribute_inputs: tuple[str, ...]

    def __call__(self, *inputs: TensorLike, **attributes: Any) -> Tensor | list[Tensor]:
        results = self.lower([None if x is None else asarray(x) for x in inputs], attributes)
        return results[0] if len(results) == 1 else results

    def lower(self, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> list[Tensor]:
        """Emit the operation in the current scope and return its outputs. None is an omitted input."""
        types = self._infer_output_types(inputs, attributes)
        common_attributes = {"name": self.name, "types": types}
        if self.address is None and self.function is not None:
            function = _PythonCallback(self, tuple(x is not None for x in inputs), attributes)
            return emit_multiple(
                "callback", *(x for x in inputs if x is not None), function=function, **common_attributes
            )
        if any(size is None for _, shape in types for size in shape):
            raise ModelError(f"the shape rule of {self} returned None for a size, which requires a Python function")
        if missing := [name for name in self.attribute_inputs if name not in attributes]:
            raise ModelError(f"{self} needs the attribute {missing[0]!r}")
        tensors = [make_constant(np.empty(0, np.float32)) if x is None else x for x in inputs]
        tensors += [asarray(attributes[name]) for name in self.attribute_inputs]
        if self.address is None:
            return emit_multiple("extension", *tensors, **common_attributes)
        return emit_multiple("native", *tensors, address=self.address, owner=self, **common_attributes)

    def _infer_output_types(self, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> OutputTypes:
        try:
            outputs = self.shape_rule(*inputs, **attributes)
            is_pair = isinstance(outputs, tuple) and len(outputs) == 2 and _is_dtype(outputs[0])
            outputs = outputs if isinstance(outputs, list | tuple) and not is_pair else [outputs]
            pairs = [output if isinstance(output, tuple) else (output.dtype, output.shape) for output in outputs]
            return tuple((np.dtype(t), tuple(None if n is None else to_dim(n) for n in shape)) for t, shape in pairs)
        except Error:
            raise
        except Exception as error:
            # The rule may need Python integers, so have the planner retry with these sizes specialized.
            require_static_dim(sum(sum(x.shape) for x in inputs if x is not None), f"each input size of {self}")
            raise ModelError(f"the shape rule of {self} raised {error!r}") from error

    def __str__(self) -> str:
        return f"extension '{escape_unprintable(self.name)}'"


def _is_dtype(value: object) -> bool:
    return isinstance(value, str | type | np.dtype)


@dataclass(frozen=True, eq=False)
class _PythonCallback:
    """Adapts a user's Python function to the executor's calling convention."""

    extension: Extension
    is_input_present: tuple[bool, ...]
    attributes: Mapping[str, Any]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        remaining_arrays = iter(arrays)
        try:
            results = self.extension.function(
                *(next(remaining_arrays) if is_present else None for is_present in self.is_input_present),
                **self.attributes,
            )
            return [np.asarray(result) for result in (results if isinstance(results, list | tuple) else [results])]
        except Exception as error:
            raise ExecutionError(f"{self.extension} raised {error!r}") from error


def register_extension(
    name: str, shape_rule: Callable[..., Any], function: Any = None, *, attribute_inputs: Sequence[str] = ()
) -> Extension:
    """Register the operation `name` for all later plans, replacing any registration of that name.

    `shape_rule(*inputs, **attributes)` returns a (dtype, shape), an input whose type the output has, or a list of
    those. `function` is a Python `function(*arrays, **attributes)`, or a `NativeFunction` as a ctypes pointer, a Numba
    cfunc, a Cython capsule or an address. A native function receives the attributes named in `attribute_inputs` as
    additional inputs. If `function` is None, a device must support the operation.
    """
    address = _get_address(function)
    is_usable = address > 0 if address is not None else function is None or callable(function)
    if not isinstance(name, str) or not name or not callable(shape_rule) or not is_usable:
        raise InputError(f"expected a name, a shape rule and a function, got {name!r}, {shape_rule!r}, {function!r}")
    EXTENSIONS[name] = Extension(name, shape_rule, function, address, tuple(attribute_inputs))
    return EXTENSIONS[name]


def unregister_extension(name: str) -> None:
    """Remove the registration of `name`. Existing plans that use it keep working."""
    if EXTENSIONS.pop(name, None) is None:
        raise InputError(f"no extension is named {name!r}")


def find_extension(name: str, domain: str = "") -> Extension | None:
    """Return the extension for the custom operator `name`, or None. In an ONNX `domain` the key is "domain.name"."""
    return EXTENSIONS.get(f"{domain}.{name}" if domain else name)


def _get_address(function: Any) -> int | None:
    if isinstance(function, int):
        return function
    if isinstance(function, ctypes._CFuncPtr | ctypes.c_void_p):  # type: ignore[attr-defined]
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    if type(function).__name__ == "PyCapsule":
        get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        return get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(function, get_name(function))
    return getattr(function, "address", None)


def _infer_types(*_: Operand, types: OutputTypes, **__: Any) -> list[TensorType]:
    return [
        (dtype, require_sizes(tuple(create_symbolic_size() if n is None else n for n in shape)))
        for dtype, shape in types
    ]


def _make_descriptors(arrays: Sequence[np.ndarray]) -> ctypes.Array[NativeTensor]:
    shapes = [(ctypes.c_int64 * array.ndim)(*array.shape) for array in arrays]
    tensors = [NativeTensor(x.ctypes.data, x.ndim, shape) for x, shape in zip(arrays, shapes, strict=True)]
    return (NativeTensor * len(arrays))(*tensors)


def _evaluate_native(*arrays: np.ndarray, address: int, owner: Extension, types: Any, **_: Any) -> list[np.ndarray]:
    inputs = [np.require(array, requirements=("C", "A")) for array in arrays]
    outputs = [np.zeros(shape, dtype) for dtype, shape in types]
    if status := NativeFunction(address)(
        _make_descriptors(inputs), len(inputs), _make_descriptors(outputs), len(outputs)
    ):
        raise ExecutionError(f"{owner} failed with status {status}")
    return outputs


# A user's function may have side effects, so it is never folded, merged, moved or removed.
define_operation(
    "callback",
    _infer_types,
    lambda *arrays, function, **_: function(arrays),
    is_foldable=False,
    is_pure=False,
    attributes=CallbackAttributes,
    description="Calls the Python `function` on the input arrays.",
)
define_operation(
    "native",
    _infer_types,
    _evaluate_native,
    is_foldable=False,
    is_pure=False,
    attributes=NativeAttributes,
    description="Calls the native function at `address` on the inputs.",
)
define_operation(
    "extension",
    _infer_types,
    is_foldable=False,
    is_pure=False,
    attributes=ExtensionAttributes,
    description="The custom operation `name`, which has no implementation: a device must support it.",
)
