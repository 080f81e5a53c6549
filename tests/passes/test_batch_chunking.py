"""A large batch runs in chunks, with the same outputs as without chunking."""

import math

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.builder import emit
from nnrt.ir.operations.attention import attend_to_ranges
from nnrt.passes import batch_chunking
from nnrt.target.thresholds import thresholds
from tests.reference import run_model
from tests.support import (
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(thresholds, "batch_chunk_bytes", 8 << 10)
    monkeypatch.setattr(thresholds, "light_weight_bytes", 8 << 10)


def count_loops(runtime):
    return str(runtime.plan()).count("WHILE")


def apply_conv(x, filters, taps=3, **geometry):
    weights = generate_normal(taps, taps, x.shape[-1], filters) / np.float32(taps * x.shape[-1] ** 0.5)
    return ops.relu(ops.conv(x, weights, generate_normal(filters), pads="same", **geometry))


def apply_backbone(x):
    return apply_conv(apply_conv(apply_conv(x, 8), 8), 4, strides=2)


def apply_gated_block(x):
    y = apply_conv(apply_conv(x, 8), 8)
    y = y * ops.sigmoid(apply_conv(ops.mean(y, axis=(1, 2), keepdims=True), 8, 1))
    return ops.softmax(ops.max(ops.concat([y, y[:, ::-1]], -1), axis=1)), ops.argmax(apply_backbone(y), axis=2)


def apply_attention(x):
    rows = x.reshape(x.shape[0], 144, 3) @ generate_normal(3, 8)
    heads = ops.permute_dims(rows.reshape(-1, 144, 2, 4), (0, 2, 1, 3)).reshape(-1, 144, 4)
    return ops.sum(ops.softmax(heads @ heads.mT / 8) @ heads, axis=1)


def apply_causal_attention(x):
    heads = (x.reshape(x.shape[0], 144, 3) @ generate_normal(3, 8)).reshape(-1, 144, 2, 4)
    angles = ops.asarray(generate_normal(1, 144, 1, 2))
    heads = emit("rotary", heads, ops.cos(angles), ops.sin(angles), pair_count=2, is_interleaved=True).transpose(
        0, 2, 1, 3
    )
    y = attend_to_ranges(heads, heads, heads, ops.asarray(np.arange(144)[:, None] * [0, 1]), scale=0.125)
    return ops.sum(y.reshape(-1, 144, 8) @ generate_normal(8, 8), axis=1)


BATCH_INDEPENDENT = {
    "sequential": lambda x: ops.mean(apply_backbone(x), axis=(1, 2)) @ generate_normal(4, 5),
    "gated": apply_gated_block,
    "attention": apply_attention,
    "causal attention": apply_causal_attention,
    "a constant for each item": lambda x: apply_backbone(x + generate_normal(x.shape[0], 1, 1, 3)),
    "padded last": lambda x: ops.pad(apply_backbone(x), [(0, 0), (1, 0), (0, 0), (0, 0)]),
}
BATCH_DEPENDENT = {
    "mean": lambda y: y - ops.mean(y, axis=0, keepdims=True),
    "reversed": lambda y: y + y[::-1],
    "softmax": lambda y: ops.softmax(y, axis=0),
    "first item": lambda y: y * y[:1],
    "rolled": lambda y: ops.concat([y[1:], y[:1]]),
    "shifted": lambda y: ops.pad(y, [(1, 0), (0, 0), (0, 0), (0, 0)])[:-1],
    "taken": lambda y: ops.take(y, np.arange(y.shape[0]) * 5 % y.shape[0], 0),
    "pairs": lambda y: ((flat := y.reshape(y.shape[0], math.prod(y.shape[1:]))) @ flat.T @ flat / 1000).reshape(
        y.shape
    ),
    "regrouped": lambda y: ops.cumulative_sum(y.reshape(2, -1), axis=1).reshape(y.shape) / 1000,
}


@pytest.mark.parametrize("batch", [3, 8, 37])
@pytest.mark.parametrize("name", BATCH_INDEPENDENT)
def test_independent_items_run_in_one_loop(name, batch):
    assert count_loops(check_function(BATCH_INDEPENDENT[name], generate_normal(batch, 12, 12, 3))) == 1


@pytest.mark.parametrize("name", BATCH_DEPENDENT)
def test_cross_batch_operation_splits_loop(name):
    runtime = check_function(
        lambda x: apply_backbone(apply_conv(BATCH_DEPENDENT[name](apply_backbone(x)), 16)),
        generate_normal(12, 12, 12, 3),
        tolerance=1e-4,
    )
    assert count_loops(runtime) == 2


@pytest.mark.parametrize("size", [4, 12])
@pytest.mark.parametrize("name", ["sequential", "gated", "padded last", "mean", "reversed", "softmax", "pairs"])
def test_symbolic_batch_runs_in_chunks(name, size):
    def apply_layers(x):
        return apply_backbone(apply_conv(BATCH_DEPENDENT[name](apply_backbone(x)), 16))

    model = nnrt.trace(BATCH_INDEPENDENT.get(name, apply_layers), nnrt.TensorSpec(shape=("batch", size, size, 3)))
    runtime = nnrt.Runtime(model)
    runtime.prepare(freeze=True)
    assert count_loops(runtime) >= 1
    for batch_size in (1, 2, 17) if name in BATCH_DEPENDENT else (0, 1, 2, 17):
        x = generate_normal(batch_size, size, size, 3)
        assert_outputs_close(runtime.execute([x]), run_model(model, [x]), tolerance=1e-4)


def test_last_chunk_may_overlap():
    assert batch_chunking._choose_chunk_size(batch_chunking._Batch(101), 101 * 512) == 13
    assert count_loops(check_function(apply_backbone, generate_normal(101, 4, 4, 3))) == 1


def test_layer_with_large_weights_is_not_chunked():
    runtime = check_function(
        lambda x: apply_backbone(x).reshape(8, -1) @ generate_normal(144, 300), generate_normal(8, 12, 12, 3)
    )
    *_, last_step = (step for step in runtime.plan().steps if step.calls)
    (call,) = last_step.calls
    assert count_loops(runtime) == 1 and call.kernel.startswith(("gemm_", "gemv"))


def test_chunking_preserves_quantized_kernels():
    def apply_layer(quantized, filters, stride):
        weights = ops.dequantize((40 * generate_normal(3, 3, quantized.shape[-1], filters)).astype("int8"), 0.002, 0)
        y = ops.conv(ops.dequantize(quantized, 0.05, 3), weights, strides=stride, pads="same")
        return ops.quantize(y, 0.05, 3, dtype="int8")

    x = (40 * generate_normal(8, 16, 16, 4)).astype("int8")
    model = trace_function(lambda x: apply_layer(apply_layer(apply_layer(apply_layer(x, 8, 1), 8, 1), 16, 4), 64, 1), x)
    chunked = nnrt.Runtime(model)
    with skip_passes("chunk_batches"):
        unchunked = nnrt.Runtime(model)
    assert (count_loops(chunked), count_loops(unchunked)) == (1, 0)
    assert [kernel for kernel in list_kernels(chunked) if kernel != "copy"] == list_kernels(unchunked)
    np.testing.assert_array_equal(chunked.execute([x])[0], unchunked.execute([x])[0])


def test_loop_timeout_excludes_chunk_loop():
    x = generate_normal(3000, 12, 12, 3)
    runtime = nnrt.Runtime(trace_function(apply_backbone, x), loop_timeout=1e-9)
    assert count_loops(runtime) == 1 and runtime.execute([x])[0].shape == (3000, 6, 6, 4)
