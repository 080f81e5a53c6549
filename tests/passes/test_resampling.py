"""Resizing rejects interpolation of booleans, and an exported resize reloads to the same kernels."""

import pytest

import nnrt
from nnrt import ops
from tests.reference import run_model
from tests.support import assert_outputs_close, generate_normal, list_kernels


def test_booleans_are_not_interpolated():
    mask = generate_normal(1, 5, 6, 1) > 0
    with pytest.raises(nnrt.ModelError, match="booleans"):
        nnrt.trace(lambda x: ops.resize(x, {1: 10}, "linear"), mask)
    (doubled,) = nnrt.Runtime(nnrt.trace(lambda x: ops.resize(x, {1: 10}, "nearest"), mask)).execute(mask)
    assert_outputs_close([doubled], [mask.repeat(2, 1)])


def test_exported_resize_selects_same_kernels(tmp_path):
    x = generate_normal(1, 5, 6, 8)
    model = nnrt.trace(lambda x: ops.resize(x, {1: 10, 2: 9}), x)
    model.save(tmp_path / "model.onnx")
    loaded = nnrt.Runtime(tmp_path / "model.onnx")
    assert_outputs_close(loaded.execute(x), run_model(model, [x]))
    assert list_kernels(loaded) == list_kernels(nnrt.Runtime(model))
