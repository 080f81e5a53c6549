"""Nearest indices against the specification's formulas in rational arithmetic, and interpolation of wide types."""

import math
from fractions import Fraction

import numpy as np
import pytest

import nnrt
from nnrt.ops.resizing import resize_image
from tests.frontends.onnx.comparison import GraphInput, build_single_node_model, check_node, make_float32
from tests.support import assert_outputs_close, trace_function

HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
}
COORDINATE_MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]


def compute_nearest_indices(old_size, new_size, scale, coordinate_mode, rounding):
    def compute_position(index):
        centered = (index + HALF) / scale - HALF
        return {
            "half_pixel": centered,
            "half_pixel_symmetric": centered + old_size * HALF * (1 - new_size / (old_size * scale)),
            "pytorch_half_pixel": centered if new_size > 1 else 0,
            "asymmetric": index / scale,
            "align_corners": Fraction(index * (old_size - 1), max(new_size - 1, 1)),
        }[coordinate_mode]

    indices = [ROUNDINGS[rounding](compute_position(index)) for index in range(new_size)]
    return np.clip(indices, 0, old_size - 1).astype(np.float32)


def build_runtime(*arrays, **attributes):
    return nnrt.Runtime(build_single_node_model("Resize", *arrays, **attributes)[0].SerializeToString(), threads=1)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("coordinate_mode", COORDINATE_MODES)
def test_nearest_ties_are_exact(coordinate_mode, rounding):
    options = {"coordinate_transformation_mode": coordinate_mode, "nearest_mode": rounding}
    by_size = build_runtime(make_float32(0), None, None, GraphInput([1]), **options)
    by_scale = build_runtime(make_float32(0), None, GraphInput(make_float32(1)), **options)
    for old_size in (24, 1, 14, 26, 110):
        x = np.arange(old_size, dtype=np.float32)
        for new_size in range(1, 60):
            expected = compute_nearest_indices(
                old_size, new_size, Fraction(new_size, old_size), coordinate_mode, rounding
            )
            assert_outputs_close(by_size.execute([x, [new_size]]), [expected], 0)
            if (old_size, new_size) in ((24, 28), (14, 46)):
                assert_outputs_close(build_runtime(x, None, None, [new_size], **options).execute([x]), [expected], 0)
        for scale in (1.25, 1.5, 3, 3.5):
            expected = compute_nearest_indices(
                old_size, int(old_size * scale), Fraction(scale), coordinate_mode, rounding
            )
            assert_outputs_close(by_scale.execute([x, make_float32(scale)]), [expected], 0)


@pytest.mark.parametrize(("policy", "other_size"), [("not_larger", 9), ("not_smaller", 2)])
def test_nearest_ties_are_exact_when_aspect_ratio_is_kept(policy, other_size):
    x = np.tile(np.arange(24, dtype=np.float32), (6, 1))
    expected = np.tile(compute_nearest_indices(24, 28, Fraction(28, 24), "half_pixel", "round_prefer_floor"), (7, 1))
    for wrap in (np.asarray, GraphInput):
        sizes = wrap([other_size, 28])
        check_node(
            "Resize", x, None, None, sizes, keep_aspect_ratio_policy=policy, oracle=lambda _: lambda _: [expected]
        )


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("scale", [0.3, 0.7, 1.1, 7 / 6])
def test_ties_of_inexact_scales_match_onnx_runtime(rounding, scale):
    check_node("Resize", np.arange(24, dtype=np.float32), None, make_float32(scale), nearest_mode=rounding)


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_wide_types_are_interpolated_in_float64(dtype):
    x = np.array([2**31 - 1, 2**31 - 4], dtype)
    runtime = build_runtime(x, None, None, [4], mode="linear", coordinate_transformation_mode="align_corners")
    assert_outputs_close(runtime.execute([x]), [np.arange(2**31 - 1, 2**31 - 5, -1).astype(dtype)], 0)


@pytest.mark.parametrize(("width", "expected"), [(3, [1, 3, 4]), (1, [3])])
def test_tensorflow_nearest_combines_align_corners_and_half_pixel_centers(width, expected):
    x = np.arange(5, dtype=np.float32).reshape(1, 1, 5, 1)
    model = trace_function(lambda image: resize_image(image, (1, width), "nearest", True, True), x)
    assert_outputs_close(nnrt.Runtime(model).execute([x]), [x[:, :, expected]], 0)
