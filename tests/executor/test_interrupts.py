"""Timeouts and signals stop a running loop."""

import pytest

import nnrt
from nnrt import TensorSpec
from tests.support import run_python

ENDLESS_TRIP_COUNT = 2**62


def create_counter(**options):
    model = nnrt.trace(lambda n: nnrt.fori_loop(0, n, lambda _, x: x + 1.0, 0.0), TensorSpec("n", "int64", ()))
    return nnrt.Runtime(model, **options)


@pytest.mark.parametrize("release_gil", [True, False])
def test_timeout_and_loop_timeout_raise_deadline_error(release_gil):
    with pytest.raises(nnrt.DeadlineError, match="loop_timeout"):
        create_counter(loop_timeout=0.01, release_gil=release_gil).execute(ENDLESS_TRIP_COUNT)
    runtime = create_counter(loop_timeout=None, release_gil=release_gil)
    with pytest.raises(TimeoutError):
        runtime.execute(ENDLESS_TRIP_COUNT, timeout=0.01)
    assert runtime.execute(5, timeout=60)[0] == 5


def test_loop_without_kernels_times_out():
    model = nnrt.trace(
        lambda n: nnrt.while_loop(lambda i: i != n, lambda i: (i + 2) % 10, 0), TensorSpec("n", "int64", ())
    )
    with pytest.raises(nnrt.DeadlineError):
        nnrt.Runtime(model, loop_timeout=0.01).execute(1)


def test_sigint_stops_loop():
    code = """
        import os, signal, threading
        from tests.executor.test_interrupts import ENDLESS_TRIP_COUNT, create_counter
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runtime = create_counter()
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            runtime.execute(ENDLESS_TRIP_COUNT)
        except KeyboardInterrupt:
            print(runtime.execute(3)[0])
    """
    assert run_python(code) == "3.0"
