"""Threads and forked processes that share a runtime."""

import concurrent.futures
import contextlib
import sysconfig
import threading

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, ops
from tests.differential.control_flow_programs import RandomProgram
from tests.support import assert_outputs_close, generate_normal, run_python


def test_threads_share_a_runtime():
    program = RandomProgram(1003)
    runtime = nnrt.Runtime(program.build_model(symbolic=True), threads=2)

    def run_calls(seed):
        for call in range(20):
            inputs = program.generate_inputs((seed + call) % 4, 2 + (seed * 37 + call * 11) % 90)
            assert_outputs_close(runtime.execute(inputs), program.compute_expected(inputs), 1e-3)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(run_calls, range(6)))


def test_results_do_not_depend_on_the_thread_count():
    weights, x = generate_normal(300, 301), generate_normal(257, 300)
    model = nnrt.trace(lambda x: ops.softmax(ops.tanh(x @ weights)).sum(0), TensorSpec(shape=x.shape))
    runtimes = [nnrt.Runtime(model, threads=threads) for threads in (1, 2, 3, 7)]
    # Over this many calls, a frame tries each level of the parallel threshold.
    results = {runtime.execute(x)[0].tobytes() for runtime in runtimes for _ in range(40)}
    assert len(results) == 1


def test_child_forked_during_execution_can_execute():
    code = """
        import os, threading, warnings
        import numpy as np, nnrt
        warnings.simplefilter("ignore")
        x = np.ones(1 << 18, "f4")
        runtime = nnrt.Runtime(nnrt.trace(lambda x: nnrt.ops.exp(x) + 1, nnrt.TensorSpec(shape=("n",))), threads=2)
        stream, expected = runtime.stream(), runtime.submit(x).result()[0]
        def execute_forever():
            while True:
                stream.execute(x)
        threading.Thread(target=execute_forever, daemon=True).start()
        statuses = set()
        for _ in range(10):
            if not (child := os.fork()):
                results = stream.execute(x), runtime.submit(x).result(), runtime.execute(x[:9])
                os._exit(int(not all((result == expected[: len(result)]).all() for (result,) in results)))
            statuses.add(os.waitpid(child, 0)[1])
        print(statuses, flush=True)
        os._exit(0)
    """
    assert run_python(code) == "{0}"


def test_idle_workers_sleep():
    code = """
        import glob, os, time
        import numpy as np, nnrt
        from tests.support import allow_oversubscription
        with allow_oversubscription():
            runtime = nnrt.Runtime(nnrt.trace(nnrt.ops.exp, nnrt.TensorSpec(shape=(1 << 20,))), threads=3)
        before = set(os.listdir("/proc/self/task"))
        runtime.execute(np.ones(1 << 20, "f4"))
        workers = set(os.listdir("/proc/self/task")) - before
        def read_states():
            return [open(f"/proc/self/task/{worker}/stat").read().rsplit(")")[-1].split()[0] for worker in workers]
        while "R" in read_states():
            time.sleep(0.01)
        print(read_states())
    """
    assert run_python(code) == "['S', 'S']"


def test_overlapping_calls_on_one_state_are_rejected():
    entered, released = threading.Event(), threading.Event()

    class BlockingDevice(nnrt.Device):
        name = "waiting"

        def cost(self, operation, preference):
            return 0.1

        def prepare(self, model):
            return lambda arrays: (entered.set(), released.wait(), nnrt.Runtime(model).execute(arrays))[-1]

    model = nnrt.trace(lambda x, total: {"sum": x + total}, TensorSpec(shape=()), TensorSpec(shape=()))
    stream = nnrt.Runtime(model, devices=[BlockingDevice()]).stream({"sum": "total"})
    thread = threading.Thread(target=stream.execute, args=(1.0,))
    thread.start()
    entered.wait()
    with pytest.raises(nnrt.ExecutionError, match="stream"):
        stream.execute(1.0)
    released.set()
    thread.join()
    assert stream.state == {"total": 1}


def test_short_calls_race_with_trimming_and_new_plans():
    runtime = nnrt.Runtime(nnrt.trace(lambda x: ops.tanh(x).sum(0), TensorSpec(shape=("n", 2))), threads=1)

    def execute_repeatedly(row_count):
        x = generate_normal(row_count, 2)
        outputs = []
        for index in range(2000):
            outputs.append(runtime.execute(x)[0])
            if index % 200 == 0:
                runtime.trim()
        np.testing.assert_allclose(outputs, np.tile(np.tanh(x).sum(0), (2000, 1)), atol=1e-5)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(execute_repeatedly, (1, 2, 3, 3)))


def test_racing_calls_on_one_state_lose_no_update():
    model = nnrt.trace(lambda count: {"next": count + 1}, TensorSpec(dtype="int64", shape=()))
    stream = nnrt.Runtime(model, release_gil=False).stream({"next": "count"})

    def count_successes(_):
        success_count = 0
        for _ in range(5000):
            with contextlib.suppress(nnrt.ExecutionError):
                stream.execute({})
                success_count += 1
        return success_count

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        success_count = sum(pool.map(count_successes, range(4)))
    assert stream.state["count"] == success_count


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="it needs free-threaded Python")
def test_extension_modules_leave_the_gil_disabled():
    code = """
        import importlib, pathlib, sys
        import nnrt

        root = pathlib.Path(nnrt.__file__).parent
        for path in root.rglob("*.so"):
            parts = (*path.relative_to(root).parent.parts, path.name.partition(".")[0])
            if parts[:2] != ("kernels", "builds"):
                importlib.import_module(".".join(("nnrt", *parts)))
            elif parts[2] in nnrt.kernels.BUILDS:
                importlib.import_module(".".join(("nnrt.kernels", *parts[3:])))
        print(sys._is_gil_enabled())
    """
    assert run_python(code) == "False"
