"""TensorSpec and Quantization: the declared types of a model's inputs and outputs."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nnrt.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

type ValueKind = Literal["tensor", "sequence", "map", "map_sequence"]
STRING = np.dtype(object)
_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_KIND_TEMPLATES = {"tensor": "{1}", "sequence": "seq({1})", "map": "map({0},{1})", "map_sequence": "seq(map({0},{1}))"}

QUANTIZED_DTYPES = frozenset(map(np.dtype, ("int8", "uint8")))
"""The dtypes of quantized activations that integer kernels compute with."""


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"  # Comparing with the type would import ml_dtypes.


def get_storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which a plan holds elements of `dtype`."""
    return np.dtype(np.int64 if dtype == STRING else np.float32 if is_bfloat16(dtype) else dtype)


class Encoding(NamedTuple):
    """How a plan represents an input or output that is not a numeric tensor, as one tensor. It is plain data.

    - A string is its int64 index in `strings`. Each call gives the other strings in its inputs the next indices.
    - A bfloat16 is a float32.
    - An optional tensor output has a leading axis of size 0 or 1.
    - A map input is an int64 matrix of two rows: the sorted keys, and the values, with floats as float64 bits.
    - A sequence of maps is a float32 matrix with a column for each of `keys`.
    - A sequence input is an int64 matrix of rank + 1 columns, or of none if it is empty. It holds the tensor count, the
      element count, each tensor's offset and shape, and the bytes of the elements.
    - A sequence output is bytes: as int64, whether it is present, the tensor count, the maximum rank and each tensor's
      shape padded with -1; and then the elements.
    """

    kind: ValueKind
    dtype: str
    """The name of the spec's dtype, since a bfloat16 has no other portable description."""
    key_dtype: str = ""
    strings: tuple[str, ...] = ()
    keys: tuple[int | str, ...] = ()


@dataclass(frozen=True)
class Quantization:
    """Affine quantization, `real = scale * (quantized - zero_point)`: per tensor, or per channel along `axis`."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None

    def to_arrays(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 scale and int32 zero point, shaped to broadcast against a tensor of `rank`."""
        scale, zero_point = np.asarray(self.scale, np.float32), np.asarray(self.zero_point, np.int32)
        if self.axis is None:
            return scale.reshape(()), zero_point.reshape(())
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        return scale.reshape(shape), zero_point.reshape(shape)


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The type of an input or output. An unknown dimension is a name or None; an unknown rank is `shape=None`.

    Strings have the dtype `object`. For a sequence or a map, `dtype` and `shape` describe its elements.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    quantization: Quantization | None
    optional: bool = field(repr=False)
    """Whether a call may omit this input, or may return None for this output."""
    aliases: tuple[str, ...] = field(repr=False)
    """Alternative names by which a call may refer to it."""
    encoding: Encoding | None = field(default=None, repr=False)
    """Set by a front end for a value that each call converts to or from a numeric tensor."""

    def __init__(
        self,
        name: str = "",
        dtype: DTypeLike = "float32",
        shape: tuple[int | str | None, ...] | list[int | str | None] | None = None,
        quantization: Quantization | None = None,
        optional: bool = False,
        aliases: tuple[str, ...] = (),
        encoding: Encoding | None = None,
    ) -> None:
        if encoding is not None:
            encoding = Encoding(*encoding)
            dtype = importlib.import_module("ml_dtypes").bfloat16 if encoding.dtype == "bfloat16" else encoding.dtype
        if shape is not None:
            shape = tuple(size if size is None or isinstance(size, str) else int(size) for size in shape)
        vars(self).update(
            name=name, dtype=np.dtype(dtype), shape=shape, quantization=quantization, optional=optional, aliases=aliases
        )
        vars(self)["encoding"] = encoding

    @property
    def kind(self) -> ValueKind:
        """A "tensor" is an array, a "sequence" a list of arrays, a "map" a dict, a "map_sequence" a list of dicts."""
        return self.encoding.kind if self.encoding else "tensor"

    @property
    def type_name(self) -> str:
        """The type in ONNX Runtime's notation, such as "tensor(float)" or "seq(map(int64,tensor(float)))"."""
        names = (self.encoding.key_dtype if self.encoding else "", self.dtype.name)
        key, element = (_ONNX_TYPE_NAMES.get(name, name) for name in names)
        return _KIND_TEMPLATES[self.kind].format(key, f"tensor({element})")

    @property
    def is_static(self) -> bool:
        """Whether the rank and every dimension are known."""
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def quantize(self, real: ArrayLike) -> np.ndarray:
        """Return `real` quantized to `dtype`, rounded to nearest even and saturated."""
        real = np.asarray(real, np.float32)
        scale, zero_point = self._require_quantization().to_arrays(real.ndim)
        if np.isnan(real).any():
            raise InputError(f"cannot quantize NaN for {self.name!r}")
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            rounded = np.rint(real / scale).astype(np.float64) + zero_point
        # The maximum of a 64-bit type rounds up in float64, and the cast of that would wrap.
        high = limits.max if self.dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
        return np.asarray(np.clip(rounded, limits.min, high), self.dtype)

    def dequantize(self, quantized: ArrayLike) -> np.ndarray:
        """Return the float32 values that `quantized` represents."""
        quantized = np.asarray(quantized)
        scale, zero_point = self._require_quantization().to_arrays(quantized.ndim)
        return np.asarray((quantized.astype(np.int64) - zero_point).astype(np.float32) * scale)

    def _require_quantization(self) -> Quantization:
        if self.quantization is None:
            raise InputError(f"{self.name!r} is not quantized")
        return self.quantization


def get_storage_spec(spec: TensorSpec) -> TensorSpec:
    """Return the spec of the tensor that a plan takes for the input `spec`."""
    if spec.encoding is None:
        return spec
    if spec.kind == "tensor":
        return TensorSpec(spec.name, get_storage_dtype(spec.dtype), spec.shape, optional=spec.optional)
    return TensorSpec(spec.name, np.int64, (2 if spec.kind == "map" else None, None), optional=spec.optional)


def find_spec_index(name: str, specs: Sequence[TensorSpec], role: str) -> int:
    """Return the index of the spec with `name` as its name or alias. `role` is "input" or "output", for the error."""
    names = [spec.name for spec in specs]
    if name in names:
        return names.index(name)
    for index, spec in enumerate(specs):
        if name in spec.aliases:
            return index
    raise InputError(f"there is no {role} {name!r}; expected one of {names}")
