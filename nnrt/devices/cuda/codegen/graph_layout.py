"""Divides a schedule into the nodes of a CUDA graph.

Consecutive small actions share a kernel of one block. Control flow without library calls is one persistent kernel, and
any other is a conditional node.
"""

from collections.abc import Sequence
from copy import replace

from nnrt.backend import actions as act
from nnrt.devices.cuda.calls import GeneratedCall, LibraryCall
from nnrt.devices.cuda.codegen.function_writer import write_copy
from nnrt.devices.cuda.codegen.kernel_writer import Assign, KernelWriter, Module, Poll, SetCondition, StartTimer
from nnrt.devices.cuda.codegen.prelude import PRELUDE
from nnrt.devices.cuda.codegen.shared_memory import SharedMemoryPlanner
from nnrt.devices.cuda.program import Conditional, Failure, FailureKind, KernelLaunch, LibraryLaunch, Node
from nnrt.devices.cuda.sizes import TYPICAL_MULTIPROCESSOR_COUNT
from nnrt.graph import Dim, dims

_MAX_KERNEL_BUFFERS = 1500  # Each is up to two 8-byte parameters, and a kernel may have 32 KiB of those.
_MAX_MERGED_ACTIONS = 128
_MAX_TIMEOUT_SECONDS = 1e9
_NO_TIMEOUT = Poll(dims.INT64_MAX, Failure(FailureKind.STOPPED))


def _create_register() -> dims.Symbol:
    return dims.Symbol(low=dims.INT64_MIN, high=dims.INT64_MAX, is_size=False)


def lower_actions(
    actions: Sequence[act.Action], loop_timeout: float | None, poll: Poll = _NO_TIMEOUT
) -> list[act.Action]:
    """Return `actions` with copies as generated calls, and with phis, carried registers and polls as actions."""
    lowered: list[act.Action] = []
    for action in actions:
        if isinstance(action, act.Copy):
            lowered.append(_lower_copy(action))
        elif isinstance(action, act.Branch):
            if_true, if_false = (
                [
                    *lower_actions(block, loop_timeout, poll),
                    Assign({x: values[index] for x, values in action.phis.items()}),
                ]
                for index, block in enumerate(action.get_blocks())
            )
            lowered.append(replace(action, if_true=if_true, if_false=if_false))
        elif isinstance(action, act.Loop):
            lowered += _lower_loop(action, loop_timeout, poll)
        else:
            lowered.append(action)
    return lowered


def _lower_copy(copy: act.Copy) -> act.Action:
    """A swap is a copy too, since the addresses in a graph are fixed."""
    if copy.is_elided or copy.source.size == 0:
        return act.Action(name=copy.name, defines=copy.defines, sizes=copy.sizes)
    fields = {name: getattr(copy, name) for name in act.Action.__struct_fields__}
    function = write_copy(copy.source, copy.target)
    return GeneratedCall("copy", [], copy.source.size, function=function, label=copy.label, **fields)


def _lower_loop(loop: act.Loop, loop_timeout: float | None, poll: Poll) -> list[act.Action]:
    condition, carries = _create_register(), loop.carried_registers
    head: list[act.Action] = [Assign({condition: loop.entry_condition} | {x.body_symbol: x.initial for x in carries})]
    if loop.has_timeout and loop_timeout is not None and poll is _NO_TIMEOUT:  # The outermost has run the longest.
        head.append(StartTimer(deadline := _create_register(), int(min(loop_timeout, _MAX_TIMEOUT_SECONDS) * 1e9)))
        message = f"the loop exceeded loop_timeout={float(loop_timeout)} s"
        poll = Poll(deadline.dim, Failure(FailureKind.LOOP_TIMEOUT, loop.name, message))
    back_edge = Assign({condition: loop.continue_condition} | {x.body_symbol: x.next for x in carries})
    # The loop keeps its identity, by which Liveness knows it.
    loop.body = [*lower_actions(loop.body, loop_timeout, poll), back_edge, replace(poll)]
    loop.entry_condition, loop.continue_condition, loop.carried_registers = condition.dim, condition.dim, []
    results = Assign({x.result_symbol: x.body_symbol.dim for x in carries if x.result_symbol})
    return [*head, loop, results]


def _is_no_op(action: act.Action) -> bool:
    return type(action) is act.Action and dims.is_static([action.sizes.get(x, x.size) for x in action.defines])


def _count_blocks(actions: list[act.Action]) -> int:
    calls = (action for action, _ in act.walk_actions(actions) if isinstance(action, GeneratedCall))
    return max((call.function.block_count for call in calls), default=1)


def _fits_one_kernel(actions: list[act.Action]) -> bool:
    nested = [action for action, _ in act.walk_actions(actions)]
    buffers = {buffer for x in nested for buffer in (*x.reads, *x.defines)}
    return len(buffers) <= _MAX_KERNEL_BUFFERS and not any(isinstance(x, LibraryCall) for x in nested)


class GraphLayout:
    def __init__(
        self, module: Module, host_symbols: frozenset[dims.Symbol], shared_memory: SharedMemoryPlanner
    ) -> None:
        self._module, self._host_symbols, self._shared_memory = module, host_symbols, shared_memory
        self._kernels: dict[tuple[str, str], str] = {}

    def format_source(self) -> str:
        functions = (f"template <bool is_aligned> INLINE void {name}{x}" for x, name in self._module.functions.items())
        kernels = (
            f'extern "C" __global__ void __launch_bounds__({bounds}) {name}{definition}'
            for (bounds, definition), name in self._kernels.items()
        )
        return "\n\n".join([PRELUDE, *functions, *kernels])

    def create_nodes(self, actions: Sequence[act.Action], preconditions: tuple[Dim, ...] = ()) -> list[Node]:
        nodes: list[Node] = []
        pending: list[act.Action] = []

        def flush_pending() -> None:
            if not all(map(_is_no_op, pending)):
                nodes.append(self._create_launch(pending))
            pending.clear()

        for action in actions:
            preconditions += self._list_host_conditions(action)
            if isinstance(action, LibraryCall):
                flush_pending()
                nodes.append(LibraryLaunch(action, preconditions))
            elif isinstance(action, act.Branch | act.Loop) and not _fits_one_kernel([action]):
                node = Conditional(is_loop := isinstance(action, act.Loop))
                condition = action.continue_condition if isinstance(action, act.Loop) else action.condition
                pending.append(SetCondition(node, condition))
                flush_pending()
                nodes.append(node)
                for block in action.get_blocks():
                    node.blocks.append(
                        self.create_nodes(block + [SetCondition(node, condition)] * is_loop, preconditions)
                    )
            elif _count_blocks([action]) > 1:
                # Checks access no memory, so every block can repeat them, which saves a launch.
                if not all(type(x) in (act.Action, act.CheckAction, act.SizeCheckAction) for x in pending):
                    flush_pending()
                pending.append(action)
                flush_pending()
            else:
                if not _fits_one_kernel([*pending, action]) or len(pending) >= _MAX_MERGED_ACTIONS:
                    flush_pending()
                pending.append(action)
        flush_pending()
        return nodes

    def _list_host_conditions(self, action: act.Action) -> tuple[Dim, ...]:
        conditions = [action.check.condition] if isinstance(action, act.CheckAction) else []
        return tuple(x for x in conditions if dims.find_symbols(x) <= self._host_symbols)

    def _create_launch(self, actions: list[act.Action]) -> KernelLaunch:
        block_count = _count_blocks(actions)
        is_cooperative = block_count > 1 and any(action.get_blocks() for action in actions)
        actions = self._shared_memory.relocate_buffers(actions)
        writer = KernelWriter(self._module, is_cooperative)
        # A block that has a multiprocessor to itself may use all of its registers.
        bounds = "THREAD_COUNT, 1" if is_cooperative or block_count <= TYPICAL_MULTIPROCESSOR_COUNT else "THREAD_COUNT"
        name = self._kernels.setdefault((bounds, writer.write_definition(actions)), f"kernel_{len(self._kernels)}")
        return KernelLaunch(name, list(writer.parameters), block_count, is_cooperative)
