"""Timeouts, cancellation and Ctrl-C inside one kernel call.

Each long kernel would return its result after seconds to minutes, so an exception proves the interrupt without timing.
"""

import concurrent.futures
import os
import signal
import threading
import time

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, ops
from tests.safety.fuzzing import restart_cpu_timeout
from tests.support import assert_outputs_close, generate_normal, run_python, trace_function


def _broadcast_row(x, *shape):
    """Return a broadcast view, which costs nothing to compute and which no pass can simplify."""
    return ops.broadcast_to(x[: shape[-1]], shape)


def _build_outer_sum(x, *shape):
    return _broadcast_row(x, *shape) + x[: shape[0]].reshape(-1, *[1] * (len(shape) - 1))


def _build_matmul(x, *batch, size=1 << 13, depth=1 << 15):
    return _broadcast_row(x, *batch, size, depth) @ _broadcast_row(-x, *batch, size, depth).mT


def _build_attention(x):
    queries, keys = _build_outer_sum(x, 1, 60_000, 64), _build_outer_sum(-x, 1, 60_000, 64)
    return ops.softmax(queries @ keys.mT) @ ops.tanh(keys)


def _build_convolution(x):
    return ops.conv(_build_outer_sum(x, 1, 1500, 1500, 1), _build_outer_sum(x, 500, 500, 1, 1))


LONG_KERNELS = {
    "product": ("float32", _build_matmul),
    "batch of products": ("float32", lambda x: _build_matmul(x, 4, size=1 << 12, depth=1 << 15)),
    "attention": ("float32", _build_attention),
    "convolution": ("float32", _build_convolution),
    "pool": ("float32", lambda x: ops.max_pool(_build_outer_sum(x, 1, 2000, 2000, 1), (1000, 1000), strides=1)),
    "product of integers": ("int32", _build_matmul),
    "convolution of doubles": ("float64", _build_convolution),
    "transposed convolution of one image": (
        "float64",
        lambda x: ops.conv_transpose(_build_outer_sum(x, 1, 1000, 1000, 1), _build_outer_sum(x, 500, 500, 1, 1)),
    ),
}


def create_long_runtime(name, threads):
    dtype, function = LONG_KERNELS[name]
    x = np.ones(1 << 17, dtype)
    return nnrt.Runtime(trace_function(function, x), threads=threads), x


def time_out_long_kernels():
    for name in LONG_KERNELS:
        for threads in (1, 2):
            restart_cpu_timeout()
            runtime, x = create_long_runtime(name, threads)
            with pytest.raises(nnrt.DeadlineError):
                runtime.execute(x, timeout=0.15)


def interrupt_long_kernel():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for threads in (1, 2):
        restart_cpu_timeout()
        runtime, x = create_long_runtime("product", threads)
        future = runtime.submit(x)
        time.sleep(0.05)
        assert future.cancel()
        concurrent.futures.wait([future])
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            runtime.execute(x)
    # The thread pool is still usable.
    a = generate_normal(300, 300)
    assert_outputs_close(nnrt.Runtime(trace_function(lambda a: a @ a, a), threads=2).execute(a), [a @ a])


def execute_under_signal_handler():
    """The handler returns, after using the same runtime while the interrupted kernel holds the thread pool."""
    a = generate_normal(2500, 2500)
    runtime, handled = nnrt.Runtime(nnrt.trace(lambda x: x @ x, TensorSpec(shape=("n", "n"))), threads=2), []
    runtime.prepare()
    (large,), (small,) = runtime.execute(a), runtime.execute(a[:200, :200])
    signal.signal(signal.SIGALRM, lambda *_: handled.append(np.array_equal(runtime.execute(a[:200, :200])[0], small)))
    signal.setitimer(signal.ITIMER_REAL, 0.005)
    assert np.array_equal(runtime.execute(a)[0], large)
    assert handled == [True]


def test_signal_handler_can_execute_during_kernel():
    run_python(f"import {__name__} as tests; tests.execute_under_signal_handler()")


@pytest.mark.parametrize("function", [time_out_long_kernels, interrupt_long_kernel])
def test_long_kernel_is_interrupted(function):
    run_python(f"import {__name__} as tests; tests.{function.__name__}()")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_interrupted_elementwise_kernel_skips_remaining_output(dtype):
    x, out = np.ones(1 << 13, dtype), np.zeros((1 << 13, 1 << 13), dtype)
    runtime = nnrt.Runtime(trace_function(lambda x: ops.sin(x[:, None] ** x), x), threads=1)
    with pytest.raises(nnrt.DeadlineError):
        runtime.execute(x, out=out, timeout=0.002)
    assert not out[-1].any()


def test_long_sort_is_interrupted():
    x = generate_normal(1 << 21)
    with pytest.raises(nnrt.DeadlineError):
        nnrt.Runtime(trace_function(ops.sort, x), threads=1).execute(x, timeout=0.002)


def test_matmul_split_into_tasks_equals_row_blocks():
    a, b = generate_normal(2400, 2048), generate_normal(2048, 2100)
    runtime = nnrt.Runtime(nnrt.trace(ops.matmul, TensorSpec(shape=("n", 2048)), TensorSpec(shape=b.shape)), threads=1)
    parts = [runtime.execute([rows, b])[0] for rows in np.split(a, 8)]
    np.testing.assert_array_equal(runtime.execute([a, b])[0], np.concatenate(parts))


@pytest.mark.parametrize("shape", [(17 << 20,), (3, 6 << 20), (130, 140_000), (6 << 20, 3)])
@pytest.mark.parametrize("threads", [1, 2])
def test_long_kernels_are_correct_across_task_boundaries(shape, threads):
    x = np.random.default_rng(0).integers(256, size=shape, dtype="uint8")

    def compute_outputs(xp, x):
        reductions = [
            xp.max(x ^ 85, axis=0),
            xp.sum(x, axis=-1, dtype=x.dtype),
            xp.cumulative_sum(x, axis=0, dtype=x.dtype),
        ]
        return [*reductions, x.T, x // 3, xp.astype(x, xp.float32) * 2 + xp.astype(x[-1], xp.float32)]

    runtime = nnrt.Runtime(trace_function(lambda x: compute_outputs(ops, x), x), threads=threads)
    assert all(map(np.array_equal, runtime.execute(x), compute_outputs(np, x), strict=True))
