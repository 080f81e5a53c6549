"""Callbacks from a running program to a device or a Python extension. Results are validated before they are used."""

from nnrt.errors import ExecutionError

cimport numpy as cnp
from libc.string cimport memcpy

from nnrt.executor.dynamic_buffers cimport DynamicBuffer, retain_block
from nnrt.kernels.abi cimport MAX_RANK

cnp.import_array()


cdef list invoke_callback(callback, index_t* registers, owners):
    """Call `callback` and return its validated results. `owners` keeps alive all memory outside dynamic buffers."""
    cdef list views = [_create_view(binding, registers, owners) for binding in <tuple>callback.inputs]
    try:
        return _validate_results(callback, callback.function(views), registers)
    except Exception as error:
        return _validate_results(callback, callback.recover(error, views), registers)


cdef int collect_results(callback, const index_t* registers, list results) except -1:
    """Copy `results` to the output tensors, which the program allocates after the callback returns."""
    cdef cnp.ndarray array
    cdef index_t address
    for array, binding in zip(results, <tuple>callback.outputs):
        if cnp.PyArray_NBYTES(array):
            address = registers[<index_t>binding.address_register]
            memcpy(<void*>address, cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
    return 0


cdef cnp.ndarray _create_view(binding, const index_t* registers, owners):
    cdef cnp.npy_intp[MAX_RANK] shape
    cdef tuple size_registers = binding.size_registers
    cdef index_t axis, buffer_register = binding.dynamic_buffer
    for axis in range(len(size_registers)):
        shape[axis] = registers[<index_t>size_registers[axis]]
    cdef void* data = <void*>registers[<index_t>binding.address_register]
    cdef cnp.ndarray view = cnp.PyArray_SimpleNewFromData(
        len(size_registers), shape, (<cnp.dtype>binding.dtype).type_num, data
    )
    cnp.PyArray_CLEARFLAGS(view, cnp.NPY_ARRAY_WRITEABLE)
    # The callback may retain the view, so the view must own a reference to its memory.
    cdef bint is_dynamic = buffer_register >= 0 and (<const DynamicBuffer*>&registers[buffer_register]).block != NULL
    cnp.set_array_base(view, retain_block(<const DynamicBuffer*>&registers[buffer_register]) if is_dynamic else owners)
    return view


cdef list _validate_results(callback, results, index_t* registers):
    """Validate the dtypes and shapes of `results`, and store the sizes that the callback determines."""
    cdef tuple bindings = callback.outputs, size_registers, dynamic_axes
    cdef list arrays = []
    cdef cnp.ndarray array
    cdef index_t axis
    cdef bint is_valid
    if not isinstance(results, (list, tuple)) or len(results) != len(bindings):
        message = f"expected a sequence of {len(bindings)} arrays, got {results!r:.80}"
        raise ExecutionError(callback.debug_info.format_error(message))
    for index, binding in enumerate(bindings):
        array = cnp.PyArray_FROM_OF(results[index], cnp.NPY_ARRAY_C_CONTIGUOUS)
        size_registers, dynamic_axes = binding.size_registers, binding.callback_sized_axes
        is_valid = cnp.PyArray_NDIM(array) == len(size_registers) and cnp.PyArray_EquivTypes(array.descr, binding.dtype)
        for axis in range(len(size_registers) if is_valid else 0):
            if axis in dynamic_axes:
                registers[<index_t>size_registers[axis]] = cnp.PyArray_DIM(array, axis)
            is_valid = is_valid and registers[<index_t>size_registers[axis]] == cnp.PyArray_DIM(array, axis) < 1 << 31
        if not is_valid:
            sizes = [registers[<index_t>register] for register in size_registers]
            expected_shape = tuple([None if axis in dynamic_axes else sizes[axis] for axis in range(len(sizes))])
            actual = f"{array.dtype}{(<object>array).shape}"
            message = f"output {index} is {actual}, expected {binding.dtype}{expected_shape}"
            raise ExecutionError(callback.debug_info.format_error(message))
        # A read-only result may be a view of memory that later instructions overwrite.
        arrays.append(array if cnp.PyArray_ISWRITEABLE(array) else array.copy())
    return arrays
