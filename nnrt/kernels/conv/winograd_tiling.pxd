# The Winograd tiling of a block along one axis. A dilated axis is `dilation` interleaved undilated ones.

from nnrt.kernels.abi cimport index_t


cdef struct WinogradTiling:
    index_t tile_count
    index_t input_tile_count  # Includes the tiles that only later chunks read.
    index_t dilation
    index_t group_advance  # The distance from the last tile of an interleaved group to the first tile of the next.
    index_t outputs  # Output positions per tile.
    index_t extent  # Input positions per tile, over all of its chunks.


cdef inline void advance_tile(const WinogradTiling* tiling, index_t* start, index_t* phase) noexcept nogil:
    phase[0] += 1
    if phase[0] < tiling.dilation:
        start[0] += 1
    else:
        start[0], phase[0] = start[0] + tiling.group_advance, 0
