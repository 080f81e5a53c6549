# The calling thread's treatment of subnormals during one execution. Each CALL lists the states in which it cannot run.
#
# Writing the control register takes about 15 ns, which a loop of short calls cannot afford on each iteration. So such
# calls also accept the SPECULATING state, which ends once the processor has flagged a subnormal. Reading the flags is
# slow too, so the interval between reads doubles.

from nnrt.kernels.abi cimport index_t
from nnrt.target.intrinsics cimport SUBNORMAL_FLAGS, derive_kernel_float_mode, get_float_mode, set_float_mode


cdef enum:
    CALLER_MODE = 1
    FLUSHING = 2
    PRESERVING = 4
    SPECULATING = 8  # Preserving, and no subnormal has been flagged.
    MAX_CHECK_INTERVAL = 64

cdef struct FloatState:
    index_t current
    index_t preserving_state  # SPECULATING, until it becomes PRESERVING for the rest of the execution.
    index_t iteration_count


cdef inline void switch_float_mode(FloatState* state, index_t rejected_states, index_t caller_mode) noexcept nogil:
    state.current = state.preserving_state if rejected_states & FLUSHING else FLUSHING
    set_float_mode(derive_kernel_float_mode(caller_mode, state.current == FLUSHING))


cdef inline void check_speculation(FloatState* state) noexcept nogil:
    """Call this on each back edge while `state.current` is SPECULATING."""
    state.iteration_count += 1
    cdef index_t count = state.iteration_count
    if (count & (count - 1) == 0 or count % MAX_CHECK_INTERVAL == 0) and get_float_mode() & SUBNORMAL_FLAGS:
        state.current = state.preserving_state = PRESERVING
