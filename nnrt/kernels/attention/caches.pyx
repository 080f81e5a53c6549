"""Writes new rows into a key-value cache, at a different offset for each batch item."""

from libc.string cimport memcpy, memset

from nnrt.kernels.abi cimport OK, Context, index_t, report_index_error

# The axes are the batch, the heads and the rows. Strides count bytes.
cdef struct RowUpdateParams:
    char* cache
    index_t cache_strides[3]
    const char* rows
    index_t row_strides[3]
    const index_t* starts
    index_t start_stride  # In elements.
    index_t sizes[3]      # Of `rows`.
    index_t row_bytes
    index_t kept_length   # The cache's rows from this one on are zeroed, unless they are written.
    index_t length


cdef api int update_cache_rows(const RowUpdateParams* params, Context* context) noexcept nogil:
    """Writes each batch item's rows into a cache at its own offset; chosen for `update_cache`."""
    cdef index_t row_count = params.sizes[2], item, head, row, start
    cdef char* cache
    cdef const char* rows
    for item in range(params.sizes[0]):
        start = params.starts[item * params.start_stride]
        if not 0 <= start <= params.length - row_count:
            return report_index_error(context, start if start < 0 else max(start, params.length), params.length)
        for head in range(params.sizes[1]):
            cache = params.cache + item * params.cache_strides[0] + head * params.cache_strides[1]
            rows = params.rows + item * params.row_strides[0] + head * params.row_strides[1]
            for row in range(params.kept_length, params.length):
                if not start <= row < start + row_count:
                    memset(cache + row * params.cache_strides[2], 0, params.row_bytes)
            for row in range(row_count):
                memcpy(
                    cache + (start + row) * params.cache_strides[2], rows + row * params.row_strides[2],
                    params.row_bytes,
                )
    return OK
