"""Variables that a program appends to in place, as planner/growing_variables.py describes.

Between calls, such a variable is an array of its own shape that views a block in which its growing axis is outermost.
"""

from nnrt.errors import ExecutionError

from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.string cimport memmove

from nnrt.executor.dynamic_buffers cimport get_retained_buffer, grow_buffer, retain_block
from nnrt.kernels.abi cimport MAX_RANK
from nnrt.target.intrinsics cimport atomic_add

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    object PyArray_NewFromDescr(PyTypeObject*, cnp.dtype, int, const cnp.npy_intp*, const cnp.npy_intp*, void*, int,
                                void*)


cdef void _compute_strides(index_t* strides, index_t item_bytes, int rank, const index_t* shape, index_t axis) noexcept:
    cdef index_t index
    for index in reversed(range(rank)):
        if index != axis:
            strides[index], item_bytes = item_bytes, item_bytes * shape[index]
    strides[axis] = item_bytes


cdef cnp.ndarray _create_view(base, char* data, cnp.dtype dtype, int rank, const index_t* shape,
                              const index_t* strides):
    Py_INCREF(dtype)  # The array takes this reference.
    view = PyArray_NewFromDescr(
        &PyArray_Type, dtype, rank, <const cnp.npy_intp*>shape, <const cnp.npy_intp*>strides, data,
        cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(view, base)
    return view


cdef cnp.ndarray create_variable_view(const DynamicBuffer* buffer, char* data, cnp.dtype dtype, int rank,
                                      const index_t* shape, index_t axis):
    """Return an array at `data`, whose `axis` is outermost, that keeps the block of `buffer` alive."""
    cdef index_t[MAX_RANK] strides
    _compute_strides(strides, dtype.itemsize, rank, shape, axis)
    return _create_view(retain_block(buffer), data, dtype, rank, shape, strides)


cdef inline const DynamicBuffer* _get_buffer(cnp.ndarray value) noexcept:
    return NULL if cnp.PyArray_BASE(value) == NULL else get_retained_buffer(<object>cnp.PyArray_BASE(value))


cdef bint _can_grow_in_place(cnp.ndarray value, index_t axis) noexcept:
    cdef const DynamicBuffer* owner = _get_buffer(value)
    cdef const index_t* shape = <const index_t*>cnp.PyArray_DIMS(value)
    cdef index_t[MAX_RANK] strides
    cdef index_t index
    if owner == NULL or owner.data != cnp.PyArray_BYTES(value) or not cnp.PyArray_ISWRITEABLE(value):
        return False
    _compute_strides(strides, cnp.PyArray_ITEMSIZE(value), cnp.PyArray_NDIM(value), shape, axis)
    for index in range(cnp.PyArray_NDIM(value)):
        if shape[index] > 1 and cnp.PyArray_STRIDE(value, index) != strides[index]:
            return False
    return True


cdef int lend_variable(DynamicBuffer* buffer, cnp.ndarray value, index_t axis) except -1:
    """Make the empty `buffer` refer to the block of `value`, or to a copy if `value` cannot grow along `axis`."""
    cdef index_t byte_count = cnp.PyArray_NBYTES(value)
    if _can_grow_in_place(value, axis):
        buffer[0] = _get_buffer(value)[0]
        atomic_add(&buffer.block.reference_count, 1)
    elif grow_buffer(buffer, max(byte_count, 1), 0, max(byte_count, 1), False):
        copy = create_variable_view(
            buffer, buffer.data, value.dtype, cnp.PyArray_NDIM(value), <const index_t*>cnp.PyArray_DIMS(value), axis
        )
        cnp.PyArray_CopyInto(copy, value)
    else:
        raise ExecutionError(f"cannot allocate {byte_count} bytes for a variable")
    return 0


cdef cnp.ndarray move_to_block_start(cnp.ndarray value):
    """Return `value`, moved over its previous value if the program wrote it after that one."""
    cdef const DynamicBuffer* owner = _get_buffer(value)
    if owner == NULL or owner.data == cnp.PyArray_BYTES(value):
        return value
    view = _create_view(
        <object>cnp.PyArray_BASE(value), owner.data, value.dtype, cnp.PyArray_NDIM(value),
        <const index_t*>cnp.PyArray_DIMS(value), <const index_t*>cnp.PyArray_STRIDES(value),
    )
    memmove(owner.data, cnp.PyArray_DATA(value), cnp.PyArray_NBYTES(value))
    return view
