"""List a model's inputs, outputs and operators, and exit with status 1 if nnrt does not support it."""

import argparse
import collections
import dataclasses
from copy import replace
from typing import Any

import nnrt
from nnrt.cli.options import add_model_arguments
from nnrt.cli.report import Report, format_tensor_type, show_progress
from nnrt.io.text_format import Column, format_table, join_paragraphs, wrap_lines
from nnrt.model import load_primary

_TENSOR_COLUMNS = (Column(), Column(min_width=24, keeps_suffix=True), Column(min_width=32), Column(min_width=40))
_OPERATOR_COLUMNS = (Column(is_numeric=True), Column(min_width=32))

add_arguments = add_model_arguments


def run_command(options: argparse.Namespace) -> Report:
    from nnrt.frontends import dispatch  # It imports the IR, which `nnrt --help` does not need.

    path, signature = options.model, options.signature
    with show_progress(f"loading {path.name}"):
        model = load_primary(path) if signature is None else nnrt.load(path, signature=signature)
        unsupported = dispatch.list_unsupported_operators(model)
    variables = [
        nnrt.TensorSpec(variable.name, variable.initial.dtype, variable.initial.shape) for variable in model.variables
    ]
    tensors = {"input": model.inputs, "output": model.outputs, "variable": variables}
    operators = dict(collections.Counter(operation.kind for operation in model.main.walk_operations()).most_common())
    data = {
        "format": model.format,
        "bytes": path.stat().st_size,
        "signature": model.signature,
        "signatures": list(model.signatures),
        **{f"{role}s": list(map(_serialize_spec, specs)) for role, specs in tensors.items()},
        "operators": operators,
        "unsupported": unsupported,
    }
    heading = f"{path.name}: {model.format}, {data['bytes']:,} bytes, {sum(operators.values()):,} operations"
    signatures = ", ".join(name + " (shown)" * (name == model.signature) for name in model.signatures)
    tensor_rows = [
        (role, spec.name, _format_type(spec), _format_remarks(spec))
        for role, specs in tensors.items()
        for spec in specs
    ]
    text = join_paragraphs(
        wrap_lines(heading, signatures and f"signatures: {signatures}"),
        format_table(_TENSOR_COLUMNS, tensor_rows, wrap_index=len(_TENSOR_COLUMNS) - 1),
        format_table(_OPERATOR_COLUMNS, ((count, kind) for kind, count in operators.items())),
        wrap_lines(f"unsupported: {', '.join(unsupported) or 'nothing'}"),
    )
    return Report(data, text, succeeded=not unsupported)


def _serialize_spec(spec: nnrt.TensorSpec) -> dict[str, Any]:
    fields = dataclasses.asdict(replace(spec, encoding=None))
    del fields["encoding"]
    return fields | {"dtype": spec.dtype.name} | ({"type": spec.type_name} if spec.encoding else {})


def _format_type(spec: nnrt.TensorSpec) -> str:
    return format_tensor_type(spec.dtype, spec.shape) if spec.kind == "tensor" else spec.type_name


def _format_remarks(spec: nnrt.TensorSpec) -> str:
    remarks = ["optional"] * spec.optional
    if quantization := spec.quantization:
        remarks.append(
            f"scale {quantization.scale:.8g}, zero point {quantization.zero_point}"
            if quantization.axis is None
            else f"quantized along axis {quantization.axis}"
        )
    return ", ".join(remarks)
