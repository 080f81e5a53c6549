"""Growable, reference-counted buffers for tensors whose size is known only at run time. Growing needs no GIL."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.string cimport memcpy
from posix.mman cimport (
    MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
)

from nnrt.target.intrinsics cimport atomic_add

cdef enum:
    ALIGNMENT = 64
    HEADER_BYTES = 2 * ALIGNMENT  # For the BlockHeader, and to align the data after it.
    MIN_BYTES = 256
    MIN_RESERVING_BYTES = 256 << 10
    MAX_RESERVED_BYTES = 128 << 20
    HUGE_PAGE_BYTES = 2 << 20
    MAX_UNUSED_HUGE_PAGE_BYTES = 512 << 10
    CACHE_WAY_BYTES = 64 << 10
    BLOCK_OFFSET_STEP = 397 * ALIGNMENT

cdef object _allocator = None
cdef index_t _mapped_block_count = 0


def set_allocator(allocator):
    """Take every block from `allocator(byte_count)`, at its exact size, so that tests can detect overruns."""
    global _allocator
    _allocator = allocator


cdef bint grow_buffer(DynamicBuffer* buffer, index_t min_bytes, index_t preferred_bytes, index_t max_bytes,
                      bint preserves_contents) noexcept nogil:
    """Grow `buffer` to between `min_bytes` and `max_bytes`, preferably `preferred_bytes`. False if allocation fails.

    A growth factor of 1.5 keeps an appending loop's copies linear in its length. Page faults can cost as much as the
    kernel that causes them, so a large block reserves extra address space, which uses no memory. The exception is a
    block that each call allocates anew, whose pages the heap reuses: it has `preferred_bytes`, or cannot grow.
    """
    cdef index_t byte_count = min(max(min_bytes, preferred_bytes, buffer.capacity * 3 // 2, <index_t>MIN_BYTES),
                                  max_bytes)
    cdef DynamicBuffer grown
    cdef bint is_reallocated = buffer.block == NULL and (preferred_bytes or byte_count == max_bytes)
    if buffer.block != NULL and byte_count <= buffer.block.max_capacity:
        buffer.capacity = byte_count
        if buffer.block.mapped_bytes:
            _request_huge_pages(_get_mapping(buffer.block), min_bytes)
        return True
    if _allocator is not None:
        grown = _allocate_external(min_bytes)
    elif not is_reallocated and byte_count >= MIN_RESERVING_BYTES:
        grown = _allocate_mapped(min_bytes, byte_count)
    else:
        grown = _allocate_on_heap(byte_count)
    if grown.block == NULL:
        return False
    if preserves_contents and buffer.capacity:
        memcpy(grown.data, buffer.data, buffer.capacity)
    release_buffer(buffer)
    buffer[0] = grown
    return True


cdef inline size_t _round_up(size_t address, size_t multiple) noexcept nogil:
    return (address + multiple - 1) // multiple * multiple


cdef DynamicBuffer _initialize_block(void* start, index_t byte_count, index_t max_capacity,
                                     index_t mapped_bytes) noexcept nogil:
    if start == NULL:
        return DynamicBuffer(NULL, 0, NULL)
    (<BlockHeader*>start)[0] = BlockHeader(1, max_capacity, mapped_bytes, NULL)
    return DynamicBuffer(<char*>_round_up(<size_t>start + sizeof(BlockHeader), ALIGNMENT), byte_count,
                         <BlockHeader*>start)


cdef DynamicBuffer _allocate_on_heap(index_t byte_count) noexcept nogil:
    cdef void* start = PyMem_RawMalloc(byte_count + HEADER_BYTES)
    cdef size_t first_page = _round_up(<size_t>start, HUGE_PAGE_BYTES)
    if start != NULL and byte_count >= 2 * HUGE_PAGE_BYTES:
        madvise(<void*>first_page, (<size_t>start + byte_count - first_page) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES,
                MADV_HUGEPAGE)
    return _initialize_block(start, byte_count, byte_count, 0)


cdef DynamicBuffer _allocate_mapped(index_t min_bytes, index_t byte_count) noexcept nogil:
    """Each block has a different offset in its first huge page, so that equal indices map to different cache sets."""
    cdef size_t offset = atomic_add(&_mapped_block_count, 1) * BLOCK_OFFSET_STEP % CACHE_WAY_BYTES
    cdef index_t max_capacity = max(byte_count, min(8 * byte_count, <index_t>MAX_RESERVED_BYTES))
    cdef size_t mapped_bytes = _round_up(offset + max_capacity + HEADER_BYTES, HUGE_PAGE_BYTES)
    cdef char* mapping = <char*>mmap(
        NULL, mapped_bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
    )
    if mapping == MAP_FAILED:
        return DynamicBuffer(NULL, 0, NULL)
    cdef char* start = <char*>_round_up(<size_t>mapping + 1, HUGE_PAGE_BYTES)
    munmap(mapping, start - mapping)
    mapped_bytes += HUGE_PAGE_BYTES - (start - mapping)
    _request_huge_pages(start, min_bytes)  # Before the header is written, which faults in the first page.
    return _initialize_block(start + offset, byte_count, max_capacity, mapped_bytes)


cdef inline void* _get_mapping(BlockHeader* block) noexcept nogil:
    return <char*>block - <size_t>block % HUGE_PAGE_BYTES


cdef void _request_huge_pages(void* start, index_t used_bytes) noexcept nogil:
    """Use huge pages where `used_bytes` nearly fill them. Faulting one in usually costs a tenth of its small pages."""
    madvise(start, (used_bytes + MAX_UNUSED_HUGE_PAGE_BYTES) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE)


cdef DynamicBuffer _allocate_external(index_t byte_count) noexcept with gil:
    try:
        array = _allocator(byte_count)
    except OSError:
        return DynamicBuffer(NULL, 0, NULL)
    cdef size_t address = array.ctypes.data
    cdef DynamicBuffer buffer = _initialize_block(PyMem_RawMalloc(HEADER_BYTES), byte_count, byte_count, 0)
    if buffer.block != NULL:
        Py_INCREF(array)
        buffer.data, buffer.block.external_array = <char*>address, <PyObject*>array
    return buffer


cdef void _release_array(PyObject* array) noexcept with gil:
    Py_XDECREF(array)


cdef void release_buffer(DynamicBuffer* buffer) noexcept nogil:
    """Drop the buffer's reference to its block, which is freed unless an array views it."""
    cdef BlockHeader* block = buffer.block
    buffer[0] = DynamicBuffer(NULL, 0, NULL)
    if block == NULL or atomic_add(&block.reference_count, -1):
        return
    if block.external_array != NULL:
        _release_array(block.external_array)
    if block.mapped_bytes:
        munmap(_get_mapping(block), block.mapped_bytes)
    else:
        PyMem_RawFree(block)


@cython.final
cdef class BlockReference:
    cdef DynamicBuffer _buffer

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self._buffer.data, self._buffer.capacity, False, flags)

    def __dealloc__(self):
        release_buffer(&self._buffer)


cdef object retain_block(const DynamicBuffer* buffer):
    """Return a base object that keeps the current block of `buffer` alive for an array that views it."""
    cdef BlockReference reference = BlockReference.__new__(BlockReference)
    atomic_add(&buffer.block.reference_count, 1)
    reference._buffer = buffer[0]
    return reference


cdef const DynamicBuffer* get_retained_buffer(object base) noexcept:
    """Return the buffer for which `retain_block` returned `base`, or NULL for any other object."""
    return &(<BlockReference>base)._buffer if type(base) is BlockReference else NULL
