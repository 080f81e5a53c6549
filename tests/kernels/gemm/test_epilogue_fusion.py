"""Checks which operations fuse into a GEMM, and that fusion preserves the results."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.support import check_function, generate_normal, list_kernels, skip_passes


def test_scale_bias_residual_and_clamp_fuse_into_one_kernel():
    weights, scale = generate_normal(20, 30), generate_normal(30)

    def apply_dense(x, residual):
        y = ((x @ weights + generate_normal(30, seed=1)) * scale / 3 - 1).reshape(2, 4, 30)
        return ops.relu(residual + y + scale)

    assert list_kernels(check_function(apply_dense, generate_normal(8, 20), generate_normal(2, 4, 30))) == [
        "gemm_packed_small_m"
    ]
    with skip_passes("all"):
        assert len(list_kernels(check_function(apply_dense, generate_normal(8, 20), generate_normal(2, 4, 30)))) > 1


@pytest.mark.parametrize("symbolic", [False, True])
def test_expression_is_fused_into_large_gemm(symbolic):
    weights = generate_normal(600, 100) / 25
    runtime = check_function(
        lambda x, gate, row_scales: gate * ops.gelu(x @ weights) * row_scales + generate_normal(100),
        generate_normal(70, 600),
        generate_normal(70, 100),
        generate_normal(70, 1),
        symbolic=symbolic,
    )
    assert symbolic or list_kernels(runtime) in (["gemm_packed"], ["gemm_inner_product"], ["gemm_strassen"])


@pytest.mark.parametrize("column_count", [3, 20])
def test_expression_is_fused_into_small_n_gemm(column_count):
    runtime = check_function(
        lambda x, y: ops.sigmoid(x @ generate_normal(9, column_count)) * y,
        generate_normal(2000, 9),
        generate_normal(2000, column_count),
    )
    assert list_kernels(runtime) == ["gemm_packed"]


def test_residual_that_aliases_input_is_not_overwritten():
    weights = generate_normal(200, 200)

    def apply_residual_block(x):
        x = ops.tanh(x)
        return ops.tanh(x @ weights / 10 + x)

    check_function(apply_residual_block, generate_normal(1, 200))
    check_function(apply_residual_block, generate_normal(30, 200))


def test_operations_after_clamp_are_not_reordered():
    weights = generate_normal(8, 8)
    check_function(
        lambda x, y: [ops.relu(x @ weights) + y, ops.maximum(ops.minimum(y @ weights, -1), 1) * 2 + 1],
        *generate_normal(2, 3, 8),
    )


@pytest.mark.parametrize("row_count", [1, 9])
@pytest.mark.parametrize(
    "activation",
    [ops.hard_swish, lambda y: y * ops.clip(y + 3, 0, 6) / 6 * -0.7 + 0.2, lambda y: ops.clip(y + 3, 0, 6) * (y / 6)],
)
def test_hard_swish_is_fused(activation, row_count):
    runtime = check_function(lambda x: activation(x @ generate_normal(600, 40) / 8), generate_normal(row_count, 600))
    assert len(list_kernels(runtime)) == 1


def test_dense_operations_with_shared_input_row_are_merged():
    def compute_gates(x):
        return ops.sigmoid(x @ generate_normal(9, 20) + generate_normal(20)) * ops.tanh(
            x @ generate_normal(9, 20, seed=1)
        ), (x @ generate_normal(9, 3))[0]

    assert list_kernels(check_function(compute_gates, generate_normal(1, 9))).count("gemv_packed") == 1
    assert "gemv_packed_small_n" not in list_kernels(check_function(compute_gates, generate_normal(1, 9)))


@pytest.mark.parametrize("row_count", [1, 9])
@pytest.mark.parametrize("slope", [0.1, generate_normal(100)])
def test_leaky_relu_is_fused(slope, row_count):
    runtime = check_function(
        lambda x, y: ops.leaky_relu(x @ generate_normal(600, 100) + y, slope),
        generate_normal(row_count, 600),
        generate_normal(row_count, 100),
    )
    assert len(list_kernels(runtime)) == 1


@pytest.mark.parametrize(("inner_size", "call_count"), [(30, 1), (2, 2)])
def test_consecutive_dense_operations_fold_unless_low_rank(inner_size, call_count):
    runtime = check_function(
        lambda x: (
            (x @ generate_normal(20, inner_size) + generate_normal(inner_size)) @ generate_normal(inner_size, 25) + 1
        ),
        generate_normal(3, 20),
    )
    assert len(list_kernels(runtime)) == call_count


def test_fused_clamp_propagates_nan():
    x = generate_normal(3, 8)
    x[1, 2] = np.nan
    check_function(lambda x: ops.clip(x @ generate_normal(8, 20), 0, 6), x)


def test_fusion_does_not_move_gemm_into_loop():
    def run_loop(x, y):
        invariant = x @ generate_normal(8, 8)
        return nnrt.while_loop(lambda s: s[0] < 50, lambda s: (s[0] + 1, ops.tanh(s[1] + invariant)), (0, y))[1]

    assert list_kernels(check_function(run_loop, generate_normal(1, 8), generate_normal(1, 8, seed=1)))[0].startswith(
        ("gemv_", "gemm_")
    )


def apply_random_operation(rng, y, earlier, other, is_matmul):
    column_count, seed = y.shape[-1], int(rng.integers(99))
    scalar = float(rng.choice([-3, -0.5, 0, 0.25, 1, 6]))
    constant = generate_normal(column_count, seed=seed) if rng.random() < 0.4 else np.float32(scalar)
    operations = [
        lambda: y @ (generate_normal(column_count, column_count, seed=seed) / column_count**0.5),
        lambda: y * constant,
        lambda: y / (np.abs(constant) + 1),
        lambda: y + constant,
        lambda: y - constant,
        lambda: ops.subtract(constant, y),
        lambda: ops.maximum(y, constant),
        lambda: ops.minimum(y, constant),
        lambda: ops.leaky_relu(y, constant),
        lambda: y + earlier,
        lambda: y + other,
        lambda: y * ops.clip(y + scalar, 0, 6),
        lambda: ops.tanh(y) * earlier,
        lambda: y.reshape(*[1] * (seed % 3), *y.shape[-2:]),
    ]
    return operations[0 if is_matmul else rng.integers(len(operations))]()


@pytest.mark.parametrize("seed", range(60))
def test_random_epilogues_match_reference(seed):
    """Matmuls followed by fusible operations in random order, with some values used twice."""
    row_count, column_count = [1, 3, 45][seed % 3], [5, 20, 100, 140][seed % 4]

    def build_random_graph(x, other):
        rng, values = np.random.default_rng(seed), [x.reshape(x.shape[0], column_count)]
        for index in range(11):
            earlier = values[rng.integers(len(values))].reshape(values[-1].shape)
            values.append(apply_random_operation(rng, values[-1], earlier, other.reshape(column_count), index % 4 == 0))
        return [values[-1], values[rng.integers(1, len(values))]]

    check_function(
        build_random_graph,
        generate_normal(row_count, column_count),
        generate_normal(column_count),
        symbolic=seed % 5 == 0,
        tolerance=1e-4,
    )
