"""Guards, scales and packs the rows of A as the seven sums that strassen.pyx multiplies."""

from libc.math cimport fabsf

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.functions cimport vsum, vswap_lanes
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vfloat, vfrom_bits, vlane, vlane_indices, vload, vload_part, vsplat, vsplat_int, vstore,
)

cdef enum:
    # The limit on a row's error energy, relative to its signal energy. Ordinary rows give 1 to 2.
    MAX_ENERGY_RATIO = 16
    # The limit on a sum of a0 * a1, which is typically 20. At both limits, the error is under 1e-4 of a typical output.
    MAX_CORRECTION = 128


cdef inline float _measure_row(const PackedBlock* block, const float* row) noexcept nogil:
    """Return a power of two near the RMS of `row`, or 0 if the row would lose accuracy. A NaN fails the test."""
    cdef const float* signal_weights = block.signal_weights + block.k
    cdef const float* error_weights = block.error_weights + block.k
    cdef const float* later_row = row + 4 * block.a_row_stride
    cdef index_t depth = 2 * block.half_depth, k = 0
    cdef vfloat[4] signal, error
    cdef vfloat x
    cdef int j
    for j in range(4):
        signal[j] = error[j] = vsplat(0)
    while k + 4 * LANES <= depth:
        prefetch_rows(later_row + k, 0, 1, 4 * LANES)
        for j in range(4):
            x = vload(row + k) * vload(row + k)
            signal[j], error[j] = signal[j] + x * vload(signal_weights + k), error[j] + x * vload(error_weights + k)
            k += LANES
    while k < depth:
        x = vload_part(row + k, min(depth - k, <index_t>LANES))
        x = x * x
        signal[0], error[0] = signal[0] + x * vload(signal_weights + k), error[0] + x * vload(error_weights + k)
        k += LANES
    cdef float signal_energy = vsum((signal[0] + signal[1]) + (signal[2] + signal[3]))
    cdef float error_energy = vsum((error[0] + error[1]) + (error[2] + error[3]))
    if not (<float>1e-30 < error_energy < <float>1e30 and error_energy < MAX_ENERGY_RATIO * signal_energy):
        return 0
    # Halving the biased exponent takes the square root.
    return vlane(vfrom_bits(((vbits(vsplat(error_energy / depth)) >> 24) + vsplat_int(64)) << 23), 0)


cdef inline vfloat _get_row_factors(float scale) noexcept nogil:
    """Return the inverse of `scale`, negated in every fourth lane, or zeros if `scale` is 0."""
    cdef vfloat factors = invert_power_of_two(vsplat(scale)) if scale else vsplat(0)
    return vfrom_bits(vbits(factors) | (vlane_indices() & vlane_indices() >> 1) << 31)


cdef inline void _pack_vectors(float* target, index_t stride, vfloat* corrections, vfloat a11, vfloat a12, vfloat a21,
                               vfloat a22) noexcept nogil:
    cdef vfloat[PRODUCT_COUNT] sums
    cdef int product
    sums[M1], sums[M2], sums[M3], sums[M4] = a11 + a22, a21 + a22, a11, a22
    sums[M5], sums[M6], sums[M7] = a11 + a12, a21 - a11, a12 - a22
    for product in range(PRODUCT_COUNT):
        vstore(target + product * stride, sums[product])
        corrections[product] = corrections[product] + sums[product] * vswap_lanes(sums[product], 1)


cdef inline float _pack_row_pair(PackedBlock* block, index_t pair, const float* even_row, float even_scale,
                                 const float* odd_row, float odd_scale) noexcept nogil:
    """Store the seven sums of a pair of rows and their corrections, and return the largest magnitude of those."""
    cdef float* target = block.input_sums + pair // TILE_PAIRS * block.tile_stride + pair % TILE_PAIRS * CHUNK_DEPTH
    cdef index_t half_depth = block.half_depth, stride = block.product_stride, k = 0, count
    cdef vfloat even_factors = _get_row_factors(even_scale), odd_factors = _get_row_factors(odd_scale)
    cdef vfloat[PRODUCT_COUNT] corrections
    cdef float max_correction = 0
    cdef int product, j
    for product in range(PRODUCT_COUNT):
        corrections[product] = vsplat(0)
    while k + CHUNK_DEPTH <= half_depth:
        for j in range(CHUNK_DEPTH // LANES):
            _pack_vectors(
                target + j * LANES, stride, corrections,
                even_factors * vload(even_row + k), even_factors * vload(even_row + half_depth + k),
                odd_factors * vload(odd_row + k), odd_factors * vload(odd_row + half_depth + k),
            )
            k += LANES
        target += TILE_PAIRS * CHUNK_DEPTH
    while k < half_depth:
        count = min(half_depth - k, <index_t>LANES)
        _pack_vectors(
            target, stride, corrections,
            even_factors * vload_part(even_row + k, count), even_factors * vload_part(even_row + half_depth + k, count),
            odd_factors * vload_part(odd_row + k, count), odd_factors * vload_part(odd_row + half_depth + k, count),
        )
        target, k = target + LANES, k + LANES
    for product in range(PRODUCT_COUNT):
        block.corrections[product][pair] = <float>0.5 * vsum(corrections[product])
        max_correction = max(max_correction, fabsf(block.corrections[product][pair]))
    return max_correction


cdef void pack_block(PackedBlock* block) noexcept nogil:
    cdef index_t row_stride = block.a_row_stride, tile_count = count_tiles(block.row_count), row
    cdef index_t packed_row_count = min(block.row_count, tile_count * TILE_ROWS), pair
    cdef const float* a = block.a + block.row * row_stride + block.k
    cdef float* scales = block.row_scales
    cdef float max_correction
    block.tile_stride = TILE_PAIRS * ((block.half_depth + CHUNK_DEPTH - 1) & -CHUNK_DEPTH)
    block.product_stride = tile_count * block.tile_stride + PRODUCT_PADDING
    block.pair_count, block.has_direct_rows = 0, False
    # Packing lags by one pair, to hide the latency of the sums of squares.
    for pair in range(-1, (block.row_count + 1) // 2):
        for row in range(2 * pair + 2, 2 * pair + 4):
            scales[row] = _measure_row(block, a + row * row_stride) if row < packed_row_count else 0
            block.has_direct_rows |= row < block.row_count and not scales[row]
        row = 2 * pair
        if pair < 0 or not (scales[row] or scales[row + 1]):
            continue
        max_correction = _pack_row_pair(  # A row that is left out is replaced by zero times the other.
            block, block.pair_count, a + (row if scales[row] else row + 1) * row_stride, scales[row],
            a + (row + 1 if scales[row + 1] else row) * row_stride, scales[row + 1],
        )
        if block.uses_inner_product and max_correction > MAX_CORRECTION:
            scales[row], scales[row + 1], block.has_direct_rows = 0, 0, True
        else:
            block.pair_rows[block.pair_count] = row
            block.pair_count += 1
    pair = block.pair_count
    while pair % TILE_PAIRS:  # Uninitialized sums could be subnormal, and so slow.
        _pack_row_pair(block, pair, block.error_weights, 0, block.error_weights, 0)
        pair += 1
