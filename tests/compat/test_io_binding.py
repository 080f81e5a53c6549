"""Compares `IOBinding` and `OrtValue` with ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
import pytest

from nnrt import compat
from tests.compat.scenarios import compare_with_peer, get_error_type, parse_onnx

MODEL = parse_onnx("""
    main (float[n, 2] x, int64[k] i) => (float[n, 2] y, float[k, 2] z) { y = Neg(x)  z = Gather(x, i) }
""").SerializeToString()


def create_input(row_count=3):
    return np.arange(2 * row_count, dtype="f4").reshape(row_count, 2)


def test_ort_value_shares_memory_and_describes_its_tensor():
    def run_scenario(ort):
        array = create_input()
        value = ort.OrtValue.ortvalue_from_numpy(array)
        yield value.shape(), value.data_type(), value.element_type(), value.device_name(), value.tensor_size_in_bytes()
        yield value.has_value(), value.is_tensor(), value.is_sparse_tensor(), value.is_tensor_sequence()
        yield value.data_ptr() == array.ctypes.data, np.asarray(value).copy(), np.from_dlpack(value).copy()
        value.update_inplace(np.ones(6, "f4"))
        yield array, get_error_type(value.update_inplace, np.ones(5, "f4"))
        yield get_error_type(ort.OrtValue.ortvalue_from_numpy, array, "cuda")
        for source in (array, array.__dlpack__()):
            yield ort.OrtValue.from_dlpack(source).data_ptr() == array.ctypes.data
        yield ort.OrtValue.ortvalue_from_numpy(create_input().T).numpy().copy()
        for element_type in (np.int16, onnx.TensorProto.DOUBLE):
            yield ort.OrtValue.ortvalue_from_shape_and_type([2, 1], element_type).data_type()
        bits = np.uint16([0x3F80])
        yield ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16).data_type()

    compare_with_peer(run_scenario, onnxruntime)


def test_run_accepts_and_returns_ort_values():
    def run_scenario(ort):
        session, wrap = ort.InferenceSession(MODEL), ort.OrtValue.ortvalue_from_numpy
        feed = {"x": wrap(create_input()), "i": wrap(np.array([2]))}
        yield session.run(None, feed), session.run(["z"], {**feed, "omitted": None})
        yield [(value.data_type(), value.numpy().copy()) for value in session.run_with_ort_values(["z", "y"], feed)]

    compare_with_peer(run_scenario, onnxruntime)


def test_bound_memory_is_read_and_written_in_place():
    def run_scenario(ort):
        session, x, y, indices = ort.InferenceSession(MODEL), create_input(), np.zeros((3, 2), "f4"), np.array([1, 0])
        binding = ort.IOBinding(session)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("i", indices)
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        copies, (z, _) = binding.copy_outputs_to_cpu(), binding.get_outputs()
        x += 5
        indices[0] = 2
        session.run_with_iobinding(binding, ort.RunOptions())
        yield copies, y, z.numpy().copy(), binding.get_outputs()[1].data_ptr() == y.ctypes.data

    compare_with_peer(run_scenario, onnxruntime)


def test_an_output_can_be_bound_as_the_next_input():
    def run_scenario(ort):
        session, indices = ort.InferenceSession(MODEL), np.array([0])
        binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(create_input())
        binding.bind_cpu_input("i", indices)
        for _ in range(3):
            binding.bind_ortvalue_input("x", value)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
            yield value.numpy().copy()

    compare_with_peer(run_scenario, onnxruntime)


@pytest.mark.parametrize(("shape", "dtype"), [((4, 2), "f4"), ((2, 2), "f4"), ((2, 3), "f4"), ((3, 2), "f8")])
def test_an_output_buffer_of_another_type_or_shape_is_an_error(shape, dtype):
    def run_scenario(ort):
        session, x, indices, y = ort.InferenceSession(MODEL), create_input(), np.array([0]), np.zeros(shape, dtype)
        binding = session.io_binding()
        yield get_error_type(session.run_with_iobinding, binding), get_error_type(binding.bind_cpu_input, "w", x)
        binding.bind_cpu_input("x", x)
        binding.bind_cpu_input("i", indices)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
        yield get_error_type(session.run_with_iobinding, binding)
        yield get_error_type(ort.InferenceSession(MODEL).run_with_iobinding, binding)

    compare_with_peer(run_scenario, onnxruntime)


@pytest.mark.parametrize(
    ("device", "dtype", "shape", "address"),
    [("cuda", "f4", (1,), 64), ("cpu", "f4", (1,), 0), ("cpu", "f4", (-1, -1), 64), ("cpu", object, (1,), 64)],
)
def test_an_invalid_binding_is_refused(device, dtype, shape, address):
    with pytest.raises(compat.Fail, match=r"cannot bind|cuda"):
        compat.InferenceSession(MODEL).io_binding().bind_input("x", device, 0, dtype, shape, address)
