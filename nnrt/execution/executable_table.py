"""ExecutableTable: the executables of one signature, in lookup order, and their eviction."""

from nnrt.execution.input_variants import Arrays, describe_guards
from nnrt.executor.executable import Executable

MAX_VARIANTS = 16
_MAX_EVICTION_RECORDS = 1 << 16


class ExecutableTable:
    """Exact and general executables are evicted separately, least recently used first. Pinned ones are not counted.

    The capacity starts at MAX_VARIANTS, and grows by one whenever an evicted plan has to be made again. So calls that
    cycle through more variants than fit stop planning after two cycles.
    """

    def __init__(self) -> None:
        self.executables: list[Executable] = []
        """Tried in order on each call, exact ones first. Sessions share the list, so it is changed in place."""
        self._capacity = MAX_VARIANTS
        self._evicted_hashes: dict[int, None] = {}

    def find_accepting(self, arrays: Arrays, *, is_general: bool = False) -> Executable | None:
        """Return the first executable that accepts `arrays`. With `is_general`, exact ones are skipped."""
        candidates = (x for x in self.executables.copy() if x.is_general or not is_general)
        return next((executable for executable in candidates if executable.accepts(arrays)), None)

    def add_executable(self, executable: Executable) -> None:
        executable.mark_used()
        if (guards_hash := hash(describe_guards(executable.program))) in self._evicted_hashes:
            del self._evicted_hashes[guards_hash]
            self._capacity += 1
        executables = [*self.executables, executable]
        candidates = [x for x in executables if x.is_general == executable.is_general and not x.is_pinned]
        candidates.sort(key=lambda x: x.last_use)
        for unused in candidates[:-MAX_VARIANTS]:
            unused.free_idle_frames()
        for evicted in candidates[: -self._capacity]:
            executables.remove(evicted)
            self._evicted_hashes[hash(describe_guards(evicted.program))] = None
            if len(self._evicted_hashes) > _MAX_EVICTION_RECORDS:
                del self._evicted_hashes[next(iter(self._evicted_hashes))]
        self.executables[:] = sorted(executables, key=lambda x: (x.is_specializable, x.is_general))
