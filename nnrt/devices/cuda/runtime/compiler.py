"""Compiles generated source with NVRTC, which needs no GPU, and stores the result in the plan cache."""

import contextlib
from pathlib import Path

from cuda.bindings import nvrtc

from nnrt.errors import ExecutionError
from nnrt.io import cache_directory
from nnrt.io.permissions import get_cache_mode

_OPTIONS = (b"--std=c++17", b"--disable-warnings", b"--split-compile=0")
_DIGEST_LENGTH = 64


def compile_source(source: str, architecture: str) -> bytes:
    """Return the machine code of `source` for `architecture`, such as "sm_90"."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"step.cu", 0, [], [])
    try:
        options = [*_OPTIONS, f"--gpu-architecture={architecture}".encode()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            nvrtc.nvrtcGetProgramLog(program, log := bytes(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise ExecutionError(f"NVRTC failed for {architecture} with {status.name}: {log.decode()[:2000]}")
        nvrtc.nvrtcGetCUBIN(program, cubin := bytes(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def load_or_compile(source: str, architecture: str, cache_dir: Path | None) -> bytes:
    """`compile_source`, through the cache. A file has the digest of its key and code, and then the code."""
    if cache_dir is None:
        return compile_source(source, architecture)
    key = cache_directory.compute_sha256(repr((source, architecture, _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode())
    path = cache_dir / f"{key[:40]}.cubin"

    def compute_digest(cubin: bytes) -> bytes:
        return cache_directory.compute_sha256(key.encode(), cubin).encode()

    with contextlib.suppress(OSError):
        contents = path.read_bytes()
        if contents[:_DIGEST_LENGTH] == compute_digest(cubin := contents[_DIGEST_LENGTH:]):
            cache_directory.record_use(path)
            return cubin
    cubin = compile_source(source, architecture)
    mode = get_cache_mode(is_public=False)  # The code has the model's scalars.
    cache_directory.write_entry(path, mode, lambda: (compute_digest(cubin), cubin))
    return cubin
