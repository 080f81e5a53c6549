"""Each kernel's entry point and argument struct, which tools/kernel_signatures.py extracts from the Cython source."""

import functools
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct


class KernelSignature(Struct, frozen=True):
    module: str
    struct: str
    """The key of its argument struct."""


class Field(NamedTuple):
    name: str
    type: str
    """"pointer", the NumPy name of a scalar type, or the key of a struct."""
    length: int | Literal["flexible"] | None
    """The length of an array. A struct's last array is flexible if its declared length is a literal."""


@functools.cache
def _read_signatures() -> dict[str, Any]:
    signatures: dict[str, Any] = msgspec.json.decode(Path(__file__).with_suffix(".json").read_bytes())
    return signatures


def list_kernels() -> list[str]:
    return list(_read_signatures()["kernels"])


def get_signature(kernel: str) -> KernelSignature:
    return KernelSignature(*_read_signatures()["kernels"][kernel])


@functools.cache
def get_fields(struct: str) -> tuple[Field, ...]:
    """The fields of the struct whose key is "package.module.Name"."""
    return tuple(Field(*field) for field in _read_signatures()["structs"][struct])
