"""Records a session's runs in the format of ONNX Runtime's profiler: a JSON list of Chrome trace events."""

import datetime
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from nnrt._core import Frame
from nnrt.compat.environment import CPU_PROVIDER
from nnrt.execution.profiling import MAX_EVENTS
from nnrt.execution.session import Session
from nnrt.outputs import Outputs

_MAX_FILE_EVENTS = 1_000_000  # ONNX Runtime's limit.


class SessionProfiler:
    """The events since its construction. A "Node" event is one kernel call, which may fuse several nodes."""

    def __init__(self, file_prefix: str) -> None:
        self.start_time_ns, self._origin = time.time_ns(), time.monotonic_ns()
        timestamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")[:-3]
        self._path = f"{file_prefix}_{timestamp}.json"
        self._absolute_path = Path(self._path).absolute()
        self._events: list[dict[str, Any]] = []
        self._last_call = threading.local()

    def record_initialization(self) -> None:
        self._record_event("Session", "session_initialization", self._origin, time.monotonic_ns())

    def execute(self, session: Session, inputs: Any, out: Any, cancel_flag: bytearray | None) -> Outputs:
        """Execute `session` once, on a frame that times each kernel call."""
        start = time.monotonic_ns()
        arrays, last_call = session._gather_inputs(inputs), self._last_call
        # As without profiling, only shapes that repeat or are empty get an exact plan.
        shapes = [array.shape for array in arrays if array is not None]
        is_exact = shapes == getattr(last_call, "shapes", None) or any(0 in shape for shape in shapes)
        program = session._plan_executable(arrays, None, cancel_flag, is_exact=is_exact).program
        frame = vars(last_call).pop("frame", None)  # A frame that fails is not reused.
        if frame is None or frame.program is not program:
            frame = Frame(program, MAX_EVENTS)
        outputs = session._execute(inputs, out, None, cancel_flag, frame)
        end, last_call.frame, last_call.shapes = time.monotonic_ns(), frame, shapes
        for index, call_start, call_end in frame.take_timings()[1].tolist():
            info = program.debug_info[index]
            arguments = {"op_name": info.operator, "provider": CPU_PROVIDER, "kernel": info.text}
            self._record_event("Node", f"{info.name or info.text}_kernel_time", call_start, call_end, **arguments)
        self._record_event("Session", "model_run", start, end)
        return outputs

    def write_file(self) -> str:
        """Write the events, and return the file's path."""
        self._absolute_path.write_text(json.dumps(self._events))
        return self._path

    def _record_event(self, category: str, name: str, start: int, end: int, **arguments: str) -> None:
        """`start` and `end` are monotonic times in nanoseconds."""
        if len(self._events) < _MAX_FILE_EVENTS:
            self._events.append(
                {
                    "cat": category,
                    "pid": os.getpid(),
                    "tid": threading.get_native_id(),
                    "dur": (end - start) / 1000,
                    "ts": (start - self._origin) / 1000,
                    "ph": "X",
                    "name": name,
                    "args": arguments,
                }
            )
