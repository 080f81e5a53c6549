"""Extract the protobuf descriptor, dtypes and operator schemas from the onnx package. `setup.py` runs this."""

import base64
import json
from pathlib import Path

import onnx
from onnx import defs, helper

OUTPUT_PATH = Path(__file__).parents[1] / "nnrt/frontends/onnx/specification.json"


def extract_schema_fields(schema: defs.OpSchema) -> list[object]:
    """Return the fields of `schema` in the order of `nnrt.frontends.onnx.schemas.Schema`."""
    attributes = sorted(schema.attributes.items())
    single = defs.OpSchema.FormalParameterOption.Single
    return [
        schema.since_version,
        [schema.min_input, schema.max_input],
        [schema.min_output, schema.max_output],
        [formal.name if formal.option == single else None for formal in schema.inputs],
        {name: int(attribute.type) for name, attribute in attributes},
        [name for name, attribute in attributes if attribute.required],
        {
            name: helper.get_attribute_value(attribute.default_value)
            for name, attribute in attributes
            if attribute.default_value.type
        },
        schema.has_function or schema.has_context_dependent_function,
    ]


def extract_specification() -> dict[str, object]:
    operators: dict[str, list[object]] = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda entry: (entry.name, -entry.since_version)):
        if schema.domain == defs.ONNX_DOMAIN:
            operators.setdefault(schema.name, []).append(extract_schema_fields(schema))
    get_dtype = helper.tensor_dtype_to_np_dtype
    types = [
        [code, dtype.name, helper.tensor_dtype_to_field(code), get_dtype(storage).name]
        for code in sorted(helper.get_all_tensor_dtypes())
        if (dtype := get_dtype(code)).kind in "biuf" and dtype.isbuiltin == 1
        for storage in [helper.tensor_dtype_to_storage_tensor_dtype(code)]
    ]
    descriptor = base64.b64encode(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    return {"descriptor": descriptor, "types": types, "operators": operators}


if __name__ == "__main__":
    OUTPUT_PATH.write_text(json.dumps(extract_specification(), separators=(",", ":"), default=bytes.decode))
