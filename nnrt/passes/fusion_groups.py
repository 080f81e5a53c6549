"""Greedy operator fusion: grows each group backwards from its root, through the producers of its members' inputs.

The root is the group's last operation, and the fused operation takes its index. No operation joins two groups. The
caller decides which candidates are legal and profitable, and builds the fused operation.
"""

from collections.abc import Callable, Container, Iterable, Sequence

from nnrt.graph import Operand, Operation
from nnrt.passes.use_def import UseDefMap, User


class FusionGroup:
    """A group under construction. Candidates are offered in reverse program order, each at most once."""

    def __init__(self, root: Operation, candidates: Container[Operation], uses: UseDefMap) -> None:
        self.root = root
        self.uses = uses
        self.members: list[Operation] = []
        """In program order, ending with `root`. The caller may delete a prefix once growth has ended."""
        self.frontier: set[Operation] = set()
        """The candidates that produce a member's input and have not been offered yet."""
        self._candidates = candidates
        self.add_member(root)

    def pop_candidate(self) -> Operation:
        """Remove and return the latest operation of `frontier`, so that all of its users have been decided."""
        candidate = max(self.frontier, key=self.uses.get_index)
        self.frontier.remove(candidate)
        return candidate

    def add_member(self, operation: Operation) -> None:
        """Add `operation`, which precedes every member, and extend `frontier` with its producers."""
        self.members.insert(0, operation)
        self.frontier.update(x.producer for x in operation.inputs if x.producer and x.producer in self._candidates)

    def find_external_users(self, operand: Operand) -> list[User]:
        """Return the users of `operand` that are not members."""
        return [user for user in self.uses.get_users(operand) if user not in self.members]

    def is_used_before_root(self, operand: Operand) -> bool:
        """Whether a non-member reads `operand` before the fused operation would produce it."""
        root_index = self.uses.get_index(self.root)
        return any(self.uses.get_index(user) < root_index for user in self.find_external_users(operand))


def fuse_groups(
    operations: Sequence[Operation],
    outputs: Sequence[Operand],
    candidates: Iterable[Operation],
    fuse_group: Callable[[FusionGroup], Operation | None],
) -> list[Operation]:
    """Return `operations` with each group of `candidates` replaced by its fused operation.

    Each candidate that is not yet in a group becomes a root, latest first. `fuse_group` grows the group, and returns
    the operation that replaces its members, or None to leave them unfused.
    """
    uses = UseDefMap(operations, outputs)
    available = set(candidates)
    replacements: dict[Operation, Operation | None] = {}
    for root in reversed(operations):
        if root not in available:
            continue
        group = FusionGroup(root, available, uses)
        if fused := fuse_group(group):
            available.difference_update(group.members)
            uses.merge_users(group.members, fused)
            replacements |= dict.fromkeys(group.members) | {root: fused}
    return [result for operation in operations if (result := replacements.get(operation, operation))]
