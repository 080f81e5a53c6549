"""The pickle format of runtimes, streams, outputs and models that were read from files.

Each object is stored as a call `nnrt.restore_pickle(format_version, kind, fields)`. `fields` holds built-in values and
other such objects, so no pickle names a class of nnrt, and objects that are shared stay shared. The kinds and their
field names are the format: changing one requires a new FORMAT_VERSION and a migration from the old one. A field that
is added is optional.
"""

import copyreg
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnrt import devices
from nnrt.devices.cpu.device import CpuDevice
from nnrt.errors import UnsupportedError
from nnrt.execution.model_loader import ModelLoader
from nnrt.execution.thread_count import resolve_thread_count
from nnrt.executor.state import State
from nnrt.frontends.stream_bindings import StreamConnections
from nnrt.io import model_source
from nnrt.io.cache_directory import resolve_cache_directory
from nnrt.io.pickle_records import RESTORERS, Fields, Reduction, convert_optional, encode_arrays, reduce_to_record
from nnrt.model import read_model
from nnrt.outputs import get_outputs_class
from nnrt.planner.options import PlannerOptions
from nnrt.runtime import Runtime
from nnrt.stream import Stream
from nnrt.version import __version__

if TYPE_CHECKING:
    from nnrt.devices import Device


def _decode_arrays(encoded: Iterable[tuple[str, tuple[int, ...], bytes]]) -> list[np.ndarray]:
    """The arrays are read-only, so states can share them."""
    return [np.frombuffer(data, dtype).reshape(shape) for dtype, shape, data in encoded]


def _restore_file(fields: Fields) -> model_source.ModelSource:
    return model_source.ModelSource(
        memoryview(fields["data"]),
        convert_optional(Path, fields["path"]),
        external_data_directory=convert_optional(Path, fields["external_data_directory"]),
        expected_digests=fields["external_sha256"],
    )


def _reduce_variables(state: State) -> Reduction:
    """Variables are stored by position, so their order in `ModelGraph.variables` is part of the format."""
    return reduce_to_record("variables", values=encode_arrays(state.snapshot()))


copyreg.pickle(State, _reduce_variables)


def _configure_device(device: Device, fields: Fields) -> Device:
    device.name, device.crossing_cost = fields["name"], fields["crossing_cost"]
    return device


def _restore_onnxruntime_device(fields: Fields) -> Device:
    keywords = {name: fields[name] for name in ("cost", "session_options")}
    return _configure_device(devices.OnnxRuntimeDevice(fields["providers"], **keywords), fields)


def _check_release(fields: Fields) -> None:
    if fields["version"] != __version__:
        raise UnsupportedError(
            f"nnrt {__version__} cannot unpickle a model that was built in code with nnrt {fields['version']}: "
            "store it with Model.save"
        )


def _restore_runtime(fields: Fields) -> Runtime:
    options = PlannerOptions(
        host=CpuDevice(),
        threads=resolve_thread_count(fields["threads"]),
        devices=convert_optional(tuple, fields["devices"]),
        preference=fields["preference"],
        loop_timeout=fields["loop_timeout"],
        release_gil=fields["release_gil"],
    )
    loader = ModelLoader(fields["source"], options, resolve_cache_directory(fields["cache_dir"]))
    runtime = Runtime.__new__(Runtime)
    runtime._open(loader, fields["signature"], fields["threads"], fields["variables"])
    if (frozen_plans := fields.get("frozen_plans")) is not None:
        runtime._variants.restore_frozen_plans(frozen_plans)
    return runtime


def _restore_stream(fields: Fields) -> Stream:
    """The values are those of the model's variables, then the carried, context and fixed inputs."""
    runtime: Runtime = fields["runtime"]
    plans = runtime._get_stream_plans(
        StreamConnections(*(tuple(fields[name]) for name in ("carry", "fixed", "context")))
    )
    initial_values, values = _decode_arrays(fields["initial_values"]), _decode_arrays(fields["values"])
    stream = Stream(runtime, plans, initial_values, values)
    stream._state.check_dtypes([spec.dtype for spec in plans.specs])
    return stream


RESTORERS |= {
    "cpu_device": lambda fields: _configure_device(CpuDevice(), fields),
    "cuda_device": lambda fields: _configure_device(devices.CudaDevice(fields["index"]), fields),
    "file": _restore_file,
    "model": lambda fields: read_model(fields["file"], fields["signature"]),
    "onnxruntime_device": _restore_onnxruntime_device,
    "outputs": lambda fields: get_outputs_class(fields["names"], fields["aliases"])(fields["values"]),
    "release": _check_release,
    "runtime": _restore_runtime,
    "stream": _restore_stream,
    "variables": lambda fields: State(_decode_arrays(fields["values"])),
}
