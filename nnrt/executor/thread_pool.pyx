"""The process-wide pool of worker threads.

The caller of `run_tasks` runs tasks too, and waits only for tasks that a worker has already claimed, so a worker that
wakes slowly costs nothing. A worker that is preempted during a task does stall the caller, so on an oversubscribed
machine the pool backs off and tasks run serially. While one execution holds the pool, others also run serially.
The caller polls for interrupts between its tasks and while it waits. Every task runs in the caller's floating-point
mode.
"""

from nnrt.target.intrinsics cimport (
    atomic_add, atomic_read, atomic_write, compare_and_swap, get_float_mode, read_clock, set_float_mode, spin_pause,
)


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)
    int pthread_atfork(void*, void*, void (*child)() noexcept nogil)
    int pthread_mutex_init(pthread_mutex_t*, const void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, const void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_broadcast(pthread_cond_t*)

cdef extern from "<sched.h>" nogil:
    ctypedef struct cpu_set_t:
        pass
    int sched_yield()
    int sched_getcpu()
    int sched_getaffinity(int thread, size_t size, cpu_set_t*)
    int sched_setaffinity(int thread, size_t size, const cpu_set_t*)
    void CPU_CLR(int core, cpu_set_t*)

cdef enum:
    # Long enough to span the serial steps between two parallel ones; waking a sleeper takes about 50 us.
    SPIN_NANOSECONDS = 200_000
    # A wait this long, and longer than the caller's own tasks took, means that a worker was preempted.
    STALL_NANOSECONDS = 500_000
    BACKOFF_PER_STALL = 8
    MAX_BACKOFF_NANOSECONDS = 100_000_000
    # `unclaimed` holds the job's thread count, its first unclaimed task and the end of its tasks.
    FIELD_BITS = 24
    FIELD_MASK = (1 << 24) - 1
    MAX_JOB_RECORDS = 1 << 16

cdef struct Pool:
    index_t unclaimed
    Task task
    const void* arguments
    index_t unfinished_count
    index_t caller_core
    index_t caller_float_mode
    index_t padding[8]
    index_t is_acquired
    index_t worker_count
    index_t sleeper_count
    index_t last_stall
    index_t backoff_end
    bint is_recording
    index_t record_count
    pthread_mutex_t mutex
    pthread_cond_t wake

cdef struct JobRecord:
    index_t start
    index_t nanoseconds
    index_t task_count
    index_t max_task_nanoseconds

cdef Pool pool
cdef JobRecord job_records[MAX_JOB_RECORDS]


cdef void _reset_pool() noexcept nogil:
    """A child of `fork` has none of its parent's threads."""
    pool.unclaimed = pool.unfinished_count = pool.is_acquired = 0
    pool.worker_count = pool.sleeper_count = pool.backoff_end = 0
    pthread_mutex_init(&pool.mutex, NULL)
    pthread_cond_init(&pool.wake, NULL)


_reset_pool()
pthread_atfork(NULL, NULL, _reset_pool)


cdef inline bint _has_work(index_t unclaimed, index_t thread) noexcept nogil:
    return thread < unclaimed >> 2 * FIELD_BITS and (unclaimed >> FIELD_BITS) & FIELD_MASK < unclaimed & FIELD_MASK


cdef index_t _claim_task(index_t thread) noexcept nogil:
    """Claim a task and return its index, or -1. The job cannot end or change until that task is counted as finished.

    The caller takes from the front and workers from the back, so that in consecutive kernels each thread tends to
    process the data that is in its own cache.
    """
    cdef index_t unclaimed
    while True:
        unclaimed = atomic_read(&pool.unclaimed)
        if not _has_work(unclaimed, thread):
            return -1
        if compare_and_swap(&pool.unclaimed, unclaimed, unclaimed - 1 if thread else unclaimed + (1 << FIELD_BITS)):
            return (unclaimed & FIELD_MASK) - 1 if thread else (unclaimed >> FIELD_BITS) & FIELD_MASK


cdef bint leave_core(index_t caller_core) noexcept nogil:
    """Linux often wakes a thread on its waker's core, where the two would compete. False if it cannot migrate."""
    cdef cpu_set_t allowed_cores, other_cores
    cdef int core = sched_getcpu()
    if core != caller_core or core < 0:
        return True
    if sched_getaffinity(0, sizeof(allowed_cores), &allowed_cores):
        return True
    other_cores = allowed_cores
    CPU_CLR(core, &other_cores)
    if sched_setaffinity(0, sizeof(other_cores), &other_cores):
        return False
    return sched_setaffinity(0, sizeof(allowed_cores), &allowed_cores) == 0


cdef void* _run_worker(void* argument) noexcept nogil:
    cdef index_t thread = <index_t>argument, worker_float_mode = -1, idle_since, index
    cdef bint has_core
    while True:
        has_core = leave_core(atomic_read(&pool.caller_core))
        index = _claim_task(thread)
        while index >= 0:
            if worker_float_mode != pool.caller_float_mode:
                worker_float_mode = pool.caller_float_mode
                set_float_mode(worker_float_mode)
            pool.task(pool.arguments, index, thread)
            atomic_add(&pool.unfinished_count, -1)
            index = _claim_task(thread)
        idle_since = read_clock()
        while not _has_work(atomic_read(&pool.unclaimed), thread):
            spin_pause()
            if not has_core or read_clock() - idle_since > SPIN_NANOSECONDS:
                pthread_mutex_lock(&pool.mutex)
                atomic_add(&pool.sleeper_count, 1)
                if not _has_work(atomic_read(&pool.unclaimed), thread):
                    pthread_cond_wait(&pool.wake, &pool.mutex)
                atomic_add(&pool.sleeper_count, -1)
                pthread_mutex_unlock(&pool.mutex)
                break


cdef void _wait_for_workers(Context* context, index_t start) noexcept nogil:
    cdef index_t wait_start = read_clock(), wait_time = 0, backoff
    while atomic_read(&pool.unfinished_count) > 0:
        wait_time = read_clock() - wait_start
        if wait_time > SPIN_NANOSECONDS:
            context.must_stop(context, 0)
            sched_yield()  # The worker may have been preempted by this thread.
        else:
            spin_pause()
    if wait_time > max(<index_t>STALL_NANOSECONDS, wait_start - start):
        # One stall may be noise. A second, soon after it or after a backoff, indicates oversubscription.
        if wait_start - max(pool.last_stall, pool.backoff_end) < 4 * wait_time:
            backoff = min(BACKOFF_PER_STALL * wait_time, <index_t>MAX_BACKOFF_NANOSECONDS)
            atomic_write(&pool.backoff_end, wait_start + backoff)
        pool.last_stall = wait_start + wait_time


cdef void _run_caller_tasks(Context* context) noexcept nogil:
    """Once the execution must stop, the remaining tasks are claimed and skipped."""
    cdef index_t index = _claim_task(0)
    while index >= 0:
        if index == 0 or not context.must_stop(context, 0):
            pool.task(pool.arguments, index, 0)
        atomic_add(&pool.unfinished_count, -1)
        index = _claim_task(0)


cdef void _record_job(Context* context, Task task, const void* arguments, index_t task_count) noexcept nogil:
    """Run and time the tasks on the calling thread, so that the times do not depend on the number of cores."""
    cdef JobRecord record = JobRecord(read_clock(), 0, task_count, 0)
    cdef index_t index, task_nanoseconds
    for index in range(task_count):
        if context.must_stop(context, 0):
            break
        task(arguments, index, 0)
        task_nanoseconds = read_clock() - record.start - record.nanoseconds
        record.nanoseconds += task_nanoseconds
        record.max_task_nanoseconds = max(record.max_task_nanoseconds, task_nanoseconds)
    if pool.record_count < MAX_JOB_RECORDS:
        job_records[pool.record_count] = record
    pool.record_count += 1


def start_job_recording():
    """Run every parallel job of the process serially, and time its tasks, until `stop_job_recording`."""
    pool.is_recording, pool.record_count, pool.backoff_end = True, 0, 0


def stop_job_recording():
    """Return a dict of the fields of JobRecord for each job since `start_job_recording`."""
    pool.is_recording = False
    if pool.record_count > MAX_JOB_RECORDS:
        raise OverflowError(f"expected at most {MAX_JOB_RECORDS} parallel jobs, got {pool.record_count}")
    return [job_records[index] for index in range(pool.record_count)]


cdef void run_tasks(Context* context, Task task, const void* arguments, index_t task_count) noexcept nogil:
    cdef index_t index, thread_count = context.thread_count, start = read_clock()
    cdef bint is_serial = thread_count == 1 or context.stop_status or task_count > FIELD_MASK
    cdef pthread_t worker
    if is_serial or start < atomic_read(&pool.backoff_end) or not compare_and_swap(&pool.is_acquired, 0, 1):
        for index in range(task_count):
            if context.must_stop(context, 0):
                break
            task(arguments, index, 0)
        return
    if pool.is_recording:
        _record_job(context, task, arguments, task_count)
        atomic_write(&pool.is_acquired, 0)
        return
    while pool.worker_count < thread_count - 1:
        if pthread_create(&worker, NULL, _run_worker, <void*>(pool.worker_count + 1)):
            break
        pthread_detach(worker)
        pool.worker_count += 1
    pool.task, pool.arguments, pool.unfinished_count = task, arguments, task_count
    pool.caller_core, pool.caller_float_mode = sched_getcpu(), get_float_mode()
    atomic_write(&pool.unclaimed, thread_count << 2 * FIELD_BITS | task_count)
    if atomic_read(&pool.sleeper_count):
        pthread_mutex_lock(&pool.mutex)
        pthread_cond_broadcast(&pool.wake)
        pthread_mutex_unlock(&pool.mutex)
    _run_caller_tasks(context)
    if atomic_read(&pool.unfinished_count):
        _wait_for_workers(context, start)
    atomic_write(&pool.is_acquired, 0)
