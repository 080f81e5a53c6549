"""Checks the kernels that skip zero inputs. A fixture enables them on any CPU."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cpu.matmul import sparse_input, winograd_inner_product
from nnrt.target.thresholds import override_thresholds, thresholds
from tests.kernels.conv.helpers import apply_conv, apply_depthwise, check_symbolic_plan
from tests.support import assert_outputs_close, check_function, generate_normal, list_kernels, trace_function


@pytest.fixture(autouse=True)
def _enable_sparse_input(monkeypatch):
    monkeypatch.setattr(sparse_input, "IS_TUNED_FOR_TARGET", True)
    monkeypatch.setattr(winograd_inner_product, "HAS_SPARE_ADDERS", False)
    with override_thresholds(thresholds, parallel_nanoseconds=1):
        yield


@pytest.mark.parametrize("seed", range(12))
def test_product_matches_reference_for_random_sizes_and_densities(seed):
    generator = np.random.default_rng(seed)
    row_count, depth, column_count = generator.integers((16, 48, 256), (250, 1200, 400)).tolist()
    weights, bias = generate_normal(depth, column_count) / depth**0.5, generate_normal(column_count)
    activation = [ops.relu, ops.tanh, lambda y: ops.where(y < 0, y * bias, y)][seed % 3]
    runtime = check_function(
        lambda x, residual: activation(ops.relu(x) @ weights + bias + residual),
        generate_normal(row_count, depth) + np.float32([-5, -1, 0, 1][seed % 4]),
        generate_normal(row_count, column_count),
        threads=1 + seed % 2,
    )
    assert "gemm_sparse_input" in list_kernels(runtime)


@pytest.mark.parametrize("column_count", [128, 160, 176, 240])
@pytest.mark.parametrize(
    ("input_shape", "window", "geometry"),
    [
        ((2, 7, 9, 64), (1, 1), {}),
        ((1, 11, 14, 50), (3, 3), {"strides": (2, 2), "pads": [(1, 1), (0, 2)]}),
        ((1, 20, 13, 70), (2, 3), {"strides": (3, 1), "dilations": (1, 2)}),
        ((1, 41, 600), (3,), {"strides": (2,)}),
    ],
)
def test_convolution_matches_reference_and_is_independent_of_thread_count(input_shape, window, geometry, column_count):
    # The density grows along the rows, so that the thread count changes which blocks use the dense microkernel.
    x = generate_normal(*input_shape) + np.linspace(-1, 2, np.prod(input_shape), dtype="f4").reshape(input_shape)
    filters = generate_normal(*window, input_shape[-1] - 1, column_count) / 30
    runtimes = [
        check_function(lambda x: ops.conv(ops.relu(x)[..., 1:], filters, **geometry), x, threads=threads)
        for threads in (1, 3)
    ]
    assert "conv_sparse_input" in list_kernels(runtimes[0])
    np.testing.assert_array_equal(*(runtime.execute([x])[0] for runtime in runtimes))


def test_symbolic_depth_first_group_matches_reference():
    def build_block(x):
        return apply_conv(ops.clip(apply_depthwise(ops.relu(apply_conv(x, (1, 1), 64))), 0, 6), (1, 1), 128)

    runtime = check_symbolic_plan(build_block, [(1, 40, 30, 8), (2, 1, 3, 8)], 2)
    assert "conv_depth_first" in list_kernels(runtime)


def test_layer_after_a_batch_chunk_loop_skips_zeros(monkeypatch):
    monkeypatch.setattr(thresholds, "batch_chunk_bytes", 32 << 10)
    monkeypatch.setattr(thresholds, "light_weight_bytes", 32 << 10)

    def build_layers(x):
        y = ops.relu(apply_conv(apply_conv(x, (1, 1), 64), (1, 1), 64, strides=2))
        return apply_conv(y, (3, 3), 128, strides=2)

    runtime = check_function(build_layers, generate_normal(4, 12, 12, 8))
    assert "WHILE" in str(runtime.plan()) and list_kernels(runtime)[-1] == "conv_sparse_input"


def test_one_symbolic_plan_serves_every_row_count():
    weights = generate_normal(100, 256)
    runtime = nnrt.Runtime(nnrt.trace(lambda x: ops.relu(x) @ weights, nnrt.TensorSpec(shape=("rows", 100))))
    runtime.prepare(freeze=True)
    assert "gemm_sparse_input" in list_kernels(runtime)
    for row_count in (1, 15, 16, 113):
        x = generate_normal(row_count, 100)
        assert_outputs_close(runtime.execute([x]), [np.maximum(x, 0) @ weights])


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("is_weight", [False, True])
def test_non_finite_values_propagate_as_in_a_dense_product(value, is_weight):
    x, weights = generate_normal(40, 100), generate_normal(100, 256)
    (weights if is_weight else x)[7, 9] = value
    runtime = nnrt.Runtime(trace_function(lambda x: ops.relu(x) @ weights, x))
    assert ("gemm_sparse_input" in list_kernels(runtime)) != is_weight
    with np.errstate(invalid="ignore"):
        assert_outputs_close(runtime.execute([x]), [(np.maximum(x, 0)[:, :, None] * weights).sum(1)])


@pytest.mark.parametrize(
    ("activation", "is_sparse"),
    [
        pytest.param(lambda y: ops.clip(y, 0, 6), True, id="relu6"),
        pytest.param(lambda y: ops.concat([ops.relu(y), ops.relu(-y)], -1), True, id="concatenation"),
        pytest.param(lambda y: y * ops.clip(y + 3, 0, 6), False, id="hard-swish"),
        pytest.param(lambda y: ops.relu(y) + 1, False, id="shifted"),
        pytest.param(ops.gelu, False, id="gelu"),
    ],
)
def test_only_rectified_inputs_select_the_kernel(activation, is_sparse):
    def build_layers(x):
        y = activation(x @ generate_normal(16, 64))
        return y @ (generate_normal(y.shape[-1], 256) / 64)

    assert ("gemm_sparse_input" in list_kernels(check_function(build_layers, generate_normal(40, 16)))) == is_sparse
