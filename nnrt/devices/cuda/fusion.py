"""Groups operations into kernels.

A group has any number of operations that one thread computes per element, and at most one anchor, which a team of
threads computes. The members that follow the anchor are its epilogue, and those that feed it are its prologue.
"""

from typing import TypedDict

from nnrt.devices.cuda.codegen.elements import ELEMENT_FUNCTIONS
from nnrt.devices.cuda.codegen.reductions import ROW_FUNCTIONS
from nnrt.devices.cuda.codegen.scalar_functions import SCALAR_KINDS
from nnrt.devices.cuda.codegen.winograd import WINOGRAD_FUNCTIONS
from nnrt.devices.cuda.expansions import ATTENTION_KINDS
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.graph.node_names import fuse_names
from nnrt.passes.fusion_groups import FusionGroup, fuse_groups
from nnrt.passes.rewriting import match_producer

_VIEW_KINDS = ("broadcast", "reshape", "slice", "transpose")
_CONV_KINDS = ("conv", "conv_transpose")
_CHEAP_KINDS = frozenset((*SCALAR_KINDS, *_VIEW_KINDS, "iota"))
_MAX_EVALUATIONS = 96  # Of members, per element. It bounds the size of the source.

type AccessPath = tuple[Operation, ...]
"""The members that change the index between the root and an operand. With none, it is read at the root's position."""


class GroupAttributes(TypedDict):
    members: tuple[Operation, ...]


def is_anchor(operation: Operation) -> bool:
    is_ungrouped_conv = operation.kind in _CONV_KINDS and operation.attributes["groups"] == 1
    return is_ungrouped_conv or operation.kind in ("matmul", *ATTENTION_KINDS, *ROW_FUNCTIONS, *WINOGRAD_FUNCTIONS)


def _is_fusible(operation: Operation) -> bool:
    return is_anchor(operation) or operation.kind in ELEMENT_FUNCTIONS


def advance_products(main: Subgraph) -> None:
    """Move each matrix product in a loop to where its inputs are ready, so that independent ones share a barrier."""
    for loop in [operation for operation in main.walk_operations() if operation.kind == "while"]:
        (body,), sort_keys = loop.subgraphs, dict[Operation | None, int]()
        for index, operation in enumerate(body.operations):
            if operation.kind == "matmul" and not operation.checks and not operation.get_symbols():
                index = max(sort_keys.get(x.producer, -1) for x in operation.inputs)
            sort_keys[operation] = index
        body.operations.sort(key=sort_keys.__getitem__)


def fuse_kernels(main: Subgraph, *, skip_grouping: bool = False) -> None:
    """Rewrite groups of operations into `kernel_group` operations. With `skip_grouping`, each has one member."""

    def fuse_group(group: FusionGroup) -> Operation | None:
        if group.root.kind in _VIEW_KINDS:
            return None
        if not skip_grouping:
            _grow_group(group)
        return _create_group_operation(group)

    for graph in main.walk_subgraphs():
        graph.operations = fuse_groups(
            graph.operations, graph.outputs, filter(_is_fusible, graph.operations), fuse_group
        )


def _preserves_position(operation: Operation, x: Operand) -> bool:
    is_mapping = operation.kind in (*SCALAR_KINDS, "broadcast", "positions")
    return operation.kind == "reshape" or (is_mapping and x.size == operation.outputs[0].size)


def _is_row_lookup(x: Operand) -> bool:
    """Whether `x` is a matrix of rows of a constant table, which a product can read where they are."""
    if not (lookup := match_producer(x, "take")):
        return False
    table = lookup.inputs[0].value
    return table is not None and table.size > 0 and (table.ndim, x.ndim, lookup.attributes["axis"]) == (2, 2, 0)


def _accepts_prologue(operation: Operation, x: Operand) -> bool:
    """Whether `operation` reads each element of `x` about once, so that computing it there is not wasteful."""
    if operation.kind in ATTENTION_KINDS:  # Its ranges, sinks and bias.
        return all(x is not vectors for vectors in operation.inputs[:3])
    if operation.kind == "matmul":
        return x is not operation.inputs[1] and operation.inputs[1].ndim == 2 and _is_row_lookup(x)
    if operation.kind == "take":
        return x is not operation.inputs[0]
    return operation.kind in _CHEAP_KINDS or operation.kind in (*ROW_FUNCTIONS, "positions")


def _grow_group(group: FusionGroup) -> None:
    paths: dict[Operand, set[AccessPath]] = {}
    materialized: set[Operand] = set()

    def record_reads(member: Operation, member_paths: set[AccessPath]) -> None:
        for x in member.inputs:
            suffix = () if _preserves_position(member, x) else (member,)
            paths.setdefault(x, set()).update(path + suffix for path in member_paths)
            if not _accepts_prologue(member, x):
                materialized.add(x)

    record_reads(group.root, {()})
    has_anchor, evaluation_count = is_anchor(group.root), 1
    while group.frontier:
        candidate = group.pop_candidate()
        (result,) = candidate.outputs
        is_output = bool(group.find_external_users(result))
        if (
            result in materialized
            or evaluation_count + len(paths[result]) > _MAX_EVALUATIONS
            or (is_output and (candidate.kind in _VIEW_KINDS or () not in paths[result]))
            or group.is_used_before_root(result)
            or (has_anchor and is_anchor(candidate))
            or not (paths[result] == {()} or _can_recompute(candidate, paths[result]))
        ):
            continue
        group.add_member(candidate)
        record_reads(candidate, paths[result])
        has_anchor |= is_anchor(candidate)
        evaluation_count += len(paths[result])


def _can_recompute(operation: Operation, paths: set[AccessPath]) -> bool:
    """Whether `operation` may be evaluated along `paths`. A gather must check every index, so no slice may drop one."""
    is_gather = operation.kind in ("take", "positions")
    return operation.kind in _CHEAP_KINDS or (is_gather and all(x.kind != "slice" for path in paths for x in path))


def _create_group_operation(group: FusionGroup) -> Operation:
    members, results = tuple(group.members), [member.outputs[0] for member in group.members]
    inputs = Subgraph(operations=group.members).get_captures()
    outputs = [result for result in results[::-1] if result is results[-1] or group.find_external_users(result)]
    checks = tuple(check for member in members for check in member.checks)
    # Errors and plans name the node that does the most.
    principal = next((x for x in members if x.kind not in _CHEAP_KINDS), group.root)
    name = fuse_names(principal.name, (member.name for member in members))
    return Operation("kernel_group", inputs, outputs, {"members": members}, name=name, checks=checks).attach_outputs()
