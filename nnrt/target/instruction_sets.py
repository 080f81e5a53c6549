"""The table of instruction sets: how kernels are compiled for each, and which processor features it requires.

setup.py runs this file before nnrt is built, so it imports nothing from nnrt. To add an instruction set, add a row
here and its features to cpu_features.h.
"""

import os
from typing import NamedTuple


class InstructionSet(NamedTuple):
    name: str
    """Its directory under `nnrt/kernels/builds`."""
    lane_count: int
    """The number of float32 values in one vector."""
    compiler_flags: tuple[str, ...] = ()
    required_features: tuple[str, ...] = ()
    """The names that `has_cpu_feature` must accept, in addition to those of `base`."""
    base: str | None = None
    """For an extension, the instruction set that it extends. NNRT_ISA selects a base with its supported extensions."""
    header: str = "simd.h"
    """Only the kernel modules that include this header are compiled for it."""


_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512")
_DOTPROD_FLAG = "-march=armv8.2-a+dotprod"
_PORTABLE_BASELINE = InstructionSet("baseline", 4)

INSTRUCTION_SETS = {
    "x86_64": (
        InstructionSet("baseline", 4, ("-msse4.1",)),
        InstructionSet("avx2", 8, _AVX2_FLAGS, ("avx2", "fma")),
        InstructionSet("avx512", 16, _AVX512_FLAGS, ("avx512f", "avx512bw", "avx512dq", "avx512vl")),
        InstructionSet(
            "avx512vnni", 16, (*_AVX512_FLAGS, "-mavx512vnni"), ("avx512vnni",), base="avx512", header="simd_integer.h"
        ),
    ),
    "aarch64": (
        _PORTABLE_BASELINE,
        InstructionSet("dotprod", 4, (_DOTPROD_FLAG,), ("asimddp",), base="baseline", header="simd_integer.h"),
        InstructionSet(
            "i8mm", 4, (f"{_DOTPROD_FLAG}+i8mm",), ("asimddp", "i8mm"), base="baseline", header="simd_integer.h"
        ),
    ),
}
"""The instruction sets of each architecture, from least to most preferred."""


def get_instruction_sets(architecture: str | None = None) -> tuple[InstructionSet, ...]:
    """Return the rows for `architecture`, which defaults to this machine's."""
    name = (architecture or os.uname().machine).lower()
    return INSTRUCTION_SETS.get({"amd64": "x86_64", "arm64": "aarch64"}.get(name, name), (_PORTABLE_BASELINE,))
