"""Asynchronous execution: a queue of submitted calls, with timeouts and cancellation.

The workers are daemon threads, and exit cancels every submission, so neither exit nor Ctrl-C waits for a model.
"""

import atexit
import contextvars
import heapq
import itertools
import os
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any

from nnrt.errors import DeadlineError, ExecutionError, InputError
from nnrt.execution.session import Session
from nnrt.execution.thread_count import resolve_thread_count
from nnrt.executor.session import convert_to_nanoseconds
from nnrt.outputs import Outputs

_EXTRA_WORKER_COUNT = 4
# At exit, cancelled calls get this long to leave native code before its libraries are unloaded.
_EXIT_GRACE_SECONDS = 0.25
_sequence_numbers = itertools.count()


class _Submission(Future[Outputs]):
    """It stays pending while the call runs, so that `cancel` works then too."""

    def __init__(self, session: Session, inputs: Any, out: Any, cancel_flag: bytearray) -> None:
        super().__init__()
        self.sequence_number, self.cancel_flag = next(_sequence_numbers), cancel_flag
        self.deadline: float | None = None
        self._call: Any = session, inputs, out
        self._has_side_effects = out is not None or bool(session._state.values)
        self._is_cancel_requested = False
        self._worker_id: int | None = None
        self._stopped = threading.Event()

    def cancel(self) -> bool:
        """A call that writes `out` or variables stops before this returns. If it succeeded first, return False."""
        if _scheduler.remove(self):
            self._is_cancel_requested = True
            self.complete(None, None)
        elif not self._stopped.is_set():
            self._is_cancel_requested, self.cancel_flag[0] = True, 1
            if self._has_side_effects and self._worker_id != threading.get_ident():
                self._stopped.wait()
        return super().cancel()

    def run(self) -> None:
        self._worker_id = threading.get_ident()
        session, inputs, out = self._call
        outputs = error = None
        try:
            timeout = None if self.deadline is None else self.deadline - time.monotonic()
            if timeout is not None and timeout < 0:
                raise _make_timeout_error()
            if self.cancel_flag[0]:
                raise ExecutionError("the execution was cancelled")
            outputs = session._execute(inputs, out, timeout, self.cancel_flag)
        except BaseException as raised:  # An extension may raise SystemExit, which must not end the worker.
            error = raised
        self.complete(outputs, error)

    def complete(self, outputs: Outputs | None, error: BaseException | None) -> None:
        """Called once, by whoever removed the submission from the queue."""
        self._call = None
        if outputs is None:
            self._stopped.set()  # Before any callback runs, since one may wait for a thread that is in `cancel`.
            if self._is_cancel_requested:
                super().cancel()
        is_active = self.set_running_or_notify_cancel()
        self._stopped.set()
        if is_active and outputs is not None:
            self.set_result(outputs)
        elif is_active:
            self.set_exception(error)


def _make_timeout_error() -> DeadlineError:
    return DeadlineError("execution exceeded its timeout while waiting for a worker")


class _Scheduler:
    """A FIFO queue, workers that start on demand, and one thread that fails queued submissions at their deadlines."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._work_added, self._deadline_added, self._work_finished = (
            threading.Condition(self._lock) for _ in range(3)
        )
        self._queue: OrderedDict[int, _Submission] = OrderedDict()
        self._running: set[_Submission] = set()
        self._deadlines: list[tuple[float, int]] = []
        """A heap of deadlines and sequence numbers. Entries of submissions that have left the queue are skipped."""
        self._worker_count = self._max_worker_count = 0
        self._has_monitor = False

    def add(self, submission: _Submission) -> None:
        with self._lock:
            self._max_worker_count = self._max_worker_count or resolve_thread_count(None) + _EXTRA_WORKER_COUNT
            required_count = len(self._queue) + len(self._running) + 1
            if self._worker_count < min(required_count, self._max_worker_count):
                # A worker outlives this call, so it must not copy its context, as free-threaded Python would.
                name, context = f"nnrt_{self._worker_count}", contextvars.Context()
                threading.Thread(target=self._run_worker, name=name, daemon=True, context=context).start()
                self._worker_count += 1
            if submission.deadline is not None and required_count > self._worker_count:
                if not self._has_monitor:
                    threading.Thread(target=self._monitor_deadlines, name="nnrt_deadlines", daemon=True).start()
                    self._has_monitor = True
                heapq.heappush(self._deadlines, (submission.deadline, submission.sequence_number))
                self._deadline_added.notify()
            self._queue[submission.sequence_number] = submission
            self._work_added.notify()

    def remove(self, submission: _Submission) -> bool:
        """Return whether `submission` was still queued."""
        with self._lock:
            return self._queue.pop(submission.sequence_number, None) is not None

    def cancel_all(self) -> None:
        with self._lock:
            self._queue.clear()
            for submission in self._running:
                submission.cancel_flag[0] = 1
            self._work_finished.wait_for(lambda: not self._running, _EXIT_GRACE_SECONDS)

    def _run_worker(self) -> None:
        while True:
            self._run_next()

    def _run_next(self) -> None:
        with self._lock:
            self._work_added.wait_for(lambda: self._queue)
            _, submission = self._queue.popitem(last=False)
            self._running.add(submission)
            if not self._queue:
                self._deadlines.clear()
        try:
            submission.run()
        finally:
            with self._lock:
                self._running.remove(submission)
                self._work_finished.notify_all()

    def _monitor_deadlines(self) -> None:
        while True:
            self._wait_for_expired().complete(None, _make_timeout_error())

    def _wait_for_expired(self) -> _Submission:
        with self._lock:
            while True:
                timeout = self._deadlines[0][0] - time.monotonic() if self._deadlines else None
                if timeout is None or timeout > 0:
                    self._deadline_added.wait(timeout)
                elif submission := self._queue.pop(heapq.heappop(self._deadlines)[1], None):
                    return submission


_scheduler = _Scheduler()
os.register_at_fork(after_in_child=_scheduler.reset)
atexit.register(_scheduler.cancel_all)


def submit(
    session: Session, inputs: Any, out: Any, timeout: float | None, cancel_flag: bytearray | None = None
) -> Future[Outputs]:
    """Queue a call. Setting `cancel_flag[0]` makes it fail with ExecutionError."""
    submission = _Submission(session, inputs, out, cancel_flag or bytearray(1))
    try:
        if timeout is not None:
            submission.deadline = time.monotonic() + convert_to_nanoseconds(timeout) / 1e9
    except InputError as error:
        submission.complete(None, error)
    else:
        _scheduler.add(submission)
    return submission
