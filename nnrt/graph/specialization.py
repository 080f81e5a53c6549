"""The exceptions by which lowering requests a plan that assumes more about the values or sizes of some inputs."""

from nnrt.errors import Error, UnsupportedError
from nnrt.graph.dims import Symbol
from nnrt.graph.nodes import Operand


class SpecializationRequired(UnsupportedError):
    """Lowering needs the values of `inputs` and of the input dimensions `sizes` to be constants."""

    def __init__(self, description: str, inputs: set[Operand], sizes: set[Symbol]) -> None:
        super().__init__(f"{description} must be known before the model runs, but depends on its data")
        self.inputs, self.sizes = inputs, sizes

    def __reduce__(self) -> tuple[type[Error], tuple[str]]:
        return UnsupportedError, (str(self),)


class NonzeroSizesRequired(Exception):
    """The planner retries with `symbols` at least 1. An input in which one is 0 gets a plan of its own.

    If `is_resumable`, they are at least 1 already and every earlier operation is as it would be after a retry. A front
    end may then lower the current node again instead.
    """

    def __init__(self, symbols: set[Symbol], *, is_resumable: bool = False) -> None:
        self.symbols, self.is_resumable = symbols, is_resumable
