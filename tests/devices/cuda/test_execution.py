"""Loops, errors, interrupts, processes and storage on the GPU."""

import concurrent.futures
import os
import pickle
import warnings

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cuda.runtime import compiler
from tests.devices.cuda.operator_cases import draw_array
from tests.devices.cuda.support import create_gpu_runtime, list_gpu_devices, requires_gpu, scale_thresholds
from tests.support import assert_outputs_close, trace_function

pytestmark = requires_gpu
WEIGHTS = draw_array("float32", 64, 64) / 8
X = draw_array("float32", 16, 64)


@pytest.fixture(params=["one block", "persistent grid", "conditional nodes"])
def loop_form(request):
    """Plan a loop around `x @ WEIGHTS` in each of its forms."""
    with scale_thresholds({"one block": 100, "persistent grid": 1e-2, "conditional nodes": 1e-6}[request.param]):
        yield


def iterate(x, count):
    return nnrt.while_loop(lambda s: s[1] != count, lambda s: (ops.tanh(s[0] @ WEIGHTS), s[1] + 1), (x, 0))[0]


def compute_expected(count, x=X):
    for _ in range(count):
        x = np.tanh(x @ WEIGHTS)
    return [x]


def test_loop_runs_any_number_of_iterations(loop_form):
    runtime = create_gpu_runtime(iterate, X, np.array(0))
    assert [step.device for step in runtime.plan().steps] == ["cuda"]
    for count in (3, 0, 1, 7):
        assert_outputs_close(runtime.execute([X, count]), compute_expected(count))


@pytest.mark.parametrize("option", ["timeout", "loop_timeout"])
def test_endless_loop_times_out_and_leaves_the_runtime_usable(loop_form, option):
    runtime = create_gpu_runtime(iterate, X, np.array(0), loop_timeout=1 if option == "loop_timeout" else 60)
    with pytest.raises(nnrt.DeadlineError, match=f"exceeded {option}="):
        runtime.execute([X, -1], timeout=0.2 if option == "timeout" else None)
    assert_outputs_close(runtime.execute([X, 2]), compute_expected(2))


def test_carry_grows_past_its_first_capacity(loop_form):
    def collect(x, count):
        def append(state):
            return ops.concat([state[0], ops.tanh(state[0][-16:].reshape(16, 64) @ WEIGHTS * 0 + x)]), state[1] + 1

        return nnrt.while_loop(lambda state: state[1] < count, append, (x, 0))[0]

    runtime = create_gpu_runtime(collect, X, np.array(0))
    for count in (2, 3000, 0):
        assert_outputs_close(runtime.execute([X, count]), [np.concatenate([X, *[np.tanh(X)] * count])])


@pytest.mark.parametrize("is_scalar", [False, True])
def test_index_out_of_range_in_an_endless_loop_is_an_error(loop_form, is_scalar):
    def gather(x, indices):
        def step(state):
            return ops.tanh(state[0] @ WEIGHTS) + ops.take(x, state[1]), state[1] + 1

        return nnrt.while_loop(lambda state: ops.max(state[0]) < 100, step, (x, indices))[0]

    indices = np.zeros(() if is_scalar else 16, np.int64)
    with pytest.raises(nnrt.ExecutionError, match="index 16 is out of range for size 16"):
        create_gpu_runtime(gather, X, indices).execute([X, indices])


def test_one_plan_serves_all_sizes(loop_form):
    model = nnrt.trace(iterate, nnrt.TensorSpec("x", "float32", ("rows", 64)), nnrt.TensorSpec("count", "int64", ()))
    runtime = nnrt.Runtime(model, devices=[nnrt.devices.CudaDevice()])
    runtime.prepare(freeze=True)
    for row_count in (5, 3000, 1, 5, 40):
        x = draw_array("float32", row_count, 64)
        assert_outputs_close(runtime.execute([x, 2]), compute_expected(2, x))


def test_threads_share_a_runtime(loop_form):
    runtime, counts = create_gpu_runtime(iterate, X, np.array(0)), list(range(6)) * 20
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for count, outputs in zip(counts, pool.map(lambda count: runtime.execute([X, count]), counts), strict=True):
            assert_outputs_close(outputs, compute_expected(count))


def test_stream_carries_its_state():
    runtime = create_gpu_runtime(lambda x: [ops.tanh(x @ WEIGHTS)] * 2, X)
    stream = runtime.stream({runtime.outputs[0].name: "x0"}, initial={"x0": X})
    for count in (1, 2, 3):
        assert_outputs_close(stream.execute([]), compute_expected(count))


def test_exhausted_memory_is_an_error_that_leaves_the_gpu_usable(monkeypatch):
    monkeypatch.setattr(nnrt.limits, "memory_bytes", 1 << 50)

    def compute(x, size):
        return ops.cumulative_sum(ops.broadcast_to(x, (size, *x.shape)), axis=0)[-1]

    runtime = create_gpu_runtime(compute, X, np.array(0))
    with pytest.raises(nnrt.ExecutionError, match=r"cannot allocate \d+ bytes on .*OUT_OF_MEMORY"):
        runtime.execute([X, 1 << 30])
    assert_outputs_close(runtime.execute([X, 2]), [2 * X])


def test_use_after_fork_is_an_error():
    runtime = create_gpu_runtime(iterate, X, np.array(0))
    runtime.execute([X, 1])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # The driver has threads.
        process_id = os.fork()
    if not process_id:
        try:
            runtime.execute([X, 1])
        except nnrt.ExecutionError as error:
            os._exit(0 if "after fork" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == 0
    assert_outputs_close(runtime.execute([X, 2]), compute_expected(2))


def test_cached_kernels_are_not_compiled_again(tmp_path, monkeypatch):
    create_gpu_runtime(iterate, X, np.array(0), cache_dir=tmp_path)
    monkeypatch.setattr(compiler, "compile_source", None)
    runtime = create_gpu_runtime(iterate, X, np.array(0), cache_dir=tmp_path)
    assert_outputs_close(runtime.execute([X, 2]), compute_expected(2))


def test_pickled_runtime_runs_on_the_gpu():
    runtime = pickle.loads(pickle.dumps(create_gpu_runtime(iterate, X, np.array(0))))
    assert_outputs_close(runtime.execute([X, 2]), compute_expected(2))
    assert [row.kernel for row in runtime.profile([X, 2]).rows] == ["cuda"]


def test_step_can_be_called_from_python():
    class WrappingDevice(nnrt.devices.CudaDevice):
        def prepare(self, model):
            step = super().prepare(model)
            return lambda arrays: step(arrays)

    runtime = nnrt.Runtime(trace_function(lambda x: x[x[:, 0] > 0], X), devices=[WrappingDevice()])
    assert_outputs_close(runtime.execute(X), [X[X[:, 0] > 0]])


def test_steps_alternate_with_the_cpu_inside_a_loop():
    def step(state):
        quantized = ops.quantize(ops.tanh(state[0] @ WEIGHTS), np.float32(1 / 8), np.int8(0), dtype="int8")
        return quantized.astype("float32") / 8, state[1] + 1

    model = trace_function(lambda x: nnrt.while_loop(lambda state: state[1] < 3, step, (x, 0))[0], X)
    runtime = nnrt.Runtime(model, devices=list_gpu_devices())
    assert {"cuda", "cpu"} <= {step.device for step in runtime.plan().steps}
    assert_outputs_close(runtime.execute(X), nnrt.Runtime(model).execute(X))


def test_missing_gpu_index_names_the_device_count():
    with pytest.raises(nnrt.ExecutionError, match="no CUDA device with index=99"):
        nnrt.Runtime(trace_function(ops.tanh, X), devices=[nnrt.devices.CudaDevice(99)])
