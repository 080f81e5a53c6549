cimport numpy as cnp

from nnrt._core cimport Frame
from nnrt.kernels.abi cimport index_t

cdef enum:
    DENSE = cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_ALIGNED

# The C representation of a TensorBinding.
cdef struct NativeBinding:
    int type_number
    index_t item_bytes
    index_t rank  # -1 for an omitted input.
    index_t address_register
    index_t dynamic_buffer  # For an output whose shape is known only at run time, or a growing variable; otherwise -1.
    index_t growing_axis  # The outermost axis of a variable that is appended to in place; otherwise -1.
    bint is_static
    index_t* sizes  # -1 where a size is symbolic.
    index_t* size_registers
    index_t* equal_axes  # For a symbolic size, the axis that it must equal, as input index * MAX_RANK + axis.
    index_t empty_axes  # A bit for each axis whose symbolic size may be 0.
    const char* value  # The bytes that a specialized input must equal, or NULL.


cdef class Executable:
    cdef readonly object program
    cdef readonly object plan
    cdef public bint is_general  # Whether it was planned for every size that the model leaves unknown.
    cdef public bint is_specializable  # Whether the calls that it serves count toward an exact plan.
    cdef public bint is_pinned  # Whether it is exempt from eviction.
    cdef readonly index_t last_use  # A sequence number that all executables share.
    cdef tuple updated_variables  # The indices of the variables that the program assigns.
    cdef bint is_static  # Whether the shapes of all outputs and updated variables are known at plan time.
    cdef NativeBinding* _inputs
    cdef NativeBinding* _outputs
    cdef NativeBinding* _variables
    cdef index_t _input_count
    cdef list _frames
    cdef list _tables

    cpdef bint accepts(self, tuple arrays)
    cpdef void mark_used(self) noexcept
    cdef Frame acquire_frame(self)
    cdef int release_frame(self, Frame frame) except -1
    cdef int bind_inputs(self, Frame frame, tuple arrays) except -1
    cdef object bind_output(self, Frame frame, index_t index, destination)
    cdef list bind_variables(self, Frame frame, list back_buffers)
    cdef object take_output(self, Frame frame, index_t index, destination)
    cdef int take_variables(self, Frame frame, list variables) except -1


cdef inline bint is_dense(value, int type_number) noexcept:
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == type_number
        and cnp.PyArray_CHKFLAGS(<cnp.ndarray>value, DENSE)
        and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>value)
    )
