"""The driver of local pattern rewrites.

A rule matches one operation and the producers of its inputs. It returns a replacement built with `nnrt.ops`, or
None. A replacement is accepted only if its dtypes and shapes equal those of the operation's outputs.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.graph.node_names import fuse_names
from nnrt.ir import builder
from nnrt.ir.registry import DEFINITIONS
from nnrt.passes.analyses import GraphAnalyses
from nnrt.passes.driver import Pass, get_summary_line, settings
from nnrt.passes.use_def import UseCounts, is_replaceable, match_producer

__all__ = [
    "Rule",
    "UseCounts",
    "apply_rules",
    "describe_rules",
    "get_uniform_value",
    "make_rewrite_pass",
    "match_producer",
    "rule",
]

_MAX_SWEEPS = 8


class Rule(Struct, frozen=True):
    name: str
    """The name that NNRT_SKIP accepts."""
    kinds: tuple[str, ...]
    function: Callable[[Operation, UseCounts], Any]
    requires: tuple[str, ...] = ()
    """If not empty, every match includes an operation of one of these kinds, so a graph with none skips the rule."""


def rule(
    name: str, *, kinds: Iterable[str], requires: Iterable[str] = ()
) -> Callable[[Callable[[Operation, UseCounts], Any]], Rule]:
    """Decorate a function as the Rule for operations of `kinds`, where "elementwise" means every elementwise kind.

    The first line of the function's docstring describes the rule in the manual.
    """
    return lambda function: Rule(name, tuple(kinds), function, tuple(requires))


def get_uniform_value(operand: Operand) -> Any:
    """Return the Python scalar that every element of the constant `operand` equals, or None."""
    value = operand.value
    if value is None or not value.size:
        return None
    first = value.item(0)
    return first if value.size == 1 or (first == value.item(-1) and (value == value.flat[0]).all()) else None


def describe_rules(rules: Iterable[Rule]) -> dict[str, str]:
    return {rule.name: get_summary_line(rule.function) for rule in rules}


def make_rewrite_pass(name: str, *rules: Iterable[Rule], is_required: bool = False, once: bool = False) -> Pass:
    """Return a pass that applies `rules` in priority order, to a fixed point or `once` per operation."""
    all_rules = [rule for group in rules for rule in group]
    return Pass(
        name,
        lambda graph, analyses=None: apply_rules(graph, all_rules, 1 if once else _MAX_SWEEPS, analyses),
        is_required,
        rule_descriptions=describe_rules(all_rules),
        description=f"Apply the rule{'s' * (len(all_rules) != 1)} {', '.join(f'`{rule.name}`' for rule in all_rules)}.",
        uses_analyses=True,
    )


def apply_rules(
    graph: Subgraph, rules: Sequence[Rule], sweeps: int = _MAX_SWEEPS, analyses: GraphAnalyses | None = None
) -> None:
    """Apply the `rules` that are not skipped, until none matches or `sweeps` traversals of `graph` have run.

    A caller that passes `analyses` is responsible for removing the remaining dead code.
    """
    own_analyses = analyses or GraphAnalyses(graph)
    _run_sweeps(own_analyses, [rule for rule in rules if rule.name not in settings.skipped], sweeps)
    if analyses is None:
        own_analyses.remove_dead_code()


def _run_sweeps(analyses: GraphAnalyses, rules: Sequence[Rule], sweeps: int) -> None:
    for _ in range(sweeps):
        applicable = [rule for rule in rules if not rule.requires or not analyses.kinds.isdisjoint(rule.requires)]
        if not _run_sweep(analyses, applicable):
            if settings.verify:
                _verify_no_match(analyses, [rule for rule in rules if rule not in applicable])
            return


def _verify_no_match(analyses: GraphAnalyses, excluded_rules: Sequence[Rule]) -> None:
    if _run_sweep(analyses, excluded_rules):
        raise AssertionError(f"one of {[rule.name for rule in excluded_rules]} matched without its required kinds")


def _run_sweep(analyses: GraphAnalyses, rules: Sequence[Rule]) -> bool:
    """Try `rules` on each operation of the graph. Return whether any was replaced."""
    graph, kinds = analyses.graph, analyses.kinds
    elementwise_kinds = [kind for kind in kinds if kind in DEFINITIONS and DEFINITIONS[kind].is_elementwise]
    rules_by_kind = collections.defaultdict(list)
    for rule in rules:
        for kind in {*kinds.intersection(rule.kinds), *elementwise_kinds * ("elementwise" in rule.kinds)}:
            rules_by_kind[kind].append(rule.function)
    if not rules_by_kind:
        return False
    sweep = _Sweep(rules_by_kind, analyses.uses)
    sweep.visit_graph(graph, None)
    if sweep.has_dead_operations or sweep.replaced:
        analyses.delete_unused_operations()
    for operand in sweep.replaced:
        operand.producer = None  # As in `Operation.detach_outputs`.
    return bool(sweep.replaced)


class _Sweep:
    def __init__(self, rules_by_kind: dict[str, list[Callable[[Operation, UseCounts], Any]]], uses: UseCounts) -> None:
        self._rules_by_kind, self._uses = rules_by_kind, uses
        self.replaced: dict[Operand, Operand] = {}
        self.has_dead_operations = False

    def visit_graph(self, graph: Subgraph, parent: builder.Scope | None) -> None:
        operations, graph.operations = graph.operations, []
        replaced, rules_by_kind, append = self.replaced, self._rules_by_kind, graph.operations.append
        is_unchanged = replaced.keys().isdisjoint
        with builder.Scope(parent, graph) as scope:
            unindexed_operations = scope.unindexed_operations
            for operation in operations:
                if has_new_inputs := not is_unchanged(operation.inputs):
                    operation.inputs = [replaced.get(operand, operand) for operand in operation.inputs]
                if operation.subgraphs:
                    for child in operation.subgraphs:
                        self.visit_graph(child, scope)
                elif (has_new_inputs or operation.kind in rules_by_kind) and self._try_rules(
                    operation, scope, has_new_inputs
                ):
                    continue
                else:
                    unindexed_operations[operation.kind].append(operation)
                append(operation)
        graph.outputs = [replaced.get(operand, operand) for operand in graph.outputs]

    def _try_rules(self, operation: Operation, scope: builder.Scope, has_new_inputs: bool) -> bool:
        """Try to replace `operation`, and return whether it was replaced."""
        scope.build.name = operation.name
        if has_new_inputs and operation.kind in DEFINITIONS:
            if not is_replaceable(operation):
                return False
            try:
                results = builder.resimplify_operation(operation)
            except ModelError:
                results = None  # The operation always fails with these constants, but only an execution may report it.
            if results is not None and self._try_replace(operation, results):
                return True
        operations, uses = scope.graph.operations, self._uses
        operation_count = len(operations)
        for function in self._rules_by_kind.get(operation.kind, ()):
            if (results := function(operation, uses)) is not None and self._accept_match(operation, results):
                if scope.build.name != operation.name:  # The rule fused `operation` into another node.
                    for created in operations[operation_count:]:
                        created.name = fuse_names(created.name, (created.name, operation.name))
                return True
        if len(operations) > operation_count:
            self.has_dead_operations = True
        return False

    def _accept_match(self, operation: Operation, results: Any) -> bool:
        """Replace `operation` with the `results` of a rule, if possible."""
        return is_replaceable(operation) and self._try_replace(operation, results)

    def _try_replace(self, operation: Operation, results: Any) -> bool:
        results = results if isinstance(results, (list, tuple)) else [results]
        pairs = list(zip(operation.outputs, results, strict=True))
        for old, new in pairs:
            if old.shape != new.shape or old.dtype != new.dtype or old is new:
                return False
        for check in operation.checks:
            builder.require(check.condition, check.message, *check.values)
        for old, new in pairs:
            self.replaced[old] = new
            builder.set_tensor_name(new, old.name)
            self._uses.replace_uses(old, new)
        self._uses.remove_if_dead(operation)
        return True
