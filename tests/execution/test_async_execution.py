"""Queued and overlapping calls: their timeouts, cancellation and exit."""

import asyncio
import concurrent.futures
import threading
import time

import numpy as np
import onnx.parser
import pytest

import nnrt
from nnrt import TensorSpec
from nnrt.execution.thread_count import resolve_thread_count
from tests.executor.test_interrupts import ENDLESS_TRIP_COUNT, create_counter
from tests.frontends.tflite.writer import Graph, Tensor, apply_operator, write_model
from tests.support import run_python


@pytest.fixture
def blocking_extension():
    """An identity operation that sets `entered`, and returns once `released` is set."""
    entered, released = threading.Event(), threading.Event()

    def block_thread(x):
        entered.set()
        released.wait()
        return x

    yield nnrt.register_extension("test.Block", lambda x: x, block_thread), entered, released
    released.set()
    nnrt.unregister_extension("test.Block")


def test_queued_submission_times_out_or_is_cancelled_while_every_worker_is_busy(blocking_extension):
    block, _, released = blocking_extension
    runtime = nnrt.Runtime(nnrt.trace(lambda x: block(x), TensorSpec(shape=())))
    blockers = [runtime.submit(1.0) for _ in range(resolve_thread_count(None) + 8)]
    late, expiring, cancelled = (runtime.submit(2.0, timeout=timeout) for timeout in (600, 0.01, None))
    assert isinstance(expiring.exception(timeout=60), nnrt.DeadlineError)
    assert cancelled.cancel()
    assert not concurrent.futures.wait([cancelled], timeout=60).not_done
    assert not any(future.done() for future in (*blockers, late))
    released.set()
    assert [future.result(timeout=60)[0] for future in (*blockers, late)] == [1] * len(blockers) + [2]


@pytest.mark.parametrize("ending", ["pass", "signal.raise_signal(signal.SIGINT)"])
def test_exit_does_not_wait_for_submissions(ending):
    code = f"""
        import contextlib, signal
        from tests.executor.test_interrupts import ENDLESS_TRIP_COUNT, create_counter
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runtime = create_counter(loop_timeout=None, threads=1)
        futures = [runtime.submit(ENDLESS_TRIP_COUNT) for _ in range(8)]
        with contextlib.suppress(KeyboardInterrupt):
            {ending}
        print(any(future.done() for future in futures))
    """
    assert run_python(code, NNRT_THREADS="1") == "False"


def test_cancel_returns_only_after_the_call_has_stopped_writing(blocking_extension):
    block, entered, released = blocking_extension
    runtime = nnrt.Runtime(nnrt.trace(lambda x: block(x) + 1, TensorSpec(shape=(3,))))
    out = np.zeros(3, "f4")
    future = runtime.submit(np.ones(3, "f4"), out=out)
    assert entered.wait(60)
    threading.Timer(0.05, released.set).start()
    is_cancelled = future.cancel()
    assert released.is_set()
    assert is_cancelled == future.cancelled()
    assert is_cancelled or future.result()[0].tolist() == [2, 2, 2]


def test_cancel_from_a_done_callback_does_not_deadlock():
    future = create_counter(loop_timeout=None).submit(ENDLESS_TRIP_COUNT, out=np.zeros((), "f4"))
    future.add_done_callback(lambda done: done.cancel())
    assert future.cancel()


def build_seeded_onnx(body="y = RandomUniformLike<seed = 1.0>(x)"):
    text = f'<ir_version: 10, opset_import: ["": 21, "test": 1]> main (float[65536] x) => (float[65536] y) {{ {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.mark.parametrize("case", ["onnx", "cached", "tflite", "traced"])
def test_concurrent_calls_draw_the_sequence_of_a_seeded_operator(case, tmp_path):
    source, inputs = build_seeded_onnx(), [np.zeros(65536, "f4")]
    if case == "tflite":
        source, inputs = (
            write_model(Graph([apply_operator("RANDOM_UNIFORM", [65536], out=Tensor(), seed=1, seed2=2)])),
            [],
        )
    if case == "traced":  # Two models, so that one of the equally named variables is renamed.
        first, second = nnrt.load(source), nnrt.load(source)
        source = nnrt.trace(lambda x: first(x)[0] + second(x)[0], *inputs)
    sequential, shared = (nnrt.Runtime(source, cache_dir=tmp_path if case == "cached" else None) for _ in range(2))
    expected = [sequential.execute(inputs)[0][0] for _ in range(40)]
    futures = [shared.submit(inputs) for _ in expected]
    assert sorted(future.result()[0][0] for future in futures) == sorted(expected)


def test_timeout_holds_while_waiting_for_a_random_generator(blocking_extension):
    _, entered, released = blocking_extension
    runtime = nnrt.Runtime(build_seeded_onnx("r = RandomUniformLike<seed = 1.0>(x) y = test.Block(r)"))
    future = runtime.submit(np.zeros(65536, "f4"))
    assert entered.wait(60)
    with pytest.raises(nnrt.DeadlineError):
        runtime.execute(np.zeros(65536, "f4"), timeout=0.01)
    released.set()
    future.result()
    assert list(runtime.variables.values()) == [1]


def test_submit_delivers_results_and_errors_through_future():
    runtime = create_counter()

    async def await_submission():
        return await asyncio.wrap_future(runtime.submit(7))

    assert asyncio.run(await_submission())[0] == 7
    assert isinstance(runtime.submit(1.5).exception(), nnrt.InputError)
    assert isinstance(runtime.submit(1, timeout="soon").exception(), nnrt.InputError)
    assert isinstance(runtime.submit(ENDLESS_TRIP_COUNT, timeout=0.01).exception(), nnrt.DeadlineError)


def test_cancel_stops_running_call():
    endless = create_counter(loop_timeout=None).submit(ENDLESS_TRIP_COUNT)
    time.sleep(0.05)
    assert endless.cancel()
    assert not concurrent.futures.wait([endless], timeout=30).not_done
