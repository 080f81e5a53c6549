"""RepeatCounter: finds the input shapes that a large share of calls have, in constant time and space."""

cimport cython
cimport numpy as cnp

cnp.import_array()


cdef inline uint64_t _mix_key(uint64_t key, uint64_t value) noexcept:
    return (key ^ (key >> 29) ^ value) * <uint64_t>0x9E3779B97F4A7C15


@cython.final
cdef class RepeatCounter:
    """A Misra-Gries summary of calls: a count grows only for shapes that over 1 / (SLOT_COUNT + 1) of them have.

    The key of a call omits the first size of its first `batched_input_count` inputs, and includes the values of the
    one-element inputs at `value_indexes`. A `threshold` of 0 disables counting.
    """

    def __cinit__(self, index_t threshold, index_t batched_input_count, tuple value_indexes):
        self.threshold, self._batched_input_count, self._value_indexes = threshold, batched_input_count, value_indexes

    @cython.critical_section
    cdef bint record_call(self, tuple arrays) except -1:
        """Count a call. If its count reaches `threshold`, reset that count and return True."""
        if self.threshold == 0:
            return False
        cdef uint64_t key = self._compute_key(arrays)
        cdef index_t slot, free_slot = -1
        for slot in range(SLOT_COUNT):
            if self._counts[slot] == 0:
                free_slot = slot
            elif self._keys[slot] == key:
                self._counts[slot] += 1
                if self._counts[slot] < self.threshold:
                    return False
                self._counts[slot] = 0
                return True
        if free_slot >= 0:
            self._keys[free_slot], self._counts[free_slot] = key, 1
        else:
            for slot in range(SLOT_COUNT):
                self._counts[slot] -= 1
        return False

    cdef uint64_t _compute_key(self, tuple arrays) except? 0:
        cdef uint64_t key = 0
        cdef index_t index, axis, offset
        cdef cnp.ndarray array
        for index in range(len(arrays)):
            key = _mix_key(key, 1)
            if arrays[index] is not None:
                array = <cnp.ndarray>arrays[index]
                for axis in range(index < self._batched_input_count, cnp.PyArray_NDIM(array)):
                    key = _mix_key(key, cnp.PyArray_DIM(array, axis))
        for index in self._value_indexes:
            array = <cnp.ndarray>arrays[index]
            for offset in range(cnp.PyArray_NBYTES(array) if cnp.PyArray_SIZE(array) == 1 else 0):
                key = _mix_key(key, (<unsigned char*>cnp.PyArray_DATA(array))[offset])
        return key
