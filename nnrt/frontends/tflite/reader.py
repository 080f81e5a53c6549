"""Reads a TFLite file into a validated Model of TFLite operations. A malformed file raises ModelError."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnrt.errors import InputError, ModelError, UnsupportedError
from nnrt.frontends.tflite.flatbuffer import MALFORMED_FILE_ERRORS, Decoder, Table, get_entry
from nnrt.frontends.tflite.options import SUBGRAPH_OPTIONS, read_options
from nnrt.frontends.tflite.schema import DOMAIN, OPERATOR_NAMES
from nnrt.frontends.tflite.state import ModelState, find_state
from nnrt.frontends.tflite.tensors import FileBuffer, read_tensors, set_value
from nnrt.graph import Lifetime, ModelGraph, Operand, Operation, Subgraph, TensorSpec
from nnrt.graph.specs import Encoding
from nnrt.graph.validation import count_lowered_operations, validate_subgraph
from nnrt.io.model_source import ModelSource
from nnrt.limits import limits

_SCHEMA_VERSION = 3


class _Signature(NamedTuple):
    graph: Subgraph
    inputs: Sequence[tuple[str, Operand]] = ()
    outputs: Sequence[tuple[str, Operand]] = ()


def read_model(source: ModelSource, signature: str | None = None) -> ModelGraph[ModelState]:
    """Return the model of one signature. The name "" selects subgraph 0, whether or not a signature exports it."""
    try:
        file = _ModelFile(source.data)
    except MALFORMED_FILE_ERRORS as error:
        raise ModelError(f"{source} is a damaged or incomplete TFLite file: {error}") from error
    except MemoryError as error:
        raise ModelError(f"the tensors of {source} do not fit in memory") from error
    except ModelError as error:
        raise ModelError(f"{source} is not a valid TFLite file: {error}") from error

    if signature is None and len(file.signatures) > 1:
        raise InputError(f"{source} has several signatures: choose one of {list(file.signatures)} with signature=")
    if signature and signature not in file.signatures:
        raise InputError(f"{source} has no signature {signature!r}: it has {list(file.signatures) or 'none'}")
    signatures = dict(file.signatures)
    first_name = next((name for name, exported in signatures.items() if exported.graph is file.graphs[0]), "")
    signatures.setdefault(first_name, _Signature(file.graphs[0]))
    models = _build_models(file, signatures)
    return next(iter(models.values())) if signature is None else models[signature or first_name]


def _build_models(file: _ModelFile, signatures: dict[str, _Signature]) -> dict[str, ModelGraph[ModelState]]:
    entry_graphs = list(dict.fromkeys(signature.graph for signature in signatures.values()))
    counts: dict[Subgraph, int] = {}
    operation_count = 0
    for main, _, _ in signatures.values():
        validate_subgraph(main)
        operation_count += len(file.graphs) + len(main.inputs + main.outputs) + count_lowered_operations(main, counts)
        if operation_count > limits.operations:
            raise ModelError(f"the operation count after inlining exceeds nnrt.limits.operations={limits.operations}")
    state = find_state(entry_graphs)
    # Only newer converters set `has_rank`. In older files, a tensor with an empty shape is a scalar.
    declares_ranks = any(operand.declared.has_rank for graph in file.graphs for operand in graph.operands)
    state.subgraphs = file.graphs
    models: dict[str, ModelGraph[ModelState]] = {}
    exported: dict[str, ModelGraph[ModelState]] = {}
    for name, (main, inputs, outputs) in signatures.items():
        models[name] = ModelGraph(
            main,
            _build_specs(main.inputs, inputs, declares_ranks),
            _build_specs(main.outputs, outputs, declares_ranks),
            format=DOMAIN,
            referenced=[graph for graph in file.graphs if graph is not main],
            extensions=file.extensions,
            variables=state.list_variables(),
            signatures=exported,
            frontend_data=state,
        )
    exported.update((name, models[name]) for name in file.signatures)
    return models


def _build_specs(
    operands: list[Operand], names: Sequence[tuple[str, Operand]], declares_ranks: bool
) -> tuple[TensorSpec, ...]:
    signature_names: dict[Operand, list[str]] = {}
    for name, operand in names:
        signature_names.setdefault(operand, []).append(name)
    used_names, occurrence_counts = {name for name, _ in names}, Counter(operands)
    specs = []
    for operand in operands:
        declared, remaining_names = operand.declared, signature_names.get(operand, [])
        name = (
            remaining_names.pop(0) if remaining_names else operand.name
        )  # A tensor that is listed twice has a name for each entry.
        aliases = [*remaining_names] if occurrence_counts[operand] == 1 else []
        if operand.name not in used_names and operand.name != name:
            aliases.append(operand.name)
        shape = tuple(None if size < 0 else size for size in declared.signature)
        is_ranked = shape or declared.has_rank or not declares_ranks
        dtype = np.complex64 if declared.type == "COMPLEX64" else operand.dtype
        encoding = Encoding("tensor", "bfloat16") if declared.type == "BFLOAT16" else None
        specs.append(
            TensorSpec(name, dtype, shape if is_ranked else None, operand.quantization, False, tuple(aliases), encoding)
        )
    return tuple(specs)


class _ModelFile:
    """The subgraphs and signatures of a flatbuffer."""

    def __init__(self, data: memoryview) -> None:
        self._decoder = decoder = Decoder(data)
        root = decoder.read_root()
        if root["version"] != _SCHEMA_VERSION:
            raise ModelError(f"expected schema version {_SCHEMA_VERSION}, got version {root['version']}")
        self._buffers = [FileBuffer(self._read_buffer(buffer)) for buffer in root["buffers"]]
        self._operator_codes = [self._read_operator_code(code) for code in root["operator_codes"]]
        self.extensions = list(dict.fromkeys(domain for _, domain in self._operator_codes if domain != DOMAIN))
        tables = root["subgraphs"]
        if not tables:
            raise ModelError("expected at least 1 subgraph, got 0")
        if (count := sum(table.get_length("operators") for table in tables)) > limits.operations:
            raise ModelError(
                f"the file has {count} operations, which exceeds nnrt.limits.operations={limits.operations}"
            )
        self.graphs = [Subgraph(name=table["name"] or f"#{index}") for index, table in enumerate(tables)]
        for graph, table in zip(self.graphs, tables, strict=True):
            self._read_subgraph(graph, table)
        self.signatures = {table["signature_key"]: self._read_signature(table) for table in root["signature_defs"]}

    def _read_buffer(self, buffer: Table) -> np.ndarray:
        is_external = buffer["offset"] > 1
        return self._decoder.view_bytes(buffer["offset"], buffer["size"]) if is_external else buffer.view_vector("data")

    def _read_operator_code(self, code: Table) -> tuple[str, str]:
        """Return the kind and domain of the OperatorCode table `code`."""
        builtin_code = max(code["builtin_code"], code["deprecated_builtin_code"])  # As in LiteRT.
        if OPERATOR_NAMES.get(builtin_code) == "CUSTOM":
            name = code["custom_code"] or "a custom operator with no name"
            return name, f"{DOMAIN}.{name}"
        return OPERATOR_NAMES.get(builtin_code, f"builtin operator {builtin_code}"), DOMAIN

    def _read_signature(self, table: Table) -> _Signature:
        graph = get_entry(self.graphs, table["subgraph_index"], "subgraph")
        inputs, outputs = (
            [(pair["name"], get_entry(graph.operands, pair["tensor_index"], "tensor")) for pair in table[field_name]]
            for field_name in ("inputs", "outputs")
        )
        return _Signature(graph, inputs, outputs)

    def _read_subgraph(self, graph: Subgraph, table: Table) -> None:
        graph.operands = read_tensors(self._decoder, table["tensors"], self._buffers)
        graph.inputs, graph.outputs = (
            [get_entry(graph.operands, index, "tensor") for index in table[field_name]]
            for field_name in ("inputs", "outputs")
        )
        omitted = Operand(lifetime=Lifetime.NO_VALUE)
        for index, operator in enumerate(table["operators"]):
            operation = self._read_operation(operator, graph.operands, omitted)
            first_name = operation.outputs[0].name if operation.outputs else ""
            operation.name = first_name or f"operator {index} of subgraph {graph.name}"
            graph.operations.append(operation)
        _set_lifetimes(graph)

    def _read_operation(self, operator: Table, operands: list[Operand], omitted: Operand) -> Operation:
        kind, domain = get_entry(self._operator_codes, operator["opcode_index"], "operator code")
        inputs, outputs, intermediates = (
            [omitted if index == -1 else get_entry(operands, index, "tensor") for index in operator[field]]
            for field in ("inputs", "outputs", "intermediates")
        )
        if domain != DOMAIN:
            return Operation(kind, inputs, outputs, self._decoder.read_custom_options(operator), domain=domain)
        attributes = read_options(operator)
        if intermediates:
            attributes["intermediates"] = tuple(operand.quantization for operand in intermediates)
        subgraphs = [
            get_entry(self.graphs, attributes.get(key, -1), "subgraph") for key in SUBGRAPH_OPTIONS.get(kind, ())
        ]
        return Operation(kind, inputs, outputs, attributes, subgraphs, domain=domain)


def _set_lifetimes(graph: Subgraph) -> None:
    for operand in graph.outputs:
        if operand.lifetime is Lifetime.TEMPORARY_VARIABLE:
            operand.lifetime = Lifetime.SUBGRAPH_OUTPUT
    for operand in graph.inputs:
        operand.lifetime, operand.value = Lifetime.SUBGRAPH_INPUT, None
    for operation in graph.operations:
        for operand in operation.outputs:
            operand.producer = operation
    for operand in (*(operand for operation in graph.operations for operand in operation.inputs), *graph.outputs):
        if operand.producer or operand.lifetime not in (Lifetime.TEMPORARY_VARIABLE, Lifetime.SUBGRAPH_OUTPUT):
            continue
        if operand.declared.unsupported:
            operand.lifetime = Lifetime.CONSTANT_COPY  # Its value is never needed: the model is rejected first.
        elif 0 in operand.declared.shape:
            set_value(operand, np.empty(operand.declared.shape, operand.dtype))
        else:
            raise UnsupportedError(
                f"tensor {operand.name!r} has no data in the file and no operator writes it: "
                "weights that are stored in another file are not supported"
            )
