"""GridSample and RoiAlign against ONNX Runtime, with channel counts that reach each block size of the kernel."""

import numpy as np
import pytest

from tests.frontends.onnx.comparison import GraphInput, check_node
from tests.support import generate_normal


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "channel_count"), [("nearest", 2), ("linear", 75), ("cubic", 3)])
def test_grid_sample_matches_onnxruntime(mode, channel_count, padding):
    grid = generate_normal(2, 5, 4, 2)
    if (mode, padding) == ("cubic", "border"):  # The specification does not say whether to clamp before the taps.
        grid = grid.clip(-0.8, 0.8)
    check_node("GridSample", generate_normal(2, channel_count, 6, 7), GraphInput(grid), mode=mode, padding_mode=padding)


def test_grid_sample_with_zero_padding_reads_no_distant_infinity():
    x, grid = np.ones((1, 1, 4, 4), "f4"), np.float32([[[[1, 1], [5, 5], [0.5, -9]]]])
    x[..., 0, 0] = np.inf
    check_node("GridSample", x, GraphInput(grid))


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_matches_onnxruntime(sampling_ratio):
    boxes, batches = np.float32([[0, 1, 8, 6.5], [-3, 2, 4, 12], [3, 3, 3, 3]]), np.array([1, 0, 1])
    attributes = {"output_height": 2, "output_width": 3, "sampling_ratio": sampling_ratio}
    check_node("RoiAlign", generate_normal(2, 75, 8, 9), GraphInput(boxes), GraphInput(batches), **attributes)
