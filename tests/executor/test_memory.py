"""Constants are stored once, within a plan and across plans, and planning holds the weights about once."""

import gc
import weakref

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cpu.matmul.dense import pack_dense_weights
from nnrt.executor.memory import ALIGNMENT, ConstantStore, ConstantWriter, allocate_constant, allocate_temporary_like
from nnrt.executor.plan_threads import use_plan_threads
from tests.support import generate_normal, measures_memory, run_python, save_function


def write_constants(store, arrays):
    writer = ConstantWriter(store)
    return writer.finish([writer.add(array) for array in arrays])


def test_equal_constants_share_memory_whatever_their_size_type_and_layout():
    store = ConstantStore()
    arrays = [generate_normal(size, 300, seed=seed) for seed, size in enumerate([0, 1, 20, 3000, 3000, 100, 7])]
    first = write_constants(store, arrays)
    second = write_constants(store, [np.asfortranarray(array.view(np.int16)) for array in reversed(arrays)])
    for array, stored, shared in zip(arrays, first, reversed(second), strict=True):
        assert stored.tobytes() == array.tobytes()
        assert stored.ctypes.data == shared.ctypes.data
        assert stored.ctypes.data % ALIGNMENT == 0 or not array.size


def test_constants_that_differ_in_one_byte_are_not_shared():
    arrays = [np.zeros(5 << 20, np.uint8) for _ in range(2)]
    arrays[1][1] = 1
    assert [stored[1] for stored in write_constants(ConstantStore(), arrays)] == [0, 1]


def test_very_large_packed_weights_are_stored_without_a_copy_and_shared():
    store, arrays = ConstantStore(), [allocate_constant((1 << 22,), np.dtype(np.float32)) for _ in range(2)]
    for array in arrays:
        array[::1000] = 1
    (first,), (second,) = (write_constants(store, [array]) for array in arrays)
    assert first.ctypes.data == second.ctypes.data == arrays[0].ctypes.data


def test_active_writer_keeps_packed_weights_in_place_and_reuses_freed_temporaries():
    writer = ConstantWriter(ConstantStore())
    writer.add(np.ones(5 << 20, np.uint8))

    def pack_values(value):
        with writer.activate():
            array = allocate_constant((256, 1024), np.dtype(np.float32))
        array[...] = value
        return array

    temporary_address = pack_values(1).ctypes.data
    first = pack_values(2)
    assert first.ctypes.data == writer.add(first).ctypes.data == temporary_address
    assert writer.add(pack_values(2)).ctypes.data == first.ctypes.data
    live_view = pack_values(3)[1:]
    stored = writer.finish([first, writer.add(pack_values(4)), writer.add(pack_values(5)), np.full(9, 6, np.float32)])
    assert [np.unique(x.view(np.float32)).tolist() for x in (*stored, live_view)] == [[2], [4], [5], [6], [3]]


def test_prefaulting_preserves_concurrent_writes(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    writer, arrays = ConstantWriter(ConstantStore()), []
    with use_plan_threads(1), writer.enable_prefaulting(32 << 20):
        for value in range(1, 21):
            writer.prefault_bytes(16 << 20 if value < 20 else 1 << 40)
            arrays.append(writer.add(np.full(1 << 18, value, np.int32)))
    for value, stored in enumerate(writer.finish(arrays), 1):
        np.testing.assert_array_equal(stored.view(np.int32), np.full(1 << 18, value))


def test_computed_weights_of_a_loop_are_freed_once_they_are_packed(monkeypatch):
    weights = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    references, live_counts = [], []

    def record_weights(weights, *options):
        references.append(weakref.ref(weights if weights.base is None else weights.base))
        return pack_dense_weights(weights, *options)

    def count_live_weights(_):
        live_counts.append(sum(reference() is not None for reference in references))

    def apply_layers(x, count):
        def apply_body(carries):
            index, x = carries
            for matrix in weights:
                x = ops.tanh(x @ matrix * 0.03)
            return index + 1, x

        return nnrt.while_loop(lambda carries: carries[0] < count, apply_body, (0, x))[1]

    monkeypatch.setattr("nnrt.devices.cpu.matmul.dense.pack_dense_weights", record_weights)
    monkeypatch.setattr("nnrt.planner.pipeline.relax_float_modes", count_live_weights)  # It follows the scheduling.
    model = nnrt.trace(apply_layers, nnrt.TensorSpec("x", "float32", (1, 1024)), nnrt.TensorSpec("count", "int64", ()))
    gc.disable()
    try:
        nnrt.Runtime(model, threads=1).execute([np.ones((1, 1024), np.float32), np.array(2)])
    finally:
        gc.enable()
    assert (len(references), live_counts) == (2, [0])


def test_temporary_weights_keep_their_layout_and_do_not_overlap():
    source = np.empty((300, 3, 400), np.float16).transpose(1, 2, 0)
    arrays = [allocate_temporary_like(source, np.dtype(np.float32)) for _ in range(14)]
    for index, array in enumerate(arrays):
        assert array.strides == np.empty_like(source, np.float32).strides
        array[...] = index
    assert [(array.min(), array.max()) for array in arrays] == [(index, index) for index in range(14)]


@measures_memory
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_planning_holds_weights_about_once(tmp_path, dtype):
    """The float32 weights take 96 MiB. Those of the float16 model are computed while planning."""
    weights = np.split(generate_normal(1024, 1024).astype(dtype) * np.arange(1, 25, dtype=dtype)[:, None, None], 24)

    def apply_layers(x):
        for matrix in weights:
            x = ops.tanh(x @ matrix[0])
        return x

    save_function(apply_layers, tmp_path / "model.onnx", nnrt.TensorSpec(dtype=dtype, shape=(64, 1024)))
    growth = run_python(f"""
import nnrt, nnrt.devices.cpu.backend, nnrt.frontends.onnx.lowering
def read_peak_kibibytes():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
before = read_peak_kibibytes()
nnrt.Runtime({str(tmp_path / "model.onnx")!r}, threads=1).prepare()
print(read_peak_kibibytes() - before)
""")
    assert int(growth) >> 10 < 96 * (1.4 if dtype == "float32" else 1.8)
