"""The errors for sources that are not model files."""

import io
import pickle
import tarfile
import zipfile

import pytest

import nnrt


def build_archive(kind, name):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, "x")
    else:
        with tarfile.open(fileobj=file, mode=kind) as archive:
            archive.addfile(tarfile.TarInfo(name))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (build_archive("zip", "model.onnx"), "zip archive"),
        (build_archive("zip", "archive/data.pkl"), "PyTorch"),
        (build_archive("w", "model.onnx"), "tar archive"),
        (build_archive("w:gz", "model.onnx"), "gzip"),
        (pickle.dumps({}, 2), "PyTorch"),
        (b"just some text", "not an ONNX or TFLite model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_error_identifies_non_model_file_type(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(nnrt.ModelError, match=f"model.onnx.*{message}"):
        nnrt.load(tmp_path / "model.onnx")


def test_source_that_is_not_a_file_raises_model_error(tmp_path):
    for source in (tmp_path, tmp_path / "absent.onnx", 7):
        with pytest.raises(nnrt.ModelError):
            nnrt.Runtime(source)
