"""Measures streams and composed loops against a Python loop over a one-step model."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import nnrt
from benchmarks import networks
from nnrt import TensorSpec
from nnrt.cli.engines import REFERENCES

FRAME_COUNT = 500


class StreamConfig(NamedTuple):
    """The model's first input is the frame, and its first output the result."""

    carry: dict[str, str]
    context: int = 0


_SILERO = StreamConfig({"stateN": "state"}, context=64)
STREAM_CONFIGS = {
    "recurrent_frame": StreamConfig({"next_state": "state"}),
    "silero_vad.onnx": _SILERO,
    "silero_vad_v5.onnx": _SILERO,
    "gtcrn_stream.onnx": StreamConfig({f"{name}_cache_out": f"{name}_cache" for name in ("conv", "tra", "inter")}),
    "dtln1_f32.tflite": StreamConfig({"Identity_1": "input_3"}),
}
streaming = pytest.mark.workloads(*STREAM_CONFIGS)


def generate_frames(workload):
    """Each frame is a random permutation of the workload's first input."""
    frame, rng = workload.request.arrays[0][..., STREAM_CONFIGS[workload.name].context :], np.random.default_rng(0)
    return np.stack([rng.permuted(frame) for _ in range(FRAME_COUNT)])


def create_stream_factory(workload):
    request, (carry, context) = workload.request, STREAM_CONFIGS[workload.name]
    runtime, (frame, *others) = nnrt.Runtime(request.path, threads=request.thread_count), request.inputs
    initial = {name: request.inputs[name] for name in carry.values()}
    fixed = {name: request.inputs[name] for name in others if name not in initial}
    return lambda: runtime.stream(carry, initial=initial, fixed=fixed, context={frame: context} if context else None)


def create_python_loop(workload, engine):
    request, (carry, context), run = workload.request, STREAM_CONFIGS[workload.name], workload.open(engine)
    feeds = [
        (request.output_names.index(source), list(request.inputs).index(target)) for source, target in carry.items()
    ]

    def process_frames(frames):
        arrays, results = request.arrays, []
        arrays[0] = np.zeros_like(arrays[0])
        for frame in frames:
            arrays[0] = np.concatenate([arrays[0][..., -context:], frame], -1) if context else frame
            outputs = run(arrays)
            results.append(outputs[0])
            for source, target in feeds:
                arrays[target] = outputs[source]
        return [np.stack(results)]

    return process_frames


@streaming
def test_execute_many(measure, workload, engine):
    frames, reference = generate_frames(workload), REFERENCES[workload.format]
    run = create_stream_factory(workload)().execute_many if engine == "nnrt" else create_python_loop(workload, engine)
    if reference in workload.engines:
        workload.check_outputs(engine, run(frames), [create_python_loop(workload, reference)(frames)])
    measure(f"{FRAME_COUNT} frames: {workload.name}", engine, run, frames)


@streaming
def test_one_frame(measure_alternately, workload):
    calls = {
        "nnrt": partial(create_stream_factory(workload)().execute, [generate_frames(workload)[0]]),
        "Runtime.execute": partial(workload.open("nnrt"), workload.request.arrays),
    }
    measure_alternately(f"stream.execute: {workload.name}", calls, rounds=101)


@streaming
def test_stream_creation(measure, workload):
    create_stream = create_stream_factory(workload)
    create_stream().execute(generate_frames(workload)[0])
    measure(f"making a stream: {workload.name}", "nnrt", create_stream)


@pytest.mark.workloads("decoder")
@pytest.mark.parametrize("label", ["nnrt", "exported whole"])
def test_composed_decoder(measure, workload, label, tmp_path):
    run = run_exported = workload.open_checked("nnrt")
    if label == "nnrt":
        cache, path = TensorSpec(shape=("past", networks.DECODER_WIDTH)), tmp_path / "step.onnx"
        nnrt.trace(networks.build_decoder_step(), TensorSpec(dtype="int64", shape=(1,)), cache, cache).save(path)
        run = nnrt.Runtime(networks.build_decoder(nnrt.load(path))[0], threads=workload.thread_count).execute
    workload.check_outputs("nnrt", run(workload.request.arrays), [run_exported(workload.request.arrays)])
    measure("decoder composed from one step", label, run, workload.request.arrays)
