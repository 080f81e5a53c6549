"""Small transformer layers, in the spellings of several exporters."""

import numpy as np

from nnrt import ops
from nnrt.ir.operations.attention import attend_to_ranges
from tests.support import generate_normal

WIDTH, HEAD_COUNT = 16, 2
LOWEST = np.finfo(np.float32).min


def apply_dense(x, column_count, seed):
    weights = generate_normal(x.shape[-1], column_count, seed=seed) / np.float32(x.shape[-1] ** 0.5)
    return x @ weights + generate_normal(column_count, seed=seed) / 4


def apply_layer_norm(x, seed):
    return ops.layer_norm(x) * (1 + generate_normal(WIDTH, seed=seed) / 8) + generate_normal(WIDTH, seed=seed + 1) / 8


def attend_with_added_mask(query, key, value, mask, fill=LOWEST):
    """BERT from the TorchScript exporter."""
    return ops.softmax(query @ key.mT / 3 + (1 - mask[:, None, None].astype("float32")) * np.float32(fill)) @ value


def attend_with_filled_scores(query, key, value, mask, fill=LOWEST):
    """DistilBERT from the TorchScript exporter."""
    scores = query / 3 @ key.mT
    is_masked = ops.broadcast_to((mask == 0)[:, None, None], scores.shape)
    return ops.softmax(ops.where(is_masked, np.float32(fill), scores)) @ value


def attend_with_nan_guard(query, key, value, mask, fill=LOWEST):
    """`scaled_dot_product_attention` from the dynamo exporter."""
    is_kept = mask.astype(bool)[:, None, None] & (ops.arange(mask.shape[1]) >= 0)[:, None]
    weights = ops.softmax((query * 0.6) @ (key.mT * 0.6) + ops.where(is_kept, np.float32(0), np.float32(fill)))
    return ops.where(weights != weights, 0, weights) @ value


def attend_with_empty_row_guard(query, key, value, mask, fill=LOWEST):
    """ONNX's Attention operator with a boolean mask."""
    bias = ops.where(mask[:, None, None] != 0, np.float32(0), np.float32(fill))
    is_empty = ops.max(bias, -1, keepdims=True) == -np.inf
    return ops.where(is_empty, 0, ops.softmax(query @ key.mT / 3 + bias)) @ value


def attend_with_operator(query, key, value, mask, fill=LOWEST):
    """The operation `ranged_attention`, with a bias."""
    bias = ops.where(mask[:, None, None] != 0, np.float32(0), np.float32(fill))
    key_ranges = ops.stack([ops.asarray(0), ops.asarray(key.shape[2])])
    return attend_to_ranges(query, key, value, key_ranges, bias=bias, scale=0.3).transpose(0, 2, 1, 3)


ATTENTION_SPELLINGS = [
    attend_with_added_mask,
    attend_with_filled_scores,
    attend_with_nan_guard,
    attend_with_empty_row_guard,
    attend_with_operator,
]


def apply_encoder(x, mask, attend=attend_with_added_mask, layer_count=2):
    x = apply_layer_norm(x, 0)
    for seed in range(10, 10 + 10 * layer_count, 10):
        heads = (apply_dense(x, WIDTH, seed + i).reshape(*x.shape[:2], HEAD_COUNT, -1) for i in range(3))
        context = attend(*(head.transpose(0, 2, 1, 3) for head in heads), mask).transpose(0, 2, 1, 3).reshape(x.shape)
        x = apply_layer_norm(apply_dense(context, WIDTH, seed + 3) + x, seed + 4)
        hidden = ops.gelu(apply_dense(x, 2 * WIDTH, seed + 6))
        x = apply_layer_norm(apply_dense(hidden, WIDTH, seed + 7) + x, seed + 8)
    return x
