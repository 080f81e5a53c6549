"""Multi-layer quantized networks, which must match NumPy integer arithmetic exactly."""

from typing import NamedTuple

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.kernels import LANES
from tests.kernels.quantized.support import generate_quantized, parametrize_dtypes
from tests.support import check_function, list_kernels, parametrize_seeds, skip_passes, trace_function


class ConvLayer(NamedTuple):
    """A quantized convolution. Activations have a scale of 1, and zero points relative to the minimum of their type."""

    weights: np.ndarray
    weight_zero_point: int
    bias: np.ndarray
    scales: np.ndarray
    zero_point: int
    stride: int
    pads: tuple
    is_depthwise: bool

    def trace(self, x):
        filters, groups = ops.dequantize(self.weights, self.scales, self.weight_zero_point), self.weights.shape[3]
        y = ops.conv(x, filters, strides=self.stride, pads=self.pads, groups=groups if self.is_depthwise else 1)
        return y + ops.dequantize(self.bias, self.scales)

    def compute_reference(self, x):
        padded, weights = np.pad(x, [(0, 0), *self.pads, (0, 0)]), self.weights.astype(int) - self.weight_zero_point
        windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[:2], (1, 2))
        pattern = "nyxcij,ijdc->nyxc" if self.is_depthwise else "nyxcij,ijcf->nyxf"
        sums = np.einsum(pattern, windows[:, :: self.stride, :: self.stride], weights) + self.bias
        return np.clip(np.rint(sums.astype("f4") * self.scales), -self.zero_point, 255 - self.zero_point).astype(int)


def make_conv(window, depth, filters, zero_point=0, stride=1, pads=None, outliers=None):
    """`depth=None` is depthwise. With `outliers`, the weights are uint8, and that many exceed int8 when centered."""
    rng = np.random.default_rng([window, depth or 0, filters])
    weights = rng.integers(-100, 101, (window, window, depth or 1, filters), "i1")
    if outliers is not None:
        weights = (weights.astype(int) + 100).astype("u1")
        weights.flat[rng.integers(weights.size, size=outliers)] = 255
    scales = (rng.uniform(0.01, 0.02, filters) / np.sqrt(weights[..., 0].size)).astype("f4")
    bias, pads = rng.integers(-3000, 5000, filters, "i4"), pads or ((window // 2,) * 2,) * 2
    return ConvLayer(weights, 0 if outliers is None else 100, bias, scales, zero_point, stride, pads, depth is None)


def make_network(layers, dtype, input_zero_point=120):
    minimum = np.iinfo(dtype).min

    def compute_output(x):
        for layer, zero_point in zip(layers, [input_zero_point, *(item.zero_point for item in layers)], strict=False):
            x = ops.quantize(
                layer.trace(ops.dequantize(x, 1, minimum + zero_point)), 1, minimum + layer.zero_point, dtype=dtype
            )
        return x

    return compute_output


def check_execution(runtime, layers, x, input_zero_point=120):
    minimum = np.iinfo(x.dtype).min
    expected = x.astype(int) - minimum - input_zero_point
    for layer in layers:
        expected = layer.compute_reference(expected)
    np.testing.assert_array_equal(runtime.execute([x])[0], expected + layers[-1].zero_point + minimum)


def check_network(layers, shape, dtype="uint8", threads=1):
    x = generate_quantized(*shape, dtype=dtype)
    runtime = nnrt.Runtime(trace_function(make_network(layers, dtype), x), threads=threads)
    check_execution(runtime, layers, x)
    return runtime


@parametrize_seeds
def test_fused_conv_depthwise_is_exact(seed):
    rng = np.random.default_rng(seed)
    depth, channels = int(rng.choice([3, 8, 20])), int(rng.choice([16, 24, 48, 64, 72, 100, 144]))
    window, outliers = int(rng.choice([1, 1, 3])), [None, None, 0, 5][seed % 4]
    pads = tuple(map(tuple, rng.integers(0, 7, (2, 2)).tolist())) if seed % 3 else None
    layers = [
        make_conv(window, depth, channels, stride=int(rng.integers(1, 3)), outliers=outliers),
        make_conv(3, None, channels, int(rng.choice([0, 90])), int(rng.integers(1, 3)), pads, outliers),
        make_conv(1, channels, int(rng.choice([8, 24, 40])), 130, outliers=outliers),
    ][: 2 + (seed % 5 > 1)]
    if seed % 7 < 2:
        for layer in layers[:2]:
            layer.weights[..., rng.random(channels) < 0.4] = layer.weight_zero_point
    shape = int(rng.integers(1, 3)), int(rng.integers(5, 30)), int(rng.integers(27, 45)), depth
    with skip_passes("qgemm_int16_blocks"):  # Some layers that use it are not fused.
        assert "qconv_fused_depthwise" in list_kernels(check_network(layers, shape, ("int8", "uint8")[seed % 2]))


@pytest.mark.parametrize("stride", [1, 2])
def test_symbolic_fused_conv_depthwise_supports_all_input_sizes(stride):
    layers = [make_conv(1, 8, 32), make_conv(3, None, 32, stride=stride), make_conv(1, 32, 24, 130)]
    model = nnrt.trace(make_network(layers, "uint8"), nnrt.TensorSpec("x", "uint8", ["n", "h", "w", 8]))
    runtime = nnrt.Runtime(model, threads=1)
    for shape in [(2, 5, 6), (3, 4, 9), (1, 1, 1), (1, 3, 4), (1, 3, 5), (1, 40, 2), (1, 2, 70)]:
        check_execution(runtime, layers, generate_quantized(*shape, 8, dtype="uint8"))
    assert "qconv_fused_depthwise" in list_kernels(runtime)
    for shape in [(0, 4, 4), (2, 0, 3), (2, 3, 0)]:
        assert runtime.execute([generate_quantized(*shape, 8, dtype="uint8")])[0].size == 0


@pytest.mark.parametrize("shape", [(1, 1, 3, 8), (2, 2, 7, 8)])
@pytest.mark.parametrize("channels", [16, 48])
def test_fused_conv_depthwise_is_exact_on_small_images(shape, channels):
    check_network(
        [make_conv(1, 8, channels), make_conv(3, None, channels, stride=2), make_conv(1, channels, 24, 130)], shape
    )


@pytest.mark.parametrize("shape, channels", [((1, 80, 70, 8), 80), ((1, 9, 40, 8), 408), ((4, 30, 30, 8), 48)])
@pytest.mark.parametrize("stride", [1, 2])
def test_multithreaded_fused_conv_depthwise_is_exact(shape, channels, stride):
    layers = [make_conv(1, 8, channels), make_conv(3, None, channels, stride=stride), make_conv(1, channels, 24, 130)]
    check_network(layers, shape, threads=3)


@pytest.mark.parametrize("zero_point", [0, 77])
@pytest.mark.parametrize("filters", [LANES // 2, LANES, 3 * LANES // 2, 2 * LANES, 3 * LANES, 4 * LANES + 3])
@pytest.mark.parametrize("window, depth, width, outliers", [(1, 64, 149, None), (1, 56, 17, 4), (3, 8, 5, 3)])
def test_small_k_convolution_is_exact(window, depth, width, outliers, filters, zero_point):
    check_network([make_conv(window, depth, filters, zero_point, outliers=outliers)], (1, 3, width, depth))


def check_input(layers, x, zero_point, threads=1, symbolic=False):
    model = trace_function(make_network(layers, "uint8", zero_point), x, symbolic=symbolic)
    check_execution(nnrt.Runtime(model, threads=threads), layers, x, zero_point)


@pytest.mark.parametrize("seed", range(48))
def test_small_k_blocks_are_exact_for_any_input_magnitude(seed):
    """The deviations give no residuals, some, and too many. The first rows are small, so packing can fail late."""
    rng = np.random.default_rng(seed)
    depth, channels = (
        int(rng.choice([16, 19, 24, 28, 40, 64, 112])),
        int(rng.choice([8, 9, 12]) * LANES + seed % 5 // 4),
    )
    zero_point, deviation = int(rng.choice([0, 9, 17, 131, 255])), [8, 30, 45, 300][seed % 4]
    is_fused, outliers = seed % 3 > 0, [None, None, 0, 5][rng.integers(4)]
    layers = [
        make_conv(1, depth, channels, 0 if is_fused or seed % 2 else 77, int(rng.choice([1, 1, 2])), None, outliers)
    ]
    pads = tuple(map(tuple, rng.integers(0, 4, (2, 2)).tolist()))
    layers += [make_conv(3, None, channels, 0, int(rng.integers(1, 3)), pads, outliers)] * is_fused
    offsets = rng.normal(0, deviation, (int(rng.integers(1, 3)), int(rng.choice([9, 70])), 12 + seed % 7, depth))
    offsets[:, :3] /= 20
    x = (zero_point + offsets).clip(0, 255).astype("uint8")
    x.flat[::997], x.flat[5::1009] = 255, 0
    check_input(layers, x, zero_point, threads=1 + 2 * (seed % 5 < 2), symbolic=seed % 8 == 1)


@pytest.mark.parametrize("zero_point", [0, 128, 255])
@pytest.mark.parametrize("weight", [-128, -50, 127])
@pytest.mark.parametrize("pattern", [[1], [1, -1], [1, 1, 0, 0, 0, 0, 0, 0], [1, 1] + [0] * 14], ids=str)
@pytest.mark.parametrize("length", [16, 32])
def test_small_k_blocks_are_exact_on_both_sides_of_the_bounds(length, pattern, weight, zero_point):
    """Inputs that are proportional to the weights attain the bound of one block, or that of two merged ones.

    The four rows of a tile are alike, and few tiles have them. Each bias resolves another range of sums.
    """
    magnitudes, pattern = np.random.default_rng(0).permutation(511) - 255, np.resize(pattern, length)
    x = np.full((511, 2, 4, 96), zero_point)
    x[:, 0, :, 32 : 32 + length] += np.outer(magnitudes, pattern)[:, None]
    layer = make_conv(1, 96, 8 * LANES, 128)
    layer.weights[:] = np.resize(weight * pattern, 96)[:, None].clip(-128, 127)
    layer.scales[:], layer.bias[:] = 1 / 32, np.linspace(-70000, 70000, 8 * LANES)
    check_input([layer], x.clip(0, 255).astype("uint8").reshape(1, 7, -1, 96), zero_point)


@pytest.mark.parametrize("bias, scale", [(2**23 - 60000, 2e-5), (2**23, 2e-5), (2**30, 1e-7), (-(2**30), 1e-7)])
@pytest.mark.parametrize("is_fused", [False, True])
def test_sums_outside_magic_bias_range_are_exact(bias, scale, is_fused):
    layers = [make_conv(1, 4, 64), make_conv(3, None, 64)][: 1 + is_fused]
    for layer in layers:
        layer.bias[5], layer.scales[5] = bias, scale
    check_network(layers, (1, 9, 12, 4))


@pytest.mark.parametrize("pads", [((1, 1), (1, 1)), ((0, 0), (0, 0))])
@pytest.mark.parametrize("outliers", [None, 2])
def test_dead_channels_are_pruned(pads, outliers):
    layers = [
        make_conv(1, 8, 96, 0, 1, None, outliers),
        make_conv(3, None, 96, 9, 1, pads),
        make_conv(3, 96, 20, 130, 1, pads),
    ]
    first, middle, last = layers
    first.weights[..., :40], first.bias[:20] = first.weight_zero_point, -50
    middle.weights[..., 45:50] = 0
    last.weights[:, :, 60::2] = 0
    x = generate_quantized(2, 7, 9, 8, dtype="uint8")
    runtime = check_network(layers, x.shape)
    with skip_passes("prune_dead_channels"):
        unpruned = check_network(layers, x.shape)
    gflop = [sum(row.gflops * row.seconds for row in item.profile([x]).rows) for item in (runtime, unpruned)]
    assert gflop[0] < 0.9 * gflop[1]


@parametrize_dtypes
def test_pruning_through_lookup_table_preserves_results(dtype):
    first, last = make_conv(1, 8, 64, 100), make_conv(1, 64, 20, 130)
    first.weights[..., 20:] = 0

    def compute_output(x):
        y = ops.dequantize(make_network([first], dtype)(x), 0.03, 100 + np.iinfo(dtype).min)
        return make_network([last], dtype)(ops.quantize(ops.tanh(y), 0.01, 120 + np.iinfo(dtype).min, dtype=dtype))

    model = trace_function(compute_output, x := generate_quantized(1, 5, 5, 8, dtype=dtype))
    with skip_passes("prune_dead_channels"):
        (expected,) = nnrt.Runtime(model).execute([x])
    np.testing.assert_array_equal(nnrt.Runtime(model).execute([x])[0], expected)


def test_internal_int8_tensors_become_uint8():
    layers = [make_conv(1, 8, 32, 100), make_conv(1, 32, 32, 100), make_conv(1, 32, 8, 130)]
    assert list_kernels(check_network(layers, (1, 4, 4, 8), "int8")).count("qpad") == 1


def test_observable_int8_tensors_keep_their_type():
    def compute_output(x):
        first, second = (ops.quantize(x, scale, -3, dtype="int8") for scale in (0.02, 0.03))
        moved = ops.max_pool(ops.pad(ops.concat([second, second], 1), [(0, 0), (1, 2), (0, 0)], value=-90), (2,))
        third = ops.quantize(x, 0.04, 5, dtype="int8")
        return first[:, 1:], ops.dequantize(first, 0.5, 1), ops.dequantize(moved, 0.25, 7), third.mT.astype("int32")

    check_function(compute_output, np.linspace(-4, 4, 60, dtype="f4").reshape(2, 6, 5), tolerance=0)
