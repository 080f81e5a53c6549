from libc.stdint cimport uint64_t

from nnrt.kernels.abi cimport index_t

cdef enum:
    SLOT_COUNT = 4


cdef class RepeatCounter:
    cdef public index_t threshold
    cdef index_t _batched_input_count
    cdef tuple _value_indexes
    cdef uint64_t[SLOT_COUNT] _keys
    cdef index_t[SLOT_COUNT] _counts

    cdef bint record_call(self, tuple arrays) except -1
    cdef uint64_t _compute_key(self, tuple arrays) except? 0
