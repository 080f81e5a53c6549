"""Tests convolution and pooling over random windows, and the cases that the conformance suite omits."""

import pytest

from tests.frontends.onnx.comparison import (
    check_node,
    choose_random,
    generate_ints,
    parametrize_rngs,
)
from tests.support import generate_normal

X = generate_normal(2, 3, 4, 5)


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
def test_ceil_mode_also_applies_to_valid_padding(kind):
    check_node(kind, X, kernel_shape=[3, 2], strides=[2, 2], auto_pad="VALID", ceil_mode=1)


@pytest.mark.parametrize("size", [7, 8, 9, 10])
@pytest.mark.parametrize("pads", [[1, 1], [0, 1], [1, 0]])
def test_dilated_average_pool_with_ceil_mode_counts_only_explicit_padding(size, pads):
    options = {"kernel_shape": [2], "strides": [2], "dilations": [2], "ceil_mode": 1, "count_include_pad": 1}
    check_node("AveragePool", generate_normal(1, 2, size), pads=pads, **options)


def _generate_window_options(rng, rank):
    window = generate_ints(rng, 1, 3, rank)
    options = {"kernel_shape": window, "strides": generate_ints(rng, 1, 3, rank)}
    if rng.random() < 0.3:
        # ONNX Runtime's padding differs from the specification if the kernel size is less than the stride.
        options["strides"] = list(map(min, window, options["strides"], strict=True))
        return options | {"auto_pad": choose_random(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    return options | {
        "pads": [int(rng.integers(taps)) for taps in window * 2],
        "dilations": generate_ints(rng, 1, 2, rank),
    }


@parametrize_rngs(16)
def test_convolutions_match_onnx_runtime(rng):
    rank, groups = generate_ints(rng, 1, 3, 2)
    options, x = _generate_window_options(rng, rank), generate_normal(2, 2 * groups, *generate_ints(rng, 5, 8, rank))
    bias = choose_random(rng, None, generate_normal(3 * groups))
    check_node("Conv", x, generate_normal(3 * groups, 2, *options["kernel_shape"]), bias, group=groups, **options)
    if "pads" in options:
        options["output_padding"] = [int(rng.integers(stride)) for stride in options["strides"]]
    check_node(
        "ConvTranspose", x, generate_normal(2 * groups, 3, *options["kernel_shape"]), bias, group=groups, **options
    )


@parametrize_rngs(16)
def test_pooling_matches_onnx_runtime(rng):
    (rank,) = generate_ints(rng, 1, 3, 1)
    options, x = _generate_window_options(rng, rank), generate_normal(2, 3, *generate_ints(rng, 5, 8, rank))
    options["ceil_mode"] = int("pads" in options and rng.random() < 0.6)
    check_node("MaxPool", x, outputs=2, storage_order=choose_random(rng, 0, 1), **options)
    check_node("AveragePool", x, **options)
    options.pop("dilations", None)
    check_node("AveragePool", x, count_include_pad=1, **options)
    check_node("LpPool", x, p=choose_random(rng, 1, 2, 3), **options)
