"""Measures the time of each kernel call, and reports it by call, by operator and as a Chrome trace.

Profiling uses its own frame and its own copy of the state, so it neither slows nor affects other executions.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnrt._core import Frame
from nnrt.execution.session import Session
from nnrt.executor.program import Program
from nnrt.io.text_format import Column, format_count, format_duration, format_table, join_paragraphs, wrap_lines
from nnrt.planner.plan_text import CALL_COLUMNS, NODE_COLUMN, abbreviate_name, format_inline_name

MAX_EVENTS = 200_000
_TIME_COLUMNS = tuple(Column(title, is_numeric=True) for title in ("time", "%", "calls"))
_RATE_COLUMNS = tuple(Column(title, is_numeric=True) for title in ("GFLOP/s", "GB/s"))


class ProfileRow(NamedTuple):
    """One kernel call of the plan, summed over the iterations of its enclosing loops."""

    node: str
    kernel: str
    calls: int
    seconds: float
    gflops: float
    """Operations per nanosecond: multiplies and adds for matrix products, otherwise elements times functions."""
    gigabytes_per_second: float
    """Counts each statically sized operand once per call."""
    operator: str = ""
    """`operator`, `dtype` and `shape` are those of the plan's `KernelCall`."""
    dtype: str = ""
    shape: str = ""


class OperatorTotal(NamedTuple):
    """The sum of the rows that have the same `operator`."""

    operator: str
    calls: int
    seconds: float
    gflops: float
    gigabytes_per_second: float


class TraceEvent(NamedTuple):
    """One execution of a kernel call. `start` is in seconds after the first event."""

    node: str
    kernel: str
    start: float
    seconds: float
    operator: str = ""
    dtype: str = ""
    shape: str = ""


@dataclass
class Profile:
    """The time of each kernel call. `str(profile)` fits the terminal's width."""

    rows: list[ProfileRow]
    """Slowest first. Each time is the minimum over the runs, and includes about 20 ns per call to read the clock."""
    events: list[TraceEvent]
    """The first MAX_EVENTS calls of the last run."""

    @property
    def seconds(self) -> float:
        """The total time of all kernel calls."""
        return sum(row.seconds for row in self.rows)

    @property
    def operators(self) -> list[OperatorTotal]:
        """The totals by operator, slowest first."""
        rows_by_operator: dict[str, list[ProfileRow]] = {}
        for row in self.rows:
            rows_by_operator.setdefault(row.operator, []).append(row)
        return sorted(map(_sum_rows, rows_by_operator.values()), key=lambda total: -total.seconds)

    def __str__(self) -> str:
        seconds, call_count = self.seconds, sum(row.calls for row in self.rows)
        summary = f"profile: {format_duration(seconds)} in {format_count(call_count, 'kernel call')}"
        if not self.rows:
            return summary
        totals = self.operators
        summary += f", {totals[0].seconds / (seconds or 1):.0%} of it in {format_inline_name(totals[0].operator)}"
        total_rows = [(*_format_time(total, seconds), *_format_rates(total), total.operator) for total in totals]
        total_table = format_table((*_TIME_COLUMNS, *_RATE_COLUMNS, CALL_COLUMNS[0]), total_rows)
        return join_paragraphs(wrap_lines(summary), f"by operator\n{total_table}", f"by call\n{self._format_calls()}")

    def _format_calls(self) -> str:
        seconds = self.seconds
        # Without loops, every row has one call, and the width is better spent on names.
        time_columns = _TIME_COLUMNS if any(row.calls > 1 for row in self.rows) else _TIME_COLUMNS[:-1]
        rows = [
            (
                *_format_time(row, seconds)[: len(time_columns)],
                row.operator,
                row.dtype + row.shape,
                row.kernel,
                *_format_rates(row),
                abbreviate_name(row.node, row.operator),
            )
            for row in self.rows
        ]
        columns = (*time_columns, *CALL_COLUMNS, *_RATE_COLUMNS, NODE_COLUMN)
        return format_table(columns, rows, wrap_index=len(time_columns) + len(CALL_COLUMNS))

    def chrome_trace(self) -> dict[str, Any]:
        """Return the events in the Trace Event Format, which chrome://tracing and Perfetto open."""
        return {
            "displayTimeUnit": "ns",
            "traceEvents": [
                {
                    "name": event.node or event.kernel,
                    "cat": event.kernel,
                    "ph": "X",
                    "ts": event.start * 1e6,
                    "dur": event.seconds * 1e6,
                    "pid": 0,
                    "tid": 0,
                    "args": {"operator": event.operator, "output": event.dtype + event.shape},
                }
                for event in self.events
            ],
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events to `path` as JSON, for chrome://tracing or Perfetto."""
        Path(path).write_text(json.dumps(self.chrome_trace()))


def _sum_rows(rows: list[ProfileRow]) -> OperatorTotal:
    seconds = sum(row.seconds for row in rows)
    gflops = sum(row.gflops * row.seconds for row in rows) / (seconds or 1)
    gigabytes_per_second = sum(row.gigabytes_per_second * row.seconds for row in rows) / (seconds or 1)
    return OperatorTotal(rows[0].operator, sum(row.calls for row in rows), seconds, gflops, gigabytes_per_second)


def _format_time(row: ProfileRow | OperatorTotal, total_seconds: float) -> tuple[str, ...]:
    return format_duration(row.seconds), f"{100 * row.seconds / (total_seconds or 1):.1f}", f"{row.calls:,}"


def _format_rates(row: ProfileRow | OperatorTotal) -> tuple[str, str]:
    """A rate of zero means that the work or the traffic is unknown."""
    return (
        f"{row.gflops:.1f}" if row.gflops else "-",
        f"{row.gigabytes_per_second:.1f}" if row.gigabytes_per_second else "-",
    )


def profile_program(session: Session, program: Program, inputs: Any, runs: int) -> Profile:
    """Execute `program` once to warm up, then `runs` times. Each run starts from the initial state of `session`."""
    frame, initial_state, run_totals = Frame(program, MAX_EVENTS), session._state.snapshot(), []
    for _ in range(1 + max(runs, 1)):
        session._state.assign(initial_state)
        session._execute(inputs, frame=frame)
        totals, timestamps = frame.take_timings()
        run_totals.append(totals)

    debug_infos, rows, events = program.debug_info, [], []
    labels = [(info.operator, info.dtype, info.shape) for info in debug_infos]
    for index, (calls, nanoseconds, work) in enumerate(np.min(run_totals[1:], axis=0).tolist()):
        if calls:
            info, divisor = debug_infos[index], max(nanoseconds, 1)
            rates = work / divisor, calls * info.traffic / divisor
            rows.append(ProfileRow(info.name, info.text, calls, nanoseconds / 1e9, *rates, *labels[index]))
    origin = int(timestamps[0, 1]) if len(timestamps) else 0
    for index, start, end in timestamps.tolist():
        info = debug_infos[index]
        events.append(TraceEvent(info.name, info.text, (start - origin) / 1e9, (end - start) / 1e9, *labels[index]))
    return Profile(sorted(rows, key=lambda row: -row.seconds), events)
