"""Calls, timeouts, `fork` and exit while another thread plans."""

import contextlib
import threading

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, ops
from nnrt.execution.planner_threads import join_planner_threads
from nnrt.execution.variants import REPEAT_THRESHOLD
from nnrt.planner import pipeline
from tests.support import assert_outputs_close, run_python

X = np.ones(3, "f4")


def create_runtime():
    return nnrt.Runtime(nnrt.trace(ops.negative, TensorSpec(shape=("n",))), threads=1)


@contextlib.contextmanager
def block_next_plan(monkeypatch):
    """Block the next plan until the context exits. Yield an event that is set once that plan has started."""
    has_started, may_finish, plan_program = threading.Event(), threading.Event(), pipeline.plan_program
    wait_results = []

    def wait_and_plan(*arguments):
        if not has_started.is_set():
            has_started.set()
            wait_results.append(may_finish.wait(30))
        return plan_program(*arguments)

    monkeypatch.setattr(pipeline, "plan_program", wait_and_plan)
    try:
        yield has_started
        assert not wait_results, "the body waited for the blocked plan"
    finally:
        may_finish.set()
        join_planner_threads()


def test_planning_does_not_block_other_models(monkeypatch):
    frozen, unplanned, blocked = (create_runtime() for _ in range(3))
    frozen.prepare(freeze=True)
    thread = threading.Thread(target=blocked.prepare)
    with block_next_plan(monkeypatch) as has_started:
        thread.start()
        has_started.wait()
        with pytest.raises(nnrt.InputError, match="shape"):
            frozen.execute(np.zeros((2, 2), "f4"))
        assert_outputs_close(unplanned.execute(X), [-X])
        assert_outputs_close(create_runtime().execute(X), [-X])
    thread.join()


def test_calls_time_out_while_their_plan_continues(monkeypatch):
    runtime = create_runtime()
    with block_next_plan(monkeypatch):
        for _ in range(3):
            with pytest.raises(nnrt.DeadlineError, match="waiting for a plan"):
                runtime.execute(X, timeout=0.01)
        assert [thread.name for thread in threading.enumerate()].count("nnrt_planner") == 1
    assert runtime.plan_count == 1
    assert_outputs_close(runtime.execute(X), [-X])
    assert runtime.plan_count == 1


def test_submission_that_waits_for_a_plan_can_be_cancelled(monkeypatch):
    with block_next_plan(monkeypatch) as has_started:
        future = create_runtime().submit(X, out=np.empty_like(X))
        has_started.wait()
        assert future.cancel()


def test_call_with_timeout_raises_planning_errors():
    model = nnrt.trace(lambda a, b: a + b, TensorSpec(shape=("n",)), TensorSpec(shape=("n",)))
    with pytest.raises(nnrt.InputError, match="cannot run on"):
        nnrt.Runtime(model).execute([X, X[:2]], timeout=30)


def test_calls_do_not_wait_for_an_exact_plan(monkeypatch):
    runtime = create_runtime()
    runtime.prepare()
    with block_next_plan(monkeypatch) as has_started:
        for _ in range(REPEAT_THRESHOLD):
            runtime.execute(X)
        has_started.wait()
        for size in (3, 2, 0, *[3] * 50):
            assert_outputs_close(runtime.execute(X[:size]), [-X[:size]])
    assert runtime.plan_count == 2


START_SLOW_EXACT_PLAN = """
        import atexit, os, threading, time, warnings
        atexit.register(lambda: print(threading.active_count()))
        import numpy as np, nnrt
        from nnrt.planner import pipeline
        runtime = nnrt.Runtime(nnrt.trace(nnrt.ops.negative, nnrt.TensorSpec(shape=("n",))), threads=1)
        runtime.prepare()
        plan_program = pipeline.plan_program
        def plan_slowly(*arguments):
            for _ in range(step_count):
                time.sleep(0.01)
            return plan_program(*arguments)
        pipeline.plan_program = plan_slowly
        for _ in range(3):
            runtime.execute(np.ones(3, "f4"))
"""


def test_exit_stops_a_background_plan():
    assert run_python(f"        step_count = 10**9{START_SLOW_EXACT_PLAN}") == "1"


def test_no_planner_thread_runs_across_fork():
    code = f"""        step_count = 10{START_SLOW_EXACT_PLAN}
        if not (child := os.fork()):
            for _ in range(6):
                (y,) = runtime.execute(np.ones(4, "f4"))
            nnrt.execution.planner_threads.join_planner_threads()
            os._exit(runtime.plan_count if y.tolist() == [-1] * 4 else 0)
        print(threading.active_count(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code).split() == ["1", "3", "1"]
