"""Runs nnrt and its peers through one interface, for the command line and the benchmarks.

Each peer is called through its public Python API, in float32, with telemetry disabled. This module imports nothing from
nnrt at module level, so a process that measures a peer's startup time or memory can load it by itself.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RunFunction = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
"""Takes arrays in the order of `InferenceRequest.inputs`, and returns the outputs in the file's order."""


class InferenceRequest(NamedTuple):
    """A model file, with the inputs and the settings of one execution."""

    path: Path
    format: str
    inputs: dict[str, np.ndarray]
    """In the file's order, keyed by nnrt's input names."""
    output_names: tuple[str, ...]
    thread_count: int = 1
    signature: str | None = None

    @property
    def arrays(self) -> list[np.ndarray]:
        return list(self.inputs.values())


def open_nnrt(request: InferenceRequest, **options: Any) -> RunFunction:
    import nnrt

    return nnrt.Runtime(request.path, threads=request.thread_count, signature=request.signature, **options).execute


def disable_peer_telemetry() -> None:
    """Call this before importing a peer."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then treats it as missing.


def create_onnxruntime_session(request: InferenceRequest, optimized: bool = True) -> Any:
    disable_peer_telemetry()
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = request.thread_count, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(request.path, options, ["CPUExecutionProvider"])


def open_onnxruntime(request: InferenceRequest, optimized: bool = True) -> RunFunction:
    run, names = create_onnxruntime_session(request, optimized).run, list(request.inputs)
    return lambda arrays: run(None, dict(zip(names, arrays, strict=False)))


def open_litert(request: InferenceRequest, optimized: bool = True) -> RunFunction:
    litert = importlib.import_module("ai_edge_litert.interpreter")
    resolver_type = litert.OpResolverType["AUTO" if optimized else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    interpreter = litert.Interpreter(
        request.path, num_threads=request.thread_count, experimental_op_resolver_type=resolver_type
    )
    if request.signature is not None:
        runner = interpreter.get_signature_runner(request.signature)
        return lambda arrays: list(
            map(runner(**dict(zip(request.inputs, arrays, strict=True))).get, request.output_names)
        )

    input_indexes = [details["index"] for details in interpreter.get_input_details()]
    output_indexes = [details["index"] for details in interpreter.get_output_details()]
    for index, array in zip(input_indexes, request.arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def run_inference(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, array in zip(input_indexes, arrays, strict=False):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, output_indexes))

    return run_inference


def open_openvino(request: InferenceRequest) -> RunFunction:
    disable_peer_telemetry()
    openvino = importlib.import_module("openvino")
    if request.signature is not None:
        raise ValueError(f"OpenVINO does not support signature selection, got signature={request.signature!r}")
    core = openvino.Core()
    model = core.read_model(request.path)
    model.reshape(dict(enumerate(openvino.PartialShape(list(array.shape)) for array in request.arrays)))
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    infer = (
        core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": request.thread_count, **hints})
        .create_infer_request()
        .infer
    )
    return lambda arrays: infer(list(arrays), share_inputs=True).to_tuple()


class Engine(NamedTuple):
    open: Callable[..., RunFunction]
    module: str
    package: str
    formats: tuple[str, ...]

    @property
    def is_installed(self) -> bool:
        from nnrt.io.import_redirection import use_real_packages

        with use_real_packages():
            return importlib.util.find_spec(self.module) is not None


PEERS = {
    "onnxruntime": Engine(open_onnxruntime, "onnxruntime", "onnxruntime", ("onnx",)),
    "litert": Engine(open_litert, "ai_edge_litert", "ai-edge-litert", ("tflite",)),
    "openvino": Engine(open_openvino, "openvino", "openvino", ("onnx", "tflite")),
}
ENGINES = {"nnrt": Engine(open_nnrt, "nnrt", "nnrt", ("onnx", "tflite")), **PEERS}
REFERENCES = {"onnx": "onnxruntime", "tflite": "litert"}
"""The reference runtime of each format, which defines the expected outputs."""


def list_installed_peers(format: str) -> list[str]:
    return [name for name, peer in PEERS.items() if format in peer.formats and peer.is_installed]
