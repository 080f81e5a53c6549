"""Use-def information: which operations read each operand. `Operand.producer` is the opposite edge.

`UseDefMap` lists the users within one operation list. `UseCounts` covers a whole graph, and only counts, so that
the rewrite driver can update it after every replacement. In both, a graph output is a use.
"""

import collections
import itertools
import operator
from collections.abc import Collection, Sequence

from nnrt.graph import Operand, Operation, Subgraph
from nnrt.passes.dead_code import filter_operations, is_pure

type User = Operation | None
"""An operation that reads an operand, or None for the graph's output list."""
_get_inputs = operator.attrgetter("inputs")


def match_producer(operand: Operand, *kinds: str) -> Operation | None:
    """Return the producer of `operand` if its kind is one of `kinds`, else None."""
    producer = operand.producer
    return producer if producer and producer.kind in kinds else None


def is_replaceable(operation: Operation) -> bool:
    """Whether a rewrite may delete `operation`. One that defines a symbol stays: symbols refer to their source."""
    for output in operation.outputs:
        if output.defines_symbols:
            return False
    return not operation.subgraphs and is_pure(operation)


class UseDefMap:
    """The users of each operand among `operations` and `outputs`. An operation uses what its subgraphs capture."""

    def __init__(self, operations: Sequence[Operation], outputs: Sequence[Operand]) -> None:
        self._indexes: dict[User, int] = {user: index for index, user in enumerate([*operations, None])}
        self._users: dict[Operand, list[User]] = collections.defaultdict(list)
        self._merged_users: dict[User, Operation] = {}
        for operation in operations:
            for operand in operation.get_used_operands() if operation.subgraphs else operation.inputs:
                self._users[operand].append(operation)
        for operand in outputs:
            self._users[operand].append(None)

    def get_users(self, operand: Operand) -> Sequence[User]:
        """Return one entry per use of `operand`."""
        return [self._merged_users.get(user, user) for user in self._users[operand]]

    def get_index(self, user: User) -> int:
        """Return the index of `user` in program order. The output list follows the last operation."""
        return self._indexes[user]

    def merge_users(self, users: Collection[Operation], merged: Operation) -> None:
        """Transfer the uses of `users` to `merged`, which takes the last of their indexes and is not merged again."""
        self._indexes[merged] = max(map(self.get_index, users))
        self._merged_users.update(dict.fromkeys(users, merged))


class UseCounts:
    """The number of uses of each operand in `main` and its subgraphs, updated as rules apply."""

    def __init__(self, main: Subgraph) -> None:
        counts: collections.Counter[Operand] = collections.Counter()
        self._live_operations: set[Operation] = set()
        for graph in main.walk_subgraphs():  # A capture is counted at each use inside the subgraph.
            counts.update(itertools.chain.from_iterable(map(_get_inputs, graph.operations)))
            counts.update(graph.outputs)
            self._live_operations.update(graph.operations)
        self._counts = dict(counts)
        """An unused operand has no entry, which would keep its weights alive."""
        self._has_uncounted_uses = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UseCounts) and vars(self) == vars(other)

    def __getitem__(self, operand: Operand) -> int:
        return self._counts.get(operand, 0)

    def match_sole_producer(self, operand: Operand, *kinds: str) -> Operation | None:
        """Return `match_producer(operand, *kinds)` if `operand` has at most one use, else None."""
        return match_producer(operand, *kinds) if self._counts.get(operand, 0) <= 1 else None

    def replace_uses(self, old: Operand, new: Operand) -> None:
        """Transfer the uses of `old` to `new`, and count the inputs of the new operations that compute `new`."""
        if count := self._counts.pop(old, 0):
            self._counts[new] = self._counts.get(new, 0) + count
        worklist = [new]
        while worklist:
            operation = worklist.pop().producer
            if operation and operation not in self._live_operations:
                self._live_operations.add(operation)
                self._has_uncounted_uses |= bool(operation.subgraphs)
                for operand in operation.inputs:
                    self._counts[operand] = self._counts.get(operand, 0) + 1
                worklist += operation.inputs

    def remove_if_dead(self, operation: Operation) -> None:
        """Uncount the inputs of `operation` if its outputs are unused, and then do the same for their producers."""
        worklist = [operation]
        while worklist:
            operation = worklist.pop()
            if operation in self._live_operations and not any(map(self._counts.get, operation.outputs)):
                self._live_operations.remove(operation)
                for operand in operation.inputs:
                    if (count := self._counts.pop(operand, 0)) > 1:
                        self._counts[operand] = count - 1
                    elif operand.producer and is_replaceable(operand.producer):
                        worklist.append(operand.producer)

    def delete_unused_operations(self, main: Subgraph) -> bool:
        """Delete the operations of `main` that are not counted, and return True.

        Return False with no change if one of them may be needed, by a symbol or by a new subgraph.
        """
        live, graphs = self._live_operations, list(main.walk_subgraphs())
        unused = [
            operation for graph in graphs for operation in itertools.filterfalse(live.__contains__, graph.operations)
        ]
        if self._has_uncounted_uses or not all(
            operation.kind == "check" or is_replaceable(operation) for operation in unused
        ):
            return False
        live.update(operation for operation in unused if operation.kind == "check")
        for graph in graphs:
            filter_operations(graph, live)
        return True
