"""Random windows against the NumPy reference: with every rewrite, with none, and with symbolic sizes."""

import numpy as np
import pytest

from nnrt import ops
from tests.support import check_function, generate_normal, parametrize_seeds, skip_passes


def apply_prelu(y):
    return ops.leaky_relu(y, generate_normal(y.shape[-1]))


CHANNELS = (1, 2, 3, 5, 8, 16, 24, 33, 100)
ACTIVATIONS = (lambda y: y, ops.relu, lambda y: ops.clip(y, -1, 2), ops.hard_swish, ops.tanh, apply_prelu)


class WindowCase:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.seed, self.rank = seed, self.choose_option(1, 2, 2, 2, 3)
        self.window = self.choose_per_axis(1, 2, 3, 3, 5, 7) if self.rank < 3 else self.choose_per_axis(1, 2, 3)
        self.strides, self.dilations = self.choose_per_axis(1, 1, 1, 2, 3), self.choose_per_axis(1, 1, 1, 2, 5)
        kernel_sizes = [(taps - 1) * dilation + 1 for taps, dilation in zip(self.window, self.dilations, strict=True)]
        self.pads = [
            [self.choose_option(0, kernel_size // 2, kernel_size // 2, kernel_size) for _ in "ab"]
            for kernel_size in kernel_sizes
        ]
        extra = {1: (0, 1, 9, 60, 700), 2: (0, 1, 6, 13, 30), 3: (0, 1, 4)}[self.rank]
        self.sizes = [
            max(kernel_size - sum(pair), 1) + self.choose_option(*extra)
            for kernel_size, pair in zip(kernel_sizes, self.pads, strict=True)
        ]

    def choose_option(self, *options):
        return options[self.random.integers(len(options))]

    def choose_per_axis(self, *options):
        same = self.choose_option(*options)
        return [self.choose_option(same, same, self.choose_option(*options)) for _ in range(self.rank)]

    @property
    def geometry(self):
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}

    def check_random_layout(self, build_graph, channels, *others):
        """Check `build_graph` on an input that is channels-last, channels-first, or a slice of a larger tensor."""
        shape, layout = [self.choose_option(1, 1, 2), *self.sizes, channels], self.choose_option(0, 0, 1, 2)
        x, view = [
            (generate_normal(*shape), lambda x: x),
            (np.moveaxis(generate_normal(*shape), -1, 1).copy(), lambda x: ops.moveaxis(x, 1, -1)),
            (generate_normal(*shape[:-2], shape[-2] + 1, channels + 3), lambda x: x[..., 1:, 2 : 2 + channels]),
        ][layout]
        with skip_passes(*["all"] * (self.seed % 5 == 0)):
            check_function(lambda x, *rest: build_graph(view(x), *rest), x, *others, threads=self.choose_option(1, 2))


def check_random_convolution(seed, convolve):
    case = WindowCase(seed)
    groups = case.choose_option(1, 1, 1, 2, 3, 8, 19, 24)
    channels, filters = (
        case.choose_option(*CHANNELS) if groups < 4 else case.choose_option(1, 1, 1, 2, 4) for _ in "cf"
    )
    weights, bias = generate_normal(*case.window, channels, groups * filters), generate_normal(groups * filters)
    weights /= np.float32(np.sqrt(weights[..., 0].size))
    activation, has_residual, has_constant_weights = (
        case.choose_option(*ACTIVATIONS),
        case.choose_option(False, True),
        case.choose_option(1, 1, 1, 0),
    )
    if convolve is ops.conv_transpose:
        case.sizes = [min(size, 12) + 2 for size in case.sizes]
        case.pads = [[case.choose_option(-2, 0, 1), case.choose_option(-1, 0, 1)] for _ in case.sizes]

    def build_graph(x, input_weights):
        y = convolve(x, weights if has_constant_weights else input_weights, bias, groups=groups, **case.geometry)
        return activation(y + ops.sin(ops.arange(y.size).astype("f4") % 7).reshape(y.shape) if has_residual else y)

    case.check_random_layout(build_graph, groups * channels, weights)


@pytest.mark.parametrize("seed", range(150))
def test_convolution_matches_reference(seed):
    check_random_convolution(seed, ops.conv)


@parametrize_seeds
def test_mobile_layer_matches_reference(seed):
    """Input, pointwise and depthwise layers with few channels have specialized microkernels."""
    case = WindowCase(seed)
    kind, stride = case.choose_option("first", "pointwise", "pointwise", "depthwise"), case.choose_option(1, 1, 2)
    channels = (
        case.choose_option(1, 3, 3, 4) if kind == "first" else case.choose_option(4, 6, 8, 12, 16, 24, 28, 40, 64)
    )
    filters = channels if kind == "depthwise" else case.choose_option(2, 4, 6, 8, 12, 16, 24, 32, 42, 48, 64, 88)
    taps, groups = 1 if kind == "pointwise" else case.choose_option(3, 3, 5, 7), channels if kind == "depthwise" else 1
    weights = generate_normal(taps, taps, channels // groups, filters) / np.float32(taps * np.sqrt(channels // groups))
    case.sizes = [case.choose_option(2, 3, 7, 10, 13), case.choose_option(2, 7, 17, 40, 100, 201, 600)]
    activation, has_residual = case.choose_option(*ACTIVATIONS), case.choose_option(False, True)

    def build_graph(x):
        y = ops.conv(x, weights, generate_normal(filters), groups=groups, strides=stride, pads="same")
        return activation(y + generate_normal(*y.shape) if has_residual else y)

    case.check_random_layout(build_graph, channels)


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_transposed_convolution_matches_reference(seed):
    check_random_convolution(seed, ops.conv_transpose)


@pytest.mark.parametrize("seed", range(2000, 2050))
def test_pool_matches_reference(seed):
    case = WindowCase(seed)
    pool = case.choose_option(ops.max_pool, ops.average_pool)
    case.check_random_layout(lambda x: pool(x, case.window, **case.geometry), case.choose_option(*CHANNELS))
