"""The helper thread of the planner: it changes no result, and does not outlive the planning."""

import os
import time
import warnings

import numpy as np
import pytest

from nnrt.devices.cpu.matmul.packing import pack_weights
from nnrt.executor.plan_threads import use_plan_threads
from nnrt.kernels import LANES

WEIGHTS = np.random.default_rng(0).standard_normal((701, 40 * LANES), np.float32)
PACKED = WEIGHTS.reshape(len(WEIGHTS), -1, 2 * LANES).transpose(1, 0, 2).ravel()


def list_thread_ids():
    return set(os.listdir("/proc/self/task"))


def wait_for_exit(thread_ids):
    """Return those that remain. Linux lists a thread for a moment after it has been joined."""
    deadline = time.monotonic() + 10
    while thread_ids & list_thread_ids() and time.monotonic() < deadline:
        time.sleep(0.001)
    return thread_ids & list_thread_ids()


@pytest.fixture(autouse=True)
def use_two_cores(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    monkeypatch.setattr("nnrt.target.cgroups.read_cpu_quota", lambda: 2)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("order", ["C", "F"])
def test_repeated_jobs_are_complete(thread_count, order):
    weights = np.asarray(WEIGHTS, order=order)
    with use_plan_threads(thread_count):
        for delay in [0, 0, 0.003] * 10:  # The helper sleeps after 1 ms.
            time.sleep(delay)
            np.testing.assert_array_equal(pack_weights(weights, 2 * LANES), PACKED)


def test_helper_ends_if_planning_fails():
    initial_ids = list_thread_ids()
    with pytest.raises(KeyboardInterrupt), use_plan_threads(1):
        pack_weights(WEIGHTS, 2 * LANES)
        helper_ids = list_thread_ids() - initial_ids
        raise KeyboardInterrupt
    assert len(helper_ids) == 1
    assert not wait_for_exit(helper_ids)


@pytest.mark.parametrize(
    ("core_count", "quota", "row_count"), [(1, 2, len(WEIGHTS)), (2, 1.5, len(WEIGHTS)), (2, 2, 8)]
)
def test_no_helper_starts_on_one_core_or_for_small_weights(monkeypatch, core_count, quota, row_count):
    monkeypatch.setattr("os.process_cpu_count", lambda: core_count)
    monkeypatch.setattr("nnrt.target.cgroups.read_cpu_quota", lambda: quota)
    initial_ids = list_thread_ids()
    with use_plan_threads(1):
        pack_weights(WEIGHTS[:row_count], 2 * LANES)
        assert list_thread_ids() <= initial_ids


def test_forked_child_continues_without_the_helper():
    is_equal = False
    process_id = -1
    try:
        with use_plan_threads(1), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pack_weights(WEIGHTS, 2 * LANES)
            process_id = os.fork()
            is_equal = np.array_equal(pack_weights(WEIGHTS, 2 * LANES), PACKED)
    finally:
        if process_id == 0:
            os._exit(int(not is_equal))
    assert os.waitpid(process_id, 0)[1] == 0
