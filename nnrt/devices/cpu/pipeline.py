"""The CPU backend's pass pipeline. Passes run in the order of PASSES, and try their rules in the order listed.

The passes for one family of operations are in groups, so that a model without that family does not import them.
"""

import functools
from collections.abc import Sequence

from nnrt.devices.cpu import graph_predicates
from nnrt.devices.cpu.elementwise.fusion import fuse_elementwise
from nnrt.devices.cpu.generic.axis_kernels import (
    drop_softmax_before_argmax,
    fuse_addition_into_sum,
    fuse_product_into_sum,
    simplify_max_of_softmax,
)
from nnrt.devices.cpu.generic.broadcast_sums import fuse_exponential_sum, put_long_axis_last, replace_sum_with_matmul
from nnrt.devices.cpu.generic.elementwise import combine_masks_as_bytes, expand_wide_quantization, fuse_clip
from nnrt.devices.cpu.generic.lookups import fold_elementwise_into_table, replace_scatter_with_update
from nnrt.devices.cpu.generic.normalization import (
    expand_normalize,
    fuse_residual_into_normalize,
    fuse_scale_and_bias_into_normalize,
)
from nnrt.devices.cpu.generic.reductions import expand_mean, expand_softmax
from nnrt.devices.cpu.generic.short_axes import tile_elementwise_constants
from nnrt.devices.cpu.matmul.dense import convert_to_dense, fold_consecutive_dense, hoist_reshape_above_dense
from nnrt.devices.cpu.matmul.epilogue import make_elementwise_epilogue_rules, make_epilogue_rules, make_leaky_relu_rules
from nnrt.devices.cpu.matmul.horizontal_fusion import fuse_horizontally
from nnrt.devices.cpu.matmul.weight_layout import choose_weight_layouts
from nnrt.devices.cpu.subnormals import mark_subnormal_expressions
from nnrt.passes import Pass, Pipeline, layout
from nnrt.passes.batch_chunking import chunk_batches
from nnrt.passes.driver import PassGroup, make_kind_predicate, pass_group
from nnrt.passes.hoisting import hoist_invariants
from nnrt.passes.rewriting import make_rewrite_pass

_FLOAT_OUTPUT_QGEMM_KINDS = ("quantized_gemm_to_float", "weight_only_gemm")


@pass_group(graph_predicates.has_float16_values)
def _widen_float16() -> Sequence[Pass]:
    from nnrt.devices.cpu.half_precision import widen_float16

    return [Pass("widen_float16", widen_float16, is_required=True)]


@pass_group(graph_predicates.has_masked_softmax)
def _skip_padded_tokens() -> Sequence[Pass]:
    from nnrt.passes.dead_rows.padding_compaction import compact_padded_tokens

    return [Pass("compact_padded_tokens", compact_padded_tokens)]


@pass_group(graph_predicates.has_gather_from_stack)
def _group_gathered_products() -> Sequence[Pass]:
    from nnrt.devices.cpu.matmul.grouped import group_gathered_product

    return [make_rewrite_pass("group_gathered_products", [group_gathered_product])]


@pass_group(graph_predicates.has_gather_by_matrix)
def _simplify_relative_positions() -> Sequence[Pass]:
    from nnrt.devices.cpu.matmul.relative_positions import drop_ungathered_columns, hoist_product_above_take

    return [make_rewrite_pass("simplify_relative_positions", [hoist_product_above_take, drop_ungathered_columns])]


@pass_group(graph_predicates.has_quantized_values)
def _convert_quantized_operations() -> Sequence[Pass]:
    """Convert QDQ node units to quantized operations, and dequantize the constants that remain."""
    from nnrt.devices.cpu.quantized.conv_depthwise_fusion import fuse_conv_depthwise, use_channel_blocked_layout
    from nnrt.devices.cpu.quantized.elementwise import QUANTIZED_ELEMENTWISE_RULES
    from nnrt.devices.cpu.quantized.gemm_rewrites import (
        INTEGER_GEMM_RULES,
        REQUANTIZATION_RULES,
        pack_quantized_positions,
        repeat_multiplied_channels,
    )
    from nnrt.devices.cpu.quantized.int8_to_uint8 import convert_int8_to_uint8
    from nnrt.devices.cpu.quantized.lookup_tables import build_column_lookup_tables, build_lookup_table
    from nnrt.devices.cpu.quantized.pruning import prune_dead_channels
    from nnrt.devices.cpu.quantized.qdq_propagation import QDQ_PROPAGATION_RULES, dequantize_constant
    from nnrt.devices.cpu.quantized.reductions import QUANTIZED_REDUCTION_RULES
    from nnrt.devices.cpu.quantized.weight_only import WEIGHT_ONLY_RULES, dequantize_other_blocks

    return (
        make_rewrite_pass("propagate_quantization", QDQ_PROPAGATION_RULES),
        Pass("convert_int8_to_uint8", convert_int8_to_uint8),
        make_rewrite_pass(
            "requantize",
            [build_lookup_table],
            QUANTIZED_ELEMENTWISE_RULES,
            [build_column_lookup_tables],
            QUANTIZED_REDUCTION_RULES,
            REQUANTIZATION_RULES,
        ),
        make_rewrite_pass("expand_channel_multipliers", [repeat_multiplied_channels], is_required=True),
        make_rewrite_pass("prune_quantized_channels", [prune_dead_channels], once=True),
        make_rewrite_pass("fuse_quantized_layers", [fuse_conv_depthwise], once=True),
        make_rewrite_pass("choose_quantized_layouts", [use_channel_blocked_layout, pack_quantized_positions]),
        make_rewrite_pass("convert_to_integer_matmul", INTEGER_GEMM_RULES, WEIGHT_ONLY_RULES),
        make_rewrite_pass("dequantize_constants", [dequantize_constant]),
        make_rewrite_pass("dequantize_blocks", [dequantize_other_blocks], is_required=True),
        make_rewrite_pass(
            "fuse_quantized_epilogues",
            make_epilogue_rules(*_FLOAT_OUTPUT_QGEMM_KINDS),
            make_leaky_relu_rules("weight_only_gemm"),
        ),
    )


@pass_group(graph_predicates.has_window_operation)
def _fuse_convolutions() -> Sequence[Pass]:
    """Simplify convolutions and pools, then fuse each convolution with its input scale, bias and activation."""
    from nnrt.devices.cpu.convolution.dilated_taps import split_dilated_taps
    from nnrt.devices.cpu.convolution.fused_conv import (
        convert_to_fused_conv,
        fuse_input_leaky_relu,
        reorder_shuffled_filters,
    )
    from nnrt.devices.cpu.convolution.gated_inputs import fold_gate_into_weights
    from nnrt.devices.cpu.convolution.polyphase import (
        decompose_conv_transpose,
        fold_stride_into_channels,
        hoist_elementwise_above_unpack,
        pack_positions,
    )
    from nnrt.devices.cpu.convolution.pooling import split_separable_pool
    from nnrt.devices.cpu.convolution.resampling import fuse_bilinear, hoist_transpose_above_bilinear
    from nnrt.devices.cpu.convolution.rewrites import (
        drop_padding_taps,
        fold_input_scale,
        fold_padding,
        hoist_elementwise_above_reshape,
        replace_conv_with_matmul,
        replace_depthwise_with_multiply,
        split_3d_window,
        widen_groups,
    )
    from nnrt.devices.cpu.convolution.symmetric_filters import fold_symmetric_filters
    from nnrt.devices.cpu.convolution.upsample_reordering import (
        hoist_bias_above_upsampling,
        hoist_conv_above_upsampling,
        hoist_mean_above_upsampling,
        split_conv_over_concat,
    )
    from nnrt.passes.pooling import replace_global_pool_with_reduce

    simplification_rules = (
        replace_global_pool_with_reduce,
        split_separable_pool,
        fuse_bilinear,
        fold_padding,
        fold_symmetric_filters,
        drop_padding_taps,
        split_dilated_taps,
        split_3d_window,
        hoist_elementwise_above_reshape,
        replace_depthwise_with_multiply,
        widen_groups,
        hoist_conv_above_upsampling,
        hoist_bias_above_upsampling,
        hoist_mean_above_upsampling,
        replace_conv_with_matmul,
        decompose_conv_transpose,
        pack_positions,
        fold_stride_into_channels,
        hoist_elementwise_above_unpack,
    )
    return (
        make_rewrite_pass("simplify_convolutions", simplification_rules),
        make_rewrite_pass(
            "fuse_convolutions",
            [fold_input_scale, convert_to_fused_conv],
            make_epilogue_rules("fused_conv"),
            make_leaky_relu_rules("fused_conv"),
        ),
        make_rewrite_pass("fuse_convolution_inputs", [fuse_input_leaky_relu, split_conv_over_concat]),
        make_rewrite_pass("reorder_convolution_outputs", [reorder_shuffled_filters, hoist_transpose_above_bilinear]),
        make_rewrite_pass("fold_gates", [fold_gate_into_weights], once=True),
    )


def _make_attention_group(pass_name: str) -> PassGroup:
    @pass_group(graph_predicates.has_attention)
    def load_passes() -> Sequence[Pass]:
        from nnrt.devices.cpu.matmul.attention import fuse_attention, fuse_attention_output_transpose

        return [make_rewrite_pass(pass_name, [fuse_attention, fuse_attention_output_transpose])]

    return load_passes


@pass_group(make_kind_predicate(*_FLOAT_OUTPUT_QGEMM_KINDS))
def _fuse_quantized_elementwise() -> Sequence[Pass]:
    return [
        make_rewrite_pass(
            "fuse_quantized_elementwise", make_elementwise_epilogue_rules(*_FLOAT_OUTPUT_QGEMM_KINDS), once=True
        )
    ]


@pass_group(graph_predicates.has_window_operation)
def _fuse_convolution_groups() -> Sequence[Pass]:
    from nnrt.devices.cpu.convolution.depth_first_fusion import fuse_depth_first
    from nnrt.devices.cpu.convolution.fused_conv import drop_residual_padding
    from nnrt.devices.cpu.convolution.virtual_concat import read_concat_parts

    return (
        make_rewrite_pass("fuse_convolution_elementwise", make_elementwise_epilogue_rules("fused_conv"), once=True),
        make_rewrite_pass("simplify_residuals", [drop_residual_padding], once=True),
        make_rewrite_pass("elide_concats", [read_concat_parts], once=True),
        Pass("fuse_depth_first", fuse_depth_first),
    )


@pass_group(graph_predicates.has_selection_and_large_product)
def _screen_products() -> Sequence[Pass]:
    from nnrt.devices.cpu.matmul.screening import screen_products

    description = "Rewrite the argmax or top-k of a product into one of its int8 bounds and its exact candidates."
    return [Pass("screen_products", screen_products, rule_descriptions={"screen_product": description})]


@pass_group(make_kind_predicate("quantize"))
def _select_standalone_quantize() -> Sequence[Pass]:
    from nnrt.devices.cpu.quantized.elementwise import convert_to_quantize_rows

    return [make_rewrite_pass("select_standalone_quantize", [convert_to_quantize_rows], once=True)]


@pass_group(make_kind_predicate("dft"))
def _expand_transforms() -> Sequence[Pass]:
    from nnrt.devices.cpu.generic.fourier import expand_dft

    return [make_rewrite_pass("expand_transforms", [expand_dft], is_required=True)]


@pass_group(make_kind_predicate("top_k"))
def _specialize_selections() -> Sequence[Pass]:
    from nnrt.devices.cpu.generic.sorting import replace_top_k_with_sort

    return [make_rewrite_pass("specialize_selections", [replace_top_k_with_sort])]


@pass_group(make_kind_predicate("concat"))
def _share_concatenations() -> Sequence[Pass]:
    from nnrt.devices.cpu.generic.growing_concats import share_growing_concats

    return [Pass("share_growing_concats", share_growing_concats)]


@pass_group(make_kind_predicate("while"))
def _fuse_loops() -> Sequence[Pass]:
    from nnrt.passes.loop_fusion import fuse_loops

    return [Pass("fuse_loops", fuse_loops)]


_EXPANSION_RULES = (
    expand_wide_quantization,
    expand_mean,
    expand_softmax,
    expand_normalize,
)
_SPECIALIZATION_RULES = (
    fold_elementwise_into_table,
    replace_scatter_with_update,
    fuse_clip,
    combine_masks_as_bytes,
    drop_softmax_before_argmax,
    simplify_max_of_softmax,
    fuse_addition_into_sum,
    fuse_product_into_sum,
    fuse_residual_into_normalize,
    fuse_scale_and_bias_into_normalize,
)

PASSES: Pipeline = (
    # Convert float16 arithmetic to float32, group experts' rows, skip padded tokens, and split large batches.
    _widen_float16,
    _group_gathered_products,
    _skip_padded_tokens,
    Pass("chunk_batches", chunk_batches),
    # Rewrite reductions over broadcast arithmetic, such as distances and matrix products.
    Pass(
        "put_long_axis_last",
        put_long_axis_last,
        rule_descriptions={
            "transpose_broadcast": "Rewrite a broadcast with a short last axis into a transposed one and a transpose."
        },
    ),
    make_rewrite_pass("recognise_matmuls", [replace_sum_with_matmul, fuse_exponential_sum]),
    _convert_quantized_operations,
    layout.DROP_UNIT_TRANSPOSES,
    _fuse_convolutions,
    # Fuse attention, and convert products with constant weights to dense operations with epilogues.
    _simplify_relative_positions,
    _make_attention_group("fuse_attention_patterns"),
    _screen_products,
    make_rewrite_pass(
        "fuse_dense",
        [convert_to_dense, hoist_reshape_above_dense, fold_consecutive_dense],
        make_epilogue_rules("dense"),
        make_leaky_relu_rules("dense"),
    ),
    Pass(
        "fuse_horizontally",
        fuse_horizontally,
        rule_descriptions={"merge_sibling_dense": "Merge `dense` operations that share a one-row input."},
    ),
    # Expand the operations that have no kernel, and match the patterns that have a specialized one.
    _expand_transforms,
    make_rewrite_pass("expand_operations", _EXPANSION_RULES, is_required=True),
    _specialize_selections,
    make_rewrite_pass("specialize_operations", _SPECIALIZATION_RULES),
    _select_standalone_quantize,
    # Fuse elementwise operations into expressions, after hoisting loop invariants.
    Pass("hoist_invariants", hoist_invariants),
    Pass("fuse_elementwise", fuse_elementwise),
    Pass("wrap_single_elementwise", functools.partial(fuse_elementwise, skip_grouping=True), is_required=True),
    Pass("mark_subnormal_expressions", mark_subnormal_expressions),
    _share_concatenations,
    # Fuse expressions into the epilogues of their producers, and convolutions into depth-first groups.
    _fuse_quantized_elementwise,
    _fuse_convolution_groups,
    _make_attention_group("fuse_attention_with_elementwise"),
    make_rewrite_pass("fuse_dense_elementwise", make_elementwise_epilogue_rules("dense"), once=True),
    # Choose the layouts of constants for the final operations, and fuse loops.
    Pass("choose_weight_layouts", choose_weight_layouts),
    Pass("tile_elementwise_constants", tile_elementwise_constants),
    _fuse_loops,
)
