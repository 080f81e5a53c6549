"""`nnrt.ops` is documented, and is installed as `Tensor.namespace` wherever graphs are built."""

import inspect
import subprocess
import sys

import pytest

from nnrt import ops


@pytest.mark.parametrize("module", [ops, ops.fft])
def test_public_functions_have_name_and_docstring(module):
    for name in module.__all__:
        function = getattr(module, name)
        if inspect.isfunction(function) and function.__module__.startswith("nnrt."):
            assert function.__name__ == name and function.__doc__, name


def test_factory_made_functions_have_named_parameters():
    parameters = [list(inspect.signature(function).parameters) for function in (ops.floor, ops.add, ops.max)]
    assert parameters == [["x"], ["a", "b"], ["x", "axis", "keepdims"]]


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], check=True, capture_output=True, text=True).stdout.strip()


def test_ir_imports_without_ops():
    assert run_python("import sys, nnrt.ir.inlining; print('nnrt.ops' in sys.modules)") == "False"


@pytest.mark.parametrize("module", ["tracing", "planner.pipeline", "passes", "export", "extensions"])
def test_graph_building_entry_point_installs_namespace(module):
    assert run_python(f"import nnrt.{module}, nnrt.ir.tensor as t; print(t.Tensor.namespace.__name__)") == "nnrt.ops"
