"""Defines the options that the commands share, and creates the runtime and the inputs that they describe."""

import argparse
import contextlib
import math
import pkgutil
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nnrt
from nnrt.cli.engines import InferenceRequest
from nnrt.cli.inputs import generate_inputs, read_inputs
from nnrt.cli.report import show_progress
from nnrt.cli.values import format_value_type
from nnrt.errors import InputError
from nnrt.execution.thread_count import resolve_thread_count


def make_number_parser(number_type: type, minimum: int = 0) -> Callable[[str], Any]:
    def parse_number(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if minimum <= (value := number_type(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"expected a finite {number_type.__name__} >= {minimum}, got {text!r}")

    return parse_number


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=[(\[]?((?:\d+(?:[,x] ?\d+)*,?)?)[)\]]?", text)):
        raise argparse.ArgumentTypeError(f"expected a name and sizes, as in image=1,3,224,224, got {text!r}")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))


def _parse_dimension(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+)=(\d+)", text)):
        raise argparse.ArgumentTypeError(f"expected a name and a size, as in batch=8, got {text!r}")
    return match[1], int(match[2])


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an .onnx or .tflite file")
    parser.add_argument("--signature", metavar="NAME", help="one of a TFLite file's entry points")


def add_execution_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_argument = parser.add_argument_group("inputs", "Required inputs that are omitted are generated.").add_argument
    add_argument("files", nargs="*", default=[], metavar="INPUT", help="the same as --input")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add_argument("-i", "--input", help="FILE.npz, FILE.npy, NAME=FILE.npy, or a value such as rate=16000", **repeated)
    add_argument(
        "--shape", type=_parse_shape, metavar="NAME=1,3,224", help="the shape of a generated input", **repeated
    )
    add_argument(
        "--dim", type=_parse_dimension, metavar="NAME=8", help="the size of a named dimension (default: 1)", **repeated
    )
    add_argument("--seed", type=make_number_parser(int), default=0, help="for generated values (default: 0)")

    add_argument = parser.add_argument_group("runtime").add_argument
    add_device_arguments(add_argument)
    preferences = ("fast_single_answer", "sustained_speed", "low_power")
    add_argument(
        "--preference", choices=preferences, default=preferences[0], metavar="NAME", help=", ".join(preferences)
    )
    add_argument(
        "--loop-timeout",
        type=make_number_parser(float),
        default=60.0,
        metavar="SECONDS",
        help="0 disables it (default: 60)",
    )


def add_device_arguments(add_argument: Callable[..., object]) -> None:
    add_argument("--threads", type=int, metavar="N", help="default: NNRT_THREADS, else every core")
    add_argument(
        "--device",
        help="cpu, cuda[=INDEX], onnxruntime[=PROVIDER] or MODULE:CLASS; repeat for several",
        action="append",
        default=[],
    )


def create_devices(options: argparse.Namespace) -> list[nnrt.Device] | None:
    return list(map(_create_device, options.device)) or None


def _create_device(text: str) -> nnrt.Device:
    name, _, argument = text.partition("=")
    if text == "cpu":
        return nnrt.devices.CpuDevice()
    if name == "onnxruntime":
        return nnrt.devices.OnnxRuntimeDevice([argument] if argument else [])
    if name == "cuda" and (argument or "0").isdecimal():
        return nnrt.devices.CudaDevice(int(argument or 0))
    if ":" not in text:
        raise InputError(f"unknown device {text!r}: expected cpu, cuda[=INDEX], onnxruntime[=PROVIDER] or MODULE:CLASS")
    try:
        device = pkgutil.resolve_name(text)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot create device {text!r}: {error}") from error
    if not isinstance(device, nnrt.Device):
        raise InputError(f"device {text!r}: expected an nnrt.Device, got {type(device).__name__}")
    return device


@dataclass
class LoadedModel:
    """The model and the runtime that the options describe, with the time spent on each so far."""

    model: nnrt.Model
    runtime: nnrt.Runtime
    load_seconds: float
    planning_seconds: float

    @staticmethod
    def from_options(options: argparse.Namespace) -> LoadedModel:
        with show_progress(f"loading {options.model.name}"):
            start = time.perf_counter()
            model = nnrt.load(options.model, signature=options.signature)
            load_end = time.perf_counter()
            runtime = nnrt.Runtime(  # It plans here if all input shapes are static.
                model,
                threads=options.threads,
                devices=create_devices(options),
                preference=options.preference,
                loop_timeout=options.loop_timeout or None,
            )
            return LoadedModel(model, runtime, load_end - start, time.perf_counter() - load_end)

    def plan_inputs(self, arrays: dict[str, np.ndarray]) -> None:
        """Plan for `arrays` now, so that the first call's time excludes planning."""
        start = time.perf_counter()
        self.runtime.plan(arrays)
        self.planning_seconds += time.perf_counter() - start

    @property
    def startup_times(self) -> dict[str, float]:
        return {"load_seconds": self.load_seconds, "planning_seconds": self.planning_seconds}


def has_input_options(options: argparse.Namespace) -> bool:
    return any((options.files, options.input, options.shape, options.dim))


class ModelInputs(NamedTuple):
    """The input arrays of one execution, and which of them were generated."""

    arrays: dict[str, np.ndarray]
    generated_names: list[str]

    @staticmethod
    def from_options(options: argparse.Namespace, model: nnrt.Model) -> ModelInputs:
        provided = read_inputs([*options.files, *options.input], model.inputs)
        arrays = generate_inputs(model.inputs, provided, dict(options.shape), dict(options.dim), options.seed)
        return ModelInputs(arrays, [name for name in arrays if name not in provided])

    @property
    def note(self) -> str:
        """Lists the generated inputs, so that the outputs are not mistaken for those of real data."""
        arrays = {name: self.arrays[name] for name in self.generated_names}
        types = (f"{name} {format_value_type(array)}" for name, array in arrays.items())
        return f"generated inputs: {', '.join(types)}" if arrays else ""

    def create_request(self, options: argparse.Namespace, model: nnrt.Model) -> InferenceRequest:
        output_names = tuple(spec.name for spec in model.outputs)
        signature = options.signature if len(model.signatures) > 1 else None
        return InferenceRequest(
            options.model, model.format, self.arrays, output_names, resolve_thread_count(options.threads), signature
        )

    @contextlib.contextmanager
    def track_activity(self, activity: str) -> Iterator[None]:
        """Show progress, and add the generated inputs, if any, to an error's notes."""
        try:
            with show_progress(activity):
                yield
        except nnrt.Error as error:
            if self.generated_names:
                error.add_note(f"({self.note}; choose others with --input, --shape or --dim)")
            raise
