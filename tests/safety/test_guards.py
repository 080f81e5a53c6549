"""Guard pages detect an access that is one element out of bounds, for every kind of buffer."""

import subprocess
import sys

import pytest

from tests.support import ROOT

# Offsets a kernel's pointer arguments, to simulate an error in its address arithmetic.
_OUT_OF_BOUNDS_SCRIPT = """
import sys
import numpy as np
import nnrt
from nnrt import ops
from nnrt.backend.buffers import Address
from nnrt.planner.codegen.emission import Emitter
from tests.safety import guards

side, buffer_kind, size, shift = sys.argv[1:]
guards.install(side)
emit_call = Emitter._emit_call

def emit_shifted_call(self, name, kernel, arguments, *rest):
    is_shifted = lambda x: isinstance(x, Address) and x.buffer.kind.name == buffer_kind
    shifted = [Address(x.buffer, x.offset + int(shift)) if is_shifted(x) else x for x in arguments]
    emit_call(self, name, kernel, shifted, *rest)

Emitter._emit_call = emit_shifted_call
function = lambda x: ops.softmax(ops.softmax(x) * np.arange(3, dtype="f4")).T
runtime = nnrt.Runtime(nnrt.trace(function, nnrt.TensorSpec(shape=(5 if size == "static" else "n", 3))))
runtime.prepare()
runtime.execute(np.ones((5, 3), "f4"))
"""


@pytest.mark.parametrize(
    ("side", "buffer_kind", "size", "shift"),
    [
        ("end", "TEMPORARY", "static", 0),
        ("end", "TEMPORARY", "symbolic", 4),
        ("start", "TEMPORARY", "static", -4),
        *(("end", buffer_kind, "static", 4) for buffer_kind in ("TEMPORARY", "CONSTANT", "INPUT", "OUTPUT")),
    ],
)
def test_out_of_bounds_access_causes_segmentation_fault(side, buffer_kind, size, shift):
    command = [sys.executable, "-X", "faulthandler", "-c", _OUT_OF_BOUNDS_SCRIPT, side, buffer_kind, size, str(shift)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (process.returncode != 0, "Segmentation fault" in process.stderr) == (shift != 0,) * 2, process.stderr
