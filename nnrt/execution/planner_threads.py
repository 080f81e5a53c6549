"""The locks and threads of the planner, and their behavior at `fork` and at exit.

Each model has its own PlanningLock. `fork` waits until no other thread holds one, so no child inherits a partial
import or plan.
"""

import atexit
import contextlib
import contextvars
import importlib
import os
import threading
import time
from collections.abc import Callable
from types import ModuleType

_EXIT_GRACE_SECONDS = 1.0
_THREAD_NAME = "nnrt_planner"

_condition = threading.Condition()
_owners: dict[PlanningLock, list[int]] = {}
"""For each lock that is held, the identifier of its thread, once for each acquisition."""
_pending_fork_count = 0
_import_lock = threading.RLock()


class PlanningLock:
    """A reentrant lock that `fork` waits for."""

    def __enter__(self) -> None:
        thread_id = threading.get_ident()
        with _condition:
            _condition.wait_for(lambda: self._is_available(thread_id))
            _owners.setdefault(self, []).append(thread_id)

    def __exit__(self, *_: object) -> None:
        with _condition:
            _owners[self].pop()
            if not _owners[self]:
                del _owners[self]
                _condition.notify_all()

    def _is_available(self, thread_id: int) -> bool:
        if self in _owners:
            return _owners[self][0] == thread_id
        # A pending `fork` has priority over new planning, but not over the threads that it waits for.
        return (
            not _pending_fork_count
            or threading.current_thread().name == _THREAD_NAME
            or any(owner[0] == thread_id for owner in _owners.values())
        )


def import_module(name: str) -> ModuleType:
    """Import a part of the planner. The caller holds a PlanningLock.

    Two threads that enter one package through different modules could otherwise each get a partial module.
    """
    with _import_lock:
        return importlib.import_module(name)


def start_planner_thread(function: Callable[[], object]) -> threading.Thread | None:
    """Call `function` on a new thread, which ends before `fork` and at exit. Return None if none can start now."""
    # Free-threaded Python would copy the caller's context, which holds the graph that the caller is tracing.
    thread = threading.Thread(target=function, name=_THREAD_NAME, daemon=True, context=contextvars.Context())
    with _condition:
        if _pending_fork_count:
            return None
        with contextlib.suppress(RuntimeError):  # The process is at its thread limit, or is exiting.
            thread.start()
            return thread
    return None


def _list_planner_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if thread.name == _THREAD_NAME and thread.is_alive() and thread.ident != threading.get_ident()
    ]


def join_planner_threads() -> None:
    """Wait until the plans that other threads are making in the background are finished."""
    for thread in _list_planner_threads():
        thread.join()


def _prepare_fork() -> None:
    global _pending_fork_count
    thread_id = threading.get_ident()
    with _condition:
        _pending_fork_count += 1
        if any(owner[0] == thread_id for owner in _owners.values()):
            return  # A device forks while it is being prepared, and the other threads may be waiting for its lock.
    join_planner_threads()
    with _condition:
        _condition.wait_for(lambda: not _owners)


def _resume_parent() -> None:
    global _pending_fork_count
    with _condition:
        _pending_fork_count -= 1
        _condition.notify_all()


def _reset_child() -> None:
    global _condition, _import_lock, _pending_fork_count
    _condition, _import_lock, _pending_fork_count = threading.Condition(), threading.RLock(), 0
    for lock in [lock for lock, owner in _owners.items() if owner[0] != threading.get_ident()]:
        del _owners[lock]


def _stop_planner_threads() -> None:
    """Raise SystemExit in each planner thread, which unwinds it as Ctrl-C unwinds planning on the main thread."""
    deadline = time.monotonic() + _EXIT_GRACE_SECONDS
    for thread in _list_planner_threads():
        import ctypes

        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        thread.join(max(deadline - time.monotonic(), 0))


os.register_at_fork(before=_prepare_fork, after_in_parent=_resume_parent, after_in_child=_reset_child)
atexit.register(_stop_planner_threads)
