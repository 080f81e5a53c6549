"""A tiny transformer: in NumPy without a cache, and as the directories that exporters write."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

VOCABULARY_SIZE, WIDTH, HEAD_COUNT, HEAD_SIZE, CONTEXT_LENGTH = 24, 32, 2, 16, 1200
LAYERS = (0, 1)
_rng = np.random.default_rng(0)
_ANGLES = np.arange(CONTEXT_LENGTH)[:, None] * 0.6 ** np.arange(HEAD_SIZE // 2)
WEIGHTS = {
    "embedding": _rng.normal(size=(VOCABULARY_SIZE, WIDTH)),
    "positions": _rng.normal(size=(CONTEXT_LENGTH, WIDTH)) / 2,
    "projection": _rng.normal(size=(WIDTH, VOCABULARY_SIZE)) / 6,
    "cosines": np.cos(_ANGLES),
    "sines": np.sin(_ANGLES),
    **{
        f"{name}{layer}": _rng.normal(size=(WIDTH, WIDTH)) / 5
        for layer in LAYERS
        for name in ("query", "key", "value", "cross_key", "cross_value", "dense")
    },
}


def _attend(query, key, value, *, is_causal, is_rotary=False):
    query, key, value = (x.reshape(len(x), HEAD_COUNT, HEAD_SIZE).swapaxes(0, 1) for x in (query, key, value))
    if is_rotary:
        turns = np.exp(1j * _ANGLES[: key.shape[1]])
        query, key = ((x[..., : HEAD_SIZE // 2] + 1j * x[..., HEAD_SIZE // 2 :]) * turns for x in (query, key))
    weights = np.exp((query @ key.conj().mT).real / HEAD_SIZE**0.5)
    weights = np.tril(weights) if is_causal else weights
    return (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(-1, WIDTH)


def compute_all_logits(tokens, *, source=None, is_rotary=False, is_recurrent=False):
    """Return the logits after each of `tokens`. `source` is an encoder's token ids or features."""
    x = WEIGHTS["embedding"][tokens] + (0 if is_rotary else WEIGHTS["positions"][: len(tokens)])
    x = x + np.sin(x.cumsum(0)) * is_recurrent
    for layer in LAYERS:
        query, key, value = (x @ WEIGHTS[f"{name}{layer}"] for name in ("query", "key", "value"))
        x = x + _attend(query, key, value, is_causal=True, is_rotary=is_rotary)
        if source is not None:
            states = np.tanh(WEIGHTS["embedding"][source] if np.ndim(source) == 1 else source[:WIDTH, ::500].T)
            key, value = (states @ WEIGHTS[f"cross_{name}{layer}"] for name in ("key", "value"))
            x = x + _attend(query, key, value, is_causal=False)
        x = x + np.tanh(x @ WEIGHTS[f"dense{layer}"])
    return x @ WEIGHTS["projection"]


class _GraphWriter:
    def __init__(self, prefix=""):
        self.nodes, self._prefix = [], prefix

    def add(self, kind, *inputs, output_count=1, **attributes):
        """Add a node. An input that is not a name becomes a constant."""
        names = [
            x if isinstance(x, str) else self.add("Constant", value=numpy_helper.from_array(np.asarray(x)))
            for x in inputs
        ]
        outputs = [f"{self._prefix}t{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs[0] if output_count == 1 else outputs

    def finish(self, inputs, outputs):
        """Return the graph. `outputs` maps each name to its tensor and its declared shape."""
        self.nodes += [helper.make_node("Identity", [x], [self._prefix + name]) for name, (x, _) in outputs.items()]
        infos = [_describe(self._prefix + name, shape) for name, (_, shape) in outputs.items()]
        return helper.make_graph(self.nodes, "graph", inputs, infos)

    def split_heads(self, x):
        return self.add("Transpose", self.add("Reshape", x, [0, 0, HEAD_COUNT, HEAD_SIZE]), perm=[0, 2, 1, 3])

    def attend(self, query, key, value, is_allowed):
        scores = self.add("MatMul", self.split_heads(query), self.add("Transpose", key, perm=[0, 1, 3, 2]))
        scores = self.add("Mul", scores, np.float32(HEAD_SIZE**-0.5))
        weights = self.add("Softmax", self.add("Where", is_allowed, scores, np.float32(-np.inf)))
        attended = self.add("Transpose", self.add("MatMul", weights, value), perm=[0, 2, 1, 3])
        return self.add("Reshape", attended, [0, 0, WIDTH])

    def expand_mask(self, mask):
        return self.add("Unsqueeze", self.add("Cast", mask, to=TensorProto.BOOL), [1, 2])

    def get_length(self, x, axis):
        return self.add("Gather", self.add("Shape", x), axis)


def _describe(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def _describe_ids(name, length="sequence_length"):
    return _describe(name, ("batch_size", length), TensorProto.INT64)


def _get_cache_shape(length, head_size=HEAD_SIZE):
    return "batch_size", HEAD_COUNT, length, head_size


def _write_decoder(*, has_past=True, has_encoder=False, has_positions=True, is_recurrent=False, prefix=""):
    """Return a decoder in standard operators. With a `prefix` and `has_past`, it has no causal mask."""
    graph, outputs, role = _GraphWriter(prefix), {}, ".decoder" * has_encoder
    inputs = [_describe_ids("input_ids")]
    start = graph.get_length(f"past_key_values.0{role}.key", 2) if has_past else np.int64(0)
    end = graph.add("Add", start, graph.get_length("input_ids", 1))
    positions = graph.add("Range", start, end, np.int64(1))
    is_allowed = graph.add(
        "LessOrEqual", graph.add("Range", np.int64(0), end, np.int64(1)), graph.add("Unsqueeze", positions, [1])
    )
    is_allowed = np.bool(True) if prefix and has_past else is_allowed
    if has_positions:
        inputs += [_describe_ids("attention_mask", "total_length"), _describe_ids("position_ids")]
        is_allowed, positions = graph.add("And", is_allowed, graph.expand_mask("attention_mask")), "position_ids"
    x = graph.add("Add", graph.add("Gather", "embedding", "input_ids"), graph.add("Gather", "positions", positions))
    if is_recurrent:
        inputs.append(_describe("past_sum.0", ("batch_size", 1, WIDTH)))
        sums = graph.add("Add", graph.add("CumSum", x, 1), graph.add("Neg", "past_sum.0"))
        outputs["present_sum.0"] = (
            graph.add("Neg", graph.add("Slice", sums, [-1], [1 << 40], [1])),
            ("batch_size", 1, WIDTH),
        )
        x = graph.add("Add", x, graph.add("Sin", sums))
    if has_encoder:
        inputs.append(_describe_ids("encoder_attention_mask", "encoder_sequence_length"))
        inputs += [_describe("encoder_hidden_states", ("batch_size", "encoder_sequence_length", WIDTH))] * (
            not has_past
        )
    for layer in LAYERS:
        query, caches, cross_caches = graph.add("MatMul", x, f"query{layer}"), [], []
        for name in ("key", "value"):
            rows, past = graph.split_heads(graph.add("MatMul", x, f"{name}{layer}")), f"past_key_values.{layer}"
            caches.append(graph.add("Concat", f"{past}{role}.{name}", rows, axis=2) if has_past else rows)
            inputs += [_describe(f"{past}{role}.{name}", _get_cache_shape("past_sequence_length"))] * has_past
            outputs[f"present.{layer}{role}.{name}"] = caches[-1], _get_cache_shape("total_length")
            if has_encoder:
                shape = _get_cache_shape("encoder_sequence_length")
                inputs += [_describe(f"{past}.encoder.{name}", shape)] * has_past
                cross_caches.append(
                    f"{past}.encoder.{name}"
                    if has_past
                    else graph.split_heads(graph.add("MatMul", "encoder_hidden_states", f"cross_{name}{layer}"))
                )
                outputs[f"present.{layer}.encoder.{name}"] = cross_caches[-1], shape
        x = graph.add("Add", x, graph.attend(query, *caches, is_allowed))
        if has_encoder:
            x = graph.add("Add", x, graph.attend(query, *cross_caches, graph.expand_mask("encoder_attention_mask")))
        x = graph.add("Add", x, graph.add("Tanh", graph.add("MatMul", x, f"dense{layer}")))
    logits = graph.add("MatMul", x, "projection"), ("batch_size", "sequence_length", VOCABULARY_SIZE)
    return graph.finish(inputs, {"logits": logits} | outputs)


def _write_merged_decoder(**options):
    later, first = (_write_decoder(has_past=x, prefix=f"{x}_", **options) for x in (True, False))
    inputs = {x.name: x for x in (*later.input, *first.input)}
    outputs = [helper.make_value_info(x.name.removeprefix("True_"), x.type) for x in later.output]
    del later.input[:], first.input[:]
    node = helper.make_node("If", ["use_cache_branch"], [x.name for x in outputs], then_branch=later, else_branch=first)
    flag = _describe("use_cache_branch", (1,), TensorProto.BOOL)
    return helper.make_graph([node], "merged", [*inputs.values(), flag], outputs)


def _write_encoder():
    graph, shape = _GraphWriter(), ("batch_size", "sequence_length", WIDTH)
    outputs = {"last_hidden_state": (graph.add("Tanh", graph.add("Gather", "embedding", "input_ids")), shape)}
    return graph.finish([_describe_ids("input_ids"), _describe_ids("attention_mask")], outputs)


def _write_speech_encoder():
    graph = _GraphWriter()
    frames = graph.add("Slice", "input_features", [0, 0], [WIDTH, 3000], [1, 2], [1, 500])
    states = graph.add("Tanh", graph.add("Transpose", frames, perm=[0, 2, 1]))
    outputs = {"last_hidden_state": (states, ("batch_size", 6, WIDTH))}
    return graph.finish([_describe("input_features", ("batch_size", 80, 3000))], outputs)


def _write_genai_decoder():
    graph, outputs = _GraphWriter(), {}
    inputs = [_describe_ids("input_ids"), _describe_ids("attention_mask", "total_sequence_length")]
    last_indices = graph.add("Sub", graph.add("ReduceSum", "attention_mask", [1], keepdims=0), [1])
    lengths = [
        graph.add("Cast", x, to=TensorProto.INT32) for x in (last_indices, graph.get_length("attention_mask", 1))
    ]
    x = graph.add("Gather", "embedding", "input_ids")
    for layer in LAYERS:
        pasts = [f"past_key_values.{layer}.{name}" for name in ("key", "value")]
        inputs += [_describe(name, _get_cache_shape("past_sequence_length", "kv_cache_dim")) for name in pasts]
        attended, *presents = graph.add(
            "GroupQueryAttention",
            *(graph.add("MatMul", x, f"{name}{layer}") for name in ("query", "key", "value")),
            *(*pasts, *lengths, "cosines", "sines"),
            output_count=3,
            domain="com.microsoft",
            num_heads=HEAD_COUNT,
            kv_num_heads=HEAD_COUNT,
            do_rotary=1,
        )
        for name, present in zip(("key", "value"), presents, strict=True):
            outputs[f"present.{layer}.{name}"] = present, _get_cache_shape("total_sequence_length", "kv_cache_dim")
        x = graph.add("Add", x, attended)
        x = graph.add("Add", x, graph.add("Tanh", graph.add("MatMul", x, f"dense{layer}")))
    logits = graph.add("MatMul", x, "projection"), ("batch_size", "sequence_length", VOCABULARY_SIZE)
    return graph.finish(inputs, {"logits": logits} | outputs)


def _convert_to_float16(graph):
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return graph


_SEQUENCE_TO_SEQUENCE = {"has_encoder": True, "has_positions": False}
_LAYOUTS = {
    "optimum": lambda: {"model.onnx": _write_decoder()},
    "genai": lambda: {"decoder.onnx": _write_genai_decoder()},
    "genai-float16": lambda: {"decoder.onnx": _convert_to_float16(_write_genai_decoder())},
    "recurrent": lambda: {"model.onnx": _write_decoder(is_recurrent=True)},
    "uncached": lambda: {"onnx/decoder_model.onnx": _write_decoder(has_past=False)},
    "merged": lambda: {"decoder_model_merged.onnx": _write_merged_decoder()},
    "merged-encoder": lambda: {
        "encoder_model.onnx": _write_encoder(),
        "decoder_model_merged.onnx": _write_merged_decoder(**_SEQUENCE_TO_SEQUENCE),
    },
    "speech": lambda: {
        "encoder_model.onnx": _write_speech_encoder(),
        "decoder_model_merged.onnx": _write_merged_decoder(**_SEQUENCE_TO_SEQUENCE),
    },
    "separate-encoder": lambda: {
        "onnx/encoder_model.onnx": _write_encoder(),
        "onnx/decoder_model_q8.onnx": _write_decoder(has_past=False, **_SEQUENCE_TO_SEQUENCE),
        "onnx/decoder_with_past_model_q8.onnx": _write_decoder(**_SEQUENCE_TO_SEQUENCE),
    },
}


def write_directory(directory, layout, **generation_config):
    """Write the model in a layout of `_LAYOUTS`, and return `directory`."""
    dtype = np.float16 if "float16" in layout else np.float32
    for name, graph in _LAYOUTS[layout]().items():
        graph.initializer.extend(numpy_helper.from_array(x.astype(dtype), key) for key, x in WEIGHTS.items())
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), directory / name)
    if layout.startswith("genai"):
        model = {"context_length": CONTEXT_LENGTH, "decoder": {"filename": "decoder.onnx", "head_size": HEAD_SIZE}}
        configs = {"genai_config.json": {"model": model, "search": generation_config}}
    else:
        configs = {
            "config.json": {"max_position_embeddings": CONTEXT_LENGTH},
            "generation_config.json": {"decoder_start_token_id": 0} | generation_config,
        }
    for name, config in configs.items():
        (directory / name).write_text(json.dumps(config))
    return directory


def write_tokenizer(directory):
    """Write a tokenizer of words, of which the first three are special, and return them in the order of their ids."""
    tokenizers = pytest.importorskip("tokenizers", "1.0")
    words = ["<unk>", "<|im_start|>", "<|im_end|>", "system", "user", "assistant"]
    words += [f"w{index}" for index in range(len(words), VOCABULARY_SIZE)]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(directory / "tokenizer.json"))
    return words
