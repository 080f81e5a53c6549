"""A NaN, an infinity or a very large input changes only the outputs that depend on it, on every fast path."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cpu.matmul import winograd_inner_product
from nnrt.executor.memory import is_mapped
from nnrt.kernels import LANES
from nnrt.ops.resizing import resize
from nnrt.target.thresholds import Thresholds, override_thresholds
from tests.kernels.conv.helpers import apply_conv, apply_conv_transpose, apply_depthwise, list_optimized_operations
from tests.reference import run_model
from tests.support import generate_normal, list_kernels, parametrize_seeds, skip_passes, trace_function

OUTLIERS = (np.nan, np.inf, -np.inf, 1e20, 1e6, -1e3, 100)


def select_region(random, shape):
    """Return the index of one value or of a box over the spatial axes, in one channel or in all."""
    starts = random.integers(shape)
    lengths = random.integers(1, np.maximum(shape, 2)) if random.random() < 0.3 else np.ones(len(shape), int)
    *positions, channels = (slice(start, start + length) for start, length in zip(starts, lengths, strict=True))
    return (*positions, channels if random.random() < 0.5 else slice(None))


def assert_outlier_is_local(model, runtimes, x, region, outlier):
    """The NumPy interpreter, with NaN in `region`, tells which outputs depend on it."""
    marked, corrupted = x.copy(), x.copy()
    marked[region], corrupted[region] = np.nan, outlier
    with np.errstate(all="ignore"):
        clean, dependence, expected = (run_model(model, [array])[0] for array in (x, marked, corrupted))
    is_independent, is_finite = ~np.isnan(dependence), np.isfinite(expected)
    actual, *others = (runtime.execute([corrupted])[0] for runtime in runtimes)
    typical_output = np.sqrt(np.mean(clean**2))
    np.testing.assert_allclose(actual[is_independent], clean[is_independent], rtol=0, atol=1e-4 * typical_output)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    tolerance = 1e-4 * max(np.abs(expected[is_finite]).max(initial=0), abs(outlier) if np.isfinite(outlier) else 0)
    np.testing.assert_allclose(actual[is_finite], expected[is_finite], rtol=0, atol=tolerance)
    for other in others:
        np.testing.assert_array_equal(other, actual)


def check_locality(build_graph, shape, seed=0, *, is_symbolic=False, outliers=OUTLIERS):
    """Check each outlier in a random region, and return the kernels of the single-threaded plan."""
    random, x = np.random.default_rng(seed), generate_normal(*shape, seed=seed)
    sizes = [*(f"size{axis}" for axis in range(len(shape) - 1)), shape[-1]] if is_symbolic else shape
    model = nnrt.trace(build_graph, nnrt.TensorSpec("x", "float32", sizes))
    runtimes = [nnrt.Runtime(model, threads=thread_count) for thread_count in (1, 2)]
    for runtime in runtimes * is_symbolic:
        runtime.prepare()
    for outlier in outliers:
        assert_outlier_is_local(model, runtimes, x, select_region(random, shape), outlier)
    return list_kernels(runtimes[0])


WINOGRAD_CASES = [
    ((2, 23, 29, 40), (3, 3), {}),
    ((1, 6, 6, 64), (3, 3), {}),
    ((1, 30, 27, 32), (3, 3), {"dilations": (2, 3), "pads": "valid"}),
    ((1, 14, 50, 32), (5, 5), {}),
    ((1, 7, 60, 32), (3, 21), {}),
    ((1, 200, 64), (3,), {"pads": [(2, 0)]}),
    *(((2, 300, 48), (taps,), {"dilations": 1 + taps % 5}) for taps in (2, 3, 4, 5, 6, 7, 11, 16)),
]


@pytest.mark.parametrize(("shape", "window", "geometry"), WINOGRAD_CASES)
def test_winograd_confines_outliers(shape, window, geometry):
    assert "conv_winograd" in check_locality(lambda x: apply_conv(x, window, 45, **geometry), shape)


@pytest.mark.parametrize("shape", [(2, 23, 29, 43), (1, 10, 10, 900)], ids=["4x4 tiles", "2x2 tiles"])
def test_winograd_that_transforms_its_weights_at_run_time_confines_outliers(shape):
    with override_thresholds(Thresholds(min_run_time_transform_bytes=1)):
        assert "conv_winograd" in check_locality(lambda x: apply_conv(x, (3, 3), 45), shape)


@pytest.mark.parametrize("min_transform_bytes", [1, 1 << 30])
@pytest.mark.parametrize(("shape", "window"), [((2, 21, 26, 3 * 35), (3, 3)), ((2, 200, 3 * 48), (7,))])
def test_grouped_winograd_confines_outliers(shape, window, min_transform_bytes):
    def build_graph(x):
        return ops.leaky_relu(apply_conv(x, window, shape[-1], groups=3) + x, generate_normal(shape[-1]))

    with override_thresholds(Thresholds(min_run_time_transform_bytes=min_transform_bytes)):
        assert "conv_winograd" in check_locality(build_graph, shape)


@pytest.mark.parametrize(("shape", "window"), [((2, 13, 18, 32), (3, 3)), ((2, 100, 32), (5,))])
def test_winograd_confines_outliers_in_each_part_of_a_concatenation(shape, window):
    def build_graph(x):
        return apply_conv(ops.concat([x[..., :16], ops.flip(x, 1), x[..., 3:14] * 2], -1), window, 45)

    assert check_locality(build_graph, shape)[-1] == "conv_winograd"


@pytest.mark.parametrize(("shape", "window"), [((1, 12, 14, 150), (3, 3)), ((1, 90, 250), (5,))])
def test_winograd_fallback_reads_weights_from_the_model_file(shape, window, tmp_path):
    x, path = generate_normal(*shape), tmp_path / "layer.onnx"
    model = trace_function(lambda x: apply_conv(x, window, 221), x)
    model.save(path)
    with override_thresholds(Thresholds(min_run_time_transform_bytes=1 << 30)), skip_passes("conv_inner_product"):
        runtime = nnrt.Runtime(path)
        for outlier in (np.inf, 1e20):
            assert_outlier_is_local(model, [runtime], x, (0, 5), outlier)
    (executable,) = runtime._variants.executables
    assert "conv_winograd" in list_kernels(runtime)
    assert any(map(is_mapped, executable.program.constants))


@pytest.mark.parametrize(("shape", "window"), [((1, 24, 24, 96), (3, 3)), ((1, 200, 96), (5,))])
def test_winograd_with_inner_product_confines_outliers(shape, window, monkeypatch):
    monkeypatch.setattr(winograd_inner_product, "HAS_SPARE_ADDERS", True)
    assert "conv_winograd" in check_locality(lambda x: apply_conv(x, window, 100), shape)


@pytest.mark.parametrize(("shape", "window"), [((1, 27, 27, 32), (3, 3)), ((1, 1, 400, 32), (1, 3))])
def test_winograd_bounds_the_error_of_outliers_near_the_limit_of_its_guard(shape, window):
    """A spacing of 9 puts an outlier at every position of a tile."""
    x, region = generate_normal(*shape), np.s_[:, ::9, ::9]
    weights = generate_normal(*window, 32, 32)
    model = trace_function(lambda x: ops.conv(x, weights, pads="same"), x)
    runtime = nnrt.Runtime(model)
    for outlier in (5, 10, 15, 20, 30, 50, 75, 100, 150, 300):
        assert_outlier_is_local(model, [runtime], x, region, outlier)
    assert list_kernels(runtime) == ["conv_winograd"]


def test_winograd_applies_input_slope_and_in_place_residual_to_unsafe_tiles():
    def build_graph(x):
        return ops.relu(apply_conv(ops.leaky_relu(x, 0.1), (7,), 32, dilations=3) + x * generate_normal(32))

    assert "conv_winograd" in check_locality(build_graph, (1, 500, 32))


def test_winograd_detects_outlier_in_channel_of_small_scale():
    scales = np.logspace(-3, 3, 32, dtype="float32")
    x, weights = generate_normal(1, 24, 24, 32) * scales, generate_normal(3, 3, 32, 32) / scales[:, None]
    model = trace_function(lambda x: ops.conv(x, weights), x)
    runtime = nnrt.Runtime(model)
    assert_outlier_is_local(model, [runtime], x, (0, 10, 10, 0), 1e3)
    assert list_kernels(runtime) == ["conv_winograd"]


def test_winograd_ignores_large_inputs_under_taps_whose_weights_are_zero():
    """An autoregressive model masks the later half of its window."""
    x, weights = generate_normal(1, 400, 32), generate_normal(11, 32, 32)
    weights[6:] = 0
    runtime = nnrt.Runtime(trace_function(lambda x: ops.conv(x, weights, pads="same"), x))
    (expected,) = runtime.execute([x])
    x[:, 202:] = 1e20
    np.testing.assert_allclose(runtime.execute([x])[0][:, :202], expected[:, :202], atol=1e-4 * expected.std())
    assert list_kernels(runtime) == ["conv_winograd"]


@pytest.mark.parametrize(
    "x",
    [
        np.maximum(generate_normal(1, 24, 24, 32) - 0.5, 0),
        np.random.default_rng(0).laplace(size=(1, 24, 24, 32)).astype("float32"),
        np.full((1, 24, 24, 32), 0.3, "float32"),
    ],
    ids=["sparse", "heavy-tailed", "flat"],
)
def test_ordinary_activations_do_not_trigger_the_winograd_guard(x):
    """An unsafe tile is bit-identical to direct convolution, as an outlier in every tile shows. A safe one is not."""
    model = trace_function(lambda x: apply_conv(x, (3, 3), 32), x)
    guarded, with_outliers = nnrt.Runtime(model), x.copy()
    with skip_passes("conv_winograd"):
        direct = nnrt.Runtime(model)
    with_outliers[:, ::4, ::4] = 1e9
    np.testing.assert_array_equal(guarded.execute([with_outliers]), direct.execute([with_outliers]))
    assert (guarded.execute([x])[0] != direct.execute([x])[0]).any(-1).all()


ZERO_PADDING_CASES = [
    ("pack_positions", (1, 1001, 1), lambda x: apply_conv(x, (32,), 1, strides=2)),
    ("pack_positions", (1, 5, 203, 1), lambda x: apply_conv(x, (3, 9), 1)),
    ("widen_groups", (1, 9, 8, 4), lambda x: apply_conv(x, (3, 3), 4, groups=2)),
    ("widen_groups", (1, 30, 16), lambda x: ops.relu(apply_conv(x, (1,), 16, groups=8) + x * generate_normal(16))),
    ("widen_groups", (1, 3, 5, 6, 4), lambda x: apply_conv(x, (3, 2, 3), 4, groups=2)),
    ("fold_stride_into_channels", (1, 4001, 16), lambda x: apply_conv(x, (19,), 64, strides=4)),
    ("decompose_conv_transpose", (1, 7, 9, 32), lambda x: apply_conv_transpose(x, (3, 3), 16, strides=2)),
    ("decompose_conv_transpose", (1, 9, 6), lambda x: apply_conv_transpose(x, (3,), 5, strides=2, dilations=3)),
    ("decompose_conv_transpose", (1, 9, 6), lambda x: apply_conv_transpose(x, (1,), 5, strides=3)),
    ("decompose_conv_transpose", (1, 6, 7, 6), lambda x: apply_conv_transpose(x, (5, 5), 6, 6, strides=2)),
    ("decompose_conv_transpose", (1, 3, 4, 5, 3), lambda x: apply_conv_transpose(x, (3, 3, 3), 2, strides=2)),
    (
        "decompose_conv_transpose",
        (1, 300, 32),
        lambda x: apply_conv_transpose(ops.leaky_relu(x, 0.1), (11,), 32, strides=2),
    ),
    ("hoist_conv_above_upsampling", (1, 9, 8, 6), lambda x: apply_conv(resize(x, {1: 27, 2: 17}), (1, 1), 5)),
    ("fold_input_scale", (1, 9, 8, 6), lambda x: apply_conv(x * generate_normal(6), (3, 3), 64, groups=2)),
    ("fuse_bilinear", (1, 5, 4, 3), lambda x: resize(x, {1: 10, 2: 8}, coordinates="asymmetric")),
]


@pytest.mark.parametrize(("rule_name", "shape", "build_graph"), ZERO_PADDING_CASES)
def test_rewrite_confines_outliers(rule_name, shape, build_graph):
    check_locality(build_graph, shape)
    with skip_passes(rule_name):
        unchanged = list_optimized_operations(build_graph, generate_normal(*shape))
    assert list_optimized_operations(build_graph, generate_normal(*shape)) != unchanged


def test_zero_weight_of_the_model_gives_nan_with_infinity():
    x, weights = generate_normal(1, 20, 4), generate_normal(3, 2, 4)
    x[0, 10, 0], weights[1, 0, 1] = np.inf, 0
    (actual,) = nnrt.Runtime(trace_function(lambda x: ops.conv(x, weights, groups=2, pads="same"), x)).execute([x])
    assert np.argwhere(np.isnan(actual)).tolist() == [[0, 10, 1]]
    assert np.isinf(actual).sum() == 5


def test_small_n_with_odd_k_preserves_infinities():
    with skip_passes("pack_positions"):
        kernels = check_locality(
            lambda x: apply_conv(x, (5, 5), LANES // 2, strides=2), (1, 41, 43, 3), outliers=[np.inf] * 8
        )
    assert kernels == ["conv_small_n"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_resizing_ignores_taps_of_weight_zero(dtype):
    x = generate_normal(1, 4, 4, 1, dtype=dtype)
    x[0, 1, 1] = np.inf
    for build_graph in (
        lambda x: resize(x, {1: 8, 2: 8}, coordinates="asymmetric")[:, ::2, ::2],
        lambda x: resize(x, {1: 8}, coordinates="asymmetric")[:, ::2],
    ):
        np.testing.assert_array_equal(nnrt.Runtime(trace_function(build_graph, x)).execute([x])[0], x)


def test_depth_first_group_confines_outliers():
    def build_graph(x):
        y = ops.relu(apply_conv(apply_conv(x, (1, 1), 16), (3, 3), 16, groups=8, strides=(1, 2)))
        return apply_conv(apply_depthwise(y), (1, 1), 8, groups=4)

    with override_thresholds(Thresholds().scale(0), parallel_nanoseconds=1):
        assert check_locality(build_graph, (2, 40, 30, 6)) == ["conv_depth_first"]


@parametrize_seeds
def test_random_convolution_confines_outliers(seed):
    random = np.random.default_rng(seed)
    rank, is_transposed = int(random.choice([1, 1, 2, 2, 2, 3])), random.random() < 0.4
    groups = int(random.choice([1, 1, 1, 2, 4, 6]))
    channel_count, filter_count = (groups * random.choice([1, 2, 3, 5, 8, 32 // groups], 2)).tolist()
    window = random.choice([1, 2, 3, 3, 3, 5, 12][: 8 - rank], rank).tolist()
    strides, dilations = (random.choice(options, rank).tolist() for options in ([1, 1, 1, 2, 3], [1, 1, 1, 2]))
    shape = (int(random.integers(1, 3)), *random.integers(3, [200, 24, 8][rank - 1], rank).tolist(), channel_count)
    activation = [ops.relu, ops.hard_swish, lambda y: y][seed % 3]

    def build_graph(x):
        layer = apply_conv_transpose if is_transposed else apply_conv
        y = layer(x, window, filter_count, groups, strides=strides, dilations=dilations)
        return activation(y + x * generate_normal(channel_count) if y.shape == x.shape else y)

    with override_thresholds(Thresholds().scale(1 / 64), parallel_nanoseconds=1):
        check_locality(build_graph, shape, seed, is_symbolic=seed % 4 == 0, outliers=(np.nan, np.inf, 1e20, 1e6))


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e20, 1e6])
def test_inner_product_confines_outliers(outlier, monkeypatch):
    monkeypatch.setattr(winograd_inner_product, "HAS_SPARE_ADDERS", True)
    kernels = check_locality(lambda x: apply_conv(x, (3, 3), 100, strides=2), (2, 19, 21, 20), outliers=[outlier])
    assert kernels == ["conv_inner_product"]


@pytest.mark.parametrize(
    ("shape", "build_graph"),
    [
        ((1, 3, 5, 6, 4), lambda x: apply_conv(x, (3, 2, 3), 4, groups=2)),
        ((1, 3, 4, 5, 3), lambda x: apply_conv_transpose(x, (3, 3, 3), 2, strides=2)),
    ],
)
def test_unsplit_3d_convolution_confines_outliers(shape, build_graph):
    with skip_passes("split_3d_window"):
        assert check_locality(build_graph, shape)
