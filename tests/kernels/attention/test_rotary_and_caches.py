"""Compares `rotary` and `update_cache` with the NumPy reference, and their ONNX exports with ONNX Runtime."""

import numpy as np
import onnx
import pytest

import nnrt
from nnrt.ir.builder import emit
from tests.frontends.onnx.comparison import create_onnxruntime_oracle
from tests.kernels.gemm.test_memory_bounds import copy_with_guard_pages
from tests.support import assert_outputs_close, check_function, generate_normal, trace_function


def check_with_export(function, arrays, path):
    runtime = check_function(function, *(copy_with_guard_pages(array, at_end=True) for array in arrays))
    trace_function(function, *arrays).save(path)
    assert_outputs_close(create_onnxruntime_oracle(onnx.load(path))(arrays), runtime.execute(arrays))


@pytest.mark.parametrize(("angle_count", "is_interleaved"), [(9, False), (18, False), (9, True)])
@pytest.mark.parametrize("head_size", [18, 23])
def test_rotary_matches_reference_and_export(angle_count, is_interleaved, head_size, tmp_path):
    arrays = [generate_normal(2, 3, 4, head_size), *generate_normal(2, 1, 3, 1, angle_count)]

    def rotate(*inputs):
        return emit("rotary", *inputs, pair_count=9, is_interleaved=is_interleaved)

    check_with_export(rotate, arrays, tmp_path / "model.onnx")


def update_cache(cache, rows, starts):
    return emit("update_cache", cache, rows.mT, starts, axis=2, length=8)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_update_cache_matches_reference_and_export(dtype, tmp_path):
    cache, rows = (generate_normal(3, 2, 4, 3) * 30).astype(dtype), (generate_normal(3, 2, 3, 2) * 30).astype(dtype)
    check_with_export(update_cache, [cache, rows, np.array([0, 3, 6])], tmp_path / "model.onnx")


@pytest.mark.parametrize("start", [-1, 7, 2**63 - 1])
def test_update_cache_rejects_rows_outside_the_cache(start):
    arrays = [generate_normal(1, 2, 4, 3), generate_normal(1, 2, 3, 2), np.array([start])]
    with pytest.raises(nnrt.ExecutionError, match="out of range for size 8"):
        nnrt.Runtime(trace_function(update_cache, *arrays)).execute(arrays)
