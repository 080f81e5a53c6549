import math

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import nnrt
from nnrt.frontends.composites.regions import roi_align, roi_pool
from tests.reference import run_function


def generate_regions(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-3, 10, (5, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(0, 7, (5, 2))], 1).astype("f4")
    return rng.normal(size=(2, 8, 9, 3)).astype("f4"), boxes, rng.integers(0, 2, 5)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("half_pixel", [False, True])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_matches_onnx(mode, half_pixel, samples):
    x, boxes, batches = generate_regions(samples)
    node = helper.make_node(
        "RoiAlign", ["x", "boxes", "batches"], ["y"], mode=mode, output_height=2, output_width=3,
        sampling_ratio=samples, coordinate_transformation_mode="half_pixel" if half_pixel else "output_half_pixel",
    )  # fmt: skip
    (expected,) = ReferenceEvaluator(node).run(None, {"x": x.transpose(0, 3, 1, 2), "boxes": boxes, "batches": batches})
    options = {"samples": (samples, samples), "half_pixel": half_pixel, "mode": {"avg": "average", "max": "max"}[mode]}
    (actual,) = run_function(lambda *tensors: [roi_align(*tensors, (2, 3), **options)], x, boxes, batches)
    np.testing.assert_allclose(actual, expected.transpose(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_roi_pool_returns_the_maximum_of_each_bin(seed):
    x, boxes, batches = generate_regions(seed)
    (actual,) = run_function(lambda *tensors: [roi_pool(*tensors, (2, 4), fill=-9)], x, boxes, batches)

    def get_bin_slice(start, end, index, count):
        step = (end - start + 1) / count
        return slice(max(start + math.floor(index * step), 0), max(start + math.ceil((index + 1) * step), 0))

    for region, row, column in np.ndindex(5, 2, 4):
        x1, y1, x2, y2 = map(round, boxes[region].tolist())
        pixels = x[batches[region], get_bin_slice(y1, y2, row, 2), get_bin_slice(x1, x2, column, 4)]
        np.testing.assert_array_equal(actual[region, row, column], pixels.max((0, 1), initial=-9))


@pytest.mark.parametrize("batch", [-1, 2])
def test_out_of_range_batch_index_raises(batch):
    x, boxes, batches = generate_regions(0)
    batches[3] = batch
    with pytest.raises(nnrt.ExecutionError, match=f"index {batch}"):
        run_function(lambda *tensors: [roi_align(*tensors, (2, 2))], x, boxes, batches)
