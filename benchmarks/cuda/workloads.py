"""The GPU workloads, with seeded random weights. Each is written once, over the functions of a Framework."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Workload:
    """`begin(framework, weights, *inputs)` returns a tuple, the first state. The result is item 0 of the last."""

    weights: dict[str, np.ndarray]
    inputs: list[np.ndarray]
    begin: Callable
    step: Callable | None = None
    """Maps (framework, weights, state) to the next state, whose last item is whether to continue."""


class _WeightTable(dict):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def draw_normal(self, *shape, scale=1.0):
        return self.random.standard_normal(shape, np.float32) * np.float32(scale)

    def add_layer(self, name, *shape, gain=1.0):
        self[name] = self.draw_normal(*shape, scale=gain / np.sqrt(np.prod(shape[:-1])))
        self[f"{name}.bias"] = self.draw_normal(shape[-1], scale=0.1)

    def add_norm(self, name, width):
        self[name], self[f"{name}.bias"] = 1 + self.draw_normal(width, scale=0.1), self.draw_normal(width, scale=0.1)

    def add_transformer_layer(self, index, width):
        for name, rows, columns in (("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1)):
            self.add_layer(f"{index}.{name}", rows * width, columns * width)
        self.add_norm(f"{index}.norm1", width)
        self.add_norm(f"{index}.norm2", width)


def _apply(function, weights, name, x, *arguments):
    return function(x, weights[name], weights[f"{name}.bias"], *arguments)


def build_fixed_point_solver():
    """Iterate z = tanh(z W + x), for 8 rows of 1,024, until no element changes by 1e-5."""
    weights = _WeightTable()
    weights.add_layer("layer", 1024, 1024)

    def step(f, w, state):
        z, x, _ = state
        following = f.tanh(_apply(f.linear, w, "layer", z) + x)
        return following, x, abs(following - z).max() > 1e-5

    return Workload(
        weights, [weights.draw_normal(8, 1024, scale=0.1)], lambda f, w, x: (x * 0, x, f.constant(True)), step
    )


def build_transducer_search():
    """Greedy RNN-T search of 32 utterances of up to 200 frames, with an LSTM of 640 and 1,025 tokens."""
    batch_size, frame_count, width, blank, max_length = 32, 200, 640, 1024, 100
    weights = _WeightTable()
    weights["embedding"] = weights.draw_normal(blank + 1, width)
    weights["first_frames"], weights["columns"] = np.arange(batch_size) * frame_count, np.arange(max_length)
    for name, *shape in (("input", width, 4 * width), ("hidden", width, 4 * width), ("joint", width, blank + 1)):
        weights.add_layer(name, *shape)
    weights.add_layer("projection", width, width, gain=4)
    weights["joint.bias"][blank] = 3.5

    def begin(f, w, frames, lengths):
        tokens, counts, times = (f.zeros(shape, "int64") for shape in ((batch_size, max_length), *[(batch_size,)] * 2))
        hidden, cell = (f.zeros((batch_size, width), "float32") for _ in range(2))
        return tokens, counts, times, hidden, cell, frames.reshape(-1, width), lengths, f.constant(True)

    def step(f, w, state):
        tokens, counts, times, hidden, cell, frames, lengths, _ = state
        frame = frames[w["first_frames"] + f.where(times < lengths, times, times - 1)]
        token = f.argmax(_apply(f.linear, w, "joint", f.relu(frame + _apply(f.linear, w, "projection", hidden))))
        emits = (token != blank) & (times < lengths) & (counts < max_length)
        gates = _apply(f.linear, w, "input", f.take(w["embedding"], token)) + _apply(f.linear, w, "hidden", hidden)
        i, forget, g, o = (gates[:, index * width : (index + 1) * width] for index in range(4))
        next_cell = f.sigmoid(forget) * cell + f.sigmoid(i) * f.tanh(g)
        hidden = f.where(emits[:, None], f.sigmoid(o) * f.tanh(next_cell), hidden)
        tokens = f.where(emits[:, None] & (w["columns"] == counts[:, None]), token[:, None], tokens)
        counts, times = f.where(emits, counts + 1, counts), f.where(~emits & (times < lengths), times + 1, times)
        cell = f.where(emits[:, None], next_cell, cell)
        return tokens, counts, times, hidden, cell, frames, lengths, (times < lengths).any()

    lengths = weights.random.integers(frame_count // 2, frame_count + 1, batch_size)
    return Workload(weights, [weights.draw_normal(batch_size, frame_count, width), lengths], begin, step)


def build_diffusion_sampler():
    """Integrate a denoiser of three hidden layers of 512 for 16 samples, with a step size that follows its gradient."""
    weights = _WeightTable()
    for index, shape in enumerate(((64, 512), (512, 512), (512, 512), (512, 64))):
        weights.add_layer(f"layer{index}", *shape)
    weights["time"] = weights.draw_normal(512)

    def step(f, w, state):
        x, time, _ = state
        hidden = f.gelu(_apply(f.linear, w, "layer0", x) + time * w["time"])
        for name in ("layer1", "layer2"):
            hidden = hidden + f.gelu(_apply(f.linear, w, name, hidden))
        velocity = _apply(f.linear, w, "layer3", hidden) - x
        interval = 0.05 / (1 + abs(velocity).max())
        interval = f.where(interval < time, interval, time)
        return x + interval * velocity, time - interval, interval < time

    def begin(f, w, noise):
        return noise, f.constant(np.float32(1)), f.constant(True)

    return Workload(weights, [weights.draw_normal(16, 64)], begin, step)


def build_greedy_decoder():
    """Decode up to 64 tokens, or until an end token, with DistilGPT2's sizes and a preallocated cache."""
    layer_count, width, head_count, vocabulary_size, max_length = 6, 768, 12, 50257, 64
    weights = _WeightTable()
    weights["embedding"] = weights.draw_normal(vocabulary_size, width, scale=0.02)
    weights["positions"], weights["columns"] = weights.draw_normal(max_length, width), np.arange(max_length)
    weights.add_norm("norm", width)
    for index in range(layer_count):
        weights.add_transformer_layer(index, width)

    def begin(f, w, token):
        caches = [f.zeros((1, head_count, max_length, width // head_count), "float32") for _ in range(2 * layer_count)]
        return f.zeros((max_length,), "int64"), token, f.zeros((), "int64"), *caches, f.constant(True)

    def step(f, w, state):
        (tokens, token, position), caches = state[:3], state[3:-1]
        x = f.take(w["embedding"], token) + f.take(w["positions"], position.reshape(1))
        next_caches = []
        for index in range(layer_count):
            qkv = _apply(f.linear, w, f"{index}.qkv", _apply(f.layer_norm, w, f"{index}.norm1", x))
            qkv = qkv.reshape(3, 1, head_count, 1, -1)
            keys = f.update_cache(caches[2 * index], qkv[1], position)
            values = f.update_cache(caches[2 * index + 1], qkv[2], position)
            next_caches += [keys, values]
            attended = f.attend(qkv[0], keys, values, (w["columns"] <= position)[None]).reshape(1, width)
            x = x + _apply(f.linear, w, f"{index}.out", attended)
            hidden = f.gelu(_apply(f.linear, w, f"{index}.up", _apply(f.layer_norm, w, f"{index}.norm2", x)))
            x = x + _apply(f.linear, w, f"{index}.down", hidden)
        token = f.argmax(_apply(f.layer_norm, w, "norm", x) @ w["embedding"].T)
        tokens = f.where(w["columns"] == position, token, tokens)
        should_continue = (token[0] != vocabulary_size - 1) & (position + 1 < max_length)
        return tokens, token, position + 1, *next_caches, should_continue

    return Workload(weights, [np.array([464])], begin, step)


def build_resnet50(batch_size):
    """ResNet-50 at 224 x 224, with its normalizations folded into the convolutions."""
    weights, blocks, channel_count = _WeightTable(), [], 64
    weights.add_layer("stem", 7, 7, 3, 64)
    for stage, block_count in enumerate((3, 4, 6, 3)):
        for index in range(block_count):
            blocks.append((name := f"{stage}.{index}", 2 if stage and not index else 1))
            width = 64 << stage
            weights.add_layer(f"{name}.reduce", 1, 1, channel_count, width)
            weights.add_layer(f"{name}.spatial", 3, 3, width, width, gain=1.4)
            weights.add_layer(f"{name}.expand", 1, 1, width, 4 * width)
            if not index:
                weights.add_layer(f"{name}.shortcut", 1, 1, channel_count, 4 * width)
            channel_count = 4 * width
    weights.add_layer("classifier", channel_count, 1000)

    def classify(f, w, images):
        x = f.max_pool(f.relu(_apply(f.conv, w, "stem", f.convert_images(images), 2)))
        for name, stride in blocks:
            y = f.relu(_apply(f.conv, w, f"{name}.spatial", f.relu(_apply(f.conv, w, f"{name}.reduce", x, 1)), stride))
            shortcut = _apply(f.conv, w, f"{name}.shortcut", x, stride) if f"{name}.shortcut" in w else x
            x = f.relu(_apply(f.conv, w, f"{name}.expand", y, 1) + shortcut)
        return (_apply(f.linear, w, "classifier", f.average_positions(x)),)

    return Workload(weights, [weights.draw_normal(batch_size, 3, 224, 224)], classify)


def build_text_encoder(batch_size):
    """An encoder of MiniLM's sizes on 128 tokens, with mean pooling."""
    layer_count, width, head_count, length = 6, 384, 12, 128
    weights = _WeightTable()
    weights["embedding"], weights["positions"] = weights.draw_normal(30522, width), weights.draw_normal(length, width)
    weights.add_norm("norm", width)
    for index in range(layer_count):
        weights.add_transformer_layer(index, width)

    def encode(f, w, token_ids):
        x = _apply(f.layer_norm, w, "norm", f.take(w["embedding"], token_ids) + w["positions"])
        for index in range(layer_count):
            qkv = _apply(f.linear, w, f"{index}.qkv", x).reshape(batch_size, length, 3, head_count, -1)
            attended = f.attend(*(f.swap_axes(qkv[:, :, part], 1, 2) for part in range(3)), None)
            attended = f.swap_axes(attended, 1, 2).reshape(batch_size, length, width)
            x = _apply(f.layer_norm, w, f"{index}.norm1", x + _apply(f.linear, w, f"{index}.out", attended))
            hidden = f.gelu(_apply(f.linear, w, f"{index}.up", x))
            x = _apply(f.layer_norm, w, f"{index}.norm2", x + _apply(f.linear, w, f"{index}.down", hidden))
        return (x.mean(1),)

    return Workload(weights, [weights.random.integers(0, 30522, (batch_size, length))], encode)


WORKLOADS = {
    "fixed_point": build_fixed_point_solver,
    "transducer": build_transducer_search,
    "diffusion": build_diffusion_sampler,
    "decoder": build_greedy_decoder,
    "resnet50_1": lambda: build_resnet50(1),
    "resnet50_64": lambda: build_resnet50(64),
    "encoder_1": lambda: build_text_encoder(1),
    "encoder_64": lambda: build_text_encoder(64),
}
