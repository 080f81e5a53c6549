"""Migration of format-1 pickles, which nnrt 0.2.0 wrote, to format 2.

Those pickles reference modules, functions, classes and attributes by the names that they had then. Every such name
is a string in this module, and is stored data: never rename one. The code that the names referred to may move freely.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from nnrt import devices
from nnrt.graph import ModelGraph
from nnrt.io.model_source import ModelSource
from nnrt.io.pickle_records import encode_arrays, restore_pickle
from nnrt.model import read_model


def _restore_record(kind: str, /, **fields: Any) -> Any:
    return restore_pickle(2, kind, fields)


def _migrate_file(data: bytes, path: Path | None) -> Any:
    """Format 1 has no digests of external data."""
    return _restore_record("file", data=data, path=path, external_data_directory=None, external_sha256={})


def _migrate_model(file: Any, signature: str | None) -> Any:
    return _restore_record("model", file=file, signature=signature)


def _migrate_outputs(names: Any, aliases: Any, values: Any) -> Any:
    return _restore_record("outputs", names=names, aliases=aliases, values=values)


def _migrate_device(device: Any) -> Any:
    attributes = vars(device)
    if type(device) in (_CpuDevice, devices.CpuDevice):
        return _restore_record("cpu_device", **{"name": "cpu", "crossing_cost": 0.25} | attributes)
    if type(device) in (_OnnxRuntimeDevice, devices.OnnxRuntimeDevice):
        renamed = {"cost": attributes["_cost"], "session_options": attributes["_options"]}
        return _restore_record("onnxruntime_device", **{"crossing_cost": 4.0} | attributes | renamed)
    return device


def _migrate_variables(source: Any, signature: str | None, values: list[Any]) -> Any:
    """Encode `values`, with initial values inserted for the variables that format 1 omitted.

    Those are the variables that only subgraph 0 of a TFLite file uses, if signatures exist but none exports it.
    """
    is_tflite_file = isinstance(source, ModelSource) and source.data[4:8] == b"TFL3"
    model = read_model(source, signature) if is_tflite_file else source
    if isinstance(model, ModelGraph) and model.format == "tflite" and model.signatures:
        from nnrt.frontends.tflite.state import find_state

        exported_graphs = list(dict.fromkeys(entry_point.main for entry_point in model.signatures.values()))
        stored_keys, current_keys = (
            [*state.tensors, *state.handles, *state.generators]
            for state in (find_state(exported_graphs), model.frontend_data)
        )
        stored = dict(zip(stored_keys, values, strict=False))  # A stream's other values follow its variables.
        pairs = zip(current_keys, model.variables, strict=True)
        values = [stored.get(key, variable.initial) for key, variable in pairs] + values[len(stored) :]
    return encode_arrays(values)


def _migrate_runtime(source: Any, options: Any, cache_dir: Any, signature: Any, threads: Any, variables: Any) -> Any:
    attributes = vars(options)
    return _restore_record(
        "runtime",
        source=source,
        signature=signature,
        threads=threads,
        devices=attributes["devices"] and list(map(_migrate_device, attributes["devices"])),
        preference=attributes["preference"],
        loop_timeout=attributes["loop_timeout"],
        release_gil=attributes["release_gil"],
        cache_dir=cache_dir,
        variables=_restore_record("variables", values=_migrate_variables(source, signature, variables)),
    )


def _migrate_stream(runtime: Any, connections: Sequence[Any], initial_values: Any, values: Any) -> Any:
    carry, fixed, context = connections
    arrays = {
        name: _migrate_variables(runtime._loader.source, runtime._signature, stored_values)
        for name, stored_values in (("initial_values", initial_values), ("values", values))
    }
    return _restore_record("stream", runtime=runtime, carry=carry, fixed=fixed, context=context, **arrays)


class _Options:
    """Receives the pickled attributes, as the two device classes do."""


class _CpuDevice:
    pass


class _OnnxRuntimeDevice:
    pass


class _Connections(tuple[Any, ...]):
    __slots__ = ()

    def __new__(cls, *items: Any) -> _Connections:
        return super().__new__(cls, items)


GLOBALS: dict[str, dict[str, Any]] = {
    "nnrt.devices.device": {"CpuDevice": _CpuDevice},
    "nnrt.devices.onnxruntime": {"OnnxRuntimeDevice": _OnnxRuntimeDevice},
    "nnrt.execution.wiring": {"Connections": _Connections},
    "nnrt.files": {"_source_from_bytes": _migrate_file, "read": _migrate_model},
    "nnrt.outputs": {"_rebuild": _migrate_outputs},
    "nnrt.planner.request": {"Options": _Options},
    "nnrt.runtime": {"_restore": _migrate_runtime},
    "nnrt.stream": {"_restore": _migrate_stream},
}
"""Every global of nnrt that a format-1 pickle references, with its replacement."""


def register_globals() -> None:
    """Define each name of GLOBALS that no longer exists. It runs at the end of `import nnrt`.

    A module that still exists but is imported lazily is left alone, so it must keep defining its names.
    """
    root_directory = __file__.rsplit(os.sep, 3)[0]
    for module_name, replacements in GLOBALS.items():
        path = os.path.join(root_directory, *module_name.split("."))
        if module_name in sys.modules or not (os.path.isfile(f"{path}.py") or os.path.isfile(f"{path}/__init__.py")):
            namespace = vars(sys.modules.setdefault(module_name, ModuleType(module_name)))
            namespace.update(replacements | namespace)
