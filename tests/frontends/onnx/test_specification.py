"""Compares the specification data that the build extracts with the onnx package."""

import numpy as np
import pytest
from onnx import defs, helper, numpy_helper

from nnrt import ModelError
from nnrt.frontends.onnx.schemas import NEWEST_OPSET, ONNX, find_schema
from nnrt.frontends.onnx.tensors import TensorStorage
from nnrt.io.model_source import ModelSource
from tests.frontends.onnx.comparison import build_single_node_model
from tests.support import generate_normal, run_python

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()


def test_running_a_file_does_not_import_the_onnx_package(tmp_path):
    proto, _ = build_single_node_model("Gemm", generate_normal(2, 64), generate_normal(64, 32), alpha=0.5)
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    code = f"""
        import sys, numpy as np, nnrt
        (y,) = nnrt.Runtime({str(path)!r}).execute(np.ones((2, 64), "float32"))
        print(y.shape, {{"onnx", "ml_dtypes", "hashlib"}} & set(sys.modules))
    """
    assert run_python(code) == "(2, 32) set()"


def test_each_operator_has_its_schema_in_each_opset():
    for kind in {schema.name for schema in defs.get_all_schemas()}:
        for opset in range(1, NEWEST_OPSET + 1):
            schema = find_schema(ONNX, kind, opset)
            assert (schema is not None) == defs.has(kind, opset)
            if schema:
                definition = defs.get_schema(kind, opset)
                assert schema.version == definition.since_version
                assert schema.attribute_types.keys() == definition.attributes.keys()
    assert find_schema(ONNX, "RNN", 14).defaults["activations"] == ("Tanh", "Tanh")


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_stored_tensor_values_are_decoded(dtype, raw):
    limits = np.finfo(dtype) if "float" in dtype else None if dtype == "bool" else np.iinfo(dtype)
    values = np.array([[0, 1], [limits.min, limits.max] if limits else [1, 0]], dtype)
    element_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = (
        numpy_helper.from_array(values, "t") if raw else helper.make_tensor("t", element_type, (2, 2), values.ravel())
    )
    storage = TensorStorage(ModelSource.open(b""))
    np.testing.assert_array_equal(storage.read_array(tensor), values, strict=True)
    tensor.dims[0] = 3
    with pytest.raises(ModelError, match="the data of tensor 't' is not"):
        storage.read_array(tensor)
