"""Builds a complete ONNX model and writes it atomically, with external data if it exceeds protobuf's size limit."""

import itertools
import os
from collections.abc import Iterator
from copy import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnrt import passes
from nnrt.errors import InputError, UnsupportedError
from nnrt.export.block_weights import find_block_weights
from nnrt.export.file_copies import DATA_ALIGNMENT, copy_model_files
from nnrt.export.graphs import GraphWriter, make_value_info
from nnrt.export.writer import SMALL_CONSTANT_BYTES, ExportContext, OnnxValue
from nnrt.frontends import dispatch
from nnrt.graph import CORE, ModelGraph
from nnrt.graph.assembly import assemble_model, make_spec, make_unique_names
from nnrt.graph.specialization import SpecializationRequired
from nnrt.io.atomic_write import open_atomic_write
from nnrt.ir.builder import Scope
from nnrt.tracing import add_inputs, finish_model

MAX_EMBEDDED_BYTES = 1900 << 20  # A protobuf message is limited to 2 GiB, including the nodes.


def save_model(model: ModelGraph, path: str | os.PathLike[str]) -> None:
    """Write `model` as ONNX, with symbolic unknown dimensions. An ONNX file without external data is copied."""
    target = Path(path)
    if target.suffix.lower() == ".tflite":
        raise UnsupportedError(f"models are saved as ONNX, so name the file {target.with_suffix('.onnx').name!r}")
    try:
        if model.format == "onnx" and model.frontend_data.file is not None:
            with open_atomic_write(target) as file:
                file.write(model.frontend_data.file)
        elif model.format == "onnx" and model.source and any(spec.encoding for spec in (*model.inputs, *model.outputs)):
            copy_model_files(model.source, target)
        else:
            ExportedModel(_lower_for_export(model)).write_file(target)
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from error


def _lower_for_export(model: ModelGraph) -> ModelGraph:
    """Lower `model` to core operations. An input that has a default becomes that constant."""
    hint = "save nnrt.trace(model, *specs) with static shapes, or a traced function that passes it as a constant"
    required_mask = [operand.value is None for operand in model.main.inputs[: len(model.inputs)]]
    inputs, specs = list(itertools.compress(model.inputs, required_mask)), []
    for spec in inputs:
        if spec.shape is None:
            raise UnsupportedError(f"the rank of input {spec.name!r} is unknown: {hint}")
        # In files, unrelated dimensions often share a name.
        unnamed = tuple(size if isinstance(size, int) else None for size in spec.shape)
        specs.append(spec if model.format == CORE else replace(spec, shape=unnamed))
    with Scope() as scope:
        tensors = iter(add_inputs(scope, specs))
        try:
            results = dispatch.lower_model(
                model, [next(tensors) if is_required else None for is_required in required_mask]
            )
        except SpecializationRequired as error:
            raise UnsupportedError(f"{error}: {hint}") from error
    outputs = [make_spec(result, spec.name) for result, spec in zip(results, model.outputs, strict=True)]
    lowered = finish_model(scope, inputs, results, outputs)
    passes.run_passes(lowered.main, passes.SIMPLIFICATIONS)
    return assemble_model(lowered.main, inputs, outputs, lowered.variables)


class ExportedModel:
    """A model of core operations as ONNX. A variable is an input that has a default, and an output."""

    def __init__(self, model: ModelGraph) -> None:
        graph, variables = model.main, [variable.name or "variable" for variable in model.variables]
        self.inputs = make_unique_names([spec.name or "input" for spec in model.inputs] + variables)
        output_names = [spec.name or "output" for spec in model.outputs] + variables
        self.outputs = make_unique_names(
            (f"{name}_out" if name in self.inputs else name for name in output_names), self.inputs
        )

        context = ExportContext(frozenset(self.inputs + self.outputs))
        writer, inputs, outputs = GraphWriter(context), [], []
        writer.block_weights = find_block_weights(graph)
        shapes = [spec.shape for spec in model.inputs] + [variable.initial.shape for variable in model.variables]
        for name, operand, shape in zip(self.inputs, graph.inputs, shapes, strict=True):
            writer.bind_operand(operand, OnnxValue(name, operand.dtype))
            inputs.append(make_value_info(writer.get_value(operand), shape))
        writer.write_operations(graph.operations)
        for name, operand in zip(self.outputs, graph.outputs, strict=True):
            writer.nodes.append(helper.make_node("Identity", [writer.get_value(operand).name], [name]))
            outputs.append(make_value_info(OnnxValue(name, operand.dtype), make_spec(operand, name).shape))

        defaults = zip(self.inputs[len(model.inputs) :], model.variables, strict=True)
        self._constants = context.constants | {name: variable.initial for name, variable in defaults}
        self._graph = helper.make_graph(writer.nodes, graph.name or "main", inputs, outputs)
        self._opsets = [helper.make_opsetid(domain, version) for domain, version in context.opsets.items()]

    @property
    def fits_one_file(self) -> bool:
        return sum(array.nbytes for array in self._constants.values()) <= MAX_EMBEDDED_BYTES

    def to_bytes(self) -> bytes:
        """Serialize the model with embedded weights. Requires `fits_one_file`."""
        return self._serialize_model(numpy_helper.from_array(array, name) for name, array in self._constants.items())

    def write_file(self, path: Path) -> None:
        """Write the model, and its weights to `<path>.data` if they do not fit in it."""
        with open_atomic_write(path) as file:
            if self.fits_one_file:
                file.write(self.to_bytes())
                return
            location = f"{path.name}.data"
            with open_atomic_write(path.with_name(location)) as data:
                file.write(
                    self._serialize_model(
                        _write_external_tensor(*constant, data, location) for constant in self._constants.items()
                    )
                )

    def _serialize_model(self, initializers: Iterator[onnx.TensorProto]) -> bytes:
        version = helper.find_min_ir_version_for(self._opsets, ignore_unknown=True)
        proto = helper.make_model(self._graph, opset_imports=self._opsets, ir_version=version, producer_name="nnrt")
        proto.graph.initializer.extend(initializers)
        return proto.SerializeToString()


def _write_external_tensor(name: str, array: np.ndarray, file: BinaryIO, location: str) -> onnx.TensorProto:
    if array.nbytes <= SMALL_CONSTANT_BYTES:
        return numpy_helper.from_array(array, name)
    offset = file.seek(-(-file.tell() // DATA_ALIGNMENT) * DATA_ALIGNMENT)
    file.write(np.ascontiguousarray(array).data)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
