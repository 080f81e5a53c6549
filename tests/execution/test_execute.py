"""The arguments and results of `execute`."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, ops
from tests.safety.resident import get_resident_bytes
from tests.support import assert_outputs_close, generate_normal


def create_two_input_runtime(shape=(2, 3)):
    def compute_outputs(x, count):
        return {"scaled": x * count.astype("float32"), "same": x}

    return nnrt.Runtime(
        nnrt.trace(compute_outputs, TensorSpec("x", "float32", shape), TensorSpec("count", "int32", ()))
    )


X = generate_normal(2, 3)


class DlpackTensor:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def copy_unaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    "x",
    [
        X,
        X.astype("f8"),
        X.astype(">f4"),
        X.tolist(),
        np.asfortranarray(X),
        copy_unaligned(X),
        DlpackTensor(X),
        np.broadcast_to(X, X.shape),
        np.repeat(X, 2, 1)[:, ::2],
        np.ma.array(X),
    ],
)
@pytest.mark.parametrize("count", [3, np.int64(3), np.array(3, "u1"), np.array(3, "i4")])
def test_execute_converts_input_layouts_and_containers(x, count):
    runtime = create_two_input_runtime()
    for inputs in ([x, count], (x, count), {"count": count, "x": x}):
        assert_outputs_close(runtime.execute(inputs), [X * 3, X])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "'count' is missing"),
        ({"x": X, "count": 1, "extra": 1}, "no input 'extra'"),
        ([X], "expected 2 inputs"),
        (X, "expected 2 inputs"),
        ([X, 1.5], "'count' must be int32, got float64"),
        ([X, True], "'count' must be int32, got bool"),
        ([X, 2**31], "2147483648, which does not fit"),
        ([X.astype("i4"), 1], "'x' must be float32, got int32"),
        ([X.T, 1], r"'x' must have shape \(2, 3\), got \(3, 2\)"),
        ([X[0], 1], r"got \(3,\)"),
        ([[[1], [2, 3]], 1], "'x' is not an array"),
        (["text", 1], "'x' must be float32"),
        ([None, 1], "'x' is missing"),
        ([np.broadcast_to(X[0, 0], (1 << 20, 1 << 20)), 1], "'x', of shape .* exceeds nnrt.limits.memory_bytes"),
        ([X, np.broadcast_to(1, (1 << 20, 1 << 20))], "'count', of shape .* exceeds nnrt.limits.memory_bytes"),
    ],
)
def test_invalid_input_error_names_the_input(inputs, message):
    runtime = create_two_input_runtime()
    with pytest.raises(nnrt.InputError, match=message):
        runtime.execute(inputs)
    assert_outputs_close(runtime.execute([X, 2]), [X * 2, X])


def test_quantized_inputs_need_their_exact_type():
    spec = TensorSpec("quantized", "int8", (2,), nnrt.Quantization(0.5, -1))
    runtime = nnrt.Runtime(nnrt.trace(lambda quantized: ops.dequantize(quantized, 0.5, -1), spec))
    quantized = spec.quantize([1.0, -100.0])
    assert quantized.tolist() == [1, -128]
    assert_outputs_close(runtime.execute(quantized), [spec.dequantize(quantized)])
    with pytest.raises(nnrt.InputError, match="is quantized: expected int8, got uint8"):
        runtime.execute(np.array([1, 2], "u1"))


@pytest.mark.parametrize("rows", [2, 30_000])
def test_outputs_do_not_alias_inputs_or_later_outputs(rows):
    runtime, x = create_two_input_runtime((None, 3)), generate_normal(rows, 3)
    runtime.prepare()
    first = runtime.execute([x, 1])
    runtime.execute([x + 1, 2])
    assert_outputs_close(first, [x, x])
    assert not np.shares_memory(first[0], first[1])
    assert not np.shares_memory(first[1], x)
    assert all(output.flags.writeable for output in first)


def test_outputs_are_indexable_by_name():
    outputs = create_two_input_runtime().execute([X, 2])
    assert isinstance(outputs, tuple)
    assert outputs["scaled"] is outputs[0]
    assert_outputs_close([pickle.loads(pickle.dumps(outputs))["same"]], [X])
    with pytest.raises(KeyError, match="scaled"):
        outputs["other"]


@pytest.mark.parametrize("shape", [(2, 3), (None, 3)])
def test_out_arrays_receive_outputs(shape):
    runtime = create_two_input_runtime(shape)
    runtime.prepare()
    target = np.zeros_like(X)
    assert runtime.execute([X, 2], out={"scaled": target})[0] is target
    assert_outputs_close([target], [X * 2])

    strided, oversized = np.zeros((3, 2), "f4").T, np.zeros(10, "f4")
    assert_outputs_close(runtime.execute([X, 3], out=[strided, oversized]), [X * 3, X])
    assert_outputs_close([strided, oversized[:6]], [X * 3, X.ravel()])

    overlapping = X.copy()
    assert_outputs_close(runtime.execute([overlapping, 4], out=[overlapping, None]), [X * 4, X])

    for invalid_out, message in (
        (np.zeros(5, "f4"), r"needs shape \(2, 3\)"),
        (np.zeros((2, 3)), "float64"),
        (np.broadcast_to(X, X.shape), "read-only"),
    ):
        with pytest.raises(nnrt.InputError, match=message):
            runtime.execute([X, 1], out=[invalid_out, None])


def test_overlapping_out_arrays_are_rejected():
    target = np.zeros_like(X)
    with pytest.raises(nnrt.InputError, match="overlap"):
        create_two_input_runtime().execute([X, 2], out=[target, target])


def test_fast_path_runs_no_python_and_allocates_only_outputs():
    def compute_outputs(x, count):
        return nnrt.fori_loop(0, count, lambda _, x: ops.concat([x, ops.tanh(x[-1:])]), x)[-1]

    runtime = nnrt.Runtime(
        nnrt.trace(compute_outputs, TensorSpec("x", "float32", (1, 4096)), TensorSpec("count", "int64", ()))
    )
    inputs = {"x": generate_normal(1, 4096), "count": 50}
    runtime.execute(inputs)
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    runtime.execute(inputs)
    sys.setprofile(None)
    assert "call" not in events
    tracemalloc.start()
    (result,) = runtime.execute(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 2048


def test_index_error_leaves_runtime_usable():
    runtime = nnrt.Runtime(
        nnrt.trace(lambda x, i: x[i], TensorSpec("x", "float32", (2, 3)), TensorSpec("i", "int64", ()))
    )
    for index in (2, -3, 2**63 - 1, -(2**63)):
        with pytest.raises(nnrt.ExecutionError, match=f"index {index} is out of range for size 2"):
            runtime.execute([X, index])
    assert_outputs_close(runtime.execute([X, -1]), [X[-1]])


@pytest.mark.parametrize("sizes", [(2**31, 2**31, 4), (2**62, 4, 1), (-1, 2, 2), (2**20, 2**20, 1), (0, 2**40, 2**40)])
def test_sizes_from_data_are_checked(sizes):
    runtime = nnrt.Runtime(nnrt.trace(lambda shape: ops.full(shape, 1.0), TensorSpec("shape", "int64", (3,))))
    with pytest.raises(nnrt.ExecutionError):
        runtime.execute(np.array(sizes))
    assert_outputs_close(runtime.execute(np.array([2, 0, 1])), [np.ones((2, 0, 1), "f4")])


@pytest.mark.parametrize(
    "option",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"preference": "fast"},
        {"loop_timeout": -1},
        {"devices": []},
        {"signature": "x"},
    ],
)
def test_invalid_option_is_rejected(option):
    with pytest.raises(nnrt.InputError):
        nnrt.Runtime(nnrt.trace(lambda x: x, TensorSpec(shape=())), **option)


@pytest.mark.parametrize("out", [None, np.zeros((30_000, 3), "f4"), np.zeros(100_000, "f4")])
def test_large_dynamic_output_runs_no_python(out):
    runtime, x = nnrt.Runtime(nnrt.trace(ops.negative, TensorSpec(shape=("n", 3)))), generate_normal(30_000, 3)
    runtime.prepare(x)
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    results = [runtime.execute(x, out=out), runtime.execute(x[:20_000], out=out)]
    sys.setprofile(None)
    assert "call" not in events
    assert_outputs_close([result for (result,) in results], [-x, -x[:20_000]])


@pytest.mark.parametrize("error_type", [BufferError, RuntimeError, NotImplementedError])
def test_input_falls_back_from_dlpack_to_the_array_protocol(error_type):
    class UnexportableTensor:
        def __dlpack__(self, **keywords):
            raise error_type("DLPack export is not supported")

    class ConvertibleTensor(UnexportableTensor):
        def __array__(self, dtype=None, copy=None):
            return np.float32([1, 2])

    runtime = nnrt.Runtime(nnrt.trace(lambda x: -x, nnrt.TensorSpec(shape=(2,))))
    assert runtime.execute(ConvertibleTensor())[0].tolist() == [-1, -2]
    with pytest.raises(nnrt.InputError, match="DLPack export"):
        runtime.execute(UnexportableTensor())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_quantize_saturates_and_rejects_nan(dtype):
    spec, dtype_info = nnrt.TensorSpec("x", dtype, (2,), nnrt.Quantization(0.5, 3)), np.iinfo(dtype)
    np.testing.assert_allclose(spec.quantize([-np.inf, 1, 3e38]), [dtype_info.min, 5, dtype_info.max], rtol=1e-15)
    with pytest.raises(nnrt.InputError, match="NaN"):
        spec.quantize([np.nan])


def test_float_mode_is_restored_after_execution():
    tiny = np.full(3, 1e-39, "f4")
    runtime = nnrt.Runtime(nnrt.trace(lambda x, i: (x * 3)[i], TensorSpec(shape=(3,)), TensorSpec("i", "int64", ())))
    assert runtime.execute([tiny, 0])[0] == 0
    with pytest.raises(nnrt.ExecutionError):
        runtime.execute([tiny, 3])
    assert (tiny * 2).view("i4").all()


def test_trim_frees_memory_and_later_calls_do_not_leak():
    model = nnrt.trace(lambda x: ops.cumulative_sum(ops.cumulative_sum(x))[-1], TensorSpec(shape=("n",)))
    huge, small = np.ones(1 << 22, "f4"), np.ones(5, "f4")
    runtime = nnrt.Runtime(model)
    runtime.prepare()
    tracemalloc.start()
    runtime.execute(huge)
    untrimmed_bytes = get_resident_bytes()
    runtime.trim()
    assert untrimmed_bytes - get_resident_bytes() > 0.9 * huge.nbytes
    for size in range(20_000):
        runtime.execute(small[: 1 + size % 5])
    assert tracemalloc.get_traced_memory()[0] < 50_000
    tracemalloc.stop()
