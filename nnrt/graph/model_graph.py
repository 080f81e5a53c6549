"""ModelGraph: a model's subgraphs, variables, and input and output specifications."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from nnrt.graph.nodes import CORE, Subgraph, Variable
from nnrt.graph.specs import TensorSpec

if TYPE_CHECKING:
    from nnrt.graph.pools import MemoryPool
    from nnrt.io.model_source import ModelSource


@dataclass(eq=False, repr=False)
class ModelGraph[FrontendData = Any]:
    """A validated network, immutable after construction.

    In a model of core operations, `main` takes the values of `variables` after its inputs, and returns
    their new values after its outputs.
    """

    main: Subgraph
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    format: str = CORE
    """The name of the front end that lowers it."""
    referenced: list[Subgraph] = field(default_factory=list)
    pools: list[MemoryPool] = field(default_factory=list)
    extensions: list[str] = field(default_factory=list)
    """The `domain` of each kind of extension operation that it declares."""
    variables: list[Variable] = field(default_factory=list)
    signatures: dict[str, Self] = field(default_factory=dict)
    """Every entry point of the same file. They share constants and variables."""
    frontend_data: FrontendData = field(default=None)  # type: ignore[assignment]
    """Format-specific data that the front end needs for lowering, such as operator set versions."""
    source: ModelSource | None = None
    """The file that it was read from."""
    signature: str | None = None

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name for spec in specs] for specs in (self.inputs, self.outputs))
        return f"<nnrt.Model ({self.format}) {inputs} -> {outputs}>"
