"""Resident memory does not grow, and deleting a Runtime frees its weights. Each test measures a new process."""

import numpy as np
import pytest

from tests.frontends.onnx.comparison import build_single_node_model
from tests.frontends.tflite.writer import Graph, apply_operator, make_input, write_model
from tests.support import measures_memory, run_python

pytestmark = measures_memory


# Leaking the smallest object per call would add 1.6 MB. Planning occasionally grows the heap by one huge page.
@pytest.mark.parametrize(
    ("measure", "max_bytes"), [("measure_call_growth(100_000)", 256 << 10), ("measure_reload_growth(44)", 4 << 20)]
)
def test_resident_memory_does_not_grow(measure, max_bytes):
    nbytes, objects = map(int, run_python(f"from tests.safety.resident import *; print(*{measure})").split())
    assert nbytes < max_bytes
    assert objects < 200


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_weights_are_stored_once_and_freed_with_runtime(tmp_path, format):
    size = 2048
    x, weights = np.ones((1, size), "f4"), np.random.default_rng(0).random((size, size), "f4")
    if format == "onnx":
        data = build_single_node_model("MatMul", x, weights)[0].SerializeToString()
    else:
        data = write_model(Graph([apply_operator("FULLY_CONNECTED", make_input(x), weights, None)]))
    (tmp_path / "model").write_bytes(data)
    code = f"""
        import types, numpy as np, nnrt
        from tests.safety import resident
        resident.gc = types.SimpleNamespace(collect=int)  # Reference counting alone must free the weights.
        for _ in range(2):
            before = resident.get_resident_bytes()
            runtime = nnrt.Runtime({str(tmp_path / "model")!r})
            outputs = runtime.execute(np.ones({x.shape}, "f4"))
            loaded_bytes = resident.get_resident_bytes()
            del runtime
        print(loaded_bytes - before, resident.get_resident_bytes() - before)
    """
    loaded_bytes, leaked_bytes = map(int, run_python(code, MALLOC_MMAP_THRESHOLD_="65536").split())
    assert 0.9 * weights.nbytes < loaded_bytes < 1.3 * weights.nbytes
    assert leaked_bytes < 0.1 * weights.nbytes
