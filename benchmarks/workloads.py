"""Defines the workloads: model files with inputs, either built by `networks` or read from a directory."""

import dataclasses
import functools
import importlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import nnrt
from benchmarks.networks import SUITES
from nnrt.cli import comparison
from nnrt.cli.engines import ENGINES, REFERENCES, InferenceRequest, list_installed_peers
from nnrt.cli.inputs import generate_inputs, read_inputs
from nnrt.model import load_primary


@functools.cache
def get_temporary_directory():
    """Return a directory that is deleted when the process exits."""
    return tempfile.TemporaryDirectory()


@dataclasses.dataclass(eq=False)
class Workload:
    name: str
    suite: str
    thread_count: int
    build: object = None
    directory: Path | None = None
    entry: dict = dataclasses.field(default_factory=dict)
    """Its entry in the directory's manifest.json."""

    @property
    def format(self):
        return "tflite" if self.name.endswith(".tflite") else "onnx"

    @property
    def engines(self):
        return ["nnrt", *(peer for peer in list_installed_peers(self.format) if self.entry.get(peer, True))]

    @functools.cached_property
    def request(self):
        if self.build:
            (model, arrays), path = self.build(), Path(get_temporary_directory().name, f"{self.name}.onnx")
            model.save(path)
            provided = dict(zip((spec.name for spec in model.inputs), arrays, strict=True))
        else:
            path = self._locate_file()
            model = load_primary(path)
            provided = self._load_inputs(model.inputs)
        outputs = tuple(spec.name for spec in model.outputs)
        signature = model.signature if len(model.signatures) > 1 else None
        return InferenceRequest(
            path, self.format, generate_inputs(model.inputs, provided), outputs, self.thread_count, signature
        )

    def _locate_file(self):
        kind, _, location = self.entry.get("origin", "").partition(":")
        if kind == "hf" and not (self.directory / self.name).exists():
            return Path(importlib.import_module("huggingface_hub").hf_hub_download(*location.split(":")))
        return self.directory / self.name

    def _load_inputs(self, specs):
        for path in (self.directory / f"{self.name}.npz", (self.directory / self.name).with_suffix(".npz")):
            if path.exists():
                return read_inputs([str(path)], specs)
        rng, descriptions = np.random.default_rng(0), zip(specs, self.entry.get("inputs", ()), strict=False)
        return {
            spec.name: np.array(_generate_values(description, rng), spec.dtype, order="C")
            for spec, description in descriptions
        }

    def open(self, engine):
        """Return the engine's run function. Peers load an NNAPI model's ONNX export, and nnrt runs the original."""
        if engine == "nnrt" and self.suite == "built_nnapi":
            return nnrt.Runtime(self.build()[0], threads=self.thread_count).execute
        request = self.request
        try:
            return ENGINES[engine].open(request)
        except Exception as error:
            if engine == "nnrt":
                raise
            pytest.skip(f"{engine} cannot load {self.name}: {type(error).__name__}")

    @functools.cached_property
    def references(self):
        return comparison.compute_reference_outputs(self.request) if REFERENCES[self.format] in self.engines else None

    def open_checked(self, engine):
        run = self.open(engine)
        if self.references:
            self.check_outputs(engine, run(self.request.arrays), self.references)
        return run

    def find_mismatch(self, outputs, references):
        return comparison.find_mismatch(outputs, references, self.entry.get("tolerance", comparison.TOLERANCE))

    def check_outputs(self, engine, outputs, references):
        """Fail the test if nnrt's outputs do not match `references`, and skip it if a peer's do not."""
        if mismatch := self.find_mismatch(outputs, references):
            (pytest.fail if engine == "nnrt" else pytest.skip)(f"{engine} is incorrect on {self.name}: {mismatch}")


def _generate_values(description, rng):
    if "scale" in description:
        return rng.normal(0, description["scale"], description["shape"])
    if "low" in description:
        return rng.uniform(description["low"], description["high"], description["shape"])
    return np.full(description["shape"], description.get("value", description.get("fill") == "ones"))


@functools.cache
def find_workloads(directory, thread_count):
    workloads = [
        Workload(name, suite, thread_count, build)
        for suite, builders in SUITES.items()
        for name, build in builders.items()
    ]
    if directory:
        entries = {path.name: {} for path in sorted(directory.iterdir()) if path.suffix in (".onnx", ".tflite")}
        if (manifest := directory / "manifest.json").exists():
            entries |= {entry["file"]: entry for entry in json.loads(manifest.read_bytes())}
        workloads += [
            Workload(name, x.get("suite", "files"), thread_count, None, directory, x) for name, x in entries.items()
        ]
    return workloads
