"""Products compute only the rows that a later slice or gather reads."""

import functools
import itertools

import numpy as np
import pytest

import nnrt
from nnrt import ops, passes
from nnrt.graph import dims
from nnrt.ir.operations.dynamic_quantization import fake_quantize
from nnrt.planner.lowering import lower_variant
from nnrt.planner.options import InputVariant, SymbolicSize
from nnrt.target.thresholds import thresholds
from tests.passes.dead_rows.networks import ATTENTION_SPELLINGS, WIDTH, apply_dense, apply_encoder
from tests.reference import run_model
from tests.support import (
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)

BATCH_SIZE, LENGTH = 3, 10
TOKENS = generate_normal(BATCH_SIZE, LENGTH, WIDTH)
MASK = (np.arange(LENGTH) < np.array([[10], [4], [7]])).astype(np.int64)


@pytest.fixture(autouse=True)
def hoist_above_small_products(monkeypatch):
    monkeypatch.setattr(thresholds, "min_sliced_product_work", 1)


def trace_with_symbolic_rows(function):
    specs = nnrt.TensorSpec("x", "float32", ("b", "t", WIDTH)), nnrt.TensorSpec("mask", "int64", ("b", "t"))
    return nnrt.trace(function, *specs)


def list_row_counts(function, *arrays, symbolic=False):
    """Return the row count of each product with a matrix after the simplifications, for the sizes of `arrays`."""
    model = trace_with_symbolic_rows(function) if symbolic else trace_function(function, *arrays)
    symbols = {0: SymbolicSize(), 1: SymbolicSize()} if symbolic else {}
    graph = lower_variant(model, [InputVariant(x.dtype, x.shape, symbols) for x in arrays]).graph
    passes.run_passes(graph, passes.SIMPLIFICATIONS)
    sizes = {dims.as_symbol(size): value for size, value in zip(graph.inputs[0].shape, arrays[0].shape, strict=True)}
    products = [x for x in graph.walk_operations() if x.kind == "matmul" and x.inputs[1].ndim == 2]
    return [dims.substitute(dims.product(product.outputs[0].shape[:-1]), sizes) for product in products]


SELECTIONS = {
    "first token": (lambda y: y[:, 0], 3),
    "last token": (lambda y: y[:, -1:], 3),
    "reversed with a step": (lambda y: y[:, 8:2:-2], 9),
    "token and columns": (lambda y: y[:, 2, 3:9], 3),
    "constant gather": (lambda y: ops.take(y, np.array([[7, -1], [0, 7]]), 1), 12),
    "two equal slices": (lambda y: y[:, 1, :8] * y[:, 1, 8:], 3),
}


@pytest.mark.parametrize(("name", "attend"), list(zip(SELECTIONS, itertools.cycle(ATTENTION_SPELLINGS))))
def test_last_layer_computes_only_keys_and_values_for_all_rows(name, attend):
    select, row_count = SELECTIONS[name]

    def function(x, mask):
        return select(apply_encoder(x, mask, attend))

    check_function(function, TOKENS, MASK)
    assert sorted(list_row_counts(function, TOKENS, MASK)) == [row_count] * 4 + [30] * 8


@pytest.mark.parametrize(("attend", "index"), list(zip(ATTENTION_SPELLINGS, itertools.cycle([0, -1]))))
def test_symbolic_sizes_get_the_same_rewrite(index, attend):
    def function(x, mask):
        return apply_encoder(x, mask, attend)[:, index]

    model = trace_with_symbolic_rows(function)
    runtime = nnrt.Runtime(model)
    runtime.prepare([TOKENS, MASK])
    for arrays in ([TOKENS, MASK], [TOKENS[:1, :1], MASK[:1, :1]]):
        assert_outputs_close(runtime.execute(arrays), run_model(model, arrays))
    assert sorted(list_row_counts(function, TOKENS, MASK, symbolic=True)) == [3] * 4 + [30] * 8


def test_symbolic_length_is_followed_past_a_slice_of_position_embeddings():
    def function(x, mask):
        positions = ops.asarray(generate_normal(LENGTH + 2, WIDTH))[: x.shape[1]]
        assert (x + positions).shape == (positions + x).shape == x.shape
        return apply_encoder(x + positions, mask)[:, 0]

    assert sorted(list_row_counts(function, TOKENS, MASK, symbolic=True)) == [3] * 4 + [30] * 8
    with pytest.raises(nnrt.Error, match="do not broadcast"):
        nnrt.Runtime(trace_with_symbolic_rows(function)).execute([np.tile(TOKENS, (1, 2, 1)), np.tile(MASK, 2)])


def apply_mlp(x):
    return apply_dense(ops.tanh(apply_dense(x, 24, 1)), WIDTH, 2) + x


def apply_flattened_mlp(x):
    return apply_mlp(x.reshape(-1, WIDTH)).reshape(x.shape)


@pytest.mark.parametrize(
    ("function", "row_counts"),
    [
        (lambda x: apply_flattened_mlp(x)[:, 4], [3, 3]),
        (lambda x: apply_flattened_mlp(x)[1], [10, 10]),
        (lambda x: apply_mlp(x).reshape(5, 6, WIDTH)[:, 1], [5, 5]),
        (lambda x: apply_mlp(x).reshape(BATCH_SIZE, 5, 2, WIDTH)[:, :, 1], [15, 15]),
        (lambda x: ops.softmax(apply_mlp(x), 0)[:, 1], [3, 3]),
        (lambda x: ops.concat([apply_mlp(x), x], -1).transpose(1, 2, 0)[2], [3, 3]),
        (lambda x: (apply_mlp(x) + generate_normal(LENGTH, 1))[:, 5], [3, 3]),
        # These read other rows too.
        (lambda x: ops.softmax(apply_mlp(x), 1)[:, 1], [30, 30]),
        (lambda x: ops.cumulative_sum(apply_mlp(x), axis=1)[:, 3], [30, 30]),
        (lambda x: ((y := apply_mlp(x))[:, 0], y), [30, 30]),
        (lambda x: (y := apply_mlp(x))[:, 0] + y[:, 1], [30, 30]),
        (lambda x: ((y := apply_mlp(x)) + y[:, ::-1])[:, 0], [30, 30]),
        (lambda x: ((y := apply_mlp(x)[..., :LENGTH]) + y.mT)[:, 0], [30, 30]),
        (lambda x: apply_mlp(x)[..., 0], [30, 30]),
    ],
)
def test_rows_are_followed_through_movement_and_only_through_row_wise_operations(function, row_counts):
    check_function(function, TOKENS)
    assert list_row_counts(function, TOKENS) == row_counts


def test_run_time_indices_select_rows_and_are_still_checked():
    def function(x, indices):
        return apply_mlp(x)[ops.arange(BATCH_SIZE), indices - 1]

    indices = np.array([10, 0, 3])
    runtime = check_function(function, TOKENS, indices)
    assert list_row_counts(function, TOKENS, indices) == [3, 3]
    with pytest.raises(nnrt.ExecutionError, match="out of range"):
        runtime.execute([TOKENS, indices + 1])


def test_scalar_index_inside_a_loop():
    def function(x):
        return nnrt.fori_loop(0, LENGTH, lambda index, y: y + apply_mlp(y)[:, index][:, None] / 8, x)

    check_function(function, TOKENS)


def apply_quantized_mlp(x, quantize):
    for seed in range(2):
        weights = np.random.default_rng(seed).integers(-127, 128, (WIDTH, WIDTH), np.int8)
        x = quantize(x) @ ops.dequantize(weights, 2**-8)
    return quantize(x)[:, 2]


@pytest.mark.parametrize(
    ("quantize", "row_counts"),
    [
        (lambda x: ops.dequantize(ops.quantize(x, 2**-4, 128, dtype="uint8"), 2**-4, 128), [3, 3]),
        (functools.partial(fake_quantize, kept_axes=2), [3, 3]),
        (fake_quantize, [30, 30]),  # Every row contributes to the scale.
    ],
)
def test_quantized_products_keep_their_integer_kernels(quantize, row_counts):
    function = functools.partial(apply_quantized_mlp, quantize=quantize)
    with skip_passes("hoist_slices"):
        expected_kernels = list_kernels(check_function(function, TOKENS, tolerance=0.02))
    kernels = list_kernels(check_function(function, TOKENS, tolerance=0.02))
    kernels = [name.replace("qgemv", "qgemm") for name in kernels]  # Fewer rows may use the kernel for few rows.
    assert [name for name in kernels if "gem" in name] == [name for name in expected_kernels if "gem" in name]
    assert list_row_counts(function, TOKENS) == row_counts


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("index_source", "row_count"), [("constant", 1), ("branch", LENGTH)])
def test_selection_moves_into_branches_unless_they_compute_its_index(index_source, row_count, symbolic):
    weights = generate_normal(2, WIDTH, 7)

    def select_row(x, mask):
        y, index = nnrt.cond(mask[1, -1] > 0, lambda: (x @ weights[0], 2), lambda: (x @ weights[1], mask[1].sum()))
        return y[:, -1 if index_source == "constant" else index]

    assert list_row_counts(select_row, TOKENS, MASK, symbolic=symbolic) == [BATCH_SIZE * row_count] * 2
    for mask in (MASK, np.ones_like(MASK)):
        check_function(select_row, TOKENS, mask, symbolic=symbolic)
