import json
from typing import NamedTuple

import pytest

import nnrt
from nnrt import TensorSpec, ops
from nnrt.cli import main
from tests.support import generate_normal, save_function

WEIGHTS = generate_normal(4, 4)


class CommandResult(NamedTuple):
    status: int
    text: str
    errors: str

    @property
    def data(self):
        return json.loads(self.text, parse_constant=pytest.fail)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `nnrt` in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nnrt.cli.report.PROGRESS_SECONDS", 1000)

    def run_command(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as error:
            status = error.code
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def loop_file(tmp_path_factory):
    def apply_loop(x, iterations):
        y = nnrt.fori_loop(0, iterations, lambda _, x: ops.tanh(x @ WEIGHTS), x)
        return {"file": y, "total/sum": ops.sum(y)}

    path = tmp_path_factory.mktemp("models") / "loop.onnx"
    return save_function(apply_loop, path, TensorSpec(shape=("batch", 4)), TensorSpec(dtype="int64", shape=()))
