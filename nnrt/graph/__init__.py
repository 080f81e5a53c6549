"""The graph data structures: models, subgraphs, operations and operands. Independent of file formats and execution."""

from nnrt.graph.dims import Dim, Shape
from nnrt.graph.model_graph import ModelGraph
from nnrt.graph.nodes import CORE, Lifetime, Operand, Operation, RuntimeCheck, Subgraph, Variable
from nnrt.graph.specs import Quantization, TensorSpec

__all__ = [
    "CORE",
    "Dim",
    "Lifetime",
    "ModelGraph",
    "Operand",
    "Operation",
    "Quantization",
    "RuntimeCheck",
    "Shape",
    "Subgraph",
    "TensorSpec",
    "Variable",
]
