"""The planner's arguments. This module does not import the planner, so that a cached start stays fast."""

import functools
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from nnrt.backend.device import Device
from nnrt.errors import InputError

if TYPE_CHECKING:
    from nnrt.planner.partition.fallback import FallbackHandler

PREFERENCES = ("fast_single_answer", "sustained_speed", "low_power")
MAX_SPECIALIZED_BYTES = 1 << 16
"""The size of the largest input whose value can be a constant of a plan."""


class PlannerOptions(Struct, frozen=True, dict=True):
    host: Device
    """The device whose backend runs control flow, copies, and every operation if `devices` is None."""
    threads: int = 1
    devices: tuple[Device, ...] | None = None
    preference: str = PREFERENCES[0]
    loop_timeout: float | None = 60.0
    release_gil: bool = True
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.preference not in PREFERENCES:
            raise InputError(f"preference must be one of {PREFERENCES}, got {self.preference!r}")
        if self.devices is not None and not (
            self.devices and all(isinstance(device, Device) for device in self.devices)
        ):
            raise InputError(f"devices must be one or more instances of nnrt.Device, got {list(self.devices)}")

    @functools.cached_property
    def fallback_handler(self) -> FallbackHandler:
        """The handler that all plans of a runtime share, so that a failing device produces one warning."""
        from nnrt.planner.partition.fallback import FallbackHandler

        return FallbackHandler()


class SymbolicSize(Struct, eq=False):
    """An input size that a plan leaves open. The axes that share one instance, in any input, have equal sizes."""

    name: str = ""
    minimum: int = 0
    """0 or 1. Lowering raises it to 1 if the model computes its shapes differently where the size is 0."""


class InputVariant(Struct, frozen=True):
    """A plan's assumptions about one input or variable. The executor's guards check them on every call."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """The sizes in the current call. If there is no call, a symbolic size is None."""
    symbolic: Mapping[int, SymbolicSize] = MappingProxyType({})
    """The axes that may have any size."""
    value: np.ndarray | None = None
    """The value in the current call, if any. The plan is specialized to it if lowering requires that."""
    is_constant: bool = False
    """Whether the plan is specialized to `value` in any case."""
