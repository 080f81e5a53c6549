"""File modes do not disclose a private model."""

import tempfile
from pathlib import Path

import pytest

from nnrt.io.permissions import is_world_readable
from tests.execution.test_plan_cache import write_model


@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "expected"),
    [(0o755, 0o644, True), (0o711, 0o444, True), (0o755, 0o640, False), (0o755, 0o604, False), (0o750, 0o644, False)],
)
def test_world_readability_follows_the_modes_of_file_and_directory(directory_mode, file_mode, expected):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        path = Path(directory, "model.onnx")
        path.touch()
        path.chmod(file_mode)
        path.parent.chmod(directory_mode)
        assert is_world_readable(path) == expected


def test_saving_over_a_private_model_keeps_it_private(tmp_path):
    write_model(tmp_path / "model.onnx").chmod(0o600)
    assert write_model(tmp_path / "model.onnx").stat().st_mode & 0o777 == 0o600
