from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt._core import Frame
from nnrt.executor.executable import Executable
from nnrt.executor.repeat_counter import RepeatCounter
from nnrt.executor.state import State
from nnrt.graph import TensorSpec
from nnrt.outputs import Outputs

def convert_to_nanoseconds(seconds: object) -> int: ...

class Session:
    _max_host_variable_bytes: int
    _residence: Any
    @property
    def _state(self) -> State: ...
    def execute(self, inputs: Any, *, out: Any = None, timeout: float | None = None) -> Outputs: ...
    def _configure(
        self,
        executables: list[Executable],
        repeat_counter: RepeatCounter | None,
        inputs: Sequence[TensorSpec],
        outputs_type: type[Outputs],
        state: State,
        thread_count: int,
        loop_timeout: float | None,
        release_gil: bool,
    ) -> None: ...
    def _set_converters(self, encoders: tuple[Any, ...], decoders: tuple[Any, ...]) -> None: ...
    def _execute(
        self,
        inputs: Any,
        out: Any = None,
        timeout: float | None = None,
        cancelled: bytearray | None = None,
        frame: Frame | None = None,
    ) -> Outputs: ...
    def _gather_inputs(self, inputs: Any) -> tuple[np.ndarray | None, ...]: ...
