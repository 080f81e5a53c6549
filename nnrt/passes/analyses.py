"""GraphAnalyses: the results that consecutive passes share, until one of them changes the graph."""

import operator

from nnrt.graph import Subgraph
from nnrt.passes.dead_code import remove_dead_code
from nnrt.passes.use_def import UseCounts

_get_kind = operator.attrgetter("kind")


class GraphAnalyses:
    def __init__(self, graph: Subgraph) -> None:
        self.graph = graph
        self._kinds: frozenset[str] | None = None
        self._uses: UseCounts | None = None
        self._may_have_dead_code = False

    def delete_unused_operations(self) -> None:
        """Delete what a rewrite has left unused, according to the `uses` that it has kept up to date."""
        self._kinds, self._may_have_dead_code = None, True
        if not self.uses.delete_unused_operations(self.graph):
            self.remove_dead_code()

    def remove_dead_code(self) -> None:
        """Also delete what use counts cannot find: unused loop carries, branch results and sources of symbols."""
        if self._may_have_dead_code:
            self._may_have_dead_code = False
            self.invalidate()
            remove_dead_code(self.graph)

    def invalidate(self) -> None:
        self._kinds = self._uses = None

    def is_current(self) -> bool:
        """Whether the cached results equal new ones. The verifier checks this after each pass."""
        current = GraphAnalyses(self.graph)
        return (self._kinds is None or self._kinds == current.kinds) and (
            self._uses is None or self._uses == current.uses
        )

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of the operations in the graph and its subgraphs."""
        if self._kinds is None:
            self._kinds = frozenset(map(_get_kind, self.graph.walk_operations()))
        return self._kinds

    @property
    def uses(self) -> UseCounts:
        if self._uses is None:
            self._uses = UseCounts(self.graph)
        return self._uses
