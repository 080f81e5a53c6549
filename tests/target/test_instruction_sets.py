"""Runs the kernel tests under every other instruction set that this processor supports."""

import os
import subprocess
import sys

import pytest

from nnrt import kernels
from tests.support import ROOT


def run_with_isa(*arguments, isa):
    environment = os.environ | {"NNRT_ISA": isa}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("isa", [isa for isa in kernels.SUPPORTED_ISAS if isa != kernels.ISA])
def test_kernel_tests_pass_under_isa(isa):
    assert (
        f"/{isa}/"
        in run_with_isa("-c", "import nnrt.kernels.elementwise.fused as module; print(module.__file__)", isa=isa).stdout
    )
    result = run_with_isa("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "tests/kernels", isa=isa)
    assert result.returncode == 0, result.stdout[-4000:]


def test_unknown_isa_is_rejected():
    assert "NNRT_ISA is 'mmx'" in run_with_isa("-c", "import nnrt", isa="mmx").stderr
