"""Normalization, softmax, GELU and one-hot products are recognized in exporters' forms, and near misses are not."""

import collections
import math

import numpy as np
import pytest

from nnrt import ops, passes
from nnrt.ir import builder
from nnrt.passes import pattern_recognition
from tests.support import check_function, generate_normal

GAIN, SHIFT = generate_normal(12, seed=1), generate_normal(12, seed=2)


def count_rewritten_kinds(function, *arrays):
    """Check the outputs of `function`, and return its operation counts by kind after pattern recognition."""
    check_function(function, *arrays)
    with builder.Scope() as scope:
        scope.graph.outputs = [function(*(scope.add_input(x.dtype, x.shape) for x in arrays))]
    passes.run_passes(
        scope.graph,
        [passes.SIMPLIFICATIONS[0], passes.make_rewrite_pass("recognise_patterns", pattern_recognition.RULES)],
    )
    return collections.Counter(operation.kind for operation in scope.graph.operations)


def mean(x, axis=-1):
    return ops.mean(x, axis, keepdims=True)


def apply_pytorch_norm(x):
    centered = x - mean(x)
    return centered / ops.sqrt(mean(centered**2) + 1e-5) * GAIN + SHIFT


def apply_tensorflow_norm(x):
    scale = ops.rsqrt(mean((x - mean(x)) ** 2) + 1e-3) * GAIN
    return x * scale + (SHIFT - mean(x) * scale)


def apply_keras_norm(x):
    centered = x - mean(x)
    scale = ops.rsqrt(ops.maximum(mean(centered**2) - mean(centered) ** 2, 0) + 1e-5) * GAIN
    return x * scale + (-mean(x) * scale + SHIFT)


def apply_flax_norm(x):
    average = ops.sum(x, 1) / 12
    variance = ops.maximum(ops.sum(x * x, 1) / 12 - average * average, 0)
    return (x - average[:, None]) * (ops.rsqrt(variance + 1e-6)[:, None] * GAIN) + SHIFT


def apply_rms_norm(x):
    x = x * GAIN
    return GAIN * (x * ops.rsqrt(mean(x**2) + 1e-6))


@pytest.mark.parametrize(
    "function", [apply_pytorch_norm, apply_tensorflow_norm, apply_keras_norm, apply_flax_norm, apply_rms_norm]
)
def test_decomposed_normalization_is_recognized(function):
    kinds = count_rewritten_kinds(function, generate_normal(12, 12, 12))
    assert (kinds["normalize"], kinds["reduce"]) == (1, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - mean(x, 0)) / ops.sqrt(mean((x - mean(x)) ** 2) + 1e-5),
        lambda x: x / ops.sqrt(mean((x - mean(x)) ** 2) + 1e-5),
        lambda x: x / ops.sqrt(ops.mean(x * x, 1) + 1e-5),
        lambda x: x / ops.sqrt(ops.sum(x * x, 1, keepdims=True) / 11),
        lambda x: x * (scale := ops.rsqrt(mean((x - mean(x)) ** 2) + 1)) + (SHIFT + mean(x) * scale),
        lambda x: x * (scale := ops.rsqrt(mean((x - mean(x)) ** 2) + 1)) * GAIN - mean(x) * scale * SHIFT,
        lambda x: ops.exp(x) / ops.sum(ops.exp(x), 1),
        lambda x: ops.exp(x) / ops.sum(ops.exp(-x), 1, keepdims=True),
    ],
)
def test_near_miss_is_not_rewritten(function):
    kinds = count_rewritten_kinds(function, generate_normal(12, 12))
    assert kinds["normalize"] == kinds["softmax"] == 0


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "normalize",
    [lambda z, total: ops.exp(z) / total, lambda z, total: 1 / total * ops.exp(z), lambda z, total: z - ops.log(total)],
)
def test_decomposed_softmax_is_recognized(normalize, axis):
    def compute_outputs(x):
        shifted = x - ops.expand_dims(ops.maximum(ops.max(x, axis), -math.inf), axis)
        return normalize(shifted, ops.sum(ops.exp(shifted), axis, keepdims=True))

    assert count_rewritten_kinds(compute_outputs, generate_normal(5, 7) * 50) == {"softmax": 1}


@pytest.mark.parametrize(
    ("function", "operation_count"),
    [
        (lambda x: x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5, 5),
        (lambda x: 0.5 * x * (1 + ops.erf(x * 0.70710677)), 5),
        (lambda x: 0.5 * x * (1 + ops.tanh(0.7978846 * (x + 0.044715 * x**3))), 8),
        (lambda x: x * (0.5 * (1 + ops.tanh(0.7978846 * x * (1 + 0.044715 * x * x)))), 8),
    ],
)
def test_gelu_is_rewritten_to_minimal_form(function, operation_count):
    kinds = count_rewritten_kinds(function, generate_normal(40) * 3)
    assert (kinds.total(), kinds["divide"]) == (operation_count, 0)


@pytest.mark.parametrize("shape", [(2, 4, 5), (8, 5)])
def test_one_hot_product_becomes_lookup(shape):
    def compute_outputs(i):
        return (i[..., None] == np.arange(5, dtype="i4")).astype("f4").reshape(shape) @ generate_normal(5, 3)

    indexes = np.array([[0, 4, 5, -1], [2, -3, 99, 1]], np.int32)
    kinds = count_rewritten_kinds(compute_outputs, indexes)
    assert (kinds["take"], kinds["matmul"]) == (1, 0)


def test_minimal_gelu_is_not_rewritten():
    with builder.Scope() as scope:
        scope.graph.outputs = [ops.gelu(scope.add_input(np.float32, (8,)))]
    before = list(scope.graph.operations)
    passes.run_passes(scope.graph, [passes.make_rewrite_pass("recognise_patterns", pattern_recognition.RULES)])
    assert scope.graph.operations == before
