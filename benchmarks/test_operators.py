"""Single ONNX operators at realistic sizes, beside the installed peers: post-processing and composite operators."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from benchmarks import speedups
from benchmarks.workloads import Workload

ROUND_COUNT = 7


def generate_normal(*shape, scale=1.0):
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


def generate_integers(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape)


def generate_boxes(count, image_size):
    """Return boxes in clusters of about 10, as a detector predicts them."""
    random = np.random.default_rng(count)
    objects = random.integers(0, count // 10 + 1, count)
    centers = random.uniform(0.1, 0.9, (count, 2))[objects] + random.normal(0, 0.01, (count, 2))
    half_sizes = random.uniform(0.01, 0.1, (count, 2))[objects] * random.uniform(0.8, 1.2, (count, 2))
    return (np.concatenate([centers - half_sizes, centers + half_sizes], 1) * image_size).astype(np.float32)


def build_model(kind, inputs, constants=(), output_count=1, opset=21, **attributes):
    """Return a model of one node and its input arrays. The node reads `inputs` and then `constants`; None omits one."""
    domain, _, kind = kind.rpartition(".")
    names = ["" if array is None else f"x{index}" for index, array in enumerate([*inputs, *constants])]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs, strict=False) if name}
    output_names = [f"y{index}" for index in range(output_count)]
    graph = helper.make_graph(
        [helper.make_node(kind, names, output_names, domain=domain, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in output_names],
        [
            numpy_helper.from_array(np.asarray(array), name)
            for name, array in zip(names[len(inputs) :], constants, strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays


def build_suppression(box_count, class_count, limit, score_threshold):
    # The scores are distinct, because the peers order ties differently. Most are near 0.
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(box_count), (1, class_count, 1)), axis=2)
    scores = (((ranks + 1) / box_count) ** 8).astype(np.float32)
    constants = [[limit], np.float32([0.5]), np.float32([score_threshold])]
    return build_model("NonMaxSuppression", [generate_boxes(box_count, 640)[None], scores], constants)


def build_roi_align(region_count, size, sampling_ratio):
    inputs = [generate_normal(1, 256, 100, 136), generate_boxes(region_count, 800), np.zeros(region_count, np.int64)]
    attributes = {"output_height": size, "output_width": size, "sampling_ratio": sampling_ratio}
    return build_model("RoiAlign", inputs, spatial_scale=0.125, **attributes)


def build_grid_sample(shape, output_size, **attributes):
    """The grid is the identity with noise, as in warping by optical flow."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in output_size), indexing="ij")
    grid = np.stack(axes[::-1], -1) + generate_normal(shape[0], *output_size, len(output_size), scale=0.03)
    return build_model("GridSample", [generate_normal(*shape), grid], **attributes)


def build_deform_conv(channel_count, size):
    weights = generate_normal(channel_count, channel_count, 3, 3, scale=0.05)
    x, offsets, mask = (generate_normal(1, count, size, size) for count in (channel_count, 18, 9))
    model, arrays = build_model("DeformConv", [x, weights, offsets, None, mask], opset=22, pads=[1] * 4)
    model.graph.initializer.append(numpy_helper.from_array(arrays.pop("x1"), "x1"))
    del model.graph.input[1]
    return model, arrays


def build_top_k(shape, count):
    return build_model("TopK", [generate_normal(*shape)], [[count]], output_count=2)


def build_einsum(equation, *shapes):
    return build_model("Einsum", [generate_normal(*shape) for shape in shapes], equation=equation)


def build_stft(sample_count, frame_length, frame_step):
    constants = [frame_step, np.hanning(frame_length).astype(np.float32), frame_length]
    return build_model("STFT", [generate_normal(1, sample_count, 1)], constants)


def build_scatter_elements(shape, update_shape, axis, **attributes):
    inputs = [generate_normal(*shape), generate_integers(shape[axis], *update_shape), generate_normal(*update_shape)]
    return build_model("ScatterElements", inputs, axis=axis, **attributes)


def build_scatter_nd(shape, index_rank, update_count, **attributes):
    positions = np.random.default_rng(0).choice(np.prod(shape[:index_rank]), update_count, replace=False)
    indices = np.stack(np.unravel_index(positions, shape[:index_rank]), 1)
    updates = generate_normal(update_count, *shape[index_rank:])
    return build_model("ScatterND", [generate_normal(*shape), indices, updates], **attributes)


def build_attention(query_length, key_length, key_head_count, **attributes):
    query, key = generate_normal(1, 12, query_length, 64), generate_normal(1, key_head_count, key_length, 64)
    return build_model("Attention", [query, key, key[..., ::-1].copy()], opset=23, **attributes)


def build_packed_attention(length):
    constants = [generate_normal(768, 2304, scale=0.03), generate_normal(2304)]
    return build_model("com.microsoft.Attention", [generate_normal(1, length, 768)], constants, num_heads=12)


def build_multi_head_attention(query_length, key_length):
    query, key = generate_normal(1, query_length, 768), generate_normal(1, key_length, 768)
    return build_model("com.microsoft.MultiHeadAttention", [query, key, key[..., ::-1].copy()], num_heads=12)


def build_group_query_attention(length, past_length):
    key, past = generate_normal(1, length, 256), generate_normal(1, 4, past_length, 64)
    lengths = [np.int32([past_length + length - 1]), np.int32(past_length + length)]
    inputs = [generate_normal(1, length, 768), key, -key, past, -past, *lengths]
    return build_model("com.microsoft.GroupQueryAttention", inputs, output_count=3, num_heads=12, kv_num_heads=4)


BUILDERS = {
    **{
        f"NonMaxSuppression-{box_count}x{class_count}-{label}": functools.partial(
            build_suppression, box_count, class_count, limit, score_threshold
        )
        for box_count, class_count in ((100, 1), (100, 90), (2000, 1), (2000, 90), (20_000, 1), (20_000, 90))
        for label, limit, score_threshold in (("top100", 100, 0.05), ("unlimited", 2**31 - 1, 0))
        if label == "top100" or box_count * class_count < 1_000_000
    },
    "RoiAlign-7x7": lambda: build_roi_align(300, 7, 2),
    "RoiAlign-14x14": lambda: build_roi_align(100, 14, 2),
    "RoiAlign-adaptive": lambda: build_roi_align(300, 7, 0),
    "GridSample-image": lambda: build_grid_sample((1, 3, 256, 256), (256, 256)),
    "GridSample-features": lambda: build_grid_sample((1, 64, 96, 96), (96, 96), padding_mode="border"),
    "GridSample-deformable-attention": lambda: build_grid_sample((8, 32, 80, 80), (300, 4)),
    "GridSample-correlation": lambda: build_grid_sample((2000, 1, 23, 31), (9, 9), align_corners=1),
    "GridSample-nearest": lambda: build_grid_sample((1, 3, 256, 256), (256, 256), mode="nearest"),
    "GridSample-cubic": lambda: build_grid_sample((1, 3, 128, 128), (128, 128), mode="cubic"),
    "GridSample-volume": lambda: build_grid_sample((1, 16, 16, 32, 32), (16, 32, 32)),
    "DeformConv-64x56": lambda: build_deform_conv(64, 56),
    "DeformConv-256x14": lambda: build_deform_conv(256, 14),
    "TopK-vocabulary": lambda: build_top_k((1, 50_000), 50),
    "TopK-proposals": lambda: build_top_k((1, 200_000), 1000),
    "TopK-neighbors": lambda: build_top_k((1024, 1024), 20),
    "TopK-experts": lambda: build_top_k((2048, 64), 2),
    "Unique-tokens": lambda: build_model("Unique", [generate_integers(1000, 50_000)], output_count=4),
    "Unique-unsorted": lambda: build_model("Unique", [generate_integers(30_000, 50_000)], output_count=4, sorted=0),
    "Unique-rows": lambda: build_model("Unique", [generate_integers(20, 10_000, 3)], output_count=4, axis=0),
    "Einsum-scores": lambda: build_einsum("bqhd,bkhd->bhqk", (1, 256, 12, 64), (1, 256, 12, 64)),
    "Einsum-masks": lambda: build_einsum("bqc,bchw->bqhw", (1, 100, 256), (1, 256, 64, 64)),
    "Einsum-outer": lambda: build_einsum("i,j->ij", (2048,), (64,)),
    "Einsum-row-dots": lambda: build_einsum("bnd,bnd->bn", (8, 512, 128), (8, 512, 128)),
    "STFT-400": lambda: build_stft(48_000, 400, 160),
    "STFT-1024": lambda: build_stft(160_000, 1024, 256),
    "ScatterElements-rows": lambda: build_scatter_elements((512, 1000), (512, 100), 1),
    "ScatterElements-add": lambda: build_scatter_elements((2000, 64), (10_000, 64), 0, reduction="add"),
    "ScatterElements-max": lambda: build_scatter_elements((2000, 64), (10_000, 64), 0, reduction="max"),
    "ScatterND-rows": lambda: build_scatter_nd((20_000, 64), 1, 5000),
    "ScatterND-elements": lambda: build_scatter_nd((16, 128, 128), 3, 50_000),
    "ScatterND-add": lambda: build_scatter_nd((128, 128, 32), 2, 8000, reduction="add"),
    "Attention-encoder": lambda: build_attention(256, 256, 12),
    "Attention-causal": lambda: build_attention(512, 512, 4, is_causal=1),
    "Attention-decode": lambda: build_attention(1, 1024, 4),
    "Attention-packed": lambda: build_packed_attention(128),
    "MultiHeadAttention-self": lambda: build_multi_head_attention(256, 256),
    "MultiHeadAttention-decode": lambda: build_multi_head_attention(1, 1500),
    "GroupQueryAttention-prefill": lambda: build_group_query_attention(512, 0),
    "GroupQueryAttention-decode": lambda: build_group_query_attention(1, 1024),
}


def create_workload(name, directory, thread_count):
    """Write the model `name` and its inputs into `directory`."""
    model, arrays = BUILDERS[name]()
    onnx.save(model, directory / f"{name}.onnx")
    np.savez(directory / f"{name}.npz", **arrays)
    return Workload(f"{name}.onnx", "operators", thread_count, directory=directory)


@pytest.mark.parametrize("name", BUILDERS)
def test_operator(measure_alternately, pytestconfig, tmp_path, name):
    operator = create_workload(name, tmp_path, pytestconfig.option.threads)
    runs = {"nnrt": operator.open_checked("nnrt")}
    runs |= speedups.open_correct_peers(operator, operator.references or [runs["nnrt"](operator.request.arrays)])
    functions = {label: functools.partial(run, operator.request.arrays) for label, run in runs.items()}
    measure_alternately(name, functions, ROUND_COUNT)
