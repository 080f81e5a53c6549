"""Checks that constant weights are packed once, and narrowed to 16 bits only losslessly."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cpu.matmul import dense
from nnrt.devices.cpu.matmul.packing import (
    copy_contiguous,
    narrow_losslessly,
    pack_weights,
    pad_columns,
    widen_to_float32,
)
from nnrt.kernels import LANES
from tests.support import check_function, generate_normal


def test_shared_weights_are_packed_once(monkeypatch):
    pack_calls, pack = [], dense.pack_weights
    monkeypatch.setattr(dense, "pack_weights", lambda *arguments: pack_calls.append(None) or pack(*arguments))
    weights = generate_normal(20, 20)
    check_function(lambda x: ops.tanh(ops.tanh(x @ weights) @ weights) @ weights.T, generate_normal(3, 20))
    assert len(pack_calls) == 2


@pytest.mark.parametrize("order", "CF")
def test_weights_packed_on_several_threads_match_reference(order):
    x, weights = generate_normal(3, 700), np.asarray(generate_normal(700, 611), order=order)
    runtime = nnrt.Runtime(nnrt.trace(lambda x: x @ weights, x), threads=3)
    np.testing.assert_allclose(runtime.execute(x)[0], x.astype(np.float64) @ weights, atol=1e-3)


@pytest.mark.parametrize("row_count", [1, 3, 20])
@pytest.mark.parametrize("mask", [0xFFFF0000, 0xFFFFE000])
def test_half_precision_weights_match_reference(row_count, mask):
    weights = ((generate_normal(600, 90) + 9).view(np.uint32) & mask).view(np.float32)
    # One accumulator has a rounding error of 2e-6 after 600 terms.
    check_function(lambda x: x @ weights, generate_normal(row_count, 600), tolerance=1e-5)


@pytest.mark.parametrize("order", "CF")
def test_narrowing_to_float16_is_exact(order):
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    halves = np.asarray(halves[~np.isnan(halves)].reshape(-1, 2), order=order)
    weight_type, narrowed = narrow_losslessly(halves.astype("f4"), ["float16"])
    assert weight_type == "float16"
    np.testing.assert_array_equal(narrowed.view("u2"), halves.view("u2"))
    for unrepresentable in (2.0**16, -(2.0**-25), 2.0**-15 + 2.0**-25, 1 + 2.0**-11, 2.0**-130, np.nan):
        weights = halves.astype("f4")
        weights[-1, -1] = unrepresentable
        assert narrow_losslessly(weights, ["float16"])[0] == "float32"


@pytest.mark.parametrize("dtype", ["i1", "f2", "f4"])
@pytest.mark.parametrize("shape", [(1, 1), (0, 5), (37, 5), (16, 16 * LANES + 1), (3, 2, 19, 300)])
def test_packing_matches_numpy_for_any_strides_and_alignment(dtype, shape):
    values = (50 * generate_normal(*shape)).astype(dtype)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), dtype, values.size, 1).reshape(shape)
    matrix, width = pad_columns(values.reshape(-1, shape[-1])), 3 * LANES
    expected = np.concatenate([matrix[:, start : start + width] for start in range(0, shape[-1], width)], None)
    for weights in (values, unaligned, np.asfortranarray(values), np.flip(np.flip(values).copy())):
        np.testing.assert_array_equal(pack_weights(weights, width), expected, strict=True)
        np.testing.assert_array_equal(copy_contiguous(weights), values, strict=True)


def test_widening_float16_is_exact_in_any_layout():
    halves = np.arange(1 << 16, dtype="u2").view("f2")[:-1].reshape(3, 5, 17, 257)
    for values in (halves, halves.transpose(2, 3, 1, 0), halves[:, ::-2, 3:]):
        np.testing.assert_array_equal(widen_to_float32(values), values.astype("f4"), strict=True)
