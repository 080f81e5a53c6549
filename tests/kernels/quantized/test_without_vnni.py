"""The integer kernels for AVX-512 without VNNI, which NNRT_ISA does not choose on a machine that has it."""

import subprocess
import sys

import pytest

from nnrt import kernels
from tests.support import ROOT

SCRIPT = """
import importlib, sys
import pytest
from nnrt import kernels

kernels.BUILDS = tuple(build for build in kernels.BUILDS if build != "avx512vnni")
assert "nnrt.kernels.quantized" not in sys.modules  # It reads BUILDS when it is imported.
module = importlib.import_module(kernels.get_signature("qgemv").module)
assert "vnni" not in module.__file__
raise SystemExit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "tests/kernels/quantized/test_operators.py"]))
"""


@pytest.mark.skipif("avx512vnni" not in kernels.BUILDS, reason="the other tests already run without VNNI")
def test_quantized_kernels_pass_without_vnni():
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
