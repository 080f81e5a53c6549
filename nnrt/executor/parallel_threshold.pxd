# Per-frame autotuning of the minimum kernel duration that is parallelized.
#
# The cost of moving data between cores differs severalfold between machines, and on a virtual machine from minute to
# minute, so no fixed threshold fits. Results do not depend on the threshold. A frame therefore times its executions,
# periodically tries another level for a few of them, and selects the faster.

from nnrt.kernels.abi cimport LONG_TASK_NANOSECONDS, MIN_PARALLEL_NANOSECONDS, index_t

cdef enum Level:
    DEFAULT, EAGER, SERIAL

cdef enum:
    TRIAL_CALLS = 4  # The first only warms the caches.
    MIN_INTERVAL = 4
    MAX_INTERVAL = 512
    EAGER_NANOSECONDS = 4000
    # A shorter execution has nothing to parallelize, and does not justify 50 ns for reading the clock.
    MIN_TIMED_NANOSECONDS = 12_000
    # A longer one always gains from threads, and a trial without them would show in its latency.
    MAX_SERIAL_NANOSECONDS = 1_500_000

# Initially all zeros.
cdef struct ThresholdTuner:
    int selected_level
    int current_level
    index_t trial_count
    index_t call_count  # Since the last trial ended.
    index_t interval
    index_t untimed_count  # The number of upcoming executions that are not timed.
    double cost[3]  # Recent nanoseconds per unit of work at each Level, or 0.


cdef inline index_t get_threshold(const ThresholdTuner* tuner, index_t thread_count) noexcept nogil:
    if thread_count == 1 or tuner.current_level == SERIAL:
        return 2 * LONG_TASK_NANOSECONDS
    return EAGER_NANOSECONDS if tuner.current_level == EAGER else MIN_PARALLEL_NANOSECONDS


cdef inline void record_execution(ThresholdTuner* tuner, index_t nanoseconds, index_t work) noexcept nogil:
    cdef double cost = <double>nanoseconds / max(work, 1)
    cdef double* estimate = &tuner.cost[tuner.current_level]
    cdef index_t interval = max(tuner.interval, <index_t>MIN_INTERVAL)
    if nanoseconds < MIN_TIMED_NANOSECONDS:
        tuner.untimed_count, tuner.current_level = MAX_INTERVAL, tuner.selected_level
        return
    tuner.call_count += 1
    if tuner.current_level == tuner.selected_level:
        # # The estimate falls quickly and rises slowly, because most slow executions were preempted.
        if estimate[0] == 0:
            estimate[0] = cost
        else:
            estimate[0] = (estimate[0] + cost) / 2 if cost < estimate[0] else min(cost, 1.05 * estimate[0])
        if tuner.call_count >= interval:
            tuner.call_count, tuner.current_level = 0, _choose_trial_level(tuner, nanoseconds)
        return
    estimate[0] = cost if tuner.call_count <= 2 else (estimate[0] + cost) / 2
    if tuner.call_count >= TRIAL_CALLS:
        if estimate[0] < 0.97 * tuner.cost[tuner.selected_level]:
            tuner.selected_level, tuner.interval = tuner.current_level, 4 * MIN_INTERVAL
        else:
            tuner.interval = min(2 * interval, <index_t>MAX_INTERVAL)
        tuner.call_count, tuner.current_level = 0, tuner.selected_level


cdef inline int _choose_trial_level(ThresholdTuner* tuner, index_t nanoseconds) noexcept nogil:
    tuner.trial_count += 1
    cdef int level = (tuner.selected_level + 2 - tuner.trial_count % 2) % 3
    # Once SERIAL has measured clearly slower it is retried only rarely, in case that measurement was noise.
    cdef bint is_slower = tuner.cost[<int>SERIAL] > 1.1 * tuner.cost[tuner.selected_level]
    if level == SERIAL and ((is_slower and tuner.interval < MAX_INTERVAL) or nanoseconds > MAX_SERIAL_NANOSECONDS):
        return DEFAULT if tuner.selected_level == EAGER else EAGER
    return level
