"""Reduces the number of floating-point mode switches in loops."""

from nnrt._core import FloatMode
from nnrt.backend.actions import Action, Call, Loop, walk_actions
from nnrt.graph import dims

_MAX_LAZY_WORK = 1 << 18  # A few microseconds. Relative to a longer call, a mode switch is negligible.
_ASSUMED_DIM_SIZE = 64


def relax_float_modes(actions: list[Action]) -> None:
    """Flush lazily in each loop of short calls that needs both modes.

    A mode switch clears the flags that a lazy flush depends on, so one strict flush rules out the rest of its loop.
    """
    for loop, _ in walk_actions(actions):
        if not isinstance(loop, Loop):
            continue
        calls = [action for action, _ in walk_actions(loop.body) if isinstance(action, Call)]
        flushing_calls = [call for call in calls if call.float_mode == FloatMode.FLUSH]
        are_short = all(dims.estimate_value(call.work, _ASSUMED_DIM_SIZE) <= _MAX_LAZY_WORK for call in flushing_calls)
        if are_short and any(call.float_mode == FloatMode.PRESERVE for call in calls):
            for call in flushing_calls:
                call.float_mode = FloatMode.LAZY_FLUSH
