"""The graph nodes that every stage uses, from a file's operators to a backend's operations.

Operations reference their operands and subgraphs directly. An operand's index is its position in
`Subgraph.operands`. A subgraph may capture operands of the enclosing subgraphs.
"""

import enum
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from nnrt.graph import dims
from nnrt.graph.dims import Dim, Shape, Symbol

if TYPE_CHECKING:
    from nnrt.graph.pools import MemoryPool
    from nnrt.graph.specs import Quantization

CORE = "core"
_get_subgraphs = operator.attrgetter("subgraphs")


class Lifetime(enum.Enum):
    """The storage class of an operand, as in NNAPI's `OperandLifeTime`."""

    TEMPORARY_VARIABLE = enum.auto()
    SUBGRAPH_INPUT = enum.auto()
    SUBGRAPH_OUTPUT = enum.auto()
    CONSTANT_COPY = enum.auto()
    CONSTANT_REFERENCE = enum.auto()
    VARIABLE = enum.auto()
    NO_VALUE = enum.auto()


@dataclass(eq=False, repr=False, slots=True)
class Operand:
    """A tensor in a graph.

    `dtype` and `shape` are exact after lowering and unused before it. The file's declared type is in `declared`, in a
    representation that the front end chooses.
    """

    name: str = ""
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))
    shape: Shape = ()
    lifetime: Lifetime = Lifetime.TEMPORARY_VARIABLE
    value: np.ndarray | None = None
    """A constant's value, never modified. For a CONSTANT_REFERENCE it is a view of `pool`."""
    producer: Operation | None = None
    pool: MemoryPool | None = None
    quantization: Quantization | None = None
    declared: Any = None
    tracked_values: tuple[Dim, ...] | None = None
    """The values of a small integer or boolean tensor as dimensions, in row-major order, or None if untracked."""

    @property
    def symbolic_value(self) -> np.ndarray | None:
        """The `tracked_values` as an object array of this shape, or None if untracked."""
        values, shape = self.tracked_values, cast("tuple[int, ...]", self.shape)
        return None if values is None else np.array(values, object).reshape(shape)

    @property
    def is_tracked(self) -> bool:
        """Whether it has `tracked_values`."""
        return self.tracked_values is not None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return dims.product((self.dtype.itemsize, *self.shape))

    def get_dims(self) -> tuple[Dim, ...]:
        """Return the shape, followed by the flattened symbolic value if there is one."""
        return self.shape if self.tracked_values is None else (*self.shape, *self.tracked_values)

    def get_dim(self, index: int) -> Dim:
        """Return entry `index` of `get_dims()`. A constant's values count as its symbolic value."""
        if self.value is not None and index >= self.ndim:
            return int(self.value.flat[index - self.ndim])
        return self.get_dims()[index]

    def get_scalar(self) -> Dim:
        """Return the single value of a constant or tracked operand, such as an integer at a subgraph boundary."""
        return self.get_dim(self.ndim)

    @property
    def defines_symbols(self) -> bool:
        """Whether it is the source of a symbol."""
        return bool(self.get_defined_symbols())

    def get_defined_symbols(self) -> dict[Symbol, int]:
        """Return the symbols whose source is this operand, each with its index in `get_dims()`."""
        return dims.find_defined_symbols(self, self.shape if self.tracked_values is None else self.get_dims())

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        # Pickling producers would recurse to the depth of the graph. `Operation.__setstate__` restores them.
        return None, {name: None if name == "producer" else getattr(self, name) for name in Operand.__slots__}

    def __repr__(self) -> str:
        return f"{self.name and self.name + ': '}{self.dtype}[{', '.join(map(str, self.shape))}]"


class RuntimeCheck(NamedTuple):
    """A condition that the program tests at run time. Each `{}` in `message` is replaced by one of `values`."""

    condition: Dim
    message: str
    values: tuple[Dim, ...] = ()


@dataclass(eq=False, repr=False, slots=True)
class Operation:
    """A graph node. `kind` names its operator within `domain`."""

    kind: str
    inputs: list[Operand]
    outputs: list[Operand]
    attributes: dict[str, Any] = field(default_factory=dict)
    subgraphs: Sequence[Subgraph] = ()
    name: str = ""
    """The name of the node in the source model."""
    domain: str = CORE
    """The operator set that defines `kind`: nnrt's core, a source format's, or an extension's."""
    checks: tuple[RuntimeCheck, ...] = ()
    """The run-time preconditions under which this operation accesses its operands within bounds."""

    def get_attributes[Attributes](self, declaration: type[Attributes]) -> Attributes:
        """Return `attributes` itself, statically typed as the TypedDict `declaration` of this kind of operation."""
        return self.attributes  # type: ignore[return-value]

    def get_used_operands(self) -> list[Operand]:
        """Return its inputs and the captures of its subgraphs."""
        if not self.subgraphs:
            return self.inputs.copy()
        return self.inputs + [operand for graph in self.subgraphs for operand in graph.get_captures()]

    def _collect_dims(self) -> object:
        return [x.get_dims() for x in self.inputs + self.outputs], *self.attributes.values(), self.checks

    def get_symbols(self) -> frozenset[Symbol]:
        """Return the symbols in its attributes, checks and operands, excluding those in its subgraphs."""
        return dims.find_symbols(self._collect_dims())

    def get_dependencies(self) -> list[Operand]:
        """Return the operands that must be defined first: those that it reads, and the sources of its symbols."""
        inner_dependencies = (operand for graph in self.subgraphs for operand in graph.get_dependencies())
        dependencies = [*self.inputs, *dims.find_sources(self._collect_dims()), *inner_dependencies]
        outputs = set(self.outputs)
        return [operand for operand in dependencies if operand not in outputs]

    def attach_outputs(self) -> Operation:
        """Set the `producer` of each output to this operation, and return the operation."""
        for output in self.outputs:
            output.producer = self
        return self

    def detach_outputs(self) -> None:
        """Break the reference cycles of a deleted operation, so that it and its constants are freed at once."""
        for output in self.outputs:
            if output.producer is self:
                output.producer = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in state[1].items():
            setattr(self, name, value)
        self.attach_outputs()

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.inputs))}) -> {', '.join(map(repr, self.outputs))}"


@dataclass(eq=False, repr=False, slots=True)
class Subgraph:
    """A list of operations in topological order, with its inputs and outputs."""

    inputs: list[Operand] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    """Every operand that it declares, used or not. It is up to date only in a finished ModelGraph."""
    name: str = ""

    def get_defined_operands(self) -> set[Operand]:
        """Return its inputs and the outputs of its operations."""
        return {*self.inputs, *(output for operation in self.operations for output in operation.outputs)}

    def get_captures(self) -> list[Operand]:
        """Return the operands that it reads but does not define, including constants."""
        return self._filter_captures(
            [operand for operation in self.operations for operand in operation.get_used_operands()] + self.outputs
        )

    def get_dependencies(self) -> list[Operand]:
        """Return its captures, and the sources of the outer symbols that it uses."""
        sources = dims.find_sources([operand.get_dims() for operand in (*self.inputs, *self.outputs)])
        inner_dependencies = [operand for operation in self.operations for operand in operation.get_dependencies()]
        return self._filter_captures(inner_dependencies + self.outputs + sources)

    def _filter_captures(self, operands: list[Operand]) -> list[Operand]:
        defined = self.get_defined_operands()
        return [operand for operand in dict.fromkeys(operands) if operand not in defined]

    def walk_subgraphs(self) -> Iterator[Subgraph]:
        """Yield this subgraph and each nested one once, parents before children."""
        seen, pending = {self}, [self]
        while pending:
            graph = pending.pop()
            yield graph
            for children in filter(None, map(_get_subgraphs, reversed(graph.operations))):
                for child in reversed(children):
                    if child not in seen:
                        seen.add(child)
                        pending.append(child)

    def walk_operations(self) -> Iterator[Operation]:
        """Yield the operations of this subgraph and of all nested ones."""
        return itertools.chain.from_iterable(graph.operations for graph in self.walk_subgraphs())

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        # Pickle operations first, so that each dimension is stored before those that reference it.
        return None, {name: getattr(self, name) for name in ("operations", *Subgraph.__slots__)}


@dataclass(eq=False, frozen=True, slots=True)
class Variable:
    """Model state that persists across calls."""

    name: str
    initial: np.ndarray
    is_random_state: bool = False
    """Whether it is the counter of a seeded random operator, which calls may advance in any order."""
