"""Defines `Node`, the argument of each operator's lowering, and the registry `LOWERINGS`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.frontends.onnx.attributes import Attributes
from nnrt.frontends.onnx.schemas import ONNX
from nnrt.frontends.onnx.tensors import to_numpy_dtype
from nnrt.graph import Lifetime, Operation
from nnrt.graph.specs import is_bfloat16
from nnrt.ir.scalars import require_static_value
from nnrt.ir.tensor import Tensor

if TYPE_CHECKING:
    from nnrt.frontends.onnx.lowering import Frame


class Node(Struct, eq=False):
    """The operation being lowered. `node[name]` is an attribute, or its default."""

    operation: Operation
    attributes: Attributes
    """Lowering fails if it leaves one unread that may affect a result."""
    version: int
    """The `since_version` of the operator's schema."""
    frame: Frame

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ModelError(f"required attribute {name!r} is missing")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def map_attribute[Choice](self, name: str, choices: Mapping[Any, Choice], default: Any = None) -> Choice:
        """Return the entry of `choices` for the value of attribute `name`."""
        value = self.get(name, default)
        if value not in choices:
            raise ModelError(f"attribute {name!r}: expected one of {list(choices)}, got {value!r}")
        return choices[value]

    def get_option(self, name: str, options: Sequence[str], default: str | None = None) -> str:
        return self.map_attribute(name, {option: option for option in options}, default)

    def get_dtype(self, name: str, default: Any = np.float32) -> np.dtype[Any]:
        """Return the type that attribute `name` denotes. bfloat16 is computed as float32."""
        dtype = to_numpy_dtype(self[name]) if self.get(name) else np.dtype(default)
        return np.dtype(np.float32) if is_bfloat16(dtype) else dtype

    def get_axes(self, axes_input: Tensor | None, name: str = "axes") -> tuple[int, ...] | None:
        """Return the values of `axes_input` or, if it is omitted as in older opsets, attribute `name`."""
        return self.get(name) if axes_input is None else require_static_ints(axes_input, f"the input {name!r}")

    @property
    def output_count(self) -> int:
        return len(self.operation.outputs)

    def has_output(self, index: int) -> bool:
        return index < self.output_count and self.operation.outputs[index].lifetime is not Lifetime.NO_VALUE


def pad_inputs(count: int, inputs: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Return the first `count` inputs, padded with None for omitted trailing inputs."""
    return (*inputs, *[None] * count)[:count]


def require_static_ints(x: Tensor, description: str) -> tuple[int, ...]:
    return () if x.size == 0 else tuple(map(int, require_static_value(x, description).flat))


class Lowering(Struct, frozen=True):
    function: Callable[..., Any]
    """Takes the Node, then the inputs with None for an omitted one. Returns one value, or a list of them."""
    accepts_non_tensors: bool
    """Whether it takes sequences, optionals and constants of storage types, as well as tensors."""
    limits: str
    """The unsupported cases, for the operator reference."""


LOWERINGS: dict[tuple[str, str], Lowering] = {}


def register_lowering[Function: Callable[..., Any]](
    *kinds: str, domain: str = ONNX, accepts_non_tensors: bool = False, limits: str = ""
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for kind in kinds:
            assert (domain, kind) not in LOWERINGS, kind
            LOWERINGS[domain, kind] = Lowering(function, accepts_non_tensors, limits)
        return function

    return register


def register_direct_lowerings(functions: Mapping[str, Callable[..., Any]], domain: str = ONNX) -> None:
    """Register operators that have no attributes, as functions of their inputs."""
    for kind, function in functions.items():
        register_lowering(kind, domain=domain)(lambda _, *inputs, function=function: function(*inputs))
