"""The executor: a bytecode interpreter that runs a Program without the GIL.

A frame is a copy of a Program's bytecode with its relocations applied. Registers and instructions share one int64
array, and an operand is a register's index in it. A kernel's packed arguments follow its CALL, so integer instructions
can write directly into them.
"""

import numpy as np

from nnrt import kernels
from nnrt.errors import DeadlineError, ExecutionError
from nnrt.executor.memory import allocate_long_lived
from nnrt.limits import limits
from nnrt.target.thresholds import executor_overrides

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint8_t

from nnrt.executor.callbacks cimport collect_results, invoke_callback
from nnrt.executor.dynamic_buffers cimport grow_buffer, release_buffer, retain_block
from nnrt.executor.float_mode cimport (
    CALLER_MODE, FLUSHING, PRESERVING, SPECULATING, FloatState, check_speculation, switch_float_mode,
)
from nnrt.executor.interrupts cimport (
    CANCELLED, CHECK_FAILED, LOOP_TIMED_OUT, MEMORY_LIMIT_EXCEEDED, OUT_OF_MEMORY, PYTHON_ERROR, TIMED_OUT, TOO_LARGE,
    WORK_LIMIT_EXCEEDED, must_stop, poll_interrupts, raise_stored_error, store_error,
)
from nnrt.executor.load_balancing cimport run_balanced_ranges
from nnrt.executor.parallel_threshold cimport get_threshold, record_execution
from nnrt.executor.step_runner cimport StepRunner
from nnrt.executor.thread_pool cimport run_tasks
from nnrt.kernels.abi cimport INDEX_OUT_OF_RANGE, OK, Context, Kernel
from nnrt.target.intrinsics cimport get_float_mode, multiply_overflows, read_clock, set_float_mode

cnp.import_array()


cdef extern from "Python.h":
    PyObject* get_tuple_item "PyTuple_GET_ITEM"(PyObject* items, Py_ssize_t index) nogil
    bint unlikely(bint condition) nogil  # Cython's own macro.


cpdef enum Opcode:
    RETURN
    CALL            # length, debug index, work, kernel, FloatMode, arguments...
    TIMED_CALL
    # target, then the input registers
    MOVE, ADD, MULTIPLY_ADD, FLOOR_DIVIDE, MODULO, MINIMUM, MAXIMUM, LESS, LESS_EQUAL, EQUAL, SELECT, WRAP
    LOAD            # target, address, bytes
    STORE           # value, address, bytes
    JUMP            # destination
    JUMP_UNLESS     # condition, destination
    REPEAT_IF       # condition, destination: a loop's back edge
    START_TIMER     # debug index
    STOP_TIMER
    CHECK           # condition, debug index
    MULTIPLY_SIZE   # target, partial product, size, debug index: multiplies, and fails if the tensor is too large
    RESERVE         # dynamic buffer, bytes, whether to preserve the contents, debug index
    SWAP            # dynamic buffer, dynamic buffer
    CALLBACK        # callback index, debug index: calls Python, or launches a device's native step
    COPY_RESULTS    # callback index, debug index: copies the callback's results to their tensors

# What a CALL requires for subnormals. Each value is the set of the executor's states that do not provide it.
cpdef enum FloatMode:
    ANY = CALLER_MODE
    PRESERVE = CALLER_MODE | FLUSHING
    FLUSH = CALLER_MODE | PRESERVING | SPECULATING
    LAZY_FLUSH = CALLER_MODE | PRESERVING

cdef enum:
    # The clock is read once for this much work: about 20 us of matrix products, or 2 ms of slow elementwise steps.
    WORK_PER_POLL = 1 << 22
    WORK_PER_INSTRUCTION = 256


cdef inline index_t _floor_divide(index_t a, index_t b) noexcept nogil:
    if b == 0 or b == -1:  # Dividing INT64_MIN by -1 would trap.
        return a * b
    return a // b - (a % b != 0 and (a < 0) != (b < 0))


@cython.final
cdef class Frame:
    """The registers, arena and dynamic buffers of a Program. It serves one execution at a time."""

    def __cinit__(self, program, index_t max_events=-1):
        """If `max_events` is not negative, time every call and record up to that many trace events."""
        self.program, self.calls_python = program, bool(program.callbacks)
        self._max_work, self._max_bytes = min(limits.step_work, 1 << 62), min(limits.memory_bytes, 1 << 59)
        self._remaining_bytes = self._max_bytes - program.arena_bytes
        self._parallel_override = executor_overrides.parallel_nanoseconds
        self._arena = allocate_long_lived(program.arena_bytes)
        self._bytecode = bytecode = np.array(program.bytecode, np.int64)
        self.registers = <index_t*>cnp.PyArray_DATA(self._bytecode)
        self._detached_capacities = np.zeros(program.dynamic_buffer_count, np.int64)
        self.entry, self.dynamic_buffer_count = program.entry, program.dynamic_buffer_count
        bytecode[program.arena_relocations] += <index_t>cnp.PyArray_DATA(self._arena)
        bytecode[program.register_relocations] += <index_t>self.registers
        for position, index in program.constant_relocations.tolist():
            self.registers[<index_t>position] += <index_t>cnp.PyArray_DATA(program.constants[index])
        for position, index in program.calls.tolist():
            self.registers[<index_t>position + 4] = kernels.get_kernel_address(program.kernels[index])
        self.step_runners = tuple([x.create_runner and x.create_runner(x.inputs, x.outputs) for x in program.callbacks])
        self._is_timed = max_events >= 0
        if self._is_timed:
            bytecode[program.calls[:, 0]] = TIMED_CALL
            self._totals = np.zeros((len(program.debug_info), 3), np.int64)
            self._events = np.zeros((max_events, 3), np.int64)

    def __dealloc__(self):
        cdef index_t index
        for index in range(self.dynamic_buffer_count):
            release_buffer(<DynamicBuffer*>self.registers + index)

    def take_timings(self):
        """Return and reset the totals, rows of (calls, nanoseconds, work) by debug index, and the events, rows of
        (debug index, start, end)."""
        timings = self._totals.copy(), self._events[: self._event_count].copy()
        self._totals.fill(0)
        self._event_count = 0
        return timings

    cdef int execute(self, ExecutionContext* execution) except -1:
        cdef int status
        cdef bint is_tuning = execution.context.thread_count > 1 and self._tuner.untimed_count == 0
        cdef index_t start = read_clock() if is_tuning else 0, end
        cdef Context* context = &execution.context
        context.run_tasks, context.run_balanced_ranges = run_tasks, run_balanced_ranges
        context.must_stop = must_stop
        context.min_parallel_nanoseconds = self._parallel_override or get_threshold(&self._tuner, context.thread_count)
        execution.loop_start, execution.last_signal_check = -1, 0
        if execution.release_gil:
            with nogil:
                status = self._interpret(execution)
                end = read_clock() if is_tuning else 0  # Before the wait for the GIL.
        else:
            status = self._interpret(execution)
            end = read_clock() if is_tuning else 0
        self.operands = None
        if is_tuning and status == OK:
            record_execution(&self._tuner, end - start, execution.work)
        elif self._tuner.untimed_count:
            self._tuner.untimed_count -= 1
        if status != OK:
            self._callback_results = None
            self._raise_error(execution.context.stop_status or status, execution)
        return 0

    cdef object detach_block(self, DynamicBuffer* buffer):
        """Detach the block of `buffer` and return its new owner. The next block starts with the same capacity."""
        cdef index_t* capacities = <index_t*>cnp.PyArray_DATA(self._detached_capacities)
        capacities[buffer - <DynamicBuffer*>self.registers] = buffer.capacity
        reference = retain_block(buffer)
        self._remaining_bytes += buffer.capacity
        release_buffer(buffer)
        return reference

    cdef int _interpret(self, ExecutionContext* execution) noexcept nogil:
        cdef index_t* registers = self.registers
        cdef index_t* pc = registers + self.entry
        cdef index_t work_until_poll = 0 if execution.deadline else WORK_PER_POLL
        cdef index_t opcode, a, b, work = 0
        cdef int status = OK
        cdef DynamicBuffer buffer
        cdef FloatState float_state = FloatState(CALLER_MODE, SPECULATING, 0)
        execution.caller_float_mode = get_float_mode()
        while True:
            # The instructions of a typical loop body are tested in their usual order. These conditional branches take
            # less time than the indirect one below, even if that is predicted.
            if pc[0] == MULTIPLY_ADD:
                registers[pc[1]] = registers[pc[2]] * registers[pc[3]] + registers[pc[4]]
                pc += 5
            while pc[0] == CALL or pc[0] == TIMED_CALL:
                # An estimate that has overflowed is large as an unsigned number.
                if unlikely(work_until_poll <= 0 or <size_t>pc[3] > <size_t>self._max_work):
                    work_until_poll = WORK_PER_POLL
                    status = poll_interrupts(execution) if 0 <= pc[3] <= self._max_work else WORK_LIMIT_EXCEEDED
                    if status != OK:
                        break
                if unlikely(pc[5] & float_state.current):
                    switch_float_mode(&float_state, pc[5], execution.caller_float_mode)
                if unlikely(pc[0] == TIMED_CALL):
                    status = self._run_timed_call(pc, execution)
                else:
                    status = (<Kernel>pc[4])(pc + 6, &execution.context)
                status |= <int>execution.context.stop_status
                if unlikely(status != OK):
                    break
                work_until_poll -= pc[3] + WORK_PER_INSTRUCTION
                work += pc[3] + WORK_PER_INSTRUCTION
                pc += pc[1]
            if unlikely(status != OK):
                break
            if pc[0] == ADD:
                registers[pc[1]] = registers[pc[2]] + registers[pc[3]]
                pc += 4
            if pc[0] == LESS:
                registers[pc[1]] = registers[pc[2]] < registers[pc[3]]
                pc += 4
            while pc[0] == MOVE:
                registers[pc[1]] = registers[pc[2]]
                pc += 3
            opcode = pc[0]
            if opcode == REPEAT_IF:
                if not registers[pc[1]]:
                    pc += 3
                    continue
                if float_state.current == SPECULATING:
                    check_speculation(&float_state)
                work_until_poll -= WORK_PER_INSTRUCTION
                if unlikely(work_until_poll <= 0):
                    work_until_poll, status = WORK_PER_POLL, poll_interrupts(execution)
                    if status != OK:
                        break
                pc = registers + pc[2]
                continue
            if 1 << opcode & (1 << MULTIPLY_ADD | 1 << CALL | 1 << TIMED_CALL | 1 << ADD | 1 << LESS):
                continue
            if opcode == FLOOR_DIVIDE:
                registers[pc[1]] = _floor_divide(registers[pc[2]], registers[pc[3]])
                pc += 4
            elif opcode == MODULO:
                a, b = registers[pc[2]], registers[pc[3]]
                registers[pc[1]] = a - _floor_divide(a, b) * b if b else 0
                pc += 4
            elif opcode == MINIMUM:
                registers[pc[1]] = min(registers[pc[2]], registers[pc[3]])
                pc += 4
            elif opcode == MAXIMUM:
                registers[pc[1]] = max(registers[pc[2]], registers[pc[3]])
                pc += 4
            elif opcode == LESS_EQUAL:
                registers[pc[1]] = registers[pc[2]] <= registers[pc[3]]
                pc += 4
            elif opcode == EQUAL:
                registers[pc[1]] = registers[pc[2]] == registers[pc[3]]
                pc += 4
            elif opcode == SELECT:
                registers[pc[1]] = registers[pc[3]] if registers[pc[2]] else registers[pc[4]]
                pc += 5
            elif opcode == WRAP:
                registers[pc[1]] = <int32_t>registers[pc[2]] if registers[pc[3]] == 32 else registers[pc[2]]
                pc += 4
            elif opcode == LOAD:
                a = registers[pc[2]]
                registers[pc[1]] = (<index_t*>a)[0] if pc[3] == 8 else (<int32_t*>a)[0] if pc[3] == 4 else (
                    (<uint8_t*>a)[0] != 0
                )
                pc += 4
            elif opcode == STORE:
                a, b = registers[pc[2]], registers[pc[1]]
                if pc[3] == 8:
                    (<index_t*>a)[0] = b
                elif pc[3] == 4:
                    (<int32_t*>a)[0] = <int32_t>b
                else:
                    (<uint8_t*>a)[0] = <uint8_t>b
                pc += 4
            elif opcode == JUMP:
                pc = registers + pc[1]
            elif opcode == JUMP_UNLESS:
                pc = pc + 3 if registers[pc[1]] else registers + pc[2]
            elif opcode == START_TIMER:
                execution.loop_start, execution.loop_debug_index = 0, pc[1]
                pc += 2
            elif opcode == STOP_TIMER:
                execution.loop_start = -1
                pc += 1
            elif opcode == CHECK:
                if not registers[pc[1]]:
                    status = CHECK_FAILED
                    break
                pc += 3
            elif opcode == MULTIPLY_SIZE:
                a = registers[pc[3]]
                if a < 0 or a >> 31 or multiply_overflows(registers[pc[2]], max(a, 1), &b) or b >> 46:
                    status = TOO_LARGE
                    break
                registers[pc[1]] = b
                pc += 5
            elif opcode == RESERVE:
                if <size_t>registers[pc[2]] > <size_t>(<DynamicBuffer*>&registers[pc[1]]).capacity:
                    status = self._reserve_buffer(pc)
                    if status != OK:
                        break
                pc += 5
            elif opcode == SWAP:
                buffer = (<DynamicBuffer*>&registers[pc[1]])[0]
                (<DynamicBuffer*>&registers[pc[1]])[0] = (<DynamicBuffer*>&registers[pc[2]])[0]
                (<DynamicBuffer*>&registers[pc[2]])[0] = buffer
                pc += 3
            elif opcode == CALLBACK or opcode == COPY_RESULTS:
                if opcode == CALLBACK and self._is_timed:
                    status = self._run_timed_call(pc, execution)
                else:
                    status = self._run_step(pc, execution)
                if status != OK:
                    break
                work_until_poll = 0
                pc += 3
            else:
                break
        set_float_mode(execution.caller_float_mode)
        execution.work, execution.last_instruction = work, pc
        return status

    cdef int _run_timed_call(self, index_t* instruction, ExecutionContext* execution) noexcept nogil:
        cdef index_t debug_index = instruction[2], start = read_clock()
        cdef int status
        if instruction[0] == CALLBACK:
            status = self._run_step(instruction, execution)
        else:
            status = (<Kernel>instruction[4])(instruction + 6, &execution.context)
        cdef index_t end = read_clock()
        cdef index_t* row = <index_t*>cnp.PyArray_DATA(self._totals) + 3 * debug_index
        row[0] += 1
        row[1] += end - start
        row[2] += 0 if instruction[0] == CALLBACK else instruction[3]
        if self._event_count < cnp.PyArray_DIM(self._events, 0):
            row = <index_t*>cnp.PyArray_DATA(self._events) + 3 * self._event_count
            row[0], row[1], row[2] = debug_index, start, end
            self._event_count += 1
        return status

    cdef int _reserve_buffer(self, const index_t* instruction) noexcept nogil:
        cdef DynamicBuffer* buffer = <DynamicBuffer*>&self.registers[instruction[1]]
        cdef index_t required_bytes = self.registers[instruction[2]]
        cdef index_t max_bytes = self._remaining_bytes + buffer.capacity
        cdef const index_t* capacities = <index_t*>cnp.PyArray_DATA(self._detached_capacities)
        cdef index_t preferred_bytes = capacities[buffer - <DynamicBuffer*>self.registers]
        if not 0 <= required_bytes <= max_bytes:
            return MEMORY_LIMIT_EXCEEDED
        if not grow_buffer(buffer, required_bytes, preferred_bytes, max_bytes, instruction[3]):
            return OUT_OF_MEMORY
        self._remaining_bytes = max_bytes - buffer.capacity
        return OK

    cdef int _run_step(self, const index_t* instruction, ExecutionContext* execution) noexcept nogil:
        cdef PyObject* runner = get_tuple_item(<PyObject*>self.step_runners, instruction[1])
        if runner == <PyObject*>None:
            return self._run_callback(instruction, execution)
        if instruction[0] == CALLBACK:
            return (<StepRunner>runner).launch(self.registers, execution)
        return (<StepRunner>runner).copy_results(self.registers, execution)

    cdef int _run_callback(self, const index_t* instruction, ExecutionContext* execution) noexcept with gil:
        """Run CALLBACK or COPY_RESULTS."""
        cdef index_t kernel_float_mode = get_float_mode()
        set_float_mode(execution.caller_float_mode)
        try:
            callback = self.program.callbacks[instruction[1]]
            if instruction[0] == CALLBACK:
                owners = self._arena, self.program, self.operands
                self._callback_results = invoke_callback(callback, self.registers, owners)
            else:
                collect_results(callback, self.registers, self._callback_results)
                self._callback_results = None
        except BaseException as error:
            return store_error(execution, error)
        set_float_mode(kernel_float_mode)
        return OK

    cdef int _raise_error(self, int status, ExecutionContext* execution) except -1:
        cdef const index_t* instruction = execution.last_instruction
        debug_info = self.program.debug_info
        if status == PYTHON_ERROR:
            raise_stored_error(execution)
        if status == TIMED_OUT:
            raise DeadlineError(f"execution exceeded timeout={execution.timeout / 1e9:g} s")
        if status == LOOP_TIMED_OUT:
            message = f"the loop exceeded loop_timeout={execution.loop_timeout / 1e9} s"
            raise DeadlineError(debug_info[execution.loop_debug_index].format_error(message))
        if status == CANCELLED:
            raise ExecutionError("the execution was cancelled")
        if status == TOO_LARGE:
            size = self.registers[instruction[3]]
            message = f"a tensor with a size of {size} is too large: see nnrt.limits.memory_bytes"
            raise ExecutionError(debug_info[instruction[4]].format_error(message))
        if status == MEMORY_LIMIT_EXCEEDED:
            size = self.registers[instruction[2]]
            message = f"a tensor of {size} bytes would exceed nnrt.limits.memory_bytes={self._max_bytes}"
            raise ExecutionError(debug_info[instruction[4]].format_error(message))
        if status == OUT_OF_MEMORY:
            message = f"cannot allocate {self.registers[instruction[2]]} bytes"
            raise ExecutionError(debug_info[instruction[4]].format_error(message))
        info = debug_info[instruction[2]]
        if status == WORK_LIMIT_EXCEEDED:
            message = f"the operation count would exceed nnrt.limits.step_work={self._max_work}"
            raise ExecutionError(info.format_error(message))
        if status == CHECK_FAILED:
            values = [self.registers[<index_t>register] for register in info.registers]
            raise ExecutionError(info.format_error(info.text, values))
        if status == INDEX_OUT_OF_RANGE:
            raise ExecutionError(info.format_error("index {} is out of range for size {}", execution.context.fault))
        raise ExecutionError(info.format_error("the kernel failed with status {}", execution.context.fault))
