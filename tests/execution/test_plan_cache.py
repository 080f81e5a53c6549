"""The plan cache: its key, its recovery from corruption, and the cost of a cached start."""

import concurrent.futures
import os
from copy import replace

import numpy as np
import onnx
import onnx.parser
import pytest

import nnrt
from nnrt import TensorSpec, ops
from nnrt.execution import plan_cache
from tests.support import assert_outputs_close, generate_normal, run_python, save_function

WEIGHTS = generate_normal(40, 40)


def write_model(path, weights=WEIGHTS, rows=1):
    return save_function(
        lambda x: {"y": nnrt.fori_loop(0, 2, lambda _, x: ops.tanh(x @ weights), x)}, path, TensorSpec(shape=(rows, 40))
    )


def check_outputs(runtime, weights=WEIGHTS, rows=1):
    x = generate_normal(rows, 40) / 8
    assert_outputs_close(runtime.execute(x), [np.tanh(np.tanh(x @ weights) @ weights)])


def is_cached(runtime):
    return runtime._variants.model.format == "deferred"


def test_cached_start_imports_no_front_end_or_planner(tmp_path):
    path = write_model(tmp_path / "model.onnx")
    first = nnrt.Runtime(path, cache_dir=tmp_path / "cache")
    first.stream().execute_many(np.ones((3, 1, 40), "f4"))
    code = f"""
        import sys, numpy as np, nnrt
        runtime = nnrt.Runtime({str(path)!r}, cache_dir={str(tmp_path / "cache")!r})
        (many,) = runtime.stream().execute_many(np.ones((5, 1, 40), "f4"))
        print(runtime.execute(np.ones((1, 40), "f4"))["y"].sum(), many.shape, runtime.inputs, runtime.plan())
        prefixes = "onnx", "tflite", "nnrt.ops", "nnrt.ir", "nnrt.passes", "nnrt.tracing", "nnrt.planner.pipeline"
        prefixes += "nnrt.frontends.dispatch", "nnrt.frontends.onnx", "nnrt.frontends.tflite"
        prefixes += "nnrt.backend.lowering_context", "nnrt.devices.cpu.backend"
        assert not [name for name in sys.modules if name.startswith(prefixes)]
    """
    expected = first.execute(np.ones((1, 40), "f4"))[0].sum()
    assert run_python(code) == f"{expected!s} (5, 1, 40) {first.inputs} {first.plan()}".strip()


def test_cached_runtime_plans_uncached_shapes(tmp_path):
    path = write_model(tmp_path / "model.onnx", rows="n")
    check_outputs(nnrt.Runtime(path, cache_dir=tmp_path), rows=2)
    second = nnrt.Runtime(path, cache_dir=tmp_path)
    assert is_cached(second)
    check_outputs(second, rows=3)
    third = nnrt.Runtime(path, cache_dir=tmp_path)
    third.prepare(freeze=True)
    check_outputs(third, rows=9)
    assert third._loader._model is None


def test_cache_key_covers_content_and_options(tmp_path):
    path = write_model(tmp_path / "model.onnx")
    nnrt.Runtime(path, cache_dir=tmp_path, threads=1)
    assert is_cached(nnrt.Runtime(path.read_bytes(), cache_dir=tmp_path, threads=1))
    assert not is_cached(nnrt.Runtime(path, cache_dir=tmp_path, threads=2))
    check_outputs(nnrt.Runtime(write_model(path, -WEIGHTS), cache_dir=tmp_path, threads=1), -WEIGHTS)


@pytest.mark.parametrize(
    "change",
    [
        {"instruction_set": "other"},
        {"extensions": ("other",)},
        {"has_separate_fadd_units": not plan_cache.CPU_TARGET.has_separate_fadd_units},
        {"caches": replace(plan_cache.CPU_TARGET.caches, l3_bytes=1)},
    ],
)
def test_cache_key_covers_cpu_target(tmp_path, monkeypatch, change):
    path = write_model(tmp_path / "model.onnx")
    nnrt.Runtime(path, cache_dir=tmp_path)
    assert is_cached(nnrt.Runtime(path, cache_dir=tmp_path))
    monkeypatch.setattr(plan_cache, "CPU_TARGET", replace(plan_cache.CPU_TARGET, **change))
    assert not is_cached(nnrt.Runtime(path, cache_dir=tmp_path))


def test_cache_key_covers_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(write_model(path)), path, save_as_external_data=True, location="weights")
    check_outputs(nnrt.Runtime(path, cache_dir=tmp_path).stream())
    assert is_cached(nnrt.Runtime(path, cache_dir=tmp_path))
    (tmp_path / "weights").write_bytes((WEIGHTS / 2).tobytes())
    check_outputs(nnrt.Runtime(path, cache_dir=tmp_path), WEIGHTS / 2)
    check_outputs(nnrt.Runtime(path, cache_dir=tmp_path).stream(), WEIGHTS / 2)


def test_cached_plan_does_not_bypass_lower_limit(tmp_path, monkeypatch):
    path = write_model(tmp_path / "model.onnx", rows=1000)
    nnrt.Runtime(path, cache_dir=tmp_path)
    monkeypatch.setattr(nnrt.limits, "memory_bytes", 100_000)
    with pytest.raises(nnrt.Error, match="memory_bytes"):
        nnrt.Runtime(path, cache_dir=tmp_path)


def test_corrupt_entry_is_rebuilt(tmp_path):
    path = write_model(tmp_path / "model.onnx")
    nnrt.Runtime(path, cache_dir=tmp_path)
    (entry,) = tmp_path.glob("*.plan")
    original, rng = entry.read_bytes(), np.random.default_rng(0)
    bit_flips = [
        original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
        for offset in (*range(20), *rng.integers(len(original), size=10))
    ]
    for corrupted in (b"", original[:10], original[: len(original) // 2], original + b"x", *bit_flips):
        entry.unlink()
        entry.write_bytes(corrupted)
        runtime = nnrt.Runtime(path, cache_dir=tmp_path)
        assert not is_cached(runtime)
        check_outputs(runtime)
    assert is_cached(nnrt.Runtime(path, cache_dir=tmp_path))


def test_concurrent_processes_write_one_entry(tmp_path):
    path = write_model(tmp_path / "model.onnx", rows="n")
    code = f"""
        import nnrt
        from tests.execution.test_plan_cache import check_outputs
        for rows in range(8):
            check_outputs(nnrt.Runtime({str(path)!r}, cache_dir={str(tmp_path / "cache")!r}), rows=rows)
    """
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(run_python, [code] * 3))
    assert len(os.listdir(tmp_path / "cache")) == 1


def test_unwritable_cache_directory_only_warns(tmp_path):
    path = write_model(tmp_path / "model.onnx")
    with pytest.warns(RuntimeWarning, match="cannot write"):
        check_outputs(nnrt.Runtime(path, cache_dir=path / "beneath a file"))


def test_cache_key_covers_registered_extensions(tmp_path):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + "main (float[n] x) => (float[n] y) { y = com.microsoft.Gelu(x) }")
    source, x = model.SerializeToString(), np.float32([10, 20])

    def open_runtime():
        return nnrt.Runtime(source, cache_dir=tmp_path)

    assert_outputs_close(open_runtime().execute(x), [x])
    for _ in range(2):
        nnrt.register_extension("com.microsoft.Gelu", lambda x: x, np.negative)
        try:
            assert_outputs_close(open_runtime().execute(x), [-x])
            planned_later = open_runtime()
        finally:
            nnrt.unregister_extension("com.microsoft.Gelu")
        assert_outputs_close(planned_later.execute(x), [x])  # This plan must not be stored under the extension's key.


@pytest.mark.parametrize("private_name", [None, "model.onnx", "weights"])
def test_cache_files_are_no_more_readable_than_the_model(tmp_path, monkeypatch, private_name):
    """The directories above `tmp_path` are private, so only each file's own mode is consulted here."""
    monkeypatch.setattr("nnrt.io.model_source.is_world_readable", lambda path: bool(path.stat().st_mode & 0o004))
    monkeypatch.setattr("nnrt.io.file_snapshot.MIN_SHARED_COPY_BYTES", 1)
    path, cache_dir = tmp_path / "model.onnx", tmp_path / "cache"
    onnx.save(onnx.load(write_model(path)), path, save_as_external_data=True, location="weights")

    def count_readable_files():
        check_outputs(nnrt.Runtime(path, cache_dir=cache_dir))
        return sum(bool(file.stat().st_mode & 0o077) for file in cache_dir.iterdir())

    previous_umask = os.umask(0o022)
    try:
        for name in ("model.onnx", "weights"):
            (tmp_path / name).chmod(0o600 if name == private_name else 0o644)
        assert count_readable_files() == (1 if private_name else 3)  # A copy of each file, and the plan.
        for name in ("model.onnx", "weights"):
            (tmp_path / name).chmod(0o640)
        assert count_readable_files() == 0
    finally:
        os.umask(previous_umask)


def test_cache_entry_of_bytes_or_of_a_file_in_a_private_directory_is_private(tmp_path):
    tmp_path.chmod(0o700)
    path = write_model(tmp_path / "model.onnx")
    path.chmod(0o644)
    for name, source in (("bytes", path.read_bytes()), ("path", path)):
        nnrt.Runtime(source, cache_dir=tmp_path / name)
        assert [file.stat().st_mode & 0o777 for file in (tmp_path / name).iterdir()] == [0o400]


def test_stale_entry_does_not_admit_external_data_outside_the_model_directory(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(onnx.load(write_model(path)), path, save_as_external_data=True, location="weights")
    nnrt.Runtime(path, cache_dir=tmp_path)
    (tmp_path / "outside").write_bytes((-WEIGHTS).tobytes())
    path.with_name("weights").unlink()
    path.with_name("weights").symlink_to(tmp_path / "outside")
    with pytest.raises(nnrt.ModelError, match="outside"):
        nnrt.Runtime(path, cache_dir=tmp_path)
