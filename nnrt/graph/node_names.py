"""Node names that carry the operator types of the source model, for plans and profiles.

Passes copy `Operation.name` to the operations that they create, so the operator types reach the kernel calls with no
further bookkeeping. They never affect planning: a `NodeName` compares and hashes as its text.
"""

from collections.abc import Iterable


class NodeName(str):
    __slots__ = ("operators",)
    operators: tuple[str, ...]
    """The node's operator type, and those of the nodes fused with it, in execution order and without duplicates."""


def get_operators(name: str) -> tuple[str, ...]:
    return name.operators if isinstance(name, NodeName) else ()


def attach_operator(name: str, operator: str) -> str:
    """Return `name` tagged with `operator`, unless it is already tagged."""
    return name if isinstance(name, NodeName) and name.operators else _create_name(name, (operator,))


def fuse_names(name: str, fused_names: Iterable[str]) -> str:
    """Return the text of `name`, tagged with the operator types of all `fused_names`."""
    operators = (operator for fused_name in fused_names for operator in get_operators(fused_name))
    return _create_name(name, tuple(dict.fromkeys(operators)))


def join_names(names: Iterable[str]) -> str:
    """Return the name "a + b" for one operation that computes all of the nodes `names`."""
    names = list(names)
    return fuse_names(" + ".join(dict.fromkeys(filter(None, names))), names)


def _create_name(text: str, operators: tuple[str, ...]) -> NodeName:
    name = NodeName(text)
    name.operators = operators
    return name
