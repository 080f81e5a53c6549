"""Streams whose carries grow in place, compared with NumPy and with calls that pass the carries explicitly."""

import pickle

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import TensorSpec, ops
from tests.support import assert_outputs_close, generate_normal

GROUP_QUERY_ATTENTION = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (float[B, S, 32] x, float[B, 1, P, 8] key, float[B, 1, P, 8] value, int32[B] last, int32 total)
    => (float[B, S, 16] y, float[B, 1, T, 8] next_key, float[B, 1, T, 8] next_value) {
    y, next_key, next_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        x, "", "", key, value, last, total
    )
}
"""


def append_and_read(rows, index, cache):
    present = ops.concat([cache, rows, -rows], 2)
    return {"y": ops.take(present, index, 2) + ops.sum(cache * cache, 2), "present": present}


@pytest.fixture(scope="module")
def runtime():
    specs = TensorSpec(shape=(2, 3, "S", 4)), TensorSpec(dtype="int64", shape=()), TensorSpec(shape=(2, 3, "P", 4))
    return nnrt.Runtime(nnrt.trace(append_and_read, *specs))


def open_stream(runtime):
    cache = np.zeros((2, 3, 0, 4), "float32")
    return runtime.stream({"present": "cache"}, initial={"cache": cache}), cache


def check_step(stream, cache, row_count, seed=0):
    """Run one step on `stream`, whose state is `cache`, and return its expected next state."""
    rows = generate_normal(2, 3, row_count, 4, seed=seed + cache.shape[2])
    present = np.concatenate([cache, rows, -rows], 2)
    assert_outputs_close(stream.execute([rows, -1]), [present[:, :, -1] + (cache * cache).sum(2)], 1e-4)
    return present


def test_cache_grows_across_reallocations(runtime):
    stream, cache = open_stream(runtime)
    for row_count in (1, 1, 3, 0, 0, 40, 1, 6000, 1, 4000, 2):
        cache = check_step(stream, cache, row_count)
    np.testing.assert_array_equal(stream.state["cache"], cache)
    assert stream.state["cache"].flags.c_contiguous


def test_appending_keeps_the_cache_at_its_address(runtime):
    stream, cache = open_stream(runtime)
    addresses = []
    for row_count in (100, *[1] * 20):
        cache = check_step(stream, cache, row_count)
        addresses.append(stream._state.values[0].ctypes.data)
    assert np.count_nonzero(np.diff(addresses)) == 1


def test_copies_and_failed_calls_leave_the_state_unchanged(runtime):
    stream, cache = open_stream(runtime)
    cache = check_step(stream, check_step(stream, cache, 10), 1)
    forks = [stream.copy(), pickle.loads(pickle.dumps(stream))]
    with pytest.raises(nnrt.ExecutionError, match="out of range"):
        stream.execute([generate_normal(2, 3, 1, 4), 99])
    caches = [check_step(fork, cache, 1, seed) for seed, fork in enumerate([stream, *forks])]
    for fork, expected in zip([stream, *forks], caches, strict=True):
        np.testing.assert_array_equal(fork.state["cache"], expected)


def test_other_plans_read_a_cache_that_grew_in_place(runtime):
    stream, cache = open_stream(runtime)
    cache, frames = check_step(stream, cache, 5), generate_normal(2, 2, 3, 1, 4)
    stream.execute_many([frames, np.array([0, 0])])
    cache = check_step(stream, np.concatenate([cache, frames[0], -frames[0], frames[1], -frames[1]], 2), 1)
    np.testing.assert_array_equal(stream.state["cache"], cache)


@pytest.mark.parametrize("padding", [0, 2])
def test_group_query_attention_updates_its_cache_only_in_calls_that_succeed(padding):
    runtime = nnrt.Runtime(onnx.parser.parse_model(GROUP_QUERY_ATTENTION).SerializeToString())
    caches = dict.fromkeys(("key", "value"), np.zeros((2, 1, 0, 8), "float32"))
    stream, total = runtime.stream({"next_key": "key", "next_value": "value"}, initial=caches), 0
    for length in (5, 1, 1, 2, 1):
        total += length
        x, last = generate_normal(2, length, 32, seed=total), np.int32([total - 1, total - 1 - padding])
        inputs = {"x": x, "last": last, "total": np.int32(total)}
        with pytest.raises(nnrt.InputError):
            stream.execute(inputs | {"x": -x}, out=[np.zeros(1, "float32")])
        assert_outputs_close(list(stream.state.values()), list(caches.values()))
        y, caches["key"], caches["value"] = runtime.execute(inputs | caches)
        assert_outputs_close(stream.execute(inputs), [y])
