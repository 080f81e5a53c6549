"""Helpers that many tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import nnrt
from nnrt import passes
from nnrt.execution import thread_count
from tests.reference import run_model

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
# NNRT_SWEEP=2000 runs the tests of random layers and networks with 2000 seeds.
parametrize_seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("NNRT_SWEEP", "100"))))
measures_memory = pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="AddressSanitizer quarantines freed memory")


@contextlib.contextmanager
def skip_passes(*names):
    """Plan without these passes or rules; "all" skips every optional pass."""
    previous, passes.settings.skipped = passes.settings.skipped, frozenset(names)
    try:
        yield
    finally:
        passes.settings.skipped = previous


def allow_oversubscription():
    """Return a context in which `threads` may exceed the cores, so that any machine tests every partitioning."""
    return mock.patch.object(thread_count, "get_thread_limit", lambda: thread_count.MAX_THREADS)


def trace_function(function, *arrays, symbolic=False):
    """Trace `function` for the dtypes and shapes of `arrays`. With `symbolic`, each size N > 1 is the symbol `nN`."""
    shapes = [[f"n{size}" if symbolic and size > 1 else size for size in array.shape] for array in arrays]
    specs = [nnrt.TensorSpec(f"x{i}", arrays[i].dtype, shape) for i, shape in enumerate(shapes)]
    return nnrt.trace(function, *specs)


def assert_outputs_close(actual, expected, tolerance=2e-5):
    """Compare floats within `tolerance` of the largest finite expected magnitude, and other dtypes exactly."""
    assert len(actual) == len(expected)
    for output, reference in zip(actual, map(np.asarray, expected), strict=True):
        assert (output.dtype, output.shape) == (reference.dtype, reference.shape)
        if reference.dtype.kind == "f":
            relative_tolerance = max(tolerance, 4 * float(np.finfo(reference.dtype).eps))
            scale = np.abs(reference[np.isfinite(reference)].astype("f8")).max(initial=1e-6)
            np.testing.assert_allclose(output, reference, rtol=relative_tolerance, atol=relative_tolerance * scale)
        else:
            np.testing.assert_array_equal(output, reference)


def check_function(function, *arrays, symbolic=False, tolerance=2e-5, threads=1):
    """Execute `function` twice, compare both results with the NumPy interpreter's, and return the Runtime."""
    arrays = [np.asarray(array) for array in arrays]
    model = trace_function(function, *arrays, symbolic=symbolic)
    runtime, expected = nnrt.Runtime(model, threads=threads), run_model(model, arrays)
    if symbolic:
        runtime.prepare(arrays)
    for _ in range(2):
        assert_outputs_close(runtime.execute(arrays), expected, tolerance)
    return runtime


def list_kernels(runtime):
    """Return the names of the kernels that the latest plan calls, in order."""
    return [call.kernel for step in runtime.plan().steps for call in step.calls]


def generate_normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def save_function(function, path, *specs):
    """Trace `function`, save it as an ONNX file at `path`, and return `path`."""
    nnrt.trace(function, *specs).save(path)
    return path


def run_python(code, **environment):
    """Run `code` in a subprocess with additional `environment` variables, and return its standard output."""
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=variables, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
