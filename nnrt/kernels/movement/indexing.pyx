"""Kernels that gather, scatter and generate indices. Every index is bounds-checked before it is dereferenced."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from nnrt.kernels.abi cimport OK, Context, index_t, report_index_error
from nnrt.kernels.element_types cimport FLOAT32_TYPE, FLOAT64_TYPE, Number
from nnrt.kernels.movement.short_copies cimport copy_bytes
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.reduce.accumulation cimport MAX, MIN, SUM, combine_row

ctypedef fused Index:
    int32_t
    int64_t

cdef struct IndexArray:
    const void* data
    index_t item_size
    index_t count
    index_t axis_size  # Indices must be in [-axis_size, axis_size).


cdef inline index_t _load_index(const IndexArray* indices, index_t i) noexcept nogil:
    return (<const int32_t*>indices.data)[i] if indices.item_size == 4 else (<const int64_t*>indices.data)[i]


cdef inline index_t _wrap_index(index_t index, index_t axis_size) noexcept nogil:
    """Add `axis_size` to a negative `index`, without a branch."""
    return index + (axis_size & (index >> 63))


cdef inline bint _are_normalized(const Index* indices, index_t count, index_t axis_size) noexcept nogil:
    """Return whether every index is in [0, axis_size)."""
    cdef index_t i, signs = 0
    for i in range(count):
        signs |= indices[i] | (axis_size - 1 - indices[i])
    return signs >= 0


cdef inline int _check_indices(const IndexArray* a, Context* context, bint* has_negatives) noexcept nogil:
    cdef index_t i
    if a.item_size == 4:
        has_negatives[0] = not _are_normalized(<const int32_t*>a.data, a.count, a.axis_size)
    else:
        has_negatives[0] = not _are_normalized(<const int64_t*>a.data, a.count, a.axis_size)
    for i in range(a.count if has_negatives[0] else 0):
        if not -a.axis_size <= _load_index(a, i) < a.axis_size:
            return report_index_error(context, _load_index(a, i), a.axis_size)
    return OK


cdef struct NormalizeIndicesArguments:
    IndexArray indices
    int64_t* out


cdef api int normalize_indices(const NormalizeIndicesArguments* a, Context* context) noexcept nogil:
    """Bounds-check indices and wrap the negative ones, as int64; chosen for every `positions` operation."""
    cdef IndexArray indices = a.indices
    cdef int64_t* out = a.out
    cdef index_t i
    cdef bint has_negatives
    cdef int status = _check_indices(&indices, context, &has_negatives)
    for i in range(indices.count):
        out[i] = _wrap_index(_load_index(&indices, i), indices.axis_size)
    return status


cdef struct GatherArguments:
    IndexArray indices
    const char* source
    char* target
    index_t batch_count
    index_t batch_stride  # The source's strides, in bytes.
    index_t row_stride
    index_t row_bytes

cdef struct GatherJob:
    const GatherArguments* arguments
    bint has_negatives


cdef struct GatherRange:
    index_t first_batch
    index_t end_batch
    index_t start  # The first entry of `indices`.
    index_t count


cdef inline void _gather_fixed_rows(GatherArguments a, GatherRange work, const Index* indices,
                                    const index_t row_bytes) noexcept nogil:
    """Unrolled by hand: otherwise the compiler assembles vectors lane by lane, at half the speed."""
    cdef const char* source
    cdef char* target
    cdef index_t batch, i
    cdef int j
    for batch in range(work.first_batch, work.end_batch):
        source = a.source + batch * a.batch_stride
        target = a.target + (batch * a.indices.count + work.start) * row_bytes
        i = 0
        while i + 4 <= work.count:
            for j in range(4):
                memcpy(target + (i + j) * row_bytes, source + indices[i + j] * row_bytes, row_bytes)
            i += 4
        for j in range(work.count & 3):
            memcpy(target + (i + j) * row_bytes, source + indices[i + j] * row_bytes, row_bytes)


cdef inline void _gather_variable_rows(GatherArguments a, GatherRange work, const Index* indices) noexcept nogil:
    cdef const char* row
    cdef char* target
    cdef index_t batch, i
    for batch in range(work.first_batch, work.end_batch):
        target = a.target + (batch * a.indices.count + work.start) * a.row_bytes
        for i in range(work.count):
            row = a.source + batch * a.batch_stride + _wrap_index(indices[i], a.indices.axis_size) * a.row_stride
            copy_bytes(target + i * a.row_bytes, row, a.row_bytes)


cdef inline void _gather_range(const GatherJob* job, GatherRange work, const Index* indices) noexcept nogil:
    cdef GatherArguments a = job.arguments[0]  # A local copy, which no store can alias.
    cdef index_t fixed_row_bytes = a.row_bytes if a.row_stride == a.row_bytes and not job.has_negatives else 0
    if fixed_row_bytes == 4:
        _gather_fixed_rows(a, work, indices, 4)
    elif fixed_row_bytes == 8:
        _gather_fixed_rows(a, work, indices, 8)
    elif fixed_row_bytes == 1:
        _gather_fixed_rows(a, work, indices, 1)
    elif fixed_row_bytes == 2:
        _gather_fixed_rows(a, work, indices, 2)
    elif fixed_row_bytes == 16:
        _gather_fixed_rows(a, work, indices, 16)
    elif fixed_row_bytes == 32:
        _gather_fixed_rows(a, work, indices, 32)
    else:
        _gather_variable_rows(a, work, indices)


cdef void _run_gather_task(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    """`start` and `end` range over the batches or the indices, whichever are more numerous."""
    cdef const GatherJob* job = <const GatherJob*>arguments
    cdef const IndexArray* indices = &job.arguments.indices
    cdef index_t batch_count = job.arguments.batch_count
    cdef GatherRange work = GatherRange(start, end, 0, indices.count)
    if batch_count <= indices.count:
        work = GatherRange(0, batch_count, start, end - start)
    if indices.item_size == 4:
        _gather_range(job, work, <const int32_t*>indices.data + work.start)
    else:
        _gather_range(job, work, <const int64_t*>indices.data + work.start)


cdef api int gather_rows(const GatherArguments* a, Context* context) noexcept nogil:
    """Gather rows by bounds-checked index; chosen for a `take` that cannot be expressed as a view."""
    cdef GatherJob job = GatherJob(a, False)
    cdef int status = _check_indices(&a.indices, context, &job.has_negatives)
    cdef index_t rows = a.batch_count * a.indices.count
    if status != OK or not rows or not a.row_bytes:
        return status
    return parallelize_range(
        context, _run_gather_task, &job, max(a.batch_count, a.indices.count), rows * (16 + a.row_bytes) >> 6
    )


cdef struct ScatterArguments:
    IndexArray indices
    const char* updates
    char* target
    index_t columns
    index_t item_size
    index_t type
    index_t combination  # -1 to overwrite.


cdef inline void _scatter_add_items(Number* target, const Number* updates, IndexArray indices) noexcept nogil:
    cdef index_t i
    for i in range(indices.count):
        target[_load_index(&indices, i)] += updates[i]


cdef inline void _scatter_items(uint32_t* target, const uint32_t* updates, IndexArray indices) noexcept nogil:
    cdef index_t i
    for i in range(indices.count):
        target[_wrap_index(_load_index(&indices, i), indices.axis_size)] = updates[i]


cdef inline void _scatter_extreme_items(float* target, const float* updates, IndexArray indices,
                                        const bint is_maximum) noexcept nogil:
    """NaN propagates. Only the test for NaN is a branch, and it is predictable."""
    cdef index_t i, index
    cdef float current, update
    for i in range(indices.count):
        index = _load_index(&indices, i)
        current, update = target[index], updates[i]
        if is_maximum:
            target[index] = update if update > current else current
        else:
            target[index] = update if update < current else current
        if update != update:
            target[index] = update


cdef api int scatter_rows(const ScatterArguments* a, Context* context) noexcept nogil:
    """Overwrite or reduce into rows by bounds-checked index, in index order; chosen for every `scatter` operation."""
    cdef bint has_negatives
    cdef int status = _check_indices(&a.indices, context, &has_negatives)
    cdef ScatterArguments local = a[0]  # A local copy, which no store can alias.
    cdef index_t i, column, row_bytes = local.columns * local.item_size
    cdef char* target
    if status != OK or not row_bytes:
        return status
    if local.combination < 0 and row_bytes == 4:
        _scatter_items(<uint32_t*>local.target, <const uint32_t*>local.updates, local.indices)
        return OK
    if local.combination == SUM and local.columns == 1 and local.item_size >= 4 and not has_negatives:
        if local.type == FLOAT32_TYPE:
            _scatter_add_items(<float*>local.target, <const float*>local.updates, local.indices)
        elif local.type == FLOAT64_TYPE:
            _scatter_add_items(<double*>local.target, <const double*>local.updates, local.indices)
        elif local.item_size == 4:
            _scatter_add_items(<uint32_t*>local.target, <const uint32_t*>local.updates, local.indices)
        else:
            _scatter_add_items(<uint64_t*>local.target, <const uint64_t*>local.updates, local.indices)
        return OK
    if local.combination in (MIN, MAX) and local.columns == 1 and local.type == FLOAT32_TYPE and not has_negatives:
        _scatter_extreme_items(
            <float*>local.target, <const float*>local.updates, local.indices, local.combination == MAX
        )
        return OK
    for i in range(local.indices.count):
        target = local.target + _wrap_index(_load_index(&local.indices, i), local.indices.axis_size) * row_bytes
        if local.combination == SUM and local.type == FLOAT32_TYPE:
            for column in range(local.columns):
                (<float*>target)[column] += (<const float*>local.updates)[i * local.columns + column]
        elif local.combination >= 0:
            combine_row(local.combination, local.type, target, local.updates + i * row_bytes, local.columns)
        else:
            copy_bytes(target, local.updates + i * row_bytes, row_bytes)
    return OK


cdef struct IotaArguments:
    int64_t* out
    index_t count


cdef api int fill_iota(const IotaArguments* a, Context* context) noexcept nogil:
    """Write the int64 sequence 0 to count - 1; chosen for every `iota` operation."""
    cdef int64_t* out = a.out
    cdef index_t index, count = a.count
    for index in range(count):
        out[index] = index
    return OK


cdef struct NonzeroArguments:
    const uint8_t* mask
    index_t size
    index_t count
    index_t* out


cdef api int count_nonzero(const NonzeroArguments* a, Context* context) noexcept nogil:
    """Count the nonzero elements of a mask; the first call of a `nonzero` operation, which sizes its output."""
    cdef index_t block, index, count = 0
    cdef uint32_t block_total
    for block in range((a.size + 0xffff) >> 16):
        block_total = 0
        for index in range(block << 16, min((block + 1) << 16, a.size)):
            block_total += a.mask[index] != 0
        count += block_total
    a.out[0] = count
    return OK


cdef api int find_nonzero(const NonzeroArguments* a, Context* context) noexcept nogil:
    """Write the indices of a mask's nonzero elements; the second call of a `nonzero` operation."""
    cdef NonzeroArguments local = a[0]
    cdef index_t index = 0, output_count = 0
    cdef uint64_t mask_bytes
    cdef int j
    # Every index is stored, and kept only if its element is nonzero. This avoids an unpredictable branch.
    while index + 8 <= local.size and output_count + 8 <= local.count:
        memcpy(&mask_bytes, local.mask + index, 8)
        for j in range(8 if mask_bytes else 0):
            local.out[output_count] = index + j
            output_count += local.mask[index + j] != 0
        index += 8
    while index < local.size and output_count < local.count:
        local.out[output_count] = index
        output_count += local.mask[index] != 0
        index += 1
    return OK
