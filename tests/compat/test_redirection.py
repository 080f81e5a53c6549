"""Tests `nnrt.compat.install` and `python -m nnrt.compat`."""

import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import compat
from nnrt.io import import_redirection
from nnrt.io.onnxruntime_library import import_onnxruntime
from tests.compat.scenarios import parse_onnx

MODEL = parse_onnx("main (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }")
FEED = {"x": np.ones((1, 2), "f4")}
PROGRAM = """
import multiprocessing, sys
import onnxruntime

def get_session_module():
    return onnxruntime.InferenceSession.__module__

if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(get_session_module(), pool.apply(get_session_module), *sys.argv[1:], sys.path[0])
    sys.exit(3)
"""


@pytest.fixture
def redirection(monkeypatch):
    """Each test imports the redirected modules anew."""
    monkeypatch.setattr(import_redirection, "_inactive_modules", {})
    compat.install()
    yield
    compat.uninstall()


@pytest.fixture
def absent_peers(redirection):
    """Leave only the standard library and the redirection on `sys.path`. The packages in use are already imported."""
    original_path = sys.path.copy()
    sys.path[:] = [entry for entry in sys.path if not any(Path(entry).glob("*.dist-info"))]
    sys.path.insert(1, import_redirection.REDIRECT_DIRECTORY)
    yield
    sys.path[:] = original_path


def run_python(*arguments, directory):
    environment = {**os.environ, "PYTHONPATH": str(Path(nnrt.__file__).parent.parent)}
    return subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True)


def test_only_install_redirects():
    assert import_redirection.REDIRECT_DIRECTORY not in sys.path
    real = pytest.importorskip("onnxruntime")
    for _ in range(2):
        compat.install()
    try:
        assert importlib.import_module("onnxruntime").InferenceSession is compat.InferenceSession
    finally:
        compat.uninstall()
    assert importlib.import_module("onnxruntime") is real


def test_modules_and_metadata_exist_without_the_real_packages(absent_peers):
    for package in ("onnxruntime", "ai_edge_litert", "tflite_runtime"):
        assert not import_redirection.find_real_directories(package)
        assert importlib.util.find_spec(package)
        (distribution,) = importlib.metadata.packages_distributions()[package]
        assert importlib.metadata.version(distribution) == importlib.import_module(package).__version__
    for package in ("ai_edge_litert", "tflite_runtime"):
        assert importlib.import_module(f"{package}.interpreter").Interpreter is compat.Interpreter
    assert importlib.util.find_spec("onnxruntime.training") is None

    import onnxruntime
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    assert TypeHelper.ort_type_to_numpy_type("tensor(double)") is np.float64
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidProtobuf):
        onnxruntime.InferenceSession(b"not a model")


def test_every_exception_class_of_onnxruntime_exists(redirection):
    with import_redirection.use_real_packages():
        real = pytest.importorskip("onnxruntime").capi._pybind_state
    names = [name for name, value in vars(real).items() if isinstance(value, type) and issubclass(value, Exception)]
    module = importlib.import_module("onnxruntime.capi._pybind_state")
    assert names and all(issubclass(getattr(module, name), nnrt.Error) for name in names)


def test_onnxruntime_device_uses_the_real_package(redirection):
    with import_redirection.use_real_packages():
        real = pytest.importorskip("onnxruntime")
    import_onnxruntime.cache_clear()
    runtime = nnrt.Runtime(MODEL.SerializeToString(), devices=[nnrt.devices.OnnxRuntimeDevice()])
    assert runtime.execute(FEED)[0].tolist() == [[4, 6]]
    assert import_onnxruntime() is real
    assert importlib.import_module("onnxruntime").InferenceSession is compat.InferenceSession


def test_quantization_tools_of_the_real_package_run_on_nnrt(redirection, tmp_path):
    if not import_redirection.find_real_directories("onnxruntime"):
        pytest.skip("onnxruntime is not installed")
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([FEED])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(MODEL, tmp_path / "m.onnx")
    quantization.quantize_static(tmp_path / "m.onnx", tmp_path / "q.onnx", Reader())
    np.testing.assert_allclose(compat.InferenceSession(tmp_path / "q.onnx").run(None, FEED)[0], [[4, 6]], atol=0.05)


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
def test_command_redirects_a_program_and_its_worker_processes(tmp_path, target):
    (tmp_path / "program.py").write_text(PROGRAM)
    process = run_python("-m", "nnrt.compat", *target, "-h", "a", directory=tmp_path)
    expected = ["nnrt.compat.session", "nnrt.compat.session", "-h", "a", str(tmp_path)]
    assert (process.stdout.split(), process.returncode) == (expected, 3), process.stderr


@pytest.mark.parametrize(("arguments", "message"), [([], "usage:"), (["-m"], "usage:"), (["absent.py"], "cannot open")])
def test_command_reports_invalid_arguments(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["nnrt.compat", *arguments])
    assert importlib.import_module("nnrt.compat.__main__").main() == 2
    assert message in capsys.readouterr().err
