"""The interface between an NNAPI operation and its lowering: inputs by parameter name, with images in NHWC layout.

A lowering may return real or quantized values. `Node.finalize_outputs` then applies the fused activation,
quantizes real results, and restores the layout.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnrt import ops
from nnrt.errors import InputError, ModelError
from nnrt.frontends.nnapi.specification.binding import Argument, bind_arguments, check_shapes
from nnrt.frontends.nnapi.specification.enumerations import FuseCode
from nnrt.frontends.nnapi.specification.operands import is_quantized
from nnrt.graph import Dim, Operand, Operation, Quantization
from nnrt.ir.builder import require
from nnrt.ir.scalars import require_static_value, to_dim, to_dims
from nnrt.ops import Tensor

type Lowering = Callable[[Node], Tensor | Sequence[Tensor]]
LOWERINGS: dict[str, Lowering] = {}
FUSED_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    FuseCode.NONE: lambda x: x,
    FuseCode.RELU: ops.relu,
    FuseCode.RELU1: lambda x: ops.clip(x, -1, 1),
    FuseCode.RELU6: lambda x: ops.clip(x, 0, 6),
}


def register_lowering(*kinds: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


def _get_operand_quantization(operand: Operand) -> Quantization | None:
    return operand.quantization if is_quantized(operand.declared.type) else None


class Node:
    """An operation with its lowered inputs. An omitted or empty optional input is not `in` the node."""

    def __init__(self, operation: Operation, inputs: Sequence[Tensor | None]) -> None:
        self.kind = operation.kind
        arguments = bind_arguments(operation)
        self.outputs = arguments[len(inputs) :]
        self._inputs: dict[str, list[tuple[Argument, Tensor]]] = {}
        for argument, tensor in zip(arguments, inputs, strict=False):
            if tensor is None and not argument.parameter.is_optional:
                raise InputError(f"{operation.name}: {argument} is omitted, but is required")
            if tensor is not None and not (argument.parameter.is_optional and 0 in tensor.shape):
                self._inputs.setdefault(argument.parameter.name, []).append((argument, tensor))
        check_shapes((argument, tensor.shape) for pairs in self._inputs.values() for argument, tensor in pairs)
        self.is_channels_first = self.get_bool("nchw")

    def __contains__(self, name: str) -> bool:
        return name in self._inputs

    def __getitem__(self, name: str) -> Tensor:
        return self.get_dequantized(name)

    def get_optional(self, name: str) -> Tensor | None:
        return self.get_dequantized(name) if name in self else None

    def describe_input(self, name: str) -> str:
        return str(self._inputs[name][0][0])

    def get_quantization(self, name: str) -> Quantization | None:
        return _get_operand_quantization(self._inputs[name][0][0].operand)

    def get_zero_point(self, name: str) -> int:
        """Return the per-tensor zero point of input `name`, or 0 if it has none."""
        quantization = self.get_quantization(name)
        return quantization.zero_point if quantization and isinstance(quantization.zero_point, int) else 0

    def get_raw(self, name: str) -> Tensor:
        """Return input `name` without dequantizing it. A float16 input may be represented as float32."""
        argument, tensor = self._inputs[name][0]
        return ops.moveaxis(tensor, 1, 3) if argument.parameter.is_image and self.is_channels_first else tensor

    def get_as_declared_type(self, name: str) -> Tensor:
        """Return input `name` in exactly its declared element type."""
        return self.get_raw(name).astype(self._inputs[name][0][0].operand.dtype)

    def get_dequantized(self, name: str, axes: Sequence[int] | None = None) -> Tensor:
        """Return input `name` dequantized, and permuted by `axes` if not None. float16 is widened to float32."""
        x, quantization = self.get_raw(name), self.get_quantization(name)
        if axes is not None:
            x = ops.permute_dims(x, axes)
            if quantization and quantization.axis is not None:
                quantization = Quantization(quantization.scale, quantization.zero_point, axes.index(quantization.axis))
        if quantization:
            return ops.dequantize(x, quantization)
        return x.astype(np.float32) if x.dtype == np.float16 else x

    def get_bias(self) -> Tensor:
        x, filters = self.get_quantization("x"), self.get_quantization("filters")
        if x is None or filters is None:
            return self["bias"]
        return ops.dequantize(self["bias"], np.multiply(x.scale, filters.scale, dtype=np.float32))

    def requantize_inputs(self, *names: str) -> list[Tensor]:
        """Return the inputs `names`, requantized to the first output's quantization parameters."""
        target = _get_operand_quantization(self.outputs[0].operand)
        pairs = [(argument.operand.quantization, x) for name in names for argument, x in self._inputs[name]]
        return [
            ops.quantize(ops.dequantize(x, source), target, dtype=x.dtype)
            if target and source and source != target
            else x
            for source, x in pairs
        ]

    def get_dim(self, name: str) -> Dim:
        return to_dim(self.get_raw(name))

    def get_dims(self, name: str) -> list[Dim]:
        return to_dims(self.get_raw(name))

    def get_ints(self, name: str) -> list[int]:
        """Return the values of input `name`. They must be static, as for `get_int`, `get_float` and `get_bool`."""
        return [int(value) for value in require_static_value(self.get_raw(name), self.describe_input(name)).flat]

    def get_int(self, name: str, default: int = 0) -> int:
        return self.get_ints(name)[0] if name in self else default

    def get_float(self, name: str) -> float:
        return float(require_static_value(self.get_raw(name), self.describe_input(name))) if name in self else 0.0

    def get_bool(self, name: str) -> bool:
        return bool(self.get_int(name))

    def get_choice[Choice](self, name: str, choices: Mapping[int, Choice]) -> Choice:
        if (code := self.get_int(name)) not in choices:
            raise ModelError(f"{self.describe_input(name)} must be one of {list(map(int, choices))}, got {code}")
        return choices[code]

    def get_positive(self, name: str) -> Tensor:
        self.require_input(name, self[name] > 0, "positive")
        return self[name]

    def require_input(self, name: str, condition: Tensor, constraint: str) -> None:
        """Require every element of `condition` to be true. `constraint` describes that constraint on input `name`."""
        require(to_dim(ops.all(condition)), f"{self.describe_input(name)} must be {constraint}")

    def finalize_outputs(self, results: Tensor | Sequence[Tensor]) -> list[Tensor]:
        """Convert a lowering's `results` to the declared outputs. Results beyond the output count are dropped."""
        outputs = []
        for output, x in zip(self.outputs, [results] if isinstance(results, Tensor) else results, strict=False):
            dtype, quantization = output.operand.dtype, _get_operand_quantization(output.operand)
            if self.get_bool("fuse"):
                if dtype == np.int32:
                    raise ModelError(f"{self.describe_input('fuse')} must be NONE for TENSOR_INT32")
                x = ops.dequantize(x, quantization) if quantization and x.dtype == dtype else x
                x = self.get_choice("fuse", FUSED_ACTIVATIONS)(x)
            if quantization and x.dtype.kind == "f":
                x = ops.quantize(x, quantization, dtype=dtype)
            elif not (dtype == np.float16 and x.dtype == np.float32):  # float16 is narrowed at the graph outputs.
                x = x.astype(dtype)
            outputs.append(ops.moveaxis(x, 3, 1) if output.parameter.is_image and self.is_channels_first else x)
        return outputs


def ensure_1d(x: Tensor) -> Tensor:
    """Reshape a scalar to (1,), because NNAPI has no rank-0 tensors."""
    return x if x.ndim else x.reshape(1)
