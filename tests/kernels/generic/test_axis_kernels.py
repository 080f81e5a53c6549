"""The float32 kernels along axes."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.support import (
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)

SIZES = [2, 3, 5, 8, 9, 16, 17, 30, 48, 64, 65, 100, 512, 1025, 5000]


def make_axis_functions(axis):
    functions = [ops.sum, ops.mean, ops.min, ops.max, ops.argmin, ops.argmax, ops.softmax, ops.log_softmax]
    return lambda x: [
        *(function(x, axis) for function in functions),
        ops.sum(x * x, axis),
        ops.prod(x / 100 + 1, axis),
        *(ops.layer_norm(x, axis=axis, center=center) for center in (True, False)),
    ]


@pytest.mark.parametrize("size", SIZES)
def test_row_kernels_match_reference(size):
    check_function(make_axis_functions(-1), generate_normal(size))
    check_function(make_axis_functions(-1), generate_normal(7, size) * 30, symbolic=size % 2)


@pytest.mark.parametrize("shape", [(3, 2), (40, 3), (5, 16), (300, 9), (17, 100), (70, 300), (3, 1100)])
def test_column_kernels_match_reference(shape):
    check_function(make_axis_functions(1), generate_normal(2, *shape), symbolic=shape[0] % 2)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("size", [7, 29, 150, 4200])
def test_non_finite_values_match_reference(size, axis):
    random = np.random.default_rng(size)
    x = -np.abs(np.round(generate_normal(24, size)))
    specials = [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.nan, np.inf, np.nan], [0, -0.0]]
    for row, values in zip(x, specials * 3, strict=False):
        row[random.choice(size, len(values), replace=False)] = values
    x[-1], x[-2], x[-3, -1], x[-4, 0] = -np.inf, np.nan, np.nan, np.nan
    check_function(lambda x: make_axis_functions(axis)(x)[:9], x if axis else x.T.copy())


@pytest.mark.parametrize(
    "view", [lambda x: ops.permute_dims(x, (2, 0, 1)), lambda x: x[1:, ::2, 3:], lambda x: x[..., ::-1]]
)
@pytest.mark.parametrize("axis", range(3))
def test_strided_inputs_match_reference(view, axis):
    check_function(lambda x: make_axis_functions(axis)(view(x)), generate_normal(4, 6, 21))


def test_a_transposed_input_is_not_copied():
    runtime = check_function(
        lambda x: ops.mean(ops.permute_dims(x, (0, 3, 1, 2)), (2, 3)), generate_normal(2, 5, 6, 20), symbolic=True
    )
    assert list_kernels(runtime)[0] == "reduce_columns"


@pytest.mark.parametrize("axes", [(0, 2), (1, 3), (0, 1, 3), (0, 1, 2, 3)])
def test_non_adjacent_axes_match_reference(axes):
    check_function(
        lambda x: [ops.mean(x, axes), ops.max(x, axes), ops.mean(x * x, axes), ops.layer_norm(x, axis=axes)],
        generate_normal(3, 9, 4, 5),
    )


@pytest.mark.parametrize("shape", [(3_000_000,), (500_000, 5)])
def test_long_sums_are_accurate(shape):
    check_function(lambda x: ops.sum(x, 0), np.full(shape, 0.1, "float32"), tolerance=1e-6)


def test_layer_norm_is_accurate_with_large_mean():
    check_function(ops.layer_norm, generate_normal(4, 256) + 1000, tolerance=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(900, 700), (19001, 29)])
def test_results_are_independent_of_thread_count(axis, shape):
    x = generate_normal(*shape)
    one, two = (
        nnrt.Runtime(trace_function(make_axis_functions(axis), x), threads=threads).execute(x) for threads in (1, 2)
    )
    assert [y.tobytes() for y in one] == [y.tobytes() for y in two]


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x, y: ops.layer_norm(x + y, generate_normal(37), generate_normal(37, seed=1)), "layer_norm_rows"),
        (lambda x, y: ops.layer_norm(x + y, generate_normal(37), center=False), "layer_norm_rows"),
        (lambda x, y: ops.mean(x * y, 1), "reduce_rows"),
    ],
)
def test_fused_operations_use_one_kernel(function, kernel):
    arrays = generate_normal(5, 37), generate_normal(5, 37, seed=1)
    fused = check_function(function, *arrays)
    assert list_kernels(fused) == [kernel]
    with skip_passes("specialize_operations"):
        assert_outputs_close(fused.execute(arrays), check_function(function, *arrays).execute(arrays))


@pytest.mark.parametrize("shape", [(100, 2), (9, 9, 3), (70, 7), (70, 2, 2)])
def test_short_rows_match_reference(shape):
    check_function(
        make_axis_functions(1 if shape[1] == 2 else -1),
        generate_normal(*shape),
        symbolic=len(shape) == 3,
        tolerance=1e-4,
    )


def test_column_arg_reduce_finds_nan_in_any_row_block():
    x = np.round(generate_normal(400, 40))
    x[np.arange(40) * 10, np.arange(40)], x[399, ::3], x[:, 5], x[7, 6:9] = np.nan, np.nan, -np.inf, np.inf
    check_function(lambda x: [ops.argmax(x, 0), ops.argmin(x, 0), ops.argmax(x[:200], 0)], x)
