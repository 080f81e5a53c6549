"""Executable: checks arrays against a Program's guards, and binds them to a frame as its inputs and outputs."""

import numpy as np

from nnrt.errors import ExecutionError

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_SET_ITEM
from libc.string cimport memcmp, memcpy

from nnrt.executor.dynamic_buffers cimport DynamicBuffer, grow_buffer, release_buffer, retain_block
from nnrt.executor.growing_variables cimport create_variable_view, lend_variable
from nnrt.kernels.abi cimport MAX_RANK

cnp.import_array()

cdef enum:
    # From this size, an output whose shape was not known takes ownership of its block instead of being copied.
    MIN_ZERO_COPY_BYTES = 1 << 16

cdef index_t _use_count = 0


@cython.final
cdef class Executable:
    """A Program with its guards, and a pool of idle frames."""

    def __cinit__(self, program, plan=None):
        self.program, self.plan, self._frames, self._tables = program, plan, [], []
        self.updated_variables, self._input_count = tuple(program.updated_variables), len(program.inputs)
        self.is_static = not any([None in binding.sizes for binding in program.outputs])
        self._inputs = <NativeBinding*>PyMem_Calloc(self._input_count + len(program.outputs) + 1, sizeof(NativeBinding))
        if self._inputs == NULL:
            raise MemoryError
        self._outputs = self._inputs + self._input_count
        self._variables = self._outputs + len(program.outputs) - len(self.updated_variables)
        first_axes = {}
        cdef NativeBinding* native = self._inputs
        for index, binding in enumerate([*program.inputs, *program.outputs]):
            native.rank = native.growing_axis = -1
            if binding is not None:
                registers, dtype = binding.size_registers, binding.dtype
                equal_axes = [
                    first_axes.setdefault(register, index * MAX_RANK + axis) for axis, register in enumerate(registers)
                ]
                sizes = [-1 if size is None else size for size in binding.sizes]
                table = np.array([sizes, registers, equal_axes], np.int64)
                self._tables.append(table)
                native.type_number, native.item_bytes, native.rank = dtype.num, dtype.itemsize, len(sizes)
                native.address_register, native.dynamic_buffer = binding.address_register, binding.dynamic_buffer
                native.is_static = None not in binding.sizes
                native.sizes = <index_t*>cnp.PyArray_DATA(table)
                native.size_registers, native.equal_axes = native.sizes + native.rank, native.sizes + 2 * native.rank
                native.empty_axes = sum([2**axis for axis in binding.empty_axes])
                if binding.value is not None:
                    native.value = <bytes>binding.value
            native += 1
        self._find_growing_axes()

    def _find_growing_axes(self):
        """A variable grows in place if its input is in a dynamic buffer, along the one axis whose size changes."""
        cdef NativeBinding* before
        cdef NativeBinding* after
        cdef index_t input_index, index, axis
        for input_index in range(self._input_count):
            before = &self._inputs[input_index]
            for index in range(len(self.updated_variables) if before.rank > 0 and before.dynamic_buffer >= 0 else 0):
                after = &self._variables[index]
                for axis in range(before.rank if after.dynamic_buffer == before.dynamic_buffer else 0):
                    if before.sizes[axis] < 0 and before.size_registers[axis] != after.size_registers[axis]:
                        before.growing_axis = after.growing_axis = axis

    def __dealloc__(self):
        PyMem_Free(self._inputs)

    def warm_up(self):
        """Ensure that an idle frame exists, with its arena faulted in."""
        cdef Frame frame = self.acquire_frame()
        frame._arena.fill(0)
        self.release_frame(frame)

    def free_idle_frames(self):
        self._frames.clear()

    cpdef bint accepts(self, tuple arrays):
        """Return whether `arrays`, which are dense and of the declared dtypes, pass the shape and value guards."""
        cdef const NativeBinding* binding
        cdef cnp.ndarray array
        cdef index_t index, axis, size, equal_axis
        for index in range(self._input_count):
            binding = &self._inputs[index]
            if (arrays[index] is None) != (binding.rank < 0):
                return False
            if binding.rank < 0:
                continue
            array = <cnp.ndarray>arrays[index]
            if cnp.PyArray_NDIM(array) != binding.rank:
                return False
            for axis in range(binding.rank):
                size = cnp.PyArray_DIM(array, axis)
                if binding.sizes[axis] < 0:
                    equal_axis = binding.equal_axes[axis]
                    if size >> 31 or (size == 0 and not binding.empty_axes >> axis & 1):
                        return False
                    if size != cnp.PyArray_DIM(arrays[equal_axis // MAX_RANK], equal_axis % MAX_RANK):
                        return False
                elif size != binding.sizes[axis]:
                    return False
            if binding.value != NULL:
                array = cnp.PyArray_GETCONTIGUOUS(array)
                if memcmp(binding.value, cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array)):
                    return False
        return True

    cpdef void mark_used(self) noexcept:
        global _use_count
        _use_count += 1
        self.last_use = _use_count

    cdef Frame acquire_frame(self):
        """Return a frame for one call. A failed call does not release it, which frees the buffers that it grew."""
        with cython.critical_section(self._frames):
            if self._frames:
                return self._frames.pop()
        return Frame(self.program)

    cdef int release_frame(self, Frame frame) except -1:
        self._frames.append(frame)
        return 0

    cdef int bind_inputs(self, Frame frame, tuple arrays) except -1:
        """A strided variable that this program does not grow in place is replaced in `arrays` by a dense copy."""
        cdef const NativeBinding* binding
        cdef index_t index, axis
        for index in range(self._input_count):
            binding = &self._inputs[index]
            if binding.growing_axis >= 0:
                _bind_growing_variable(frame, binding, arrays[index])
            elif binding.rank > 0 and not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>arrays[index]):
                _replace_with_dense_copy(arrays, index)
            if binding.rank >= 0:
                frame.registers[binding.address_register] = <index_t>cnp.PyArray_DATA(<cnp.ndarray>arrays[index])
                for axis in range(0 if binding.is_static else binding.rank):
                    frame.registers[binding.size_registers[axis]] = cnp.PyArray_DIM(<cnp.ndarray>arrays[index], axis)
        return 0

    cdef object bind_output(self, Frame frame, index_t index, destination):
        """Bind and return the array for output `index`, in `destination` if possible. None if its shape is dynamic."""
        cdef const NativeBinding* binding = &self._outputs[index]
        if not binding.is_static:
            return None
        array = _fit_destination(destination, binding, binding.sizes)
        return _bind_array(frame, binding, _allocate_array(binding, binding.sizes) if array is None else array)

    cdef list bind_variables(self, Frame frame, list back_buffers):
        """Like `bind_output`, for each updated variable, reusing `back_buffers` if possible."""
        cdef list arrays = [None] * len(self.updated_variables)
        cdef const NativeBinding* binding
        cdef index_t index, variable_index
        for index in range(len(self.updated_variables)):
            binding, variable_index = &self._variables[index], self.updated_variables[index]
            if binding.is_static:
                array = _fit_destination(back_buffers[variable_index], binding, binding.sizes)
                array = _allocate_aligned_array(binding) if array is None else array
                arrays[index] = _bind_array(frame, binding, array)
        return arrays

    cdef object take_output(self, Frame frame, index_t index, destination):
        """After an execution, return the dynamically shaped output `index`, in `destination` if possible."""
        return _extract_output(frame, &self._outputs[index], destination)

    cdef int take_variables(self, Frame frame, list variables) except -1:
        cdef index_t index
        for index in range(len(variables)):
            if variables[index] is None:
                variables[index] = _extract_output(frame, &self._variables[index], None)
        return 0


cdef int _bind_growing_variable(Frame frame, const NativeBinding* binding, cnp.ndarray value) except -1:
    cdef DynamicBuffer* buffer = <DynamicBuffer*>&frame.registers[binding.dynamic_buffer]
    _release_frame_buffer(frame, buffer)  # A profile reuses its frame after a failed call.
    lend_variable(buffer, value, binding.growing_axis)
    frame._remaining_bytes -= buffer.capacity
    return 0


cdef inline void _release_frame_buffer(Frame frame, DynamicBuffer* buffer) noexcept:
    frame._remaining_bytes += buffer.capacity
    release_buffer(buffer)


cdef int _replace_with_dense_copy(tuple arrays, index_t index) except -1:
    cdef PyObject* strided = PyTuple_GET_ITEM(arrays, index)
    dense = (<object>strided).copy()
    Py_INCREF(dense)
    PyTuple_SET_ITEM(arrays, index, dense)
    Py_XDECREF(strided)
    return 0


cdef inline object _bind_array(Frame frame, const NativeBinding* binding, array):
    frame.registers[binding.address_register] = <index_t>cnp.PyArray_DATA(<cnp.ndarray>array)
    return array


cdef inline index_t _count_bytes(const NativeBinding* binding, const index_t* shape) noexcept:
    cdef index_t byte_count = binding.item_bytes, axis
    for axis in range(binding.rank):
        byte_count *= shape[axis]
    return byte_count


cdef object _create_view(const NativeBinding* binding, const index_t* shape, void* data, base):
    array = cnp.PyArray_SimpleNewFromData(binding.rank, <cnp.npy_intp*>shape, binding.type_number, data)
    cnp.set_array_base(array, base)
    return array


cdef inline bint _has_shape(cnp.ndarray array, index_t rank, const index_t* shape) noexcept:
    cdef index_t axis
    if cnp.PyArray_NDIM(array) != rank:
        return False
    for axis in range(rank):
        if cnp.PyArray_DIM(array, axis) != shape[axis]:
            return False
    return True


cdef inline object _fit_destination(destination, const NativeBinding* binding, const index_t* shape):
    """Return `destination` or a view of its start, if it can hold an array of this shape. Otherwise None."""
    if not is_dense(destination, binding.type_number) or not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>destination):
        return None
    cdef cnp.ndarray array = <cnp.ndarray>destination
    if _has_shape(array, binding.rank, shape):
        return array
    if cnp.PyArray_NBYTES(array) < _count_bytes(binding, shape):
        return None
    return _create_view(binding, shape, cnp.PyArray_DATA(array), array)


cdef inline object _allocate_array(const NativeBinding* binding, const index_t* shape):
    try:
        return cnp.PyArray_SimpleNew(binding.rank, <cnp.npy_intp*>shape, binding.type_number)
    except MemoryError as error:
        raise ExecutionError(f"an output does not fit in memory: {error}") from None


cdef object _allocate_aligned_array(const NativeBinding* binding):
    """NumPy's own arrays are aligned to 16 bytes, so most whole vectors in them straddle two cache lines."""
    cdef DynamicBuffer buffer = DynamicBuffer(NULL, 0, NULL)
    cdef index_t byte_count = _count_bytes(binding, binding.sizes)
    if not grow_buffer(&buffer, byte_count, 0, byte_count, False):
        raise ExecutionError(f"cannot allocate {byte_count} bytes for a variable")
    try:
        return _create_view(binding, binding.sizes, buffer.data, retain_block(&buffer))
    finally:
        release_buffer(&buffer)


cdef object _extract_output(Frame frame, const NativeBinding* binding, destination):
    cdef index_t[MAX_RANK] shape
    cdef char* data = <char*>frame.registers[binding.address_register]
    cdef DynamicBuffer* buffer = <DynamicBuffer*>&frame.registers[binding.dynamic_buffer]
    cdef index_t axis
    for axis in range(binding.rank):
        shape[axis] = frame.registers[binding.size_registers[axis]]
    if binding.growing_axis >= 0:
        dtype = cnp.PyArray_DescrFromType(binding.type_number)
        array = create_variable_view(buffer, data, dtype, binding.rank, shape, binding.growing_axis)
        _release_frame_buffer(frame, buffer)
        return array
    cdef index_t byte_count = _count_bytes(binding, shape)
    array = _fit_destination(destination, binding, shape)
    if array is None:
        owns_block = binding.dynamic_buffer >= 0 and data == buffer.data
        if owns_block and byte_count >= MIN_ZERO_COPY_BYTES and buffer.capacity <= 2 * byte_count:
            return _create_view(binding, shape, data, frame.detach_block(buffer))
        array = _allocate_array(binding, shape)
    if byte_count:
        memcpy(cnp.PyArray_DATA(<cnp.ndarray>array), data, byte_count)
    return array
