"""Checks that exporters' causal attention and rotary embeddings are recognized, and keep their values."""

import numpy as np
import pytest

from nnrt import ops
from tests.support import check_function, generate_normal, list_kernels

MASKS = {
    "causal": lambda queries, keys, is_kept: keys <= queries,
    "padded": lambda queries, keys, is_kept: (keys <= queries) & is_kept,
    "window": lambda queries, keys, is_kept: is_kept & (keys > queries - 5) & (keys < queries + 1),
    "strided": lambda queries, keys, is_kept: (keys <= queries) & ((queries - keys) % 3 == 0),
}


def make_decoder_attention(compute_mask):
    def attend(query, key, value, is_kept):
        (batch_size, head_count, query_count, depth), key_count = query.shape, key.shape[2]
        positions = ops.arange(query_count)[:, None] + (key_count - query_count)
        mask = compute_mask(positions, ops.arange(key_count), is_kept[:, None, None])
        key, value = (
            ops.broadcast_to(x[:, :, None], (batch_size, 1, 3, key_count, depth)).reshape(
                batch_size, head_count, key_count, depth
            )
            for x in (key, value)
        )
        weights = ops.softmax((query * 0.5) @ (key * 0.5).mT + ops.where(mask, np.float32(0), np.float32(-np.inf)))
        return ops.where(ops.isnan(weights), 0, weights) @ value

    return attend


def generate_arrays(query_count, key_count):
    is_kept = np.arange(key_count) >= np.array([[0], [key_count - 3]])
    return [generate_normal(2, 3, query_count, 8), *generate_normal(2, 2, 1, key_count, 8), is_kept]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(("query_count", "key_count"), [(1, 90), (20, 90)])
def test_causal_attention_keeps_its_values(name, query_count, key_count):
    arrays = generate_arrays(query_count, key_count)
    arrays[0][0, 1, 0, 0] = np.nan
    assert "attention_online" in list_kernels(check_function(make_decoder_attention(MASKS[name]), *arrays))


def test_causal_attention_needs_no_mask_of_quadratic_size():
    runtime = check_function(make_decoder_attention(MASKS["padded"]), *generate_arrays(700, 700))
    assert runtime.plan().arena_bytes < 700 * 700


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("table_shape", [(5, 1, 20), (2, 5, 3, 20), (20,)])
@pytest.mark.parametrize(("split", "is_rotary"), [(10, True), (8, False)])
def test_rotary_embedding_is_one_kernel_call(table_shape, split, is_rotary, symbolic):
    def rotate(x, cosines, sines):
        x = x.reshape(*x.shape[:3], 20)
        cosines, sines = (table.reshape(*table.shape[:-1], 20) for table in (cosines, sines))
        return x * cosines + ops.concat([-x[..., split:], x[..., :split]], -1) * sines

    runtime = check_function(rotate, generate_normal(2, 5, 3, 20), *generate_normal(2, *table_shape), symbolic=symbolic)
    assert (list_kernels(runtime) == ["rotate_pairs"]) == is_rotary
