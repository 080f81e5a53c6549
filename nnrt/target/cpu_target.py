"""CpuTarget: every property of the processor that kernel dispatch or a plan depends on.

`CPU_TARGET` is detected once, at import, and is part of the plan-cache key.
"""

import os
from collections.abc import Callable, Sequence

from msgspec import Struct

from nnrt.target.caches import CacheSizes, read_cache_sizes
from nnrt.target.cpu_features import has_cpu_feature
from nnrt.target.instruction_sets import InstructionSet, get_instruction_sets

# AMD processors have two full-width FADD units beside their two FMA units from Zen 3 with AVX2, and from Zen 5 with
# AVX-512. Each generation is identified by a feature that it added.
_FADD_FEATURES = {"avx2": "vpclmulqdq", "avx512": "avx512vp2intersect"}


class CpuTarget(Struct, frozen=True):
    instruction_set: str
    lane_count: int
    """The number of float32 values in one vector."""
    extensions: tuple[str, ...]
    """The supported extensions of `instruction_set`, such as "avx512vnni", most preferred first."""
    has_separate_fadd_units: bool
    """Whether vector additions run beside the multiply-add units, and so do not compete with them."""
    caches: CacheSizes

    @property
    def builds(self) -> tuple[str, ...]:
        """The directories of `nnrt/kernels/builds` that are searched for a kernel module, in order."""
        return tuple(dict.fromkeys((*self.extensions, self.instruction_set, "baseline")))


def list_supported_isas(
    table: Sequence[InstructionSet] = get_instruction_sets(),
    has_feature: Callable[[str], bool] = has_cpu_feature,
    base: str | None = None,
) -> tuple[str, ...]:
    """Return the names that NNRT_ISA accepts, or the supported extensions of `base`, from least to most preferred."""
    return tuple(row.name for row in table if row.base == base and all(map(has_feature, row.required_features)))


def detect_cpu_target(
    requested_isa: str | None,
    caches: CacheSizes,
    table: Sequence[InstructionSet] = get_instruction_sets(),
    has_feature: Callable[[str], bool] = has_cpu_feature,
) -> CpuTarget:
    """Return the target for `requested_isa`, or for the most preferred instruction set that the processor supports."""
    supported_isas = list_supported_isas(table, has_feature)
    isa = requested_isa or supported_isas[-1]
    if isa not in supported_isas:
        raise ImportError(f"NNRT_ISA is {isa!r}, but this processor supports only {', '.join(supported_isas)}")
    return CpuTarget(
        instruction_set=isa,
        lane_count=next(row.lane_count for row in table if row.name == isa),
        extensions=list_supported_isas(table, has_feature, base=isa)[::-1],
        has_separate_fadd_units=isa in _FADD_FEATURES and has_feature("amd") and has_feature(_FADD_FEATURES[isa]),
        caches=caches,
    )


CPU_TARGET = detect_cpu_target(os.environ.get("NNRT_ISA"), read_cache_sizes())
