"""Compares the lowerings of ONNX Runtime's attention operators with ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

import nnrt
from tests.frontends.onnx.comparison import (
    GraphInput,
    build_single_node_model,
    check_node,
    choose_random,
    create_onnxruntime_oracle,
)
from tests.support import assert_outputs_close, generate_normal, list_kernels

GROUP_QUERY_INPUTS = [
    "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache", "sin_cache",
    "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight",
    "query_seqlens",
]  # fmt: skip
MULTI_HEAD_INPUTS = [
    "query", "key", "value", "bias", "key_padding_mask", "attention_bias", "past_key", "past_value",
    "past_sequence_length", "cache_indirection",
]  # fmt: skip
FLOAT32_MIN = float(np.finfo(np.float32).min)
HEAD_SIZE = 32
COSINES, SINES = (function(generate_normal(80, 8)) for function in (np.cos, np.sin))


def order_inputs(names, arrays):
    ordered = [GraphInput(arrays[name]) if name in arrays else None for name in names]
    return ordered[: max(map(names.index, arrays)) + 1]


def build_group_query(arrays, **attributes):
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3} | attributes
    return build_single_node_model(
        "com.microsoft.GroupQueryAttention", *order_inputs(GROUP_QUERY_INPUTS, arrays), **options
    )


def generate_group_query_inputs(query_count, lengths, capacity=None):
    """`lengths` has each batch item's number of keys, and `capacity` is the length of the past cache."""
    batch_size = len(lengths)
    arrays = {
        "query": generate_normal(batch_size, query_count, 4 * HEAD_SIZE),
        "key": generate_normal(batch_size, query_count, 2 * HEAD_SIZE, seed=1),
        "value": generate_normal(batch_size, query_count, 2 * HEAD_SIZE, seed=2),
        "seqlens_k": np.int32(lengths) - 1,
        "total_sequence_length": np.int32(max(lengths)),
    }
    if capacity is not None:
        arrays["past_key"], arrays["past_value"] = generate_normal(2, batch_size, 2, capacity, HEAD_SIZE)
    return arrays


def run_nnrt(proto, inputs):
    return list(nnrt.Runtime(proto.SerializeToString(), threads=1).execute(inputs))


def run_symbolic(proto, inputs):
    """Plan with the sizes of all inputs unknown, except those of hidden axes."""
    for value in proto.graph.input:
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
            if axis == 0 or dimension.dim_value not in (HEAD_SIZE, 2 * HEAD_SIZE):
                dimension.dim_param = f"{value.name}_{axis}"
    runtime = nnrt.Runtime(proto.SerializeToString(), threads=1)
    runtime.prepare(inputs)
    return list(runtime.execute(inputs))


def generate_group_query_case(rng):
    """Return the arrays, the attributes, and each batch item's number of queries that are not padding."""
    step = choose_random(rng, "prompt", "prompt", "decode", "decode", "continuation", "chunk", "shared")
    batch_size = 1 if step in ("continuation", "shared") else choose_random(rng, 1, 2, 3)
    query_count = 1 if step == "decode" else choose_random(rng, 2, 3, 7, 30)
    query_lengths = np.full(batch_size, query_count)
    if step in ("prompt", "chunk"):
        query_lengths[1:] = rng.integers(step == "prompt", query_count + 1, batch_size - 1)
    past_lengths = np.zeros(batch_size, int) if step == "prompt" else rng.integers(1, 40, batch_size)
    lengths = past_lengths + query_lengths
    total_length, attributes = lengths.max(), {}
    capacity = choose_random(rng, 75, total_length - query_count) if step not in ("chunk", "shared") else 75
    if step != "chunk" and rng.random() < 0.15:
        attributes["causal"] = 0
    elif rng.random() < 0.5:
        attributes["local_window_size"] = choose_random(rng, 1, 4, 19)
        is_padded_prompt = step == "prompt" and batch_size > 1
        if step != "shared" and not is_padded_prompt and rng.random() < 0.5:
            attributes["sliding_window_cache"], capacity = 1, attributes["local_window_size"] + choose_random(rng, 0, 5)
    arrays = generate_group_query_inputs(query_count, lengths, capacity or None)
    if step == "chunk":
        arrays["query_seqlens"] = np.int32(query_lengths)
    if step == "shared":
        arrays["key"] = arrays["value"] = generate_normal(1, 0, 2 * HEAD_SIZE)
    elif rng.random() < 0.3:
        arrays["query"] = np.concatenate([arrays["query"], arrays.pop("key"), arrays.pop("value")], 2)
    if rng.random() < 0.5:
        arrays |= {"cos_cache": COSINES, "sin_cache": SINES}
        attributes |= {"do_rotary": 1, "rotary_interleaved": choose_random(rng, 0, 1)}
        if rng.random() < 0.5:
            arrays["position_ids"] = rng.integers(0, 40, (batch_size, query_count + choose_random(rng, 0, 2)))
    if rng.random() < 0.4:
        arrays["attention_bias"] = generate_normal(
            choose_random(rng, 1, batch_size), choose_random(rng, 1, 4), query_count, total_length
        )
    if rng.random() < 0.2:
        arrays["head_sink"] = generate_normal(4)
    options = {"scale": 0.3, "softcap": 1.5, "smooth_softmax": 1}
    attributes |= {name: value for name, value in options.items() if rng.random() < 0.2}
    if "sliding_window_cache" not in attributes and rng.random() < 0.2:
        attributes |= {"qk_output": choose_random(rng, 1, 2), "outputs": 4}
    if capacity and rng.random() < 0.25:
        quantization, bit_width = choose_random(rng, "PER_TENSOR", "per_channel"), choose_random(rng, 4, 8)
        attributes |= {"k_quant_type": quantization, "v_quant_type": quantization, "kv_cache_bit_width": bit_width}
        scale_shape = (1,) if quantization == "PER_TENSOR" else (1, 2, 1, HEAD_SIZE)
        for cache_name, scale_name in (("past_key", "k_scale"), ("past_value", "v_scale")):
            quantized_rows = rng.integers(0, 256, (batch_size, 2, capacity, HEAD_SIZE * bit_width // 8))
            arrays[cache_name] = quantized_rows.astype(np.int8 if bit_width == 8 else np.uint8)
            arrays[scale_name] = np.float32(rng.uniform(2, 5, scale_shape) / 2**bit_width)
    elif rng.random() < 0.2:
        arrays = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in arrays.items()}
    return arrays, attributes, query_lengths


def clear_unspecified_values(outputs, lengths, query_lengths, attributes):
    """Zero the outputs of padded queries, and the cache rows and scores beyond each item's length."""
    for item, (length, query_count) in enumerate(zip(lengths, query_lengths, strict=True)):
        outputs[0][item, query_count:] = 0
        for scores in outputs[3:]:
            scores[item, :, query_count:] = scores[item, :, :, length:] = 0
        row_count, capacity = length, outputs[1].shape[2]
        while row_count > capacity:
            row_count -= capacity - attributes["local_window_size"] + 1
        outputs[1][item, :, row_count:] = outputs[2][item, :, row_count:] = 0
    return outputs


@pytest.mark.parametrize("seed", range(60))
def test_group_query_attention_matches_onnx_runtime(seed):
    arrays, attributes, query_lengths = generate_group_query_case(np.random.default_rng(seed))
    proto, inputs = build_group_query(arrays, **attributes)
    expected, actual = (
        clear_unspecified_values(outputs, arrays["seqlens_k"] + 1, query_lengths, attributes)
        for outputs in (
            create_onnxruntime_oracle(proto)(inputs),
            (run_nnrt if seed % 3 else run_symbolic)(proto, inputs),
        )
    )
    assert_outputs_close(actual, expected)


def generate_multi_head_case(rng):
    batch_size, query_count, new_length = (
        choose_random(rng, 1, 2, 4),
        choose_random(rng, 1, 1, 3, 27),
        choose_random(rng, 1, 3, 20),
    )
    cache = choose_random(rng, "none", "projected", "growing", "preallocated", "beams")
    if cache == "beams":
        query_count = new_length = 1
    past_length = 0 if cache in ("none", "projected") else choose_random(rng, 2, 17)
    key_count, value_width = past_length + new_length, choose_random(rng, 32, 64) if cache == "none" else 64
    arrays = {
        "query": generate_normal(batch_size, query_count, 64),
        "key": generate_normal(batch_size, new_length, 64, seed=1),
        "value": generate_normal(batch_size, new_length, value_width, seed=2),
    }
    if cache == "projected":
        arrays["key"], arrays["value"] = generate_normal(2, batch_size, 2, new_length, HEAD_SIZE)
    elif cache != "none":
        capacity = past_length if cache == "growing" else 40
        arrays["past_key"], arrays["past_value"] = generate_normal(2, batch_size, 2, capacity, HEAD_SIZE)
    if cache in ("preallocated", "beams"):
        arrays["past_sequence_length"] = np.int32([past_length])
    if cache == "beams":
        beam_count = min(batch_size, 2)
        arrays["cache_indirection"] = np.int32(rng.integers(0, beam_count, (batch_size // beam_count, beam_count, 40)))
    if rng.random() < 0.5:
        arrays["bias"] = generate_normal(128 + value_width)
    if shape := choose_random(
        rng, (), (), (batch_size,), (3 * batch_size + 2,), (batch_size, key_count), (batch_size, query_count, key_count)
    ):
        mask = np.int32(rng.integers(1, key_count + 1, shape) if len(shape) == 1 else rng.integers(0, 2, shape))
        mask[..., 0] = 1  # Adding -10000 to all of a query's scores would round them.
        arrays["key_padding_mask"] = mask
    if rng.random() < 0.4:
        # With beams, ONNX Runtime misreads a bias that has several batch items.
        item_count = 1 if cache == "beams" else choose_random(rng, 1, batch_size)
        arrays["attention_bias"] = generate_normal(item_count, choose_random(rng, 1, 2), query_count, key_count)
    options = {"scale": 0.3, "mask_filter_value": -3.0, "unidirectional": 1}
    attributes = {name: value for name, value in options.items() if rng.random() < 0.5}
    return arrays, attributes | {"outputs": choose_random(rng, 3, 4) if past_length else choose_random(rng, 1, 3, 4)}


def build_multi_head(arrays, **attributes):
    ordered_inputs = order_inputs(MULTI_HEAD_INPUTS, arrays)
    proto, inputs = build_single_node_model(
        "com.microsoft.MultiHeadAttention", *ordered_inputs, num_heads=2, **attributes
    )
    for scores in proto.graph.output[3:]:  # ONNX Runtime does not infer this output's type.
        scores.type.tensor_type.elem_type = TensorProto.FLOAT
    return proto, inputs


@pytest.mark.parametrize("seed", range(40))
def test_multi_head_attention_matches_onnx_runtime(seed):
    arrays, attributes = generate_multi_head_case(np.random.default_rng(seed))
    proto, inputs = build_multi_head(arrays, **attributes)
    expected, actual = create_onnxruntime_oracle(proto)(inputs), (run_nnrt if seed % 3 else run_symbolic)(proto, inputs)
    assert_outputs_close(actual, expected)
    # The masked scores are too large for a tolerance that is relative to the largest value.
    assert_outputs_close([np.maximum(x, -20) for x in actual[3:]], [np.maximum(x, -20) for x in expected[3:]])


@pytest.mark.parametrize("unused_value", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "smooth_softmax": 1}])
def test_cache_rows_outside_the_window_do_not_affect_the_output(unused_value, options):
    arrays = generate_group_query_inputs(1, [3, 21], capacity=30)
    expected = create_onnxruntime_oracle((case := build_group_query(arrays, local_window_size=9, **options))[0])(
        case[1]
    )
    for cache in (arrays["past_key"], arrays["past_value"]):
        cache[0, :, 2:] = cache[1, :, 20:] = cache[1, :, :12] = unused_value
    assert_outputs_close(run_nnrt(*build_group_query(arrays, local_window_size=9, **options))[:1], expected[:1])


@pytest.mark.parametrize("unused_value", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("build_model", [build_group_query, build_multi_head])
def test_later_tokens_do_not_affect_causal_attention(build_model, unused_value):
    arrays, options = generate_group_query_inputs(30, [30, 11]), {}
    if build_model is build_multi_head:
        arrays = {name: arrays[name][..., : 2 * HEAD_SIZE] for name in ("query", "key", "value")}
        options = {"unidirectional": 1}
    proto, inputs = build_model(arrays, **options)
    expected = create_onnxruntime_oracle(proto)(inputs)[0][:, :11]
    for projection in inputs[:3]:
        projection[:, 11:] = unused_value
    assert_outputs_close([run_nnrt(proto, inputs)[0][:, :11]], [expected])


@pytest.mark.parametrize(("bias_value", "options"), [(FLOAT32_MIN, {}), (-np.inf, {}), (FLOAT32_MIN, {"softcap": 2.0})])
def test_fully_masked_query_does_not_attend_to_later_keys(bias_value, options):
    arrays = generate_group_query_inputs(5, [5]) | {"attention_bias": np.zeros((1, 1, 5, 5), np.float32)}
    arrays["attention_bias"][..., :2] = bias_value
    proto, inputs = build_group_query(arrays, **options)
    assert_outputs_close(run_nnrt(proto, inputs), create_onnxruntime_oracle(proto)(inputs))


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_float16_mask_filter_value_stays_finite(unidirectional):
    arrays = dict(zip(("query", "key", "value"), generate_normal(3, 2, 3, 64, dtype="float16"), strict=True))
    arrays["key_padding_mask"] = np.int32([[1, 1, 0], [unidirectional, 0, 0]])
    proto, inputs = build_multi_head(arrays, mask_filter_value=FLOAT32_MIN, unidirectional=unidirectional)
    assert_outputs_close(run_nnrt(proto, inputs), create_onnxruntime_oracle(proto)(inputs))


@pytest.mark.parametrize(("query_count", "lengths", "capacity"), [(1, [9], 8), (1, [9, 4], 20), (9, [9], 0)])
@pytest.mark.parametrize("run_symbolically", [False, True])
def test_group_query_attention_uses_the_fused_kernel(query_count, lengths, capacity, run_symbolically):
    proto, inputs = build_group_query(generate_group_query_inputs(query_count, lengths, capacity))
    runtime = nnrt.Runtime(proto.SerializeToString(), threads=1)
    if run_symbolically:
        runtime.prepare(inputs)
    runtime.execute(inputs)
    assert list_kernels(runtime).count("attention_online") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlens_k": np.int32([-1])}, "out of range"),
        ({"seqlens_k": np.int32([8])}, "out of range"),
        ({"seqlens_k": np.int32([0])}, "too small"),
        ({"seqlens_k": np.int32([19]), "total_sequence_length": np.int32(20)}, "past rows"),
        ({"position_ids": np.int64([[3, -1]])}, "out of range"),
        ({"query_seqlens": np.int32([3])}, "query_seqlens"),
        ({"q_norm_weight": generate_normal(HEAD_SIZE), "k_norm_weight": generate_normal(HEAD_SIZE)}, "q_norm_weight"),
    ],
)
def test_group_query_attention_rejects_what_onnx_runtime_rejects(changes, message):
    arrays = generate_group_query_inputs(2, [5], capacity=8) | {"cos_cache": COSINES, "sin_cache": SINES}
    proto, inputs = build_group_query(arrays | changes, do_rotary=1)
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        create_onnxruntime_oracle(proto)(inputs)
    with pytest.raises(nnrt.Error, match=message):
        run_nnrt(proto, inputs)


@pytest.mark.parametrize("beam_index", [-1, 2])
def test_multi_head_attention_rejects_beam_index_out_of_range(beam_index):
    arrays = dict.fromkeys(("query", "key", "value"), generate_normal(4, 1, 64))
    arrays |= dict.fromkeys(("past_key", "past_value"), generate_normal(4, 2, 5, HEAD_SIZE))
    arrays |= {"past_sequence_length": np.int32([2]), "cache_indirection": np.zeros((2, 2, 5), np.int32)}
    arrays["cache_indirection"][0, 1, 1] = beam_index
    with pytest.raises(nnrt.Error, match="cache_indirection"):
        run_nnrt(*build_multi_head(arrays, outputs=3))


@pytest.mark.parametrize("mask", [[3, 2, 1, 0], [3, 2, 0, 0, 0, 0, 0, 0], [[1], [0]], [[1, 0, 1], [1, 1, 0]]])
@pytest.mark.parametrize("options", [{}, {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.2, "unidirectional": 1}])
def test_attention_accepts_each_mask_format(mask, options):
    arrays = generate_normal(2, 3, 8), generate_normal(8, 24), generate_normal(24), GraphInput(np.int32(mask))
    check_node("com.microsoft.Attention", *arrays, num_heads=2, mask_filter_value=-5.0, **options)


@pytest.mark.parametrize("name", ["do_rotary", "past_present_share_buffer"])
def test_unsupported_attribute_of_attention_is_refused(name):
    arrays = generate_normal(2, 3, 8), generate_normal(8, 24), generate_normal(24), None, generate_normal(2, 2, 2, 5, 4)
    proto, inputs = build_single_node_model("com.microsoft.Attention", *arrays, num_heads=2, outputs=2, **{name: 1})
    with pytest.raises(nnrt.UnsupportedError, match=f"node.*{name}"):
        run_nnrt(proto, inputs)


def test_attention_without_a_past_has_no_buffer_to_share():
    arrays = generate_normal(2, 3, 8), generate_normal(8, 24), generate_normal(24)
    check_node("com.microsoft.Attention", *arrays, num_heads=2, past_present_share_buffer=1)


def test_cache_indirection_does_not_reorder_a_growing_cache():
    arrays = dict(zip(("query", "key", "value"), generate_normal(3, 2, 1, 64), strict=True))
    arrays["past_key"], arrays["past_value"] = generate_normal(2, 2, 2, 5, HEAD_SIZE)
    proto, inputs = build_multi_head(arrays | {"cache_indirection": np.ones((1, 2, 6), np.int32)}, outputs=3)
    assert_outputs_close(run_nnrt(proto, inputs), create_onnxruntime_oracle(proto)(inputs))
