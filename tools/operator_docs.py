"""Formats the page of supported operators from the front ends' tables, for `tools.reference_docs`."""

import textwrap
from collections.abc import Iterable

from onnx import defs

from nnrt.frontends import tflite
from nnrt.frontends.nnapi.node import LOWERINGS as NNAPI_LOWERINGS
from nnrt.frontends.nnapi.specification.enumerations import OperationType
from nnrt.frontends.onnx.lowering import is_built_in
from nnrt.frontends.onnx.node import LOWERINGS as ONNX_LOWERINGS
from nnrt.frontends.onnx.operators import import_all_families
from nnrt.frontends.onnx.schemas import MICROSOFT, ML, NEWEST_OPSET, OLDEST_OPSET, ONNX, find_schema
from nnrt.frontends.tflite.schema import OPERATOR_NAMES


def _format_names(title: str, names: Iterable[str]) -> str:
    unique_names = sorted(set(names))
    if not unique_names:
        return f"**{title}:** none"
    return textwrap.fill(f"**{title} ({len(unique_names)}):** {', '.join(unique_names)}", 120)


def _format_onnx() -> list[str]:
    import_all_families()
    kinds = {schema.name for schema in defs.get_all_schemas() if find_schema(ONNX, schema.name, NEWEST_OPSET)}
    supported = {kind for kind in kinds if is_built_in(ONNX, kind, NEWEST_OPSET)}
    direct = {kind for domain, kind in ONNX_LOWERINGS if domain == ONNX}
    rows = [
        f"| {kind if domain == ONNX else f'{domain}.{kind}'} | {lowering.limits} |"
        for (domain, kind), lowering in sorted(ONNX_LOWERINGS.items())
        if lowering.limits
    ]
    return [
        "## ONNX",
        f"Opsets {OLDEST_OPSET} to {NEWEST_OPSET}. [ONNX models](../guide/onnx.md) covers types and external data.",
        _format_names("Supported", direct),
        _format_names("Supported through the specification's function bodies", supported - direct),
        _format_names(f"Supported in `{MICROSOFT}`", (kind for domain, kind in ONNX_LOWERINGS if domain == MICROSOFT)),
        _format_names(f"Supported in `{ML}`", (kind for domain, kind in ONNX_LOWERINGS if domain == ML)),
        _format_names("Not supported", kinds - supported),
        "Nor is the domain `ai.onnx.preview`. These supported operators refuse some uses:",
        "\n".join(["| Operator | Refused |", "|---|---|", *rows]),
    ]


def _format_tflite() -> list[str]:
    return [
        "## TFLite",
        "[TFLite models](../guide/tflite.md) covers types, variables and signatures.",
        _format_names("Supported", tflite.LOWERINGS),
        _format_names("Supported custom operators", tflite.CUSTOM_LOWERINGS),
        _format_names("Not supported", set(OPERATOR_NAMES.values()) - set(tflite.LOWERINGS) - {"CUSTOM"}),
    ]


def _format_nnapi() -> list[str]:
    supported = {*NNAPI_LOWERINGS, "IF", "WHILE"}  # Control flow is lowered beside the table.
    return [
        "## NNAPI",
        _format_names("Supported", supported),
        _format_names("Not supported", set(OperationType.__members__) - supported),
    ]


def format_page() -> list[str]:
    introduction = (
        "A model that uses anything else raises one `UnsupportedError` that lists every such operator. A\n"
        "[custom operator](../guide/custom-operators.md) or [another device](../guide/devices.md) can supply one."
    )
    return ["# Operators", introduction, *_format_onnx(), *_format_tflite(), *_format_nnapi()]
