"""Planning imports only the operator families, passes and kernels that a model needs."""

import pickle

import numpy as np
import pytest

import nnrt
from nnrt import passes
from nnrt.ir.operations.dynamic_quantization import fit_quantization
from nnrt.passes.dead_code import remove_dead_code
from nnrt.passes.driver import PassGroup
from nnrt.passes.rewriting import Rule, apply_rules
from tests.support import generate_normal, run_python, save_function


def list_imported_modules(path):
    return run_python(f"""
import sys, nnrt, nnrt.passes
nnrt.passes.settings.verify = False  # The verifier runs every group of passes.
nnrt.Runtime({str(path)!r})
print(*sys.modules)
""").split()


def test_dense_model_imports_no_other_family(tmp_path):
    weights = generate_normal(8, 8)
    save_function(lambda x: nnrt.ops.tanh(x @ weights), tmp_path / "model.onnx", nnrt.TensorSpec(shape=(2, 8)))
    modules = list_imported_modules(tmp_path / "model.onnx")
    assert "nnrt.devices.cpu.matmul.dense" in modules
    packages = ("devices.cpu.convolution", "devices.cpu.quantized", "kernels.conv", "kernels.quantized", "kernels.sort")
    prefixes = ("onnx", "nnrt.frontends.onnx.operators.microsoft", *(f"nnrt.{package}" for package in packages))
    assert [name for name in modules if name.startswith(prefixes)] == []


def test_quantized_dense_model_imports_no_convolution_device_or_cache(tmp_path):
    def compute(x):
        weights = nnrt.ops.dequantize(np.ones((8, 8), np.int8), 0.5)
        return nnrt.ops.softmax(nnrt.ops.dequantize(x, 0.1) @ weights)

    save_function(compute, tmp_path / "model.onnx", nnrt.TensorSpec(dtype="uint8", shape=(2, 8)))
    modules = list_imported_modules(tmp_path / "model.onnx")
    assert "nnrt.devices.cpu.quantized.gemm_selection" in modules
    names = "kernels.conv devices.cuda devices.onnxruntime execution.plan_cache devices.cpu.matmul.attention".split()
    assert [name for name in names if f"nnrt.{name}" in modules] == []


def test_frequent_operators_need_only_their_listed_families():
    code = """
import importlib
from nnrt.frontends.onnx import operators
for kind, family in operators._FAMILIES_BY_KIND.items():
    importlib.import_module(f"{operators.__name__}.{family}")
    print(("onnx", kind) in operators.LOWERINGS)
"""
    assert set(run_python(code).split()) == {"True"}


def test_unpickled_model_loads_the_definitions_of_its_operations(tmp_path):
    model = nnrt.trace(lambda x: fit_quantization(x)[0], nnrt.TensorSpec(shape=(2,)))
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    scale = run_python(f"""
import pathlib, pickle, nnrt, numpy
model = pickle.loads(pathlib.Path({str(tmp_path / "model.pickle")!r}).read_bytes())
print(nnrt.Runtime(model).execute(numpy.float32([0, 510]))[0].item())
""")
    assert float(scale) == pytest.approx(2)


def test_verifier_rejects_a_group_whose_predicate_excludes_a_graph_that_it_changes():
    graph = nnrt.trace(lambda x: -x, np.float32([1])).main
    graph.outputs = graph.inputs
    group = PassGroup(lambda _: False, lambda: [passes.Pass("remove_dead_code", remove_dead_code)])
    with pytest.raises(AssertionError, match="remove_dead_code changed a graph"):
        passes.run_passes(graph, [group])


def test_verifier_rejects_a_rule_that_matches_without_its_required_kinds():
    graph = nnrt.trace(lambda x: -x, np.float32([1])).main
    drop_negation = Rule("drop_negation", ("negative",), lambda operation, _: operation.inputs[0], requires=("exp",))
    with pytest.raises(AssertionError, match=r"'drop_negation'.* matched without its required kinds"):
        apply_rules(graph, [drop_negation])
