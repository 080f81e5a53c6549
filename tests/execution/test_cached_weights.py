"""The cache's blobs: sharing, validation without reading, eviction, and models that are built in code."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import nnrt
import nnrt.compat
from nnrt import TensorSpec, ops
from nnrt.io import cache_directory, file_snapshot
from tests.support import assert_outputs_close, generate_normal, run_python, save_function

SIZE = 640  # The weights take 1.6 MB.
X = generate_normal(1, SIZE)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(file_snapshot, "MIN_SHARED_COPY_BYTES", file_snapshot.MIN_COPY_BYTES)
    monkeypatch.setenv("NNRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_model(path, seed=0):
    """The modification time is in the past, as that of any model that was not written moments ago."""
    save_function(lambda x: x @ generate_normal(SIZE, SIZE, seed=seed), path, X)
    os.utime(path, (1e9, 1e9))
    return path


def run_model(source, seed=0, **options):
    """Check the model's result, and return the number of plans that it took."""
    runtime = nnrt.Runtime(source, **options)
    assert_outputs_close(runtime.execute(X), [X @ generate_normal(SIZE, SIZE, seed=seed)])
    return runtime.plan_count


def count_bytes(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


def test_environment_variable_reaches_compat(tmp_path, cache_dir):
    path = write_model(tmp_path / "model.onnx")
    sessions = [nnrt.compat.InferenceSession(path) for _ in range(2)]
    assert [session.runtime.plan_count for session in sessions] == [1, 0]
    assert_outputs_close(sessions[1].run(None, {"x": X}), [X @ generate_normal(SIZE, SIZE)])
    assert run_model(path, cache_dir=tmp_path / "other") == 1


def test_identical_model_files_are_stored_once(tmp_path, cache_dir):
    original, byte_counts = write_model(tmp_path / "model.onnx"), []
    for index in range(3):
        assert run_model(shutil.copy(original, tmp_path / f"release_{index}.onnx")) == (index == 0)
        byte_counts.append(count_bytes(cache_dir))
    assert byte_counts[-1] == byte_counts[0]


def test_entries_share_packed_weights(tmp_path, cache_dir):
    path = write_model(tmp_path / "model.onnx")
    nnrt.Runtime(path).stream().execute(X)
    nnrt.Runtime(path, preference="low_power")
    nnrt.Runtime(path).stream(fixed={"x": X}).execute([])
    assert (len(list(cache_dir.glob("*.plan"))), len(list(cache_dir.glob("*.blob")))) == (4, 2)


def test_cached_start_reads_no_weights(tmp_path, cache_dir, monkeypatch):
    path = write_model(tmp_path / "model.onnx")
    run_model(path)
    monkeypatch.delattr(cache_directory, "hash_file")
    runtime = nnrt.Runtime(path)
    mappings = Path("/proc/self/smaps").read_text().split(str(cache_dir))[1:]
    resident_sizes = [text.partition("Rss:")[2].split()[0] for text in mappings if text.split()[0].endswith(".blob")]
    assert (runtime.plan_count, set(resident_sizes)) == (0, {"0"})


def modify_in_place(path, offset):
    """Flip a bit, and restore the file's modification time and mode."""
    status = path.stat()
    path.chmod(0o600)
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x40]), offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    path.chmod(status.st_mode)


def truncate_file(path):
    path.chmod(0o600)
    os.truncate(path, 1000)


@pytest.mark.parametrize("damage", [lambda path: modify_in_place(path, 500_003), truncate_file, Path.unlink])
def test_damaged_blobs_are_rebuilt(tmp_path, cache_dir, damage):
    path = write_model(tmp_path / "model.onnx")
    assert [run_model(path), run_model(path)] == [1, 0]
    for blob in list(cache_dir.glob("*.blob")):
        damage(blob)
    assert [run_model(path), run_model(path)] == [1, 0]


def test_model_that_is_overwritten_with_its_old_timestamp_is_planned_again(tmp_path, cache_dir):
    path, other_path = write_model(tmp_path / "model.onnx"), write_model(tmp_path / "other.onnx", seed=1)
    assert [run_model(path), run_model(path)] == [1, 0]
    shutil.copy2(other_path, path)
    assert run_model(path, seed=1) == 1


def test_least_recently_used_model_is_evicted(tmp_path, cache_dir, monkeypatch):
    paths = [write_model(tmp_path / f"model_{seed}.onnx", seed) for seed in range(3)]
    oldest_runtime = nnrt.Runtime(paths[1])
    max_bytes = 2 * count_bytes(cache_dir) + 10_000
    monkeypatch.setenv("NNRT_CACHE_MAX_BYTES", str(max_bytes))
    (cache_dir / "notes.plan").touch()
    assert [run_model(paths[seed], seed) for seed in (0, 0, 2, 0, 2, 1)] == [1, 0, 1, 0, 0, 1]
    assert count_bytes(cache_dir) <= max_bytes
    assert (cache_dir / "notes.plan").exists()
    assert_outputs_close(oldest_runtime.execute(X), [X @ generate_normal(SIZE, SIZE, seed=1)])


def test_model_over_the_size_limit_is_not_stored(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("NNRT_CACHE_MAX_BYTES", "1000")
    assert run_model(write_model(tmp_path / "model.onnx")) == 1
    assert not list(cache_dir.glob("*"))


def test_traced_model_is_keyed_by_its_graph_and_weights(cache_dir):
    def trace_product(seed):
        return nnrt.trace(lambda x: x @ generate_normal(SIZE, SIZE, seed=seed), TensorSpec(shape=("n", SIZE)))

    assert [run_model(trace_product(seed), seed) for seed in (0, 1, 0, 1)] == [1, 1, 0, 0]
    for function, reference in ((ops.tanh, np.tanh), (ops.exp, np.exp)):
        assert_outputs_close(nnrt.Runtime(nnrt.trace(function, X)).execute(X), [reference(X)])


def test_composed_model_is_cached_across_processes(tmp_path, cache_dir):
    code = f"""
        import numpy as np, nnrt
        nnrt.io.file_snapshot.MIN_SHARED_COPY_BYTES = 1
        model = nnrt.load({str(write_model(tmp_path / "model.onnx"))!r})
        def iterate(x, count):
            return nnrt.fori_loop(0, count, lambda _, x: nnrt.ops.tanh(model(x)[0] / 99), x)
        inputs = np.ones((1, {SIZE}), "f4"), np.array(3)
        runtime = nnrt.Runtime(nnrt.trace(iterate, *inputs))
        print(runtime.plan_count, runtime.execute(inputs)[0].sum())
    """
    first, second = (run_python(code).split() for _ in range(2))
    assert (first[0], second) == ("1", ["0", first[1]])
