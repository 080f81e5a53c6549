"""Streams: carried, fixed and context inputs, and their state."""

import concurrent.futures
import pickle
import tracemalloc

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, ops
from tests.support import SHARED, assert_outputs_close, generate_normal

FILTERS, RECURRENT, READOUT = generate_normal(4, 1, 12) / 2, generate_normal(36, 36) / 6, generate_normal(36, 5) / 6


def build_detector(audio, state, gain):
    features = ops.relu(ops.conv(audio[:, :, None], FILTERS, strides=4)).reshape(-1, 36)
    state = ops.tanh(nnrt.cond(gain > 1, lambda: features * 2, lambda: features) + state @ RECURRENT)
    return {"scores": ops.softmax(state @ READOUT), "next": state}


@pytest.fixture(scope="module")
def runtime():
    specs = TensorSpec(shape=(1, 12)), TensorSpec(shape=(1, 36)), TensorSpec(dtype="int64", shape=())
    return nnrt.Runtime(nnrt.trace(build_detector, *specs))


def open_stream(runtime, gain=2, **options):
    return runtime.stream({"next": "state"}, fixed={"gain": gain}, context={"audio": 4}, **options)


def run_without_stream(runtime, frames, gain=2):
    state, context, results = np.zeros((1, 36), "f4"), np.zeros((1, 4), "f4"), []
    for frame in frames:
        scores, state = runtime.execute([np.concatenate([context, frame], 1), state, gain])
        context = frame[:, -4:]
        results.append(scores)
    return np.array(results, "f4").reshape(-1, 1, 5), state


@pytest.mark.parametrize("gain", [1, 2])
def test_execute_and_execute_many_match_manual_loop(runtime, gain):
    frames, stream = generate_normal(700, 1, 8), open_stream(runtime, gain)
    expected, state = run_without_stream(runtime, frames, gain)
    chunks = [stream.execute(frames[0])["scores"][None], stream.execute_many({"audio": frames[1:300]})[0]]
    chunks += [stream.execute_many(frames[start:stop])[0] for start, stop in ((300, 300), (300, 301), (301, 699))]
    chunks.append(stream.execute({"audio": frames[699]})[0][None])
    assert_outputs_close(
        [np.concatenate(chunks), stream.state["state"], stream.state["audio"]], [expected, state, frames[-1, :, -4:]]
    )
    assert [spec.shape for spec in stream.inputs] == [(1, 8)]


def test_state_survives_assignment_copy_reset_and_pickle(runtime):
    frames, stream = generate_normal(9, 1, 8), open_stream(runtime)
    expected, _ = run_without_stream(runtime, frames)
    stream.execute_many(frames[:5])
    assigned, saved_state = open_stream(runtime), stream.state
    assigned.state = saved_state
    saved_state["state"][...] = 0
    for other in (stream.copy(), pickle.loads(pickle.dumps(stream)), assigned, stream):
        assert_outputs_close([np.stack([other.execute(frame)[0] for frame in frames[5:]])], [expected[5:]])
    stream.reset()
    assert_outputs_close(stream.execute_many(frames), [expected])
    stream.reset(fixed={"gain": 1})
    assert_outputs_close(stream.execute_many(frames), [run_without_stream(runtime, frames, 1)[0]])


def test_initial_values_are_copied(runtime):
    initial = np.ones((1, 36), "f4")
    stream = open_stream(runtime, initial={"state": initial})
    initial[...] = 2
    stream.execute_many(generate_normal(3, 1, 8))
    stream.reset()
    assert (stream.state["state"] == 1).all()


def test_failed_call_leaves_state_unchanged():
    table = generate_normal(4)
    model = nnrt.trace(
        lambda i, total: {"sum": total + ops.asarray(table)[i]}, TensorSpec("i", "int64", ()), TensorSpec(shape=())
    )
    stream = nnrt.Runtime(model).stream({"sum": "total"})
    stream.execute_many(np.array([0, 1]))
    for call, indices in ((stream.execute, 4), (stream.execute_many, np.array([2, 3, 9, 0]))):
        with pytest.raises(nnrt.ExecutionError):
            call(indices)
        assert stream.state["total"] == table[0] + table[1]


def test_carry_grows_from_empty():
    def append_history(x, seen):
        seen = ops.concat([seen, x], 1)
        return {"mean": ops.mean(seen, 1), "all": seen}

    runtime = nnrt.Runtime(nnrt.trace(append_history, TensorSpec(shape=(2, 1, 3)), TensorSpec(shape=(2, "length", 3))))
    with pytest.raises(nnrt.InputError, match="initial="):
        runtime.stream({"all": "seen"})
    stream, frames = (
        runtime.stream({"all": "seen"}, initial={"seen": np.zeros((2, 0, 3))}),
        generate_normal(40, 2, 1, 3),
    )
    means = [
        *stream.execute_many(frames[:20])[0],
        *(stream.execute(frame)[0] for frame in frames[20:30]),
        *stream.execute_many(frames[30:])[0],
    ]
    assert_outputs_close([np.stack(means)], [frames[:, :, 0].cumsum(0) / np.arange(1, 41, dtype="f4")[:, None, None]])


def test_many_streams_share_a_plan_across_threads(runtime):
    frames = generate_normal(40, 6, 1, 8)
    streams = [open_stream(runtime) for _ in frames]
    assert len({id(stream._variants) for stream in streams}) == 1
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda stream, stream_frames: np.stack([stream.execute(frame)[0] for frame in stream_frames]),
            streams,
            frames,
        )
    assert_outputs_close(list(results), [run_without_stream(runtime, stream_frames)[0] for stream_frames in frames])


def test_memory_does_not_grow_with_the_recording(runtime):
    stream, frames = open_stream(runtime), generate_normal(100_000, 1, 8)
    stream.execute_many(frames[:500])
    tracemalloc.start()
    (scores,) = stream.execute_many(frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.nbytes + 100_000


@pytest.mark.parametrize(
    ("connections", "message"),
    [
        ({"carry": {"nothing": "state"}}, "no output 'nothing'"),
        ({"carry": {"next": "gain"}}, "cannot feed"),
        ({"carry": {"next": "state"}, "fixed": {"state": 0}}, "more than once"),
        ({"context": {"audio": 12}}, "does not fit"),
        ({"carry": {"next": "state"}, "initial": {"state": np.zeros(3)}}, "must have shape"),
        ({"initial": {"state": np.zeros((1, 36))}}, "no state 'state'"),
    ],
)
def test_invalid_connections_are_rejected(runtime, connections, message):
    with pytest.raises(nnrt.InputError, match=message):
        runtime.stream(**connections)


def test_two_stage_fft_denoiser_matches_numpy():
    masking, smoothing = generate_normal(17, 17) / 4, generate_normal(32, 32) / 6

    def build_first_stage(magnitude, state):
        state = ops.tanh(magnitude @ masking + state * 0.5)
        return ops.sigmoid(state), state

    def build_second_stage(samples, state):
        state = ops.tanh(samples @ smoothing + state * 0.5)
        return samples * state, state

    first_stage = nnrt.trace(build_first_stage, *[TensorSpec(shape=(1, 17))] * 2)
    second_stage = nnrt.trace(build_second_stage, *[TensorSpec(shape=(1, 32))] * 2)

    def denoise_frame(audio, a, b):
        spectrum = ops.fft.rfft(audio)
        mask, a = first_stage(ops.abs(spectrum), a)
        clean, b = second_stage(ops.fft.irfft(spectrum * mask), b)
        return {"clean": clean, "next_a": a, "next_b": b}

    model = nnrt.trace(denoise_frame, *(TensorSpec(shape=(1, size)) for size in (32, 17, 32)))
    hops = generate_normal(150, 1, 8)
    (actual,) = nnrt.Runtime(model).stream({"next_a": "a", "next_b": "b"}, context={"audio": 24}).execute_many(hops)

    samples, a, b, expected = np.concatenate([np.zeros(24), hops.ravel()]), 0, 0, []
    for start in range(0, hops.size, 8):
        spectrum = np.fft.rfft(samples[None, start : start + 32])
        a = np.tanh(np.abs(spectrum) @ masking + a * 0.5)
        masked = np.fft.irfft(spectrum / (1 + np.exp(-a)))
        b = np.tanh(masked @ smoothing + b * 0.5)
        expected.append(masked * b)
    assert_outputs_close([actual], [np.array(expected, "f4")], 1e-4)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared models")
def test_stream_state_includes_model_variables():
    runtime = nnrt.Runtime(SHARED / "models/lyra_encoder.tflite")
    frames, stream = generate_normal(12, 1, 320) / 10, runtime.stream()
    (actual,) = stream.execute_many(frames)
    assert_outputs_close([actual], [np.stack([runtime.execute(frame)[0] for frame in frames])], 0.03)
    assert stream.state.keys() == runtime.variables.keys()


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("has_inner_loop", [False, True])
def test_loop_timeout_does_not_limit_the_recording_length(is_batched, has_inner_loop):
    """With `is_batched`, the planner splits the frame loop into blocks. Any timer that spans two polls expires."""

    reversal = np.eye(384, dtype="f4")[::-1]

    def build_frame(x, total, count):
        total = ops.relu(total @ reversal) + (ops.relu(x @ reversal) if is_batched else x)
        return {"sum": nnrt.fori_loop(0, count, lambda _, y: y * 2, total) if has_inner_loop else total}

    model = nnrt.trace(build_frame, *[TensorSpec(shape=(1, 384))] * 2, TensorSpec(dtype="int64", shape=()))
    stream = nnrt.Runtime(model, loop_timeout=0).stream({"sum": "total"})
    stream.execute_many({"x": np.ones((500, 1, 384), "f4"), "count": np.zeros(500, "int64")})
    assert (stream.state["total"] == 500).all()


@pytest.mark.parametrize(("device_cost", "size"), [(None, 4), (0.001, 4), (0.001, 100_000)])
def test_loop_timeout_limits_a_loop_inside_a_frame(device_cost, size):
    """The device takes the inner loop only at the larger size. At the smaller one, its step reverts to the CPU."""

    def build_frame(count, total):
        return {"sum": nnrt.fori_loop(0, count, lambda _, y: ops.sin(y), total)}

    model = nnrt.trace(build_frame, TensorSpec(dtype="int64", shape=()), TensorSpec(shape=(size,)))
    devices = device_cost and [nnrt.devices.OnnxRuntimeDevice(cost=device_cost), nnrt.devices.CpuDevice()]
    stream = nnrt.Runtime(model, loop_timeout=0.02, devices=devices).stream({"sum": "total"})
    with pytest.raises(nnrt.DeadlineError, match="ONNX Runtime" if size > 4 else "loop_timeout"):
        stream.execute_many(np.array([1, 2**62, 1]))
