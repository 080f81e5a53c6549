"""The CPU's kernel selectors for each operation kind, in order of priority.

A selector may return DECLINED to pass an operation to the next one. The last, or else the kind's entry in
VIEW_SELECTORS, accepts every type and shape. Each is named relative to this package, and is imported with its kernels
only when an operation reaches it.
"""

import functools
import importlib

from nnrt.backend.lowering_context import KernelSelector
from nnrt.devices.cpu.generic.elementwise import ELEMENTWISE_KINDS

KERNEL_SELECTORS: dict[str, tuple[str, ...]] = {
    # Data movement.
    "concat": ("generic.short_axes.select_interleaving_concat",),
    # Elementwise operations.
    **dict.fromkeys(ELEMENTWISE_KINDS, ("generic.elementwise.select_generic_elementwise",)),
    "cast": ("generic.elementwise.select_generic_cast",),
    "fused_elementwise": ("elementwise.selection.select_fused_elementwise",),
    # Matrix products.
    "matmul": ("matmul.strided.select_strided_gemm_kernel", "generic.contractions.select_generic_matmul"),
    "attention": ("attention.online_softmax.select_online_attention", "matmul.attention.select_attention_kernel"),
    "ranged_attention": ("attention.online_softmax.select_ranged_attention",),
    "rotary": ("attention.rotary.select_rotary",),
    **dict.fromkeys(("update_cache", "store_cache"), ("attention.caches.select_update_cache",)),
    "dense": ("matmul.dense.select_packed_gemm_kernel",),
    "grouped_dense": ("matmul.grouped.select_grouped_dense",),
    "grouped_weight_only_gemm": ("matmul.grouped.select_grouped_weight_only_gemm",),
    "selected_product": ("matmul.screening.select_selected_product",),
    # Convolutions, pools and resampling.
    "conv": ("convolution.fused_conv.select_conv", "generic.contractions.select_generic_conv"),
    "conv_transpose": ("generic.contractions.select_generic_conv_transpose",),
    "pool": (
        "convolution.pooling.select_pool",
        "quantized.reductions.select_quantized_max_pool",
        "generic.contractions.select_generic_pool",
    ),
    "resample": ("convolution.resampling.select_resample", "generic.contractions.select_generic_resample"),
    "grid_sample": ("generic.grid_sampling.select_grid_sample",),
    "fused_conv": ("convolution.strassen_conv.select_strassen_conv", "convolution.fused_conv.select_fused_conv"),
    "masked_conv": ("convolution.fused_conv.select_conv", "generic.contractions.select_generic_conv"),
    "fold_windows": ("convolution.symmetric_filters.select_fold_windows",),
    "unpack": ("convolution.polyphase.select_unpack",),
    "virtual_concat": ("convolution.virtual_concat.select_virtual_concat",),
    "bilinear": ("convolution.resampling.select_bilinear",),
    "depth_first_group": ("convolution.depth_first_fusion.select_depth_first",),
    # Quantized operations.
    "quantized_gemm": (
        "quantized.depthwise.select_quantized_depthwise",
        "quantized.gemm_selection.select_qgemm_small_n",
        "quantized.gemm_selection.select_qgemv",
        "quantized.gemm_selection.select_packed_qgemm",
        "quantized.gemm_selection.select_dynamic_qgemm",
    ),
    "quantized_add": ("quantized.elementwise.select_quantized_add",),
    "quantized_multiply": ("quantized.elementwise.select_quantized_multiply",),
    "quantize_rows": ("quantized.elementwise.select_quantize",),
    "fit_quantization": ("quantized.elementwise.select_fit_quantization",),
    "quantized_gemm_to_int32": (
        "quantized.gemm_selection.select_qgemv",
        "quantized.gemm_selection.select_packed_qgemm",
        "quantized.gemm_selection.select_dynamic_qgemm",
    ),
    "quantized_gemm_to_float": (
        "quantized.gemm_selection.select_qgemv",
        "quantized.gemm_selection.select_packed_qgemm",
    ),
    "quantized_conv_depthwise": ("quantized.conv_depthwise_fusion.select_conv_depthwise",),
    "quantized_softmax": ("quantized.reductions.select_quantized_softmax",),
    "quantized_sum": ("quantized.reductions.select_quantized_sum",),
    "table_lookup": ("quantized.lookup_tables.select_table_lookup",),
    "table_lookup_per_column": ("quantized.lookup_tables.select_column_table_lookup",),
    "weight_only_gemm": (
        "quantized.block_gemm.select_integer_block_gemm",
        "quantized.weight_only.select_weight_only_gemm",
    ),
    # Indexing.
    "take": ("generic.lookups.select_take_view", "generic.indexing.select_take"),
    "scatter": ("generic.indexing.select_scatter",),
    "positions": ("generic.indexing.select_positions",),
    "nonzero": ("generic.indexing.select_nonzero",),
    # Sequences and random numbers.
    "iota": ("generic.indexing.select_iota",),
    "uniform": ("generic.indexing.select_uniform",),
    "entropy": ("generic.indexing.select_entropy",),
    # Reductions, scans and normalization.
    "reduce": ("generic.axis_kernels.select_reduce", "generic.reductions.select_generic_reduce"),
    "fused_reduce": ("generic.axis_kernels.select_reduce",),
    "arg_reduce": ("generic.axis_kernels.select_arg_reduce",),
    "cumulate": ("generic.reductions.select_generic_cumulate",),
    "softmax": ("generic.axis_kernels.select_softmax",),
    "normalize_rows": ("generic.normalization.select_normalize_rows",),
    # Sorting and Fourier transforms.
    "sort": ("generic.sorting.select_sort",),
    "top_k": ("generic.sorting.select_top_k",),
    "non_max_suppression": ("generic.suppression.select_non_max_suppression",),
    "fft": ("generic.fourier.select_fft",),
    # Decision trees.
    "tree_ensemble": ("trees.select_tree_ensemble",),
    # Extensions.
    "native": ("extensions.select_extension_call",),
}


@functools.cache
def load_selector(name: str) -> KernelSelector:
    """Import and return the selector `name`, an entry of KERNEL_SELECTORS."""
    module_name, _, function_name = name.rpartition(".")
    selector: KernelSelector = getattr(importlib.import_module(f".{module_name}", __package__), function_name)
    return selector
