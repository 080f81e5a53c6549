"""The pass manager. A pass modifies a graph in place and leaves it valid. A pipeline leaves no dead operation."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType

from msgspec import Struct

from nnrt.errors import InputError
from nnrt.graph import Subgraph
from nnrt.passes.analyses import GraphAnalyses


class Pass(Struct, frozen=True):
    name: str
    apply: Callable[..., object]
    is_required: bool = False
    """Whether kernel selection depends on it. Skipping any other pass affects speed only."""
    cleanup_passes: tuple[Pass, ...] = ()
    """Passes that run afterwards if `apply` returns True, which means that it changed the graph."""
    rule_descriptions: Mapping[str, str] = MappingProxyType({})
    """The one-line description of each rule that can be skipped individually, by name."""
    description: str = ""
    """One line for the manual. If it is empty, the first line of the docstring of `apply` is used."""
    uses_analyses: bool = False
    """Whether `apply` takes the keyword `analyses` after the graph, and keeps them valid."""


class PassGroup(Struct, frozen=True):
    """Consecutive passes that many graphs do not need, and whose modules are imported only for those that do."""

    applies_to: Callable[[GraphAnalyses], bool]
    """It may return False only if no pass of the group would change the graph. The verifier checks that."""
    load_passes: Callable[[], Sequence[Pass]]


type Pipeline = Sequence[Pass | PassGroup]


def pass_group(applies_to: Callable[[GraphAnalyses], bool]) -> Callable[[Callable[[], Sequence[Pass]]], PassGroup]:
    """Decorate a function, which imports and returns passes, as a PassGroup."""
    return lambda load_passes: PassGroup(applies_to, functools.cache(load_passes))


def make_kind_predicate(*kinds: str) -> Callable[[GraphAnalyses], bool]:
    """Return a function that tests whether a graph or one of its subgraphs has an operation of `kinds`."""
    kind_set = frozenset(kinds)
    return lambda analyses: not kind_set.isdisjoint(analyses.kinds)


def expand_groups(pipeline: Pipeline) -> Iterator[Pass]:
    """Yield every pass of `pipeline`, importing those of its groups."""
    for entry in pipeline:
        yield from entry.load_passes() if isinstance(entry, PassGroup) else [entry]


class DebugSettings(Struct):
    """Settings for tests, and for bisecting a faulty rewrite."""

    verify: bool = bool(os.environ.get("NNRT_VERIFY"))
    """Whether to verify the graph after each pass, and the offsets after memory planning."""
    skipped: frozenset[str] = frozenset(filter(None, os.environ.get("NNRT_SKIP", "").split(",")))
    """The names of the passes and rules to skip. "all" skips every optional pass."""


settings = DebugSettings()


def get_summary_line(function: Callable[..., object]) -> str:
    """Return the first line of the docstring of `function`, or of the function that a `partial` wraps."""
    documented = function.func if isinstance(function, functools.partial) else function
    return (documented.__doc__ or "").partition("\n")[0]


def describe_skippable_names(pipeline: Pipeline) -> dict[str, str]:
    """Return the one-line description of each optional pass and of each of its rules, by name, in pipeline order."""
    descriptions: dict[str, str] = {}
    for graph_pass in expand_groups(pipeline):
        if not graph_pass.is_required:
            descriptions[graph_pass.name] = graph_pass.description or get_summary_line(graph_pass.apply)
            descriptions |= graph_pass.rule_descriptions
    return descriptions


def check_skipped_names(pipeline: Pipeline, algorithm_names: Iterable[str]) -> None:
    """Raise InputError if NNRT_SKIP has a name that no optional pass, rule or algorithm has."""
    if not settings.skipped:
        return
    known_names = ["all", *describe_skippable_names(pipeline), *algorithm_names]
    if unknown_names := sorted(settings.skipped.difference(known_names)):
        raise InputError(f"NNRT_SKIP: unknown names {unknown_names}; expected some of {', '.join(sorted(known_names))}")


def run_passes(graph: Subgraph, pipeline: Pipeline) -> None:
    analyses = GraphAnalyses(graph)
    _run_pipeline(analyses, pipeline)
    analyses.remove_dead_code()


def _run_pipeline(analyses: GraphAnalyses, pipeline: Pipeline) -> None:
    for entry in pipeline:
        if isinstance(entry, PassGroup):
            _run_group(analyses, entry)
        elif entry.is_required or not settings.skipped & {entry.name, "all"}:
            _run_pass(analyses, entry)


def _run_pass(analyses: GraphAnalyses, graph_pass: Pass) -> None:
    graph = analyses.graph
    has_changed = graph_pass.apply(graph, analyses=analyses) if graph_pass.uses_analyses else graph_pass.apply(graph)
    if not graph_pass.uses_analyses:
        analyses.invalidate()
    if settings.verify:
        from nnrt.passes.graph_check import check_graph

        check_graph(graph, f"after {graph_pass.name}")
        assert analyses.is_current(), f"{graph_pass.name} left stale analyses"
    if has_changed:
        _run_pipeline(analyses, graph_pass.cleanup_passes)


def _run_group(analyses: GraphAnalyses, group: PassGroup) -> None:
    graph = analyses.graph
    if group.applies_to(analyses):
        _run_pipeline(analyses, group.load_passes())
    elif settings.verify:
        from nnrt.passes.graph_check import take_snapshot

        before = take_snapshot(graph)
        for graph_pass in group.load_passes():
            graph_pass.apply(graph)
            assert take_snapshot(graph)[0] == before[0], f"{graph_pass.name} changed a graph that its group excludes"
