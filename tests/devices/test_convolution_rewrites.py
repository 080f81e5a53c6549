"""Each convolution rewrite rule changes the graph and preserves its outputs."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ops.resizing import resize
from tests.kernels.conv.helpers import apply_conv, list_optimized_operations
from tests.support import check_function, generate_normal, list_kernels, skip_passes, trace_function

BORDER = [(0, 0), (1, 2), (2, 0), (0, 0)]


def convolve_upsampled_concat(x, mode):
    small = resize(ops.tanh(x[:, :5, :6]), {1: x.shape[1], 2: x.shape[2]}, mode)
    return ops.relu(apply_conv(ops.concat([x, small, -x], 3), (1, 1), 8) * generate_normal(8) + x[..., :8])


def apply_widening_block(x, filters, before=0, value=0):
    shortcut = ops.pad(x, [(0, 0)] * 3 + [(before, filters - before - x.shape[3])], value=value)
    return ops.relu(apply_conv(ops.tanh(x), (1, 1), filters) + shortcut)


def apply_pixel_shuffle(x):
    batch, height, width, _ = x.shape
    split = ops.relu(apply_conv(x, (3, 3), 30) + generate_normal(30)).reshape(batch, height, width, 5, 2, 3)
    return split.transpose(0, 1, 4, 2, 5, 3).reshape(batch, 2 * height, 3 * width, 5)


def apply_dense_block(x, is_nested=False):
    parts = [x]
    for _ in range(4):
        parts.append(apply_conv(ops.relu(x + generate_normal(x.shape[-1])), (3, 3), 12))
        x = ops.concat([x, parts[-1]] if is_nested else parts, 3)
    return ops.tanh(x)


CASES = [
    (
        "hoist_transpose_above_bilinear",
        (2, 5, 6, 7),
        lambda x: ops.moveaxis(resize(ops.tanh(x), {1: 23, 2: 35}, "linear"), 3, 1),
    ),
    ("reorder_shuffled_filters", (2, 9, 8, 5), apply_pixel_shuffle),
    ("share_growing_concats", (2, 9, 8, 5), apply_dense_block),
    ("share_growing_concats", (2, 9, 8, 5), lambda x: apply_dense_block(x, is_nested=True)),
    ("fold_padding", (2, 9, 8, 5), lambda x: apply_conv(ops.pad(x, BORDER), (3, 3), 20, strides=2)),
    (
        "fold_padding",
        (1, 3, 9, 8),
        lambda x: apply_conv(ops.moveaxis(ops.pad(x, [(0, 0)] * 2 + BORDER[1:3]), 1, 3), (3, 3), 20),
    ),
    ("fold_padding", (1, 50), lambda x: apply_conv(ops.pad(x, BORDER[:2])[:, None, :, None], (1, 5), 20)),
    ("fold_padding", (1, 9, 8, 5), lambda x: ops.max_pool(ops.pad(x, BORDER, value=-np.inf), (3, 3))),
    ("fold_padding", (1, 9, 8, 5), lambda x: ops.average_pool(ops.pad(x, BORDER), (3, 3), strides=2)),
    ("drop_padding_taps", (1, 1, 40), lambda x: apply_conv(x, (3,), 20)),
    ("drop_padding_taps", (1, 2, 40), lambda x: apply_conv(x, (3,), 20, strides=2, pads=[(1, 1)])),
    ("split_dilated_taps", (2, 9, 8, 200), lambda x: ops.relu(apply_conv(x, (3, 3), 24, dilations=(7, 6)))),
    ("split_dilated_taps", (1, 9, 8, 200), lambda x: apply_conv(x, (2, 3), 24, dilations=7, pads=[(9, 5), (6, 9)])),
    ("fold_input_scale", (1, 9, 8, 6), lambda x: apply_conv(x * generate_normal(6), (3, 3), 64, groups=2)),
    ("split_3d_window", (2, 5, 6, 7, 4), lambda x: apply_conv(x, (3, 3, 3), 20, strides=(2, 1, 1))),
    ("split_3d_window", (2, 5, 6, 7, 4), lambda x: ops.average_pool(x, (3, 2, 3), pads="same")),
    ("replace_depthwise_with_multiply", (1, 9, 8, 6), lambda x: apply_conv(ops.tanh(x), (1, 1), 6, groups=6)),
    ("widen_groups", (1, 9, 8, 6), lambda x: apply_conv(x, (3, 3), 12, groups=6)),
    ("widen_groups", (1, 9, 8, 4), lambda x: apply_conv(x, (3, 3), 4, groups=2)),
    ("replace_conv_with_matmul", (2, 3, 3, 6), lambda x: apply_conv(x, (3, 3), 20, pads="valid")),
    ("replace_conv_with_matmul", (2, 30, 6), lambda x: apply_conv(x, (1,), 20)),
    (
        "decompose_conv_transpose",
        (2, 9, 6),
        lambda x: ops.conv_transpose(x, generate_normal(8, 6, 5), strides=4, pads=[(2, 2)]),
    ),
    (
        "hoist_elementwise_above_unpack",
        (1, 5, 4, 6),
        lambda x: ops.conv_transpose(x, generate_normal(2, 2, 3, 4), generate_normal(4), strides=2, groups=2),
    ),
    ("pack_positions", (1, 1001, 1), lambda x: apply_conv(x, (32,), 1, strides=2)),
    ("pack_positions", (1, 5, 203, 1), lambda x: apply_conv(x, (3, 9), 1)),
    ("fold_stride_into_channels", (1, 4001, 16), lambda x: apply_conv(x, (19,), 64, strides=4)),
    ("fuse_input_leaky_relu", (1, 500, 32), lambda x: apply_conv(ops.leaky_relu(x, 0.1), (7,), 32, dilations=3) + x),
    ("hoist_elementwise_above_reshape", (1, 4, 9, 8, 6), lambda x: ops.relu(apply_conv(x, (2, 3, 3), 20))),
    ("split_separable_pool", (2, 9, 8, 6), lambda x: ops.average_pool(x, (5, 7), pads="same")),
    ("split_separable_pool", (2, 9, 8, 6), lambda x: ops.max_pool(x, (9, 5), pads="same", strides=(2, 1))),
    ("replace_global_pool_with_reduce", (2, 5, 4, 6), lambda x: ops.average_pool(x, (5, 4))),
    ("fuse_bilinear", (2, 5, 4, 19), lambda x: resize(x, {1: 11, 2: 8})),
    ("fuse_bilinear", (2, 5, 4, 16), lambda x: resize(x, {1: 11, 2: 8})),
    ("fuse_bilinear", (1, 20, 30, 3), lambda x: resize(x, {1: 7, 2: 8})),
    ("hoist_conv_above_upsampling", (1, 9, 8, 6), lambda x: apply_conv(resize(x, {1: 18, 2: 17}), (1, 1), 5)),
    (
        "hoist_conv_above_upsampling",
        (1, 9, 8, 6),
        lambda x: apply_conv(resize(x, {1: 18, 2: 16}, "nearest"), (1, 1), 5),
    ),
    ("hoist_bias_above_upsampling", (2, 9, 8, 6), lambda x: resize(x, {1: 18, 2: 17}) + generate_normal(6)),
    ("hoist_mean_above_upsampling", (2, 9, 8, 6), lambda x: ops.mean(resize(x, {1: 18, 2: 16}), (1, 2))),
    ("hoist_mean_above_upsampling", (2, 9, 8, 6), lambda x: ops.mean(resize(x, {1: 13, 2: 19}), (1, 2), keepdims=True)),
    ("drop_residual_padding", (2, 9, 8, 5), lambda x: apply_widening_block(x, 8)),
    ("drop_residual_padding", (1, 9, 8, 1), lambda x: apply_widening_block(x, 20)),
    ("drop_residual_padding", (1, 9, 8, 16), lambda x: apply_widening_block(x, 17)),
    ("drop_residual_padding", (1, 9, 8, 28), lambda x: apply_widening_block(x, 36)),
    ("drop_residual_padding", (1, 9, 7, 40), lambda x: apply_widening_block(x, 150)),
    ("drop_residual_padding", (1, 96, 96, 24), lambda x: apply_widening_block(apply_widening_block(x, 28), 48)),
    ("split_conv_over_concat", (2, 10, 12, 9), lambda x: convolve_upsampled_concat(x, "nearest")),
    ("split_conv_over_concat", (1, 9, 11, 9), lambda x: convolve_upsampled_concat(x, "linear")),
    ("split_conv_over_concat", (1, 9, 8, 16), lambda x: apply_conv(ops.concat([x, abs(x)], 3), (1, 1), 8)),
]


@pytest.mark.parametrize(("name", "shape", "build_graph"), CASES, ids=[case[0] for case in CASES])
def test_rewrite_changes_graph_and_preserves_outputs(name, shape, build_graph):
    x = generate_normal(*shape)
    check_function(build_graph, x)
    with skip_passes(name):
        check_function(build_graph, x)
        unchanged = list_optimized_operations(build_graph, x)
    assert list_optimized_operations(build_graph, x) != unchanged


@pytest.mark.parametrize("is_batch_symbolic", [False, True])
def test_dense_block_copies_each_part_once(is_batch_symbolic):
    x = generate_normal(2, 9, 8, 5)
    spec = nnrt.TensorSpec("x", "float32", ("batch" if is_batch_symbolic else 2, 9, 8, 5))
    runtime = nnrt.Runtime(nnrt.trace(apply_dense_block, spec))
    np.testing.assert_allclose(runtime.execute([x])[0], check_function(apply_dense_block, x).execute([x])[0], atol=1e-5)
    assert sum(kernel.startswith("copy") for kernel in list_kernels(runtime)) == 5


@pytest.mark.parametrize("padding", [{"before": 2}, {"value": 1}])
def test_leading_or_nonzero_residual_padding_is_preserved(padding):
    check_function(lambda x: apply_widening_block(x, 28, **padding), generate_normal(1, 9, 8, 24))


def test_unfoldable_producers_match_reference():
    def build_graph(x):
        return (
            apply_conv(ops.pad(x, BORDER, value=1), (3, 3), 4),
            ops.max_pool(ops.pad(x, BORDER), (2, 2)),
            ops.average_pool(ops.pad(x, BORDER), (3, 3), pads="same"),
            apply_conv(x + 0.5, (3, 3), 4),
            apply_conv(ops.take(x, [0, 0, 1, 1, 2], 3), (1, 1), 4),
        )

    check_function(build_graph, generate_normal(1, 9, 8, 5))


def test_input_shift_that_cancels_its_input_keeps_small_differences():
    check_function(lambda x: ops.conv(x - 1, generate_normal(3, 3, 6, 20)), 1 + generate_normal(1, 9, 8, 6) / 1e5)


def test_tiny_input_scale_does_not_underflow_the_weights():
    check_function(
        lambda x: ops.conv(x * 1e-36, generate_normal(3, 3, 6, 20) * 1e-6), generate_normal(1, 9, 8, 6) * 1e36
    )


def test_batch_normalisation_and_activation_fold_into_one_call():
    def build_graph(x):
        return ops.clip(
            apply_conv(x, (3, 3), 20, strides=2) * generate_normal(20, seed=1) + generate_normal(20, seed=2), 0, 6
        )

    assert len(list_kernels(check_function(build_graph, generate_normal(1, 9, 8, 5)))) == 1


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_resample_accepts_and_checks_run_time_tables(axis):
    x, positions, weights = generate_normal(4, 5, 19), np.array([[0, 1, -1], [3, 3, 2]]), generate_normal(2, 3)
    runtime = check_function(lambda *inputs: ops.resample(*inputs, axis), x, positions, weights)
    with pytest.raises(nnrt.ExecutionError, match="out of range"):
        runtime.execute([x, positions + 19, weights])


def test_run_time_filters_are_repacked_each_execution():
    x, filters = generate_normal(1, 9, 8, 5), generate_normal(3, 3, 5, 70)
    runtime = nnrt.Runtime(trace_function(ops.conv, x, filters))
    np.testing.assert_array_equal(2 * runtime.execute([x, filters])[0], runtime.execute([x, 2 * filters])[0])


def test_mean_of_sum_preserves_differences_between_large_terms():
    a = np.random.default_rng(0).integers(1 << 22, 1 << 23, (1, 64, 64, 16)).astype("float32")
    runtime = nnrt.Runtime(trace_function(lambda a, b: ops.mean(a + b, (1, 2)), a, a))
    np.testing.assert_array_equal(runtime.execute([a, 1 - a])[0], np.ones((1, 16), "float32"))


@pytest.mark.parametrize("axes", [(1, 2), 3, (0, 3)])
@pytest.mark.parametrize("channels", [3, 37])
def test_mean_of_two_layers_adds_their_elements_first(axes, channels):
    def build_graph(a, b):
        return ops.mean(ops.max_pool(a, (1, 2)) + ops.max_pool(b, (1, 2)), axes)

    a = np.random.default_rng(0).integers(1 << 22, 1 << 23, (2, 20, 1, channels)).astype("float32").repeat(9, 2)
    runtime = nnrt.Runtime(trace_function(build_graph, a, a))
    np.testing.assert_array_equal(runtime.execute([a, 1 - a])[0], 1)
    assert not any("elementwise" in kernel for kernel in list_kernels(runtime))


@pytest.mark.parametrize(
    ("gate", "batch", "is_folded"),
    [
        (ops.sigmoid, 1, True),
        (lambda y: ops.clip(y + 3, 0, 6) / 6, 1, True),
        (ops.exp, 1, False),
        (ops.sigmoid, 2, False),
    ],
)
def test_bounded_gate_of_one_image_scales_the_weights(gate, batch, is_folded):
    def build_graph(x):
        return ops.relu(apply_conv(gate(ops.mean(x, (1, 2), keepdims=True)) * x, (1, 1), 29))

    x = generate_normal(batch, 9, 11, 21)
    check_function(build_graph, x)
    assert (
        any(
            (1, 1, 21, 29) in shapes and kind != "fused_conv"
            for kind, shapes in list_optimized_operations(build_graph, x)
        )
        == is_folded
    )
