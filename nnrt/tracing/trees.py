"""Flattens and unflattens nested tuples, lists and dicts, like JAX's pytrees. None is a tree with no leaves."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nnrt.errors import ModelError

type Tree = Any
type Path = tuple[Any, ...]


def _get_children(tree: Tree) -> dict[Any, Tree] | None:
    if isinstance(tree, Mapping):
        return dict(tree)
    return dict(enumerate(tree or ())) if tree is None or isinstance(tree, tuple | list) else None


def walk_leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield (path, leaf) for each leaf, where the path is the tuple of keys from the root."""
    if (children := _get_children(tree)) is None:
        yield path, tree
        return
    for key, child in children.items():
        yield from walk_leaves(child, (*path, key))


def flatten_tree(tree: Tree) -> list[Any]:
    """Return the leaves of `tree` in depth-first order."""
    return [leaf for _, leaf in walk_leaves(tree)]


def flatten_like(template: Tree, tree: Tree, description: str) -> list[Any]:
    """Return the leaves of `tree` in the order of those of `template`, which must have the same structure."""
    expected, actual = dict(walk_leaves(template)), dict(walk_leaves(tree))
    if expected.keys() != actual.keys():
        structures = f"{_format_structure(template)} and {_format_structure(tree)}"
        raise ModelError(f"{description} must have the same structure, got {structures}")
    return [actual[path] for path in expected]


def unflatten_tree(template: Tree, values: Iterable[Any]) -> Tree:
    """Return a tree with the structure of `template` and with `values` as its leaves."""
    remaining = iter(values)

    def rebuild_subtree(tree: Tree) -> Tree:
        if isinstance(tree, Mapping):
            return {key: rebuild_subtree(child) for key, child in tree.items()}
        if isinstance(tree, tuple | list):
            return getattr(tree, "_make", type(tree))([rebuild_subtree(child) for child in tree])
        return None if tree is None else next(remaining)

    return rebuild_subtree(template)


def _format_structure(tree: Tree) -> str:
    return repr(unflatten_tree(tree, [...] * len(flatten_tree(tree)))).replace("Ellipsis", "tensor")
