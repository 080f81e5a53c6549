"""Inputs, outputs and variables in GPU memory."""

import pickle

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cuda.runtime.driver import Allocation, open_gpu
from tests.devices.cuda.operator_cases import draw_array
from tests.devices.cuda.support import create_gpu_runtime, forbid_host_copies, list_gpu_devices, requires_gpu
from tests.support import assert_outputs_close, trace_function

pytestmark = requires_gpu
X = draw_array("float32", 300, 100)


@pytest.fixture
def to_gpu():
    """Return a function that copies an array to a DLPack tensor of NVIDIA's cuda.core."""
    from cuda.core import Buffer, Device
    from cuda.core.utils import StridedMemoryView

    Device(0).set_current()
    gpu, allocations = open_gpu(0), []

    def copy_array(array, **options):
        allocations.append(allocation := Allocation(gpu, array.nbytes))
        gpu.copy_memory(allocation.address, array.ctypes.data, array.nbytes)
        buffer = Buffer.from_handle(allocation.address, array.nbytes)
        return StridedMemoryView.from_buffer(buffer, array.shape, dtype=array.dtype, **options)

    return copy_array


def to_host(tensor):
    array = np.empty(tensor.shape, tensor.dtype)
    open_gpu(0).copy_memory(array.ctypes.data, tensor.ptr, array.nbytes)
    return array


def test_gpu_tensors_pass_without_a_host_copy(to_gpu):
    runtime = create_gpu_runtime(lambda x, y: (x * 2 + y, x[x[:, 0] > 0], x - 1), X, X)
    expected = [X * 2 + X[::-1], X[X[:, 0] > 0], X - 1]
    for _ in range(2):
        targets = [to_gpu(np.zeros_like(expected[0])), to_gpu(np.zeros_like(expected[1])), None]
        with forbid_host_copies():
            outputs = runtime.execute([to_gpu(X), X[::-1]], out=targets)
        assert outputs[0] is targets[0]
        assert_outputs_close([*map(to_host, targets[:2]), outputs[2]], expected)
        assert_outputs_close(runtime.execute([X, X[::-1]]), expected)


def test_gpu_tensors_are_copied_where_the_cpu_accesses_them(to_gpu):
    def compute(x):
        return ops.quantize(x, np.float32(0.1), np.int8(0), dtype="int8"), x + 1

    model = trace_function(compute, X)
    expected = nnrt.Runtime(model).execute(X)
    targets = [to_gpu(np.zeros_like(array)) for array in expected]
    nnrt.Runtime(model, devices=list_gpu_devices()).execute(to_gpu(X), out=targets)
    assert_outputs_close(list(map(to_host, targets)), expected)


def test_gpu_input_of_another_type_is_converted(to_gpu):
    assert_outputs_close(create_gpu_runtime(ops.tanh, X).execute(to_gpu(X.astype("f8"))), [np.tanh(X)])


def test_invalid_gpu_tensors_are_input_errors(to_gpu):
    runtime = create_gpu_runtime(ops.tanh, X)
    with pytest.raises(nnrt.InputError, match="must be contiguous"):
        runtime.execute(to_gpu(X, strides=(1, 300)))
    with pytest.raises(nnrt.InputError, match=r"expected float32\(300, 100\)"):
        runtime.execute(X, out=to_gpu(X[:5]))
    with pytest.raises(nnrt.InputError, match="must be writable"):
        runtime.execute(X, out=to_gpu(X, is_readonly=True))


@pytest.mark.parametrize("grows", [False, True])
def test_stream_state_stays_on_the_gpu(grows):
    def step(state, fixed, row):
        following = ops.concat([state, row]) if grows else state + row
        return following, ops.sum(following, 0) + fixed[7]

    shapes = {"state": ("length" if grows else 300, 100), "fixed": X.shape, "row": (1, 100)}
    model = nnrt.trace(step, *(nnrt.TensorSpec(name, "float32", shape) for name, shape in shapes.items()))
    stream, reference = (
        nnrt.Runtime(model, devices=devices).stream(
            {model.outputs[0].name: "state"}, initial={"state": X}, fixed={"fixed": X * 2}
        )
        for devices in ([nnrt.devices.CudaDevice()], None)
    )

    def compare_step(stream, index):
        assert_outputs_close(stream.execute(X[index : index + 1]), reference.execute(X[index : index + 1]))

    for index in range(2):  # The first length and then any length are planned.
        compare_step(stream, index)
    with forbid_host_copies():
        for index in range(3):
            compare_step(stream, index)
    restored = pickle.loads(pickle.dumps(stream.copy()))
    np.testing.assert_allclose(stream.state["state"], reference.state["state"], atol=1e-6)
    compare_step(restored, 5)
    for session in (stream, reference):
        session.reset()
    assert_outputs_close(stream.execute_many(X[:4, None]), reference.execute_many(X[:4, None]))
    compare_step(stream, 6)
