"""Compares the fused attention kernel with the NumPy reference, and checks which graphs are fused."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.reference import run_model
from tests.support import assert_outputs_close, check_function, generate_normal, list_kernels, trace_function


def split_heads(x, head_count):
    return ops.permute_dims(x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count), (0, 2, 1, 3))


def make_attention(compute_weights, head_count=3):
    def compute_attention(q, k, v, *extra_inputs):
        q, k, v = (split_heads(x, head_count) for x in (q, k, v))
        return ops.permute_dims(compute_weights(q @ k.mT, *extra_inputs) @ v, (0, 2, 1, 3)).reshape(
            *q.shape[::2], head_count * v.shape[3]
        )

    return compute_attention


def apply_masked_softmax(scores, mask):
    return ops.softmax(scores / 3 + mask)


@pytest.mark.parametrize("seed", range(24))
def test_attention_matches_reference_for_random_sizes(seed):
    rng = np.random.default_rng(seed)
    query_count = int(rng.choice([1, 1, 2, 3, 4, 25, 50]))
    key_count, depth, value_size = rng.choice([1, 2, 7, 9, 15, 16, 17, 32, 40, 70, 100], 3).tolist()
    arrays = [
        generate_normal(2, query_count, 3 * depth),
        generate_normal(2, key_count, 3 * depth, seed=1),
        generate_normal(2, key_count, 3 * value_size, seed=2),
    ]
    mask = generate_normal(*[(2, 1, 1, key_count), (query_count, key_count), (1, 3, query_count, key_count)][seed % 3])
    kernels = list_kernels(check_function(make_attention(apply_masked_softmax), *arrays, mask))
    assert key_count == 1 or kernels == ["attention_fused" if key_count < 64 else "attention_online"]


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 30), (30, 30), (30, 1), (0, 5), (5, 0), (1, 0)])
def test_symbolic_plan_supports_any_sequence_length(query_count, key_count):
    shapes = {"q": (2, "n", 24), "k": (2, "m", 24), "v": (2, "m", 24), "mask": ("n", "m")}
    model = nnrt.trace(
        make_attention(apply_masked_softmax),
        *(nnrt.TensorSpec(name, "float32", shape) for name, shape in shapes.items()),
    )
    runtime = nnrt.Runtime(model, threads=1)
    for n, m in ((7, 9), (8, 11), (query_count, key_count)):
        arrays = [
            generate_normal(2, n, 24),
            generate_normal(2, m, 24, seed=1),
            generate_normal(2, m, 24, seed=2),
            generate_normal(n, m),
        ]
        assert_outputs_close(runtime.execute(arrays), run_model(model, arrays))


@pytest.mark.parametrize("query_count", [1, 30])
@pytest.mark.parametrize(
    "compute_weights",
    [
        lambda scores, mask: ops.softmax(ops.where(mask > 0, scores * 0.3, -1e4)),
        lambda scores, mask: ops.softmax(ops.tanh(scores / 5) * 5 + mask + generate_normal(3, 1, 1)),
        lambda scores, mask: ops.where(ops.isnan(p := ops.softmax(scores + ops.log(ops.floor(mask) * 0))), 0, p),
        lambda scores, mask: ops.softmax((scores + mask) * 0.5) * mask,
        lambda scores, mask: ops.softmax(scores.reshape(6, -1, 20) + generate_normal(6, 1, 20)).reshape(scores.shape),
    ],
)
def test_expressions_and_reshapes_around_softmax_are_fused(compute_weights, query_count):
    arrays = [
        generate_normal(2, query_count, 24),
        generate_normal(2, 20, 24, seed=1),
        generate_normal(2, 20, 24, seed=2),
        generate_normal(2, 1, query_count, 20),
    ]
    kernels = list_kernels(check_function(make_attention(compute_weights), *arrays))
    assert {"attention_fused", "attention_online"}.intersection(kernels)


@pytest.mark.parametrize("query_count", [1, 10])
def test_grouped_query_attention_is_fused(query_count):
    def attend_grouped(q, k, v, mask):
        scores = (q.reshape(2, 2, 3 * query_count, 8) @ k.mT).reshape(2, 6, query_count, 11) + mask
        return ops.softmax(scores).reshape(2, 2, 3 * query_count, 11) @ v

    arrays = [
        generate_normal(2, 6, query_count, 8),
        generate_normal(2, 2, 11, 8),
        generate_normal(2, 2, 11, 5),
        generate_normal(6, query_count, 11),
    ]
    assert list_kernels(check_function(attend_grouped, *arrays)) == ["attention_fused"]


@pytest.mark.parametrize("query_count", [1, 10])
def test_scaled_and_transposed_operands_are_fused(query_count):
    runtime = check_function(
        lambda q, k, v: ops.softmax((q * 0.5) @ (k / 3)) @ v.mT,
        generate_normal(4, query_count, 8),
        generate_normal(8, 11),
        generate_normal(4, 5, 11),
    )
    assert [kernel for kernel in list_kernels(runtime) if kernel != "copy"] == ["attention_fused"]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: ops.softmax(q @ k, 0) @ v,
        lambda q, k, v: ops.log_softmax(q @ k) @ v,
        lambda q, k, v: [(weights := ops.softmax(q @ k)) @ v, weights],
    ],
)
def test_non_attention_patterns_are_not_fused(function):
    assert "attention_fused" not in list_kernels(check_function(function, *generate_normal(3, 6, 6)))


@pytest.mark.parametrize(("head_count", "query_count"), [(1, 130), (6, 60), (8, 1)])
def test_attention_is_independent_of_thread_count(head_count, query_count):
    arrays = [
        generate_normal(1, query_count, head_count * 32),
        *generate_normal(2, 1, 700, head_count * 32),
        generate_normal(query_count, 700),
    ]
    model = trace_function(
        make_attention(lambda scores, mask: ops.softmax(ops.tanh(scores) * mask), head_count), *arrays
    )
    serial, parallel = (nnrt.Runtime(model, threads=threads).execute(arrays)[0] for threads in (1, 3))
    np.testing.assert_array_equal(serial, parallel)


@pytest.mark.parametrize("query_count", [1, 30])
@pytest.mark.parametrize("key_count", [1, 5, 17])
def test_values_adjacent_to_the_operands_do_not_reach_padding_lanes(query_count, key_count):
    def attend_to_slices(query, key, value, mask):
        return (
            apply_masked_softmax(query[..., :5] @ key[:, :key_count, :5].mT, mask[..., :key_count])
            @ value[:, :key_count, :5]
        )

    arrays = [
        generate_normal(2, query_count, 24),
        generate_normal(2, 24, 24, seed=1),
        generate_normal(2, 24, 24, seed=2),
        generate_normal(query_count, 24),
    ]
    for array in arrays[:3]:
        array[..., 5:] = np.nan
    arrays[1][:, key_count:] = arrays[2][:, key_count:] = arrays[3][:, key_count:] = np.nan
    assert np.isfinite(check_function(attend_to_slices, *arrays).execute(arrays)[0]).all()
