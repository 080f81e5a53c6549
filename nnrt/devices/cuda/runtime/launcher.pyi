from collections.abc import Sequence

from nnrt.executor.program import TensorBinding
from nnrt.executor.step_runner import StepRunner

class Launcher(StepRunner):
    def __init__(
        self,
        inputs: Sequence[TensorBinding],
        outputs: Sequence[TensorBinding],
        size_indexes: Sequence[int],
        modified_inputs: Sequence[int],
        is_graph_sized: bool,
    ) -> None: ...
    def set_residence(self, input_addresses: dict[int, int], retained_outputs: set[int]) -> None: ...
    def _bind(
        self, functions: list[int], context: int, stream: int, graph: int, header: int, staging: list[tuple[int, int]]
    ) -> None: ...
