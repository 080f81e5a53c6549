"""Evaluates ensembles of decision trees without a data-dependent branch. docs/internals/trees.md has the layout.

Features become order-preserving uint32 keys, so one traversal serves float32, float64 and both directions of NaN.
Every path combines a row's leaves in tree order, so results do not depend on the row count or the thread count.
"""

from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, INT32_MIN, UINT32_MAX, int32_t, uint32_t
from libc.string cimport memcpy

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    LANES, make_opaque, vfloat, vfrom_bits, vint, vload, vload_int, vsplat, vsplat_int, vstore,
)


cdef extern from "simd_compare.h" nogil:
    vint vgreater_int(vint a, vint b)
    vint vselect_greater(vint a, vint b, vint if_greater, vint otherwise)
    int count_trailing_zeros "__builtin_ctz"(uint32_t)

ctypedef fused Real:
    float
    double

cpdef enum:
    GROUP_SIZE = 16  # Rows whose keys for one column share a cache line. The trees are padded to a multiple too.
    TOP_LEVEL_COUNT = 4  # Levels that a batch evaluates in full, with vectors.
    MAX_SMALL_LEAF_COUNT = 32  # The bits of a lane.
    KEY_BYTES = 8  # The distance between the keys of one row.
    # A node is an index into int32 records of two siblings. These are the offsets of its fields.
    THRESHOLD = 0
    KEY_OFFSET = 2
    LOW_CHILD = 4  # The high child follows it. A leaf is its own low child, and its threshold is UINT32_MAX.
    VALUE_OFFSET = 6
    RECORD_SIZE = 8

cdef enum:
    KEY_SCALE = 8  # A group's columns are this much further apart than one row's, which an addressing mode covers.
    CHAIN_COUNT = 8  # Traversals are interleaved, to hide the latency of their loads.
    MIN_SKIPPED_LEVEL_COUNT = 4  # Testing whether all chains are at leaves costs more than it saves below this.
    MIN_BATCH_ROW_COUNT = 8
    STEP_PICOSECONDS = 700
    INFINITY_BITS = 0x7F800000

# One feature, for one direction of NaN.
cdef struct Column:
    int32_t feature
    uint32_t nan_key
    int32_t first_boundary  # A float64 key is the count of the column's boundaries that are less than the feature.
    int32_t boundary_count

# The first levels of a tree, padded to a complete binary tree. Entry i has the children 2i and 2i + 1, from i = 1.
cdef struct TopLevels:
    int32_t[1 << TOP_LEVEL_COUNT] thresholds  # Offset to compare as signed integers.
    int32_t[1 << TOP_LEVEL_COUNT] key_offsets
    int32_t[1 << TOP_LEVEL_COUNT] low_children

# A tree whose branches are all evaluated, as in QuickScorer. Taking a high child eliminates the low child's leaves,
# and a row's leaf is the first that remains.
cdef struct SmallTree:
    int32_t[MAX_SMALL_LEAF_COUNT] thresholds  # Offset to compare as signed integers.
    int32_t[MAX_SMALL_LEAF_COUNT] key_offsets
    int32_t[MAX_SMALL_LEAF_COUNT] low_leaf_masks
    int32_t[MAX_SMALL_LEAF_COUNT] leaves

cdef struct TreeParams:
    const char* x
    char* result
    index_t is_double
    index_t is_maximum
    index_t row_count
    index_t feature_count
    index_t target_count
    index_t leaf_size  # 1 or `target_count`. Trees with scalar leaves are sorted by target.
    const Column* columns
    index_t column_count
    const double* boundaries
    const uint32_t* roots
    const int32_t* depths  # For each tree.
    const int32_t* group_depths  # The maximum for each GROUP_SIZE trees.
    const int32_t* first_trees  # For each target and one more, the first tree whose values start at or after it.
    const TopLevels* top_levels
    const SmallTree* small_trees
    const int32_t* small_branch_counts  # For each tree. 0 if it is not evaluated as a small tree.
    index_t tree_count
    index_t total_depth
    const uint32_t* nodes
    const char* leaf_values  # Followed by one vector of padding.
    index_t block_row_count  # A multiple of GROUP_SIZE.
    index_t row_stride  # Between two rows' running totals: 1 if the leaves are scalars, and otherwise whole vectors.
    char* scratch
    index_t scratch_bytes  # For each thread.

cdef struct RowTask:
    const TreeParams* params
    const char* keys
    uint32_t* value_offsets


cdef inline int32_t _encode_feature(const TreeParams* params, const Column* column, const Real* row) noexcept nogil:
    """Return the bits of a float32 feature. For a float64, return its rank, or the bits of a float32 NaN."""
    cdef Real value = row[column.feature]
    cdef const double* boundaries = params.boundaries + column.first_boundary
    cdef int32_t half, rank = 0, count = column.boundary_count
    if Real is float:
        return (<const int32_t*>row)[column.feature]
    else:
        while count > 1:
            half = count >> 1
            rank += half & -<int32_t>(boundaries[rank + half - 1] < value)
            count -= half
        return INT32_MAX if value != value else rank + (boundaries[rank] < value)


cdef inline uint32_t _convert_to_key(int32_t bits, uint32_t nan_key) noexcept nogil:
    """Map sign and magnitude to unsigned order, in which the two zeros are equal."""
    cdef int32_t magnitude = bits & INT32_MAX
    cdef uint32_t key = ((magnitude ^ bits >> 31) - (bits >> 31)) ^ INT32_MIN
    return nan_key if magnitude > INFINITY_BITS else key


cdef inline void _compute_group_keys(const TreeParams* params, const Real* x, index_t row_count,
                                     uint32_t* keys) noexcept nogil:
    """Write GROUP_SIZE keys for each column. Those beyond `row_count` are arbitrary, and any key reaches a leaf."""
    cdef index_t column, row
    cdef uint32_t nan_key
    cdef Column descriptor
    for column in range(params.column_count):
        descriptor = params.columns[column]
        for row in range(row_count):
            keys[column * GROUP_SIZE + row] = _encode_feature(params, &descriptor, x + row * params.feature_count)
    for column in range(params.column_count):
        nan_key = params.columns[column].nan_key
        for row in range(GROUP_SIZE):
            keys[column * GROUP_SIZE + row] = _convert_to_key(keys[column * GROUP_SIZE + row], nan_key)


cdef inline void _advance_chains(const uint32_t* nodes, uint32_t* chains, const char* keys,
                                 const bint is_batch) noexcept nogil:
    """Move CHAIN_COUNT nodes down one level. In a batch they belong to consecutive rows, and otherwise to one row."""
    cdef index_t i, key_offset, node
    cdef uint32_t key
    for i in range(CHAIN_COUNT):
        node = chains[i]
        key_offset = nodes[node + KEY_OFFSET]
        key = (<const uint32_t*>(keys + key_offset * (KEY_SCALE if is_batch else 1)))[i if is_batch else 0]
        chains[i] = <uint32_t>make_opaque(<uint32_t>(nodes[node + LOW_CHILD] + (key > nodes[node + THRESHOLD])))


cdef inline bint _are_leaves(const uint32_t* nodes, const uint32_t* chains) noexcept nogil:
    cdef uint32_t common_bits = UINT32_MAX
    cdef index_t i
    for i in range(CHAIN_COUNT):
        common_bits &= nodes[<index_t>chains[i] + THRESHOLD]
    return common_bits == UINT32_MAX


cdef inline void _descend(const uint32_t* nodes, uint32_t* chains, index_t depth, const char* keys,
                          const bint is_batch) noexcept nogil:
    """Move nodes down to their leaves: CHAIN_COUNT in a batch, and twice as many for one row, whose loads miss L1."""
    while depth > 0:
        _advance_chains(nodes, chains, keys, is_batch)
        if not is_batch:
            _advance_chains(nodes, chains + CHAIN_COUNT, keys, False)
        depth -= 1
        if depth >= MIN_SKIPPED_LEVEL_COUNT and depth & 1 == 0 and _are_leaves(nodes, chains):
            if is_batch or _are_leaves(nodes, chains + CHAIN_COUNT):
                return


cdef inline vint _load_keys(const char* keys, index_t key_offset) noexcept nogil:
    """Return LANES keys of one column, offset to compare as signed integers."""
    return vload_int(<const int32_t*>(keys + key_offset * KEY_SCALE)) ^ vsplat_int(INT32_MIN)


cdef inline void _evaluate_small_tree(const SmallTree* tree, index_t branch_count, const char* keys,
                                      uint32_t* leaves) noexcept nogil:
    """Find the leaves of GROUP_SIZE rows."""
    cdef vint[GROUP_SIZE] eliminated
    cdef vint is_high
    cdef index_t branch, i
    for i in range(GROUP_SIZE // LANES):
        eliminated[i] = vsplat_int(0)
    for branch in range(branch_count):
        for i in range(GROUP_SIZE // LANES):
            is_high = vgreater_int(_load_keys(keys + i * sizeof(vint), tree.key_offsets[branch]),
                                   vsplat_int(tree.thresholds[branch]))
            eliminated[i] = eliminated[i] | (is_high & vsplat_int(tree.low_leaf_masks[branch]))
    for i in range(GROUP_SIZE // LANES):
        vstore(<float*>leaves + i * LANES, vfrom_bits(~eliminated[i]))
    for i in range(GROUP_SIZE):
        leaves[i] = <uint32_t>make_opaque(tree.leaves[count_trailing_zeros(leaves[i])])


cdef inline vint _select_child(const TopLevels* top, index_t entry, const char* keys, vint low,
                               vint high) noexcept nogil:
    return vselect_greater(_load_keys(keys, top.key_offsets[entry]), vsplat_int(top.thresholds[entry]), high, low)


cdef inline vint _evaluate_1_level(const TopLevels* top, index_t entry, const char* keys) noexcept nogil:
    cdef vint is_high = vgreater_int(_load_keys(keys, top.key_offsets[entry]), vsplat_int(top.thresholds[entry]))
    return vsplat_int(top.low_children[entry]) - is_high


cdef inline vint _evaluate_2_levels(const TopLevels* top, index_t entry, const char* keys) noexcept nogil:
    return _select_child(top, entry, keys, _evaluate_1_level(top, 2 * entry, keys),
                         _evaluate_1_level(top, 2 * entry + 1, keys))


cdef inline vint _evaluate_3_levels(const TopLevels* top, index_t entry, const char* keys) noexcept nogil:
    return _select_child(top, entry, keys, _evaluate_2_levels(top, 2 * entry, keys),
                         _evaluate_2_levels(top, 2 * entry + 1, keys))


cdef inline vint _evaluate_top_levels(const TopLevels* top, const char* keys) noexcept nogil:
    """Return the node that each of LANES rows reaches after TOP_LEVEL_COUNT levels."""
    return _select_child(top, 1, keys, _evaluate_3_levels(top, 2, keys), _evaluate_3_levels(top, 3, keys))


cdef inline Real _combine(const TreeParams* params, Real total, Real value) noexcept nogil:
    return max(total, value) if params.is_maximum else total + value


cdef inline void _accumulate_leaves(const TreeParams* params, const uint32_t* leaves, index_t row_count,
                                    Real* totals) noexcept nogil:
    """Combine one leaf for each row with that row's `totals`. `row_count` is a multiple of GROUP_SIZE."""
    cdef const uint32_t* value_offsets = params.nodes + VALUE_OFFSET
    cdef const Real* values = <const Real*>params.leaf_values
    cdef index_t group, row, i, stride = params.row_stride, target = 0
    cdef Real[GROUP_SIZE] scalars
    cdef const Real* leaf
    cdef Real* total
    if params.leaf_size == 1 and not params.is_maximum:
        for group in range(row_count // GROUP_SIZE):
            for i in range(GROUP_SIZE):
                scalars[i] = values[value_offsets[leaves[group * GROUP_SIZE + i]]]
            for i in range(GROUP_SIZE):
                totals[group * GROUP_SIZE + i] += scalars[i]
    elif sizeof(Real) == sizeof(float) and not params.is_maximum:
        while target < stride:
            for row in range(row_count):
                total, leaf = totals + row * stride + target, values + target + value_offsets[leaves[row]]
                vstore(<float*>total, vload(<float*>total) + vload(<const float*>leaf))
            target += LANES
    else:
        for row in range(row_count):
            total, leaf = totals + row * stride, values + value_offsets[leaves[row]]
            for target in range(params.leaf_size):
                total[target] = _combine(params, total[target], leaf[target])


cdef void _descend_groups(const uint32_t* nodes, uint32_t* leaves, index_t depth, const char* keys,
                          index_t group_bytes, index_t group_count) noexcept nogil:
    cdef uint32_t[CHAIN_COUNT] chains
    cdef index_t part, row, i, offset
    for part in range(group_count * GROUP_SIZE // CHAIN_COUNT):
        row = part * CHAIN_COUNT
        offset = row // GROUP_SIZE * group_bytes + row % GROUP_SIZE * sizeof(uint32_t)
        for i in range(CHAIN_COUNT):
            chains[i] = <uint32_t>make_opaque(leaves[i])
        _descend(nodes, chains, depth, <const char*>make_opaque(<index_t>(keys + offset)), True)
        for i in range(CHAIN_COUNT):
            (<volatile uint32_t*>leaves)[i] = chains[i]  # Scalar stores, which take fewer instructions than a vector.
        leaves += CHAIN_COUNT


cdef void _find_batch_leaves(const TreeParams* params, index_t tree, const char* keys, index_t group_count,
                             uint32_t* leaves) noexcept nogil:
    """Find the leaf of each row in one tree. Each stage is a loop of its own, so that it has every register."""
    cdef index_t group, i, group_bytes = params.column_count * GROUP_SIZE * sizeof(uint32_t)
    cdef TopLevels top
    if params.small_branch_counts[tree]:
        for group in range(group_count):
            _evaluate_small_tree(params.small_trees + tree, params.small_branch_counts[tree],
                                 keys + group * group_bytes, leaves + group * GROUP_SIZE)
        return
    top = params.top_levels[tree]  # The stores cannot alias a copy, so its broadcasts are hoisted.
    for group in range(group_count):
        for i in range(GROUP_SIZE // LANES):
            vstore(<float*>leaves + group * GROUP_SIZE + i * LANES,
                   vfrom_bits(_evaluate_top_levels(&top, keys + group * group_bytes + i * sizeof(vint))))
    if params.depths[tree] > TOP_LEVEL_COUNT:
        _descend_groups(params.nodes, leaves, params.depths[tree] - TOP_LEVEL_COUNT, keys, group_bytes, group_count)


cdef void _evaluate_block(const TreeParams* params, const Real* x, Real* result, index_t row_count,
                          char* scratch) noexcept nogil:
    """Evaluate up to `block_row_count` rows one tree at a time, so that each tree is read once."""
    cdef index_t group_count = (row_count + GROUP_SIZE - 1) // GROUP_SIZE, padded_row_count = group_count * GROUP_SIZE
    cdef index_t target_stride = padded_row_count if params.leaf_size == 1 else 1, target = 0, row, tree, i
    cdef index_t group_key_count = GROUP_SIZE * params.column_count
    cdef uint32_t* keys = <uint32_t*>scratch
    cdef uint32_t* leaves = keys + group_count * group_key_count
    cdef Real* totals = <Real*>(leaves + padded_row_count)
    for i in range(row_count // GROUP_SIZE):
        _compute_group_keys(params, x + i * GROUP_SIZE * params.feature_count, GROUP_SIZE, keys + i * group_key_count)
    if row_count % GROUP_SIZE:
        _compute_group_keys(params, x + (padded_row_count - GROUP_SIZE) * params.feature_count, row_count % GROUP_SIZE,
                            keys + (group_count - 1) * group_key_count)
    for i in range(padded_row_count * max(params.row_stride, params.target_count)):
        totals[i] = -INFINITY if params.is_maximum else 0
    for tree in range(params.tree_count):
        while tree >= params.first_trees[target + 1]:
            target += 1
        _find_batch_leaves(params, tree, <const char*>keys, group_count, leaves)
        _accumulate_leaves(params, leaves, padded_row_count, totals + target * target_stride)
    for row in range(row_count):
        for i in range(params.target_count):
            result[row * params.target_count + i] = totals[row * params.row_stride + i * target_stride]


cdef void _evaluate_groups(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const TreeParams* params = <const TreeParams*>arguments
    cdef char* scratch = params.scratch + thread * params.scratch_bytes
    cdef index_t row = start * GROUP_SIZE, row_count
    while row < end * GROUP_SIZE:
        row_count = min(params.block_row_count, min(end * GROUP_SIZE, params.row_count) - row)
        if params.is_double:
            _evaluate_block(params, <const double*>params.x + row * params.feature_count,
                            <double*>params.result + row * params.target_count, row_count, scratch)
        else:
            _evaluate_block(params, <const float*>params.x + row * params.feature_count,
                            <float*>params.result + row * params.target_count, row_count, scratch)
        row += params.block_row_count


cdef void _find_leaves(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    """Find the offset of one row's leaf values in each tree of the groups of trees from `start` to `end`."""
    cdef const RowTask* task = <const RowTask*>arguments
    cdef const uint32_t* nodes = task.params.nodes
    cdef uint32_t[GROUP_SIZE] chains
    cdef index_t group, i
    for group in range(start, end):
        memcpy(chains, task.params.roots + group * GROUP_SIZE, sizeof(chains))
        _descend(nodes, chains, task.params.group_depths[group], task.keys, False)
        for i in range(GROUP_SIZE):
            task.value_offsets[group * GROUP_SIZE + i] = nodes[<index_t>chains[i] + VALUE_OFFSET]


cdef inline void _reduce_leaves(const TreeParams* params, const uint32_t* value_offsets, Real* result) noexcept nogil:
    """Combine one row's leaves in registers, since a total in memory would wait for each store."""
    cdef const Real* values = <const Real*>params.leaf_values
    cdef index_t target = 0, tree
    cdef float[LANES] lanes
    cdef vfloat totals
    cdef Real total
    if Real is float:
        if params.leaf_size > 1 and not params.is_maximum:
            while target < params.target_count:
                totals = vsplat(0)
                for tree in range(params.tree_count):
                    totals = totals + vload(values + target + value_offsets[tree])
                vstore(lanes, totals)
                memcpy(result + target, lanes, min(params.target_count - target, <index_t>LANES) * sizeof(float))
                target += LANES
            return
    for target in range(params.target_count):
        total = -INFINITY if params.is_maximum else 0
        if params.leaf_size > 1:
            for tree in range(params.tree_count):
                total = _combine(params, total, values[value_offsets[tree] + target])
        else:
            for tree in range(params.first_trees[target], params.first_trees[target + 1]):
                total = _combine(params, total, values[value_offsets[tree]])
        result[target] = total


cdef void _evaluate_row(const TreeParams* params, const Real* x, Real* result, Context* context) noexcept nogil:
    cdef RowTask task = RowTask(params, params.scratch, <uint32_t*>(params.scratch + params.column_count * KEY_BYTES))
    cdef index_t column, group_count = (params.tree_count + GROUP_SIZE - 1) // GROUP_SIZE
    for column in range(params.column_count):
        (<uint32_t*>(params.scratch + column * KEY_BYTES))[0] = _convert_to_key(
            _encode_feature(params, params.columns + column, x), params.columns[column].nan_key
        )
    parallelize_range(context, _find_leaves, &task, group_count, params.total_depth * STEP_PICOSECONDS // 1000)
    if context.stop_status == OK:  # Otherwise tasks were skipped, and their offsets are not valid.
        _reduce_leaves(params, task.value_offsets, result)


cdef api int evaluate_trees(const TreeParams* params, Context* context) noexcept nogil:
    """A tree ensemble. A few rows are parallelized across trees, and more in groups with vectorized top levels."""
    cdef index_t row, row_nanoseconds, group_count = (params.row_count + GROUP_SIZE - 1) // GROUP_SIZE
    if params.row_count >= MIN_BATCH_ROW_COUNT:
        row_nanoseconds = (params.total_depth + params.column_count) * STEP_PICOSECONDS // 1000 + 1
        row_nanoseconds += params.tree_count * params.leaf_size // LANES
        return parallelize_range(context, _evaluate_groups, params, group_count, params.row_count * row_nanoseconds)
    for row in range(params.row_count):
        if params.is_double:
            _evaluate_row(params, <const double*>params.x + row * params.feature_count,
                          <double*>params.result + row * params.target_count, context)
        else:
            _evaluate_row(params, <const float*>params.x + row * params.feature_count,
                          <float*>params.result + row * params.target_count, context)
    return OK
