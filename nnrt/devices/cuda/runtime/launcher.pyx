"""The fast path of a CUDA step: it stages the inputs, launches the graph and waits for it, without the GIL.

The driver's functions are passed as addresses, so this module builds and imports without CUDA.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcpy
from posix.time cimport nanosleep, timespec

from nnrt.executor.interrupts cimport ExecutionContext, poll_interrupts, store_error
from nnrt.executor.state cimport get_fork_generation
from nnrt.executor.step_runner cimport StepRunner
from nnrt.kernels.abi cimport MAX_RANK, OK, Context, count_tasks, get_task_start, index_t, parallel_for
from nnrt.target.intrinsics cimport atomic_write, get_float_mode, read_clock, set_float_mode

cdef enum:
    CUDA_ERROR_NOT_READY = 600
    STOP_FLAG_INDEX = 0  # In the header.
    ERROR_INDEX = 1
    SPIN_NANOSECONDS = 5_000_000  # After this, a sleep between polls adds at most 2% to the step.
    SLEEP_NANOSECONDS = 20_000
    BYTES_PER_NANOSECOND = 8

cdef enum Method:
    CONFIGURE, RECOVER, RAISE_DRIVER_ERROR

cdef struct Driver:
    int (*push_context)(void* context) noexcept nogil
    int (*pop_context)(void** context) noexcept nogil
    int (*launch_graph)(void* graph, void* stream) noexcept nogil
    int (*query_stream)(void* stream) noexcept nogil
    int (*copy_async)(void* target, const void* source, size_t byte_count, void* stream) noexcept nogil

cdef struct Tensor:
    index_t address_register
    index_t item_bytes
    index_t rank
    index_t size_registers[MAX_RANK]
    bint is_device_sized[MAX_RANK]
    index_t size_index  # In the header.
    char* staging
    index_t capacity
    bint is_resident  # Whether it stays on the GPU, where `staging` then is too.
    char* device_address  # Of a resident input.
    bint is_modified  # Such an input is copied to `staging` on the GPU, and back once the step has succeeded.

cdef struct Copy:
    char* target
    const char* source
    index_t byte_count
    index_t task_count


cdef void _copy_part(const void* arguments, index_t index, index_t thread) noexcept nogil:
    cdef const Copy* copy = <const Copy*>arguments
    cdef index_t start = get_task_start(copy.byte_count, index, copy.task_count)
    cdef index_t stop = get_task_start(copy.byte_count, index + 1, copy.task_count)
    memcpy(copy.target + start, copy.source + start, stop - start)


cdef void _copy_bytes(Context* context, char* target, const char* source, index_t byte_count) noexcept nogil:
    cdef index_t task_count = count_tasks(context, byte_count, byte_count // BYTES_PER_NANOSECOND)
    cdef Copy copy = Copy(target, source, byte_count, task_count)
    if byte_count:
        parallel_for(context, _copy_part, &copy, copy.task_count)


cdef index_t _count_bytes(const Tensor* tensor, const index_t* registers) noexcept nogil:
    cdef index_t byte_count = tensor.item_bytes, axis
    for axis in range(tensor.rank):
        byte_count *= registers[tensor.size_registers[axis]]
    return byte_count


cdef class Launcher(StepRunner):
    """A subclass implements `_configure`, which calls `_bind`, and `_recover` and `_raise_driver_error`."""

    cdef Tensor* _tensors  # The inputs, then the outputs.
    cdef index_t _input_count, _tensor_count
    cdef bint _is_graph_sized, _modifies_inputs
    cdef index_t _bound_generation  # The fork generation in `_bind`, or 0 if that must be called again.
    cdef Driver _driver
    cdef void* _context
    cdef void* _stream
    cdef void* _graph
    cdef index_t* _header

    def __init__(self, inputs, outputs, size_indexes, modified_inputs, bint is_graph_sized):
        """With `is_graph_sized`, the graph is valid only for the sizes of the inputs that it was configured for."""
        self._input_count, self._tensor_count, self._is_graph_sized = len(inputs), len(size_indexes), is_graph_sized
        self._tensors = <Tensor*>PyMem_Calloc(self._tensor_count + 1, sizeof(Tensor))
        if self._tensors == NULL:
            raise MemoryError
        cdef Tensor* tensor = self._tensors
        for binding, size_index in zip([*inputs, *outputs], size_indexes):
            tensor.address_register, tensor.item_bytes = binding.address_register, binding.dtype.itemsize
            tensor.rank, tensor.size_index = len(binding.size_registers), size_index
            for axis, register in enumerate(binding.size_registers):
                tensor.size_registers[axis] = register
                tensor.is_device_sized[axis] = axis in binding.callback_sized_axes
            tensor += 1
        for index in modified_inputs:
            self._tensors[index].is_modified = self._modifies_inputs = True

    def __dealloc__(self):
        PyMem_Free(self._tensors)

    def set_residence(self, dict input_addresses, set retained_outputs):
        """Read the inputs at these indexes from GPU memory, and leave those outputs there, in the next launches."""
        cdef index_t index
        cdef bint is_resident
        for index in range(self._tensor_count):
            is_resident = index in input_addresses or index - self._input_count in retained_outputs
            if is_resident != self._tensors[index].is_resident:
                self._tensors[index].is_resident, self._bound_generation = is_resident, 0
            self._tensors[index].device_address = <char*><size_t>input_addresses.get(index, 0)

    def _bind(self, list functions, size_t context, size_t stream, size_t graph, size_t header, list staging):
        """`functions` has the addresses for Driver, and `staging` each tensor's address and capacity."""
        cdef size_t[5] addresses = functions
        memcpy(&self._driver, addresses, sizeof(Driver))
        self._context, self._stream, self._graph = <void*>context, <void*>stream, <void*>graph
        self._header, self._bound_generation = <index_t*>header, get_fork_generation()
        for index, (address, capacity) in enumerate(staging):
            self._tensors[index].staging, self._tensors[index].capacity = <char*><size_t>address, capacity

    cdef int launch(self, index_t* registers, ExecutionContext* execution) noexcept nogil:
        """A frame is discarded after an error, so only a step that runs again needs its state reset."""
        cdef int status = OK
        while status == OK:
            if not self._accepts_inputs(registers):
                status = self._call_method(CONFIGURE, 0, registers, execution)
            if status == OK:
                self._stage_inputs(registers, &execution.context)
                status = execution.context.stop_status or self._run_stream(registers, execution, False)
            if status == OK and not self._header[ERROR_INDEX]:
                self._read_output_sizes(registers)
                return self._run_stream(registers, execution, True) if self._modifies_inputs else OK
            self._bound_generation = 0
            status = status or self._call_method(RECOVER, 0, registers, execution)
        return status

    cdef int copy_results(self, const index_t* registers, ExecutionContext* execution) noexcept nogil:
        cdef const Tensor* tensor
        cdef index_t index
        for index in range(self._input_count, self._tensor_count):
            tensor = &self._tensors[index]
            if not tensor.is_resident:
                target = <char*>registers[tensor.address_register]
                _copy_bytes(&execution.context, target, tensor.staging, _count_bytes(tensor, registers))
        return execution.context.stop_status

    cdef bint _accepts_inputs(self, const index_t* registers) noexcept nogil:
        cdef const Tensor* tensor
        cdef index_t index, axis
        if self._bound_generation != get_fork_generation():
            return False
        for index in range(self._input_count):
            tensor = &self._tensors[index]
            if _count_bytes(tensor, registers) > tensor.capacity:
                return False
            for axis in range(tensor.rank if self._is_graph_sized else 0):
                if self._header[tensor.size_index + axis] != registers[tensor.size_registers[axis]]:
                    return False
        return True

    cdef void _stage_inputs(self, const index_t* registers, Context* context) noexcept nogil:
        cdef const Tensor* tensor
        cdef index_t index, axis
        for index in range(self._input_count):
            tensor = &self._tensors[index]
            for axis in range(tensor.rank):
                self._header[tensor.size_index + axis] = registers[tensor.size_registers[axis]]
            if not (tensor.is_resident or tensor.is_modified):
                source = <const char*>registers[tensor.address_register]
                _copy_bytes(context, tensor.staging, source, _count_bytes(tensor, registers))

    cdef int _enqueue_work(self, const index_t* registers, bint is_write_back) noexcept nogil:
        """Enqueue the graph after its inputs, or else the copies of the modified inputs. Return the driver's result."""
        cdef const Tensor* tensor
        cdef index_t index
        cdef int result = 0
        for index in range(self._input_count):
            tensor = &self._tensors[index]
            address = tensor.device_address if tensor.is_resident else <char*>registers[tensor.address_register]
            byte_count = _count_bytes(tensor, registers)
            if is_write_back and tensor.is_modified:
                result = result or self._driver.copy_async(address, tensor.staging, byte_count, self._stream)
            elif not is_write_back and (tensor.is_resident or tensor.is_modified):
                result = result or self._driver.copy_async(tensor.staging, address, byte_count, self._stream)
        return result if is_write_back else result or self._driver.launch_graph(self._graph, self._stream)

    cdef int _run_stream(self, const index_t* registers, ExecutionContext* execution,
                         bint is_write_back) noexcept nogil:
        """Return OK once the work has ended. An interrupt ends its loops first, so that its memory can be freed."""
        cdef index_t start = read_clock()
        cdef timespec pause = timespec(0, SLEEP_NANOSECONDS)
        cdef void* context
        cdef int status = OK, result = self._driver.push_context(self._context)
        if result == 0:
            result = self._enqueue_work(registers, is_write_back) or CUDA_ERROR_NOT_READY
            while result == CUDA_ERROR_NOT_READY and self._bound_generation == get_fork_generation():
                status = status or poll_interrupts(execution)
                # A signal handler may have forked.
                if status != OK and self._bound_generation == get_fork_generation():
                    atomic_write(&self._header[STOP_FLAG_INDEX], 1)
                if read_clock() - start > SPIN_NANOSECONDS:
                    nanosleep(&pause, NULL)
                result = self._driver.query_stream(self._stream)
            self._driver.pop_context(&context)
        if status != OK:
            return status
        return self._call_method(RAISE_DRIVER_ERROR, result, registers, execution) if result else OK

    cdef void _read_output_sizes(self, index_t* registers) noexcept nogil:
        cdef const Tensor* tensor
        cdef index_t index, axis
        for index in range(self._input_count, self._tensor_count):
            tensor = &self._tensors[index]
            for axis in range(tensor.rank):
                if tensor.is_device_sized[axis]:
                    registers[tensor.size_registers[axis]] = self._header[tensor.size_index + axis]

    cdef int _call_method(self, Method method, int result, const index_t* registers,
                          ExecutionContext* execution) noexcept with gil:
        cdef index_t kernel_float_mode = get_float_mode()
        set_float_mode(execution.caller_float_mode)
        try:
            if method == CONFIGURE:
                sizes = {
                    self._tensors[index].size_index + axis: registers[self._tensors[index].size_registers[axis]]
                    for index in range(self._input_count)
                    for axis in range(self._tensors[index].rank)
                }
                self._configure(sizes, [self._tensors[index].is_resident for index in range(self._tensor_count)])
            elif method == RECOVER:
                self._recover()
            else:
                self._raise_driver_error(result)
        except BaseException as error:
            return store_error(execution, error)
        finally:
            set_float_mode(kernel_float_mode)
        return OK
