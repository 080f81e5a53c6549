"""Builds the native modules. A kernel module that uses the vector layer is compiled once for each instruction set.

NNRT_BUILD_ISAS limits the vector builds to a comma-separated list, or with `native` to this processor's.
NNRT_BUILD_SANITIZED adds AddressSanitizer and UBSan. NNRT_BUILD_NOTHING is for an editable install of a tree that is
built in place. NNRT_BUILD_ARCHITECTURE names a cross-compiler's target, and NNRT_BUILD_FLAGS adds compiler flags.
"""

import compileall
import copy
import gc
import multiprocessing
import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

INSTRUCTION_SETS = runpy.run_path("nnrt/target/instruction_sets.py")["get_instruction_sets"](
    os.environ.get("NNRT_BUILD_ARCHITECTURE")
)
# Integers wrap. Floating point keeps its IEEE meaning, except that a multiply and an add may fuse.
COMPILER_FLAGS = [
    "-O3",
    "-g0",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
]
COMPILER_FLAGS += [
    "-fvisibility=hidden",
    "-fno-stack-protector",
    "-Wno-unused-function",
    "-Wno-psabi",
    "-Wno-discarded-qualifiers",
]
if os.environ.get("NNRT_BUILD_SANITIZED"):
    # Operands need not be aligned. The runtimes are preloaded, so nothing is linked.
    COMPILER_FLAGS += [
        "-O1",
        "-fexpensive-optimizations",  # Without it GCC fuses no multiply-add, and results depend on the tile.
        "-g1",
        "-fsanitize=address,undefined",
        "-fno-sanitize=alignment",
        "-fno-sanitize-recover=all",
    ]
COMPILER_FLAGS += os.environ.get("NNRT_BUILD_FLAGS", "").split()
CYTHON_DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "binding": False,
}
CYTHON_DIRECTIVES |= {"embedsignature": True, "embedsignature.format": "clinic", "auto_pickle": False}
# State that threads share is in critical sections or atomic, and kernels never hold the GIL.
CYTHON_DIRECTIVES |= {"freethreading_compatible": True}
GENERATED_DIRECTORY = Path("build/cython")


def create_extension(source: Path) -> Extension:
    is_kernel = source.parts[1] == "kernels"
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=["nnrt/kernels/simd", "nnrt/target"] + [numpy.get_include()] * (not is_kernel),
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")]
        + [("CYTHON_INLINE", "inline __attribute__((always_inline))")] * is_kernel,
        extra_compile_args=COMPILER_FLAGS,
    )


def select_instruction_sets(request: str | None) -> list:
    """Return the rows that NNRT_BUILD_ISAS names, each with its extensions. `native` omits unsupported extensions."""
    if request != "native":
        return [row for row in INSTRUCTION_SETS if not request or (row.base or row.name) in request.split(",")]
    features = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    supported_rows = [row for row in INSTRUCTION_SETS if features.issuperset(row.required_features)]
    best_name = [row.name for row in supported_rows if not row.base][-1]
    return [row for row in supported_rows if (row.base or row.name) == best_name]


def list_isa_variants(module: Extension) -> list[Extension]:
    """Return one build of a kernel module for each instruction set that applies to it, or any other module as is."""
    if (name := module.name.removeprefix("nnrt.kernels.")) == module.name:
        return [module]
    headers = {Path(header).name for header in module.depends}
    isas = {"baseline": INSTRUCTION_SETS[0].compiler_flags}
    if "simd.h" in headers:
        isas = {row.name: row.compiler_flags for row in SELECTED_INSTRUCTION_SETS if row.header in headers}
    variants = []
    for isa, isa_flags in isas.items():
        # Each variant needs a source of its own, or their object files would collide.
        source = GENERATED_DIRECTORY / isa / f"{name}.c"
        for directory in (source.parent, Path("nnrt/kernels/builds", isa, *name.split(".")[:-1])):
            directory.mkdir(parents=True, exist_ok=True)
        if not source.exists():
            source.write_text(f'#include "{os.path.relpath(module.sources[0], source.parent)}"\n')
        variant = copy.copy(module)
        variant.name, variant.sources = f"nnrt.kernels.builds.{isa}.{name}", [str(source)]
        variant.depends = [*module.depends, *module.sources]
        variant.extra_compile_args = [*COMPILER_FLAGS, *isa_flags]
        variants.append(variant)
    return variants


class BuildWithPrecompiledHeaders(build_ext):
    """Parses the intrinsics' headers once for each instruction set, which saves 0.4 s in each kernel module."""

    def build_extensions(self) -> None:
        command, headers = self.compiler.compiler_so, {}
        uses_ccache = "ccache" in os.path.realpath(shutil.which(command[0]) or "")
        for module in self.extensions:
            # ccache stores no result that used a precompiled header.
            if not uses_ccache and "nnrt/kernels/simd/simd.h" in map(os.path.normpath, module.depends):
                flags = tuple(module.extra_compile_args)
                if flags not in headers:
                    headers[flags] = header = Path(self.build_temp, f"prefix_{len(headers)}.h")
                    header.parent.mkdir(parents=True, exist_ok=True)
                    header.write_text('#include <Python.h>\n#include "simd.h"\n')
                    includes = [f"-I{directory}" for directory in (*module.include_dirs, *self.include_dirs)]
                    self.spawn([*command, *includes, *flags, "-x", "c-header", str(header), "-o", f"{header}.gch"])
                module.extra_compile_args = [*flags, "-include", str(headers[flags])]
        super().build_extensions()

    def run(self) -> None:
        super().run()
        if self.inplace:  # As an installer does: where Python may not write bytecode, each start would compile it.
            compileall.compile_dir("nnrt", quiet=1)


SELECTED_INSTRUCTION_SETS = select_instruction_sets(os.environ.get("NNRT_BUILD_ISAS"))
JOB_COUNT = os.process_cpu_count()
multiprocessing.set_start_method("fork", force=True)  # With another method, each Cython worker would run this file.
gc.set_threshold(200_000)  # Cython's syntax trees are long-lived, so frequent collections only cost time.
for generator in ("onnx_specification", "kernel_signatures"):
    runpy.run_path(f"tools/{generator}.py", run_name="__main__")
# Build tools run `egg_info` only to query the requirements, and an sdist holds no generated code.
compiles_nothing = os.environ.get("NNRT_BUILD_NOTHING") or sys.argv[1:2] in (["egg_info"], ["sdist"])
sources = [] if compiles_nothing else sorted(Path("nnrt").rglob("*.pyx"))
modules = cythonize(
    [create_extension(source) for source in sources],
    nthreads=JOB_COUNT,
    build_dir=str(GENERATED_DIRECTORY),
    compiler_directives=CYTHON_DIRECTIVES,
)
# The largest are compiled first, so that all jobs end at about the same time.
modules.sort(key=lambda module: os.path.getsize(module.sources[0]), reverse=True)
setup(
    ext_modules=[variant for module in modules for variant in list_isa_variants(module)],
    cmdclass={"build_ext": BuildWithPrecompiledHeaders},
    options={"build_ext": {"parallel": JOB_COUNT}},
)
