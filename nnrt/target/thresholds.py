"""The sizes at which the planner and the executor switch to another algorithm.

No threshold changes a result beyond rounding. Those that depend on a cache shrink on processors with a smaller one.
Tests scale them all down, so that small graphs take the paths of large ones.
"""

import contextlib
from collections.abc import Iterator
from copy import replace
from typing import Literal

from msgspec import Struct, structs

from nnrt.target.caches import KIB, MIB, CacheSizes
from nnrt.target.cpu_target import CPU_TARGET

# The cache level that each cache-dependent threshold was tuned for.
_CACHE_LEVELS: dict[str, Literal[1, 2, 3]] = {
    "iteration_block_bytes": 2,
    "fused_loop_weight_bytes": 1,
    "min_epilogue_size": 1,
    "l1_weight_bytes": 1,
    "l2_weight_bytes": 2,
    "large_model_bytes": 2,
    "uncached_model_bytes": 3,
    "max_dequantized_size": 1,
    "strassen_block_bytes": 3,
    "min_depth_first_bytes": 2,
    "convolution_block_size": 1,
    "tree_block_bytes": 2,
    "integer_winograd_block_bytes": 2,
}


class Thresholds(Struct):
    """A name ends in its unit. `size` counts elements, and `work` counts multiply-adds."""

    # Loops and batches.
    # The largest batched tensor, so that a block stays in L2 with the weights.
    iteration_block_bytes: int = 128 * KIB
    batch_chunk_bytes: int = MIB
    light_weight_bytes: int = MIB  # Weights that cost little to read again for each chunk of a batch.
    fused_loop_weight_bytes: int = 24 * KIB  # The weights of all fused loops stay in L1.
    min_split_weight_bytes: int = 8 * KIB  # Smaller weights take less time than the addition that a split needs.
    min_row_update_size: int = 512  # Below this, selecting every element is faster than indexing and copying one row.
    min_swap_bytes: int = 16 * KIB  # A smaller carry is copied rather than double-buffered.

    # Rows that reach no output.
    min_sliced_product_work: int = 1 << 14  # Smaller products take less time than the extra slices may.
    min_compacted_rows: int = 32  # Products of fewer rows are bound by reading the weights.
    min_compacted_element_work: int = 512  # For each gathered element, so that the gathers add about 1% at most.

    # Elementwise operations and copies.
    max_gathered_size: int = 64  # Above this, a blocked transposing copy beats gathering each vector.
    min_packed_size: int = 256  # Fewer elements do not amortize a call to a copy kernel.
    min_broadcast_product_size: int = 1024  # Smaller sums do not amortize a matrix product's set-up.
    # A smaller result is still in L1 when a separate elementwise kernel reads it.
    min_epilogue_size: int = 4096

    # Matrix products.
    l1_weight_bytes: int = 32 * KIB
    l2_weight_bytes: int = 512 * KIB
    # Weights this far beyond L2 are bandwidth-bound in any layout. They use the layout for many rows, which the
    # runtime's plans for other shapes then share.
    large_model_bytes: int = 4 * MIB
    # Beyond a core's part of L3. Aggressive prefetching then gains 45% at 16 rows; from L3 it loses 12%.
    uncached_model_bytes: int = 16 * MIB
    max_merged_weight_bytes: int = 64 * KIB  # A call costs about as much as reading 2 KiB of weights.
    min_input_copy_work: int = 1 << 15  # Copying the input of a smaller product takes as long as computing it.
    max_dequantized_size: int = 8 * KIB  # This many weights fit in L1 as float32.
    # With Winograd's inner product, Strassen's method gains from these sizes on. Alone, it needs twice these sizes.
    min_strassen_rows: int = 48  # For the largest weights. Small ones need twice as many.
    min_strassen_axis_size: int = 96
    # The packed sums of one row block. Reading them from L3 costs less than forming the sums of the weights more often.
    strassen_block_bytes: int = 1536 * KIB
    # Skipping zero inputs needs enough rows to amortize loading the weights into L1, and enough inputs for each tile.
    min_sparse_input_rows: int = 16
    min_sparse_input_depth: int = 48
    min_grouped_weight_size: int = 2048  # Gathering a smaller matrix costs less than a call of a packed kernel.
    # Screening an argmax saves reading half to three quarters of each column, and adds about 2 ns for each.
    min_screened_weight_bytes: int = 8 * MIB
    min_screened_depth: int = 256
    min_screened_columns_per_result: int = 256  # Each result of a top-k typically has 10 to 30 candidates.
    min_online_attention_keys: int = 64  # With fewer keys, transposing the queries and results outweighs the gain.
    min_online_head_size: int = 32  # For one query. With heads of 16, the online softmax takes twice as long.
    min_column_table_rows: int = 128  # With fewer rows, reading a table for each column takes longer than computing.

    # Convolutions and pools.
    # A smaller result stays in L2 without fusion: fusing from 256 KiB lost 1 to 4%.
    min_depth_first_bytes: int = 512 * KIB
    min_parallel_depth_first_bytes: int = 64 * KIB  # Threads also gain from fewer barriers: up to 12% on two.
    convolution_block_size: int = 4096  # A block's result and input stay in L1.
    max_window_matrix_bytes: int = 4 * MIB  # The largest copy of a convolution's windows for Strassen's method.
    min_shared_filter_bytes: int = 2 * MIB  # If all threads together would read this much, each takes some filters.
    # If Winograd's transform would add this much to the weights for each block that reads them, the blocks apply it.
    min_run_time_transform_bytes: int = 2 * MIB
    min_mapped_fallback_bytes: int = 256 * KIB  # Winograd's fallback packs larger weights only when it runs.
    min_folded_tap_size: int = 64  # Shorter symmetric filters save less than folding the windows costs.
    pool_block_positions: int = 128
    min_vectorized_sample_channel_size: int = 8  # Fewer channels are sampled faster one plane at a time.

    # Decision trees.
    tree_block_bytes: int = 128 * KIB  # The keys and totals of one block of rows.

    # Quantized products on x86 without VNNI. Smaller ones do not amortize packing or transforming their input.
    min_int16_block_depth_size: int = 32
    min_int16_block_rows: int = 8
    min_shared_int16_block_size: int = 256 * KIB  # Weights of this size use int16 blocks for any row count.
    min_int16_block_panels: int = 4
    max_small_k_block_depth_size: int = 112
    min_small_k_block_panels: int = 2
    min_small_k_block_rows: int = 32
    min_integer_winograd_channel_size: int = 16
    integer_winograd_block_bytes: int = 384 * KIB  # Transformed inputs and products.

    # The largest operations that use a serial kernel, which does not consult the thread pool.
    serial_copy_bytes: int = 64 * KIB
    serial_fused_size: int = 1 << 13
    serial_elementwise_size: int = 1 << 15
    serial_product_work: int = 1 << 19
    serial_weight_size: int = 1 << 21

    # The CUDA device. Products of at least this many multiply-adds go to cuBLAS.
    min_cublas_work: int = 1 << 26
    min_costly_cublas_work: int = 1 << 28  # For a convolution, or a product in a loop.
    max_single_block_work: int = 1 << 15  # One block reads this many elements in the time of a grid barrier.
    max_repeated_work: int = 1 << 18  # Every block of a loop repeats a call of one block, to skip a grid barrier.
    min_query_tile_threads: int = 1 << 16  # An attention that still has this many threads gives each several queries.
    min_cuda_winograd_work: int = 1 << 30  # Less does not repay the two transforms' launches.
    min_cuda_winograd_channels: int = 48  # With fewer, the transforms' memory traffic exceeds the saving.
    min_batched_elementwise_size: int = 1 << 18  # From here, each thread keeps several loads in flight.

    def fit_to_caches(self, caches: CacheSizes) -> Thresholds:
        """Return a copy in which each cache-dependent threshold is scaled down to `caches`."""
        fitted = {name: caches.fit_to_level(level, getattr(self, name)) for name, level in _CACHE_LEVELS.items()}
        return replace(self, **fitted)

    def scale(self, factor: float) -> Thresholds:
        """Return a copy with every threshold multiplied by `factor`, and at least 1."""
        return Thresholds(*(max(round(value * factor), 1) for value in structs.astuple(self)))


class ExecutorOverrides:
    """Test settings that a frame reads when it is created. They do not affect plans."""

    parallel_nanoseconds = 0
    """Parallelize every kernel that takes at least this long. With 0, each frame tunes its own threshold."""


thresholds = Thresholds().fit_to_caches(CPU_TARGET.caches)
executor_overrides = ExecutorOverrides()


@contextlib.contextmanager
def override_thresholds(replacement: Thresholds, parallel_nanoseconds: int = 0) -> Iterator[None]:
    """Plan with `replacement`. Frames created meanwhile use `parallel_nanoseconds`: see ExecutorOverrides."""

    def assign_thresholds(source: Thresholds) -> None:
        for name, value in structs.asdict(source).items():
            setattr(thresholds, name, value)

    previous = replace(thresholds)
    assign_thresholds(replacement)
    executor_overrides.parallel_nanoseconds = parallel_nanoseconds
    try:
        yield
    finally:
        assign_thresholds(previous)
        executor_overrides.parallel_nanoseconds = 0
