"""Changes to a model's files do not affect a runtime that has opened them."""

import os
import pickle
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import TensorSpec
from nnrt.executor.memory import ConstantStore
from nnrt.io import file_snapshot
from tests.support import assert_outputs_close, generate_normal, save_function

TABLE, WEIGHTS = generate_normal(20_000, 32), generate_normal(32, 32)  # A table this large is mapped, not copied.


@pytest.fixture(autouse=True)
def copy_directory(monkeypatch, tmp_path):
    """The directory for temporary copies."""
    monkeypatch.setattr(file_snapshot, "MIN_SHARED_COPY_BYTES", file_snapshot.MIN_COPY_BYTES)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "copies"))
    (tmp_path / "copies").mkdir()
    return tmp_path / "copies"


def write_model(directory, is_external=False, sign=1):
    """Return the model's path, and that of the file that holds its weights."""
    path = directory / "model.onnx"
    save_function(
        lambda i: nnrt.ops.take(sign * TABLE, i, axis=0) @ WEIGHTS, path, TensorSpec(dtype="int64", shape=("n",))
    )
    if is_external:
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    return path, directory / "weights" if is_external else path


def check_outputs(runtime, count, sign=1):
    indices = np.linspace(0, len(TABLE) - 1, count, dtype="int64")
    assert_outputs_close(runtime.execute(indices), [sign * TABLE[indices] @ WEIGHTS])


def list_mappings(directory):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(directory) in line]


CHANGES = {
    "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "truncated": lambda path: os.truncate(path, 0),
    "removed": Path.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("is_cached", [False, True])
def test_file_change_does_not_affect_existing_or_new_plans(tmp_path, change, is_external, is_cached):
    path, weights = write_model(tmp_path, is_external)
    cache_dir = tmp_path / "cache" if is_cached else None
    check_outputs(nnrt.Runtime(path, cache_dir=cache_dir), 3)
    runtime = nnrt.Runtime(path, cache_dir=cache_dir)
    check_outputs(runtime, 3)
    CHANGES[change](weights)
    check_outputs(runtime, 3)
    check_outputs(runtime, 50)
    if not is_external:
        check_outputs(pickle.loads(pickle.dumps(runtime)), 7)


def test_temporary_copy_is_unlinked_closed_and_unmapped_with_its_runtime(tmp_path, copy_directory):
    path, _ = write_model(tmp_path)
    descriptors = set(os.listdir("/proc/self/fd"))
    runtime = nnrt.Runtime(path)
    assert set(os.listdir("/proc/self/fd")) <= descriptors
    assert (len(list_mappings(copy_directory)), os.listdir(copy_directory)) == (1, [])
    del runtime
    assert not list_mappings(copy_directory)


def test_snapshot_falls_back_to_memory_without_temporary_directory(tmp_path, copy_directory, monkeypatch):
    path, _ = write_model(tmp_path)
    copy_directory.rmdir()
    monkeypatch.setattr(file_snapshot, "TEMPORARY_DIRECTORIES", ())
    runtime = nnrt.Runtime(path)
    os.truncate(path, 0)
    check_outputs(runtime, 3)


def test_snapshot_falls_back_to_memory_if_the_concurrent_copy_fails(tmp_path, copy_directory, monkeypatch):
    path, _ = write_model(tmp_path)
    monkeypatch.setattr(os, "sendfile", lambda *_: 0)
    runtime = nnrt.Runtime(path)
    os.truncate(path, 0)
    check_outputs(runtime, 3)
    assert list_mappings(copy_directory) == []


def test_runtimes_share_the_copy_in_a_cache_until_the_file_changes(tmp_path, copy_directory):
    (path, _), cache_dir = write_model(tmp_path), tmp_path / "cache"
    first, second = (nnrt.Runtime(path, cache_dir=cache_dir) for _ in range(2))
    assert len({line.split()[4] for line in list_mappings(cache_dir)}) == 1
    assert not list_mappings(copy_directory)
    write_model(tmp_path, sign=-1)
    check_outputs(nnrt.Runtime(path, cache_dir=cache_dir), 3, sign=-1)
    check_outputs(first, 3)
    check_outputs(second, 4)
    assert not any(file.stat().st_mode & stat.S_IWUSR for file in cache_dir.iterdir())


def test_holes_are_not_copied(tmp_path):
    with (tmp_path / "sparse").open("wb+", buffering=0) as file:
        for offset in (1 << 20, 1 << 30):
            os.pwrite(file.fileno(), b"data", offset)
        file.truncate(1 << 38)
        data = file_snapshot.take_snapshot(file, None)
    assert len(data) == 1 << 38
    assert data[(1 << 20) - 1 :][:6] == data[(1 << 30) - 1 :][:6] == b"\0data\0"


def test_unaligned_mapped_table_is_not_copied(tmp_path):
    (tmp_path / "table").write_bytes(b"\0" + TABLE.tobytes())
    with (tmp_path / "table").open("rb") as file:
        table = np.frombuffer(file_snapshot.take_snapshot(file, None), "f4", offset=1).reshape(TABLE.shape)
    (interned,) = ConstantStore().intern([table])
    assert np.shares_memory(interned, table)
