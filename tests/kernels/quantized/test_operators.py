"""Quantized kernels against the NumPy reference of the equivalent float operations."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.operations.dynamic_quantization import fake_quantize, fit_quantization
from tests.kernels.quantized.support import (
    check_exact_sums,
    check_quantized,
    dequantize_input,
    generate_geometry,
    generate_quantized,
    make_layer,
    parametrize_dtypes,
    quantize_output,
    subtract_zero_point,
)
from tests.reference import run_model
from tests.support import check_function, generate_normal, list_kernels, skip_passes, trace_function


@parametrize_dtypes
@pytest.mark.parametrize(
    "rows, depth, columns",
    [(4, 4, 16), (7, 5, 17), (9, 64, 32), (13, 33, 48), (11, 16, 64), (5, 70, 100), (150, 8, 24), (300, 12, 130)],
)
def test_qgemm_matches_reference(rows, depth, columns, dtype):
    function = make_layer((depth, columns), dtype, is_clipped=rows % 2)
    check_quantized(function, generate_quantized(rows, depth, dtype=dtype), kernel="qgemm")


@pytest.mark.parametrize("depth, columns", [(4, 1), (20, 16), (23, 30), (64, 48), (100, 64), (36, 150)])
@pytest.mark.parametrize("dtype, weight_zero_point", [("int8", 0), ("uint8", 128)])
def test_qgemv_matches_reference(depth, columns, dtype, weight_zero_point):
    check_quantized(
        make_layer((depth, columns), dtype, weight_zero_point),
        generate_quantized(1, depth, dtype=dtype),
        kernel="qgemv",
    )


@pytest.mark.parametrize("rows, depth, columns", [(1, 384, 1), (3, 1001, 2)])
def test_small_n_qgemm_matches_reference(rows, depth, columns):
    check_quantized(make_layer((depth, columns), "int8"), generate_quantized(rows, depth), kernel="qgemm_small_n")


@pytest.mark.parametrize("seed", range(40))
def test_convolution_matches_reference(seed):
    rng, dtype = np.random.default_rng(seed), ("int8", "uint8")[seed % 2]
    window, sizes, geometry = generate_geometry(rng, 1 + (seed % 4 > 0))
    groups = int(rng.choice([1, 1, 3]))
    depth, filters = int(rng.choice([1, 3, 4, 18][groups > 1 :])), groups * int(rng.choice([2, 8, 20, 70]))
    function = make_layer((*window, depth, filters), dtype, is_clipped=seed % 3, groups=groups, **geometry)
    x = generate_quantized(2, *sizes, depth * groups, dtype=dtype)
    check_quantized(function, x, kernel="qgemm", symbolic=seed % 5 == 0)


@pytest.mark.parametrize("seed", range(30))
def test_general_depthwise_matches_reference(seed):
    rng, dtype = np.random.default_rng(seed), ("int8", "uint8")[seed % 2]
    window, sizes, geometry = generate_geometry(rng, 1 + (seed % 4 > 0))
    window[0] -= window == [3, 3]
    channels = int(rng.choice([2, 8, 24, 32, 64, 100]))
    weight_zero_point = rng.integers(0, 256, channels) if seed % 6 == 1 else 0 if seed % 6 == 3 else None
    filters = channels * (1 + (seed % 6 == 0))
    function = make_layer((*window, 1, filters), dtype, weight_zero_point, seed % 3, groups=channels, **geometry)
    x = generate_quantized(2, *sizes, channels, dtype=dtype)
    check_quantized(function, x, kernel="qconv_depthwise", symbolic=seed % 5 == 0)


@pytest.mark.parametrize("window, dtype, weight_zero_point", [(3, "int8", 0), (3, "uint8", 9), (5, "int8", 0)])
@pytest.mark.parametrize("channels", [3, 8, 12, 32, 64, 96, 150])
@pytest.mark.parametrize("strides, pads", [(1, "same"), (2, "same"), ((1, 2), "valid"), ((2, 1), [(3, 4), (4, 3)])])
def test_sliding_depthwise_matches_reference(channels, strides, pads, window, dtype, weight_zero_point):
    function = make_layer(
        (window, window, 1, channels),
        dtype,
        weight_zero_point,
        channels % 3,
        groups=channels,
        strides=strides,
        pads=pads,
    )
    x = generate_quantized(2, 71 if channels == 8 else 6, 11, channels, dtype=dtype)
    check_quantized(function, x, kernel="qconv_depthwise_sliding", symbolic=channels == 32)


@pytest.mark.parametrize("channels, outliers", [(16, []), (24, [23]), (144, [0]), (200, [64, 199])])
@pytest.mark.parametrize("zero_point, extreme", [(127, 255), (129, 0), (60, 255)])
@pytest.mark.parametrize("strides", [1, 2])
def test_depthwise_corrects_weights_that_exceed_int8(channels, outliers, zero_point, extreme, strides):
    weights = generate_quantized(3, 3, 1, channels, dtype="uint8") % 180 + 1
    weights[1, 0, 0, outliers] = extreme

    def compute_output(x):
        filters = ops.dequantize(weights, 0.0173, zero_point)
        return quantize_output(
            ops.conv(dequantize_input(x), filters, groups=channels, strides=strides, pads="same"), 0.31, "uint8"
        )

    check_quantized(
        compute_output, generate_quantized(1, 6, 12, channels, dtype="uint8"), kernel="qconv_depthwise_sliding"
    )


@pytest.mark.parametrize("window, strides", [((2, 2), 2), ((3, 4), (2, 3)), ((3, 3), 1)])
def test_transposed_convolution_runs_as_qgemm(window, strides):
    def compute_output(x):
        filters = ops.dequantize(generate_quantized(*window, 6, 10), np.linspace(0.01, 0.02, 10))
        return quantize_output(
            ops.conv_transpose(dequantize_input(x), filters, generate_normal(10), strides=strides), 0.4, "int8"
        )

    check_quantized(compute_output, generate_quantized(2, 5, 4, 6), kernel="qgemm")


@parametrize_dtypes
@pytest.mark.parametrize("filters, stride", [(2, 1), (8, 2), (10, 1)])
def test_position_packing_preserves_results(filters, stride, dtype):
    function, x = (
        make_layer((3, 3, 3, filters), dtype, strides=stride, pads="same"),
        generate_quantized(2, 5, 24, 3, dtype=dtype),
    )
    (packed_result,) = check_quantized(function, x, kernel="qgemm").execute([x])
    with skip_passes("pack_quantized_positions"):
        np.testing.assert_array_equal(nnrt.Runtime(trace_function(function, x)).execute([x])[0], packed_result)


def test_single_pixel_depthwise_reads_strided_view():
    function = make_layer((7, 1, 1, 32), "int8", groups=32)
    check_quantized(
        lambda x: function(x[:, 4:, :, 32:]), generate_quantized(1, 11, 1, 64), kernel="qconv_depthwise_pixel"
    )


def test_zero_point_padding_folds_into_convolution():
    function = make_layer((3, 3, 1, 16), "uint8", groups=16, strides=2)
    pads, x = [(0, 0), (0, 1), (1, 2), (0, 0)], generate_quantized(1, 8, 8, 16, dtype="uint8")
    runtime = check_quantized(lambda x: function(ops.pad(x, pads, value=131)), x, kernel="qconv_depthwise_sliding")
    assert len(list_kernels(runtime)) == 1
    check_quantized(lambda x: function(ops.pad(x, pads, value=5)), x, kernel="qconv_depthwise_sliding")


@parametrize_dtypes
@pytest.mark.parametrize(
    "a, b, transposed",
    [
        ((5, 7), (7, 3), False),
        ((2, 3, 9, 16), (2, 3, 70, 16), True),
        ((3, 1, 4, 70), (2, 70, 130), False),
        ((2, 1, 3, 6, 5), (4, 1, 18, 5), True),
    ],
)
def test_dynamic_weights_are_packed_at_run_time(a, b, transposed, dtype):
    def multiply_inputs(x, y):
        return dequantize_input(x) @ (dequantize_input(y, 0.02).mT if transposed else dequantize_input(y, 0.02))

    def compute_output(x, y):
        return quantize_output(multiply_inputs(x, y), 0.37, dtype)

    arrays = generate_quantized(*a, dtype=dtype), generate_quantized(*b)
    for symbolic in (False, True):
        check_quantized(compute_output, *arrays, kernel="qgemm_pack_weights", symbolic=symbolic)
    assert "qgemm_pack_weights" in list_kernels(check_function(multiply_inputs, *arrays))


@pytest.mark.parametrize("x_value, weight_value", [(255, -128), (255, 127), (0, -128)])
def test_sums_of_extreme_values_do_not_saturate(x_value, weight_value):
    weights, x = np.full((300, 40), weight_value, "i1"), np.full((9, 300), x_value, "u1")
    runtime = check_function(
        lambda x: subtract_zero_point(x, np.uint8(1)) @ subtract_zero_point(weights, np.int8(0)), x
    )
    assert list_kernels(runtime) == ["qgemm"]


@parametrize_dtypes
@pytest.mark.parametrize("zero_point_shape", [(), (2, 5, 1)])
def test_sums_with_dynamic_zero_points_are_exact(dtype, zero_point_shape):
    weights, weight_zero_points = generate_quantized(19, 37, dtype="uint8"), generate_quantized(37, dtype="uint8")
    arrays = generate_quantized(2, 5, 19, dtype=dtype), generate_quantized(*zero_point_shape, dtype=dtype, seed=3)
    runtime = check_function(
        lambda x, zero_points: subtract_zero_point(x, zero_points) @ subtract_zero_point(weights, weight_zero_points),
        *arrays,
    )
    assert "qgemm" in list_kernels(runtime)


@parametrize_dtypes
@pytest.mark.parametrize("rows, depth", [(3, 7), (16, 64), (37, 16), (150, 150)])
@pytest.mark.parametrize("zero_point_shape", [(), (70,)])
def test_sums_with_weight_zero_points_are_exact(rows, depth, zero_point_shape, dtype):
    weights, zero_points = (
        generate_quantized(depth, 70, dtype="uint8"),
        generate_quantized(*zero_point_shape, dtype="uint8"),
    )
    x = generate_quantized(rows, depth, dtype=dtype)
    runtime = check_function(
        lambda x: subtract_zero_point(x, np.array(5, dtype)) @ subtract_zero_point(weights, zero_points), x
    )
    assert "qgemm" in list_kernels(runtime)


@pytest.mark.parametrize("shape, groups", [((1, 1, 16, 96), 1), ((3, 3, 3, 32), 1), ((2, 1, 70, 140), 2)])
@pytest.mark.parametrize("zero_point, extreme", [(1, 255), (100, 255), (255, 0)])
@pytest.mark.parametrize("outliers", [0, 1, 3])
def test_sums_with_weights_that_exceed_int8_are_exact(shape, groups, zero_point, extreme, outliers):
    weights = np.clip(generate_quantized(*shape).astype(int) + zero_point, 0, 255).astype("uint8")
    weights.flat[[-1, 0, weights.size // 2][:outliers]] = extreme

    def compute_output(x):
        return ops.conv(
            subtract_zero_point(x, np.int8(5)), subtract_zero_point(weights, np.uint8(zero_point)), groups=groups
        )

    runtime = check_function(compute_output, generate_quantized(2, 5, 9, shape[2] * groups), symbolic=outliers == 3)
    assert "qgemm" in list_kernels(runtime)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_onnx_dynamic_quantization_pattern_runs_as_qgemm(groups):
    weights = generate_quantized(3, 3, 6 // groups, 18, dtype="uint8")

    def compute_output(x):
        scale, zero_point = fit_quantization(x)
        x = subtract_zero_point(ops.quantize(x, scale, zero_point, dtype="uint8"), zero_point.astype("uint8"))
        sums = ops.conv(x, subtract_zero_point(weights, np.uint8(99)), pads="same", groups=groups)
        return ops.relu(sums.astype("float32") * (scale * 0.01) + generate_normal(18))

    kernels = list_kernels(check_function(compute_output, generate_normal(2, 5, 7, 6)))
    assert groups == 6 or kernels[-1] == "qgemm"


@pytest.mark.parametrize("shape", [(1, 50), (3, 70, 50)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_per_row_dynamic_quantization_runs_as_qgemm(shape, symbolic):
    def compute_output(x, residual):
        y = fake_quantize(x, x.ndim - 1) @ ops.dequantize(generate_quantized(50, 75), np.linspace(0.001, 0.002, 75))
        return ops.tanh(y + generate_normal(75) + residual)

    x = generate_normal(*shape) * np.exp(generate_normal(*shape[:-1], 1))
    kernels = list_kernels(check_function(compute_output, x, generate_normal(*shape[:-1], 75), symbolic=symbolic))
    assert kernels[:2] == ["fit_quantization", "quantize_rows"]
    assert ("qgemv" if shape[0] == 1 else "qgemm") in kernels


def test_per_image_dynamic_quantization_runs_as_qgemm():
    def compute_output(x):
        return ops.conv(
            fake_quantize(x, 1), ops.dequantize(generate_quantized(3, 2, 5, 20), 0.01), generate_normal(20), pads="same"
        )

    x = generate_normal(3, 6, 5, 5) + np.arange(3, dtype="f4").reshape(3, 1, 1, 1)
    assert list_kernels(check_function(compute_output, x))[-1] == "qgemm"


@parametrize_dtypes
@pytest.mark.parametrize("rows, symbolic", [(1, False), (7, False), (70, True)])
def test_float_input_uses_weight_only_gemm(rows, symbolic, dtype):
    def compute_output(x, residual):
        weights = ops.dequantize(
            generate_quantized(131, 75, dtype=dtype), np.linspace(0.001, 0.002, 75), 99 * (dtype == "uint8")
        )
        return ops.tanh(x @ weights + generate_normal(75) + residual)

    assert "gemm_quantized_weights" in list_kernels(
        check_function(compute_output, generate_normal(rows, 131), generate_normal(rows, 75), symbolic=symbolic)
    )


def test_fit_quantization_handles_zero_nonfinite_and_empty_rows():
    x = generate_normal(6, 77)
    x[0], x[1], x[2], x[3, 70], x[4, 5] = 0, abs(x[1]), -abs(x[2]), np.nan, np.inf
    check_function(lambda x: fit_quantization(x, 1), x, tolerance=0)
    check_function(fit_quantization, np.empty((0, 3), "f4"))


@parametrize_dtypes
def test_quantize_rounds_ties_to_even_and_saturates(dtype):
    x = np.array([*np.arange(-300, 300) / 4, np.inf, -np.inf, 3e38, -3e38, np.nan], "f4")
    assert list_kernels(check_function(lambda x: quantize_output(x, 0.5, dtype), x)) == ["quantize_rows"]


@parametrize_dtypes
@pytest.mark.parametrize("size", [1, 30, 700])
def test_composed_unary_functions_become_one_table(size, dtype):
    def compute_output(x):
        return quantize_output(
            ops.tanh(dequantize_input(quantize_output(ops.gelu(dequantize_input(x)), 0.04, "int8"), 0.04)), 0.01, dtype
        )

    assert list_kernels(check_function(compute_output, generate_quantized(size, dtype=dtype))) == ["table_lookup"]


@parametrize_dtypes
@pytest.mark.parametrize("combine", [ops.add, ops.subtract])
@pytest.mark.parametrize("scales", [(0.031, 0.047, 0.0613), (0.25, 0.5, 1)])
def test_add_and_subtract_match_reference(combine, scales, dtype):
    def compute_output(a, b):
        return quantize_output(
            ops.relu(combine(dequantize_input(a, scales[0]), dequantize_input(b, scales[1]))), scales[2], dtype
        )

    check_quantized(
        compute_output, generate_quantized(9, 111, dtype=dtype), generate_quantized(9, 111, seed=1), kernel="qadd"
    )


@parametrize_dtypes
@pytest.mark.parametrize("shape, symbolic", [((128, 16), False), ((3, 67, 83), False), ((5, 144), True)])
def test_function_with_column_constants_becomes_per_column_tables(shape, symbolic, dtype):
    def compute_output(x):
        y = dequantize_input(x) + generate_normal(shape[-1])
        return quantize_output(
            ops.where(y > 0, y, y * dequantize_input(generate_quantized(1, shape[-1]), 0.01)), 0.04, dtype
        )

    x = generate_quantized(*shape, dtype=dtype)
    model = nnrt.trace(compute_output, nnrt.TensorSpec("x", dtype, ["n", shape[-1]] if symbolic else shape))
    runtime = nnrt.Runtime(model)
    for rows in (x, x[:3], x[:0]) if symbolic else (x,):
        np.testing.assert_array_equal(runtime.execute([rows])[0], run_model(model, [rows])[0])
        assert not symbolic or len(rows) != 3 or list_kernels(runtime) == ["table_lookup_per_column"]
    assert symbolic or list_kernels(runtime) == ["table_lookup_per_column"]


@parametrize_dtypes
@pytest.mark.parametrize("combine, kernel", [(ops.add, "add"), (ops.multiply, "multiply")])
@pytest.mark.parametrize(
    "a, b",
    [
        ((7, 33), (7, 33)),
        ((3, 5, 9, 24), (3, 1, 1, 24)),
        ((100,), (2, 7, 100)),
        ((2, 50, 1), (2, 1, 1)),
        ((3, 90, 90, 40), (3, 1, 1, 40)),
    ],
)
def test_binary_kernels_broadcast_rows(a, b, combine, kernel, dtype):
    def compute_output(a, b):
        return quantize_output(combine(dequantize_input(a, 0.031), dequantize_input(b, 0.047)), 0.1613, dtype)

    check_quantized(
        compute_output,
        generate_quantized(*a, dtype=dtype),
        generate_quantized(*b, seed=1),
        kernel=f"q{kernel}",
        threads=3,
    )


def test_constant_row_is_added_in_fixed_point():
    def add_constant_row(x):
        row = dequantize_input(generate_quantized(40), 0.031)
        return quantize_output(row + dequantize_input(x), 0.0613, "int8")

    check_quantized(add_constant_row, generate_quantized(200, 40), kernel="qadd")


@parametrize_dtypes
@pytest.mark.parametrize("shape", [(1, 2), (4, 12), (20, 64), (20, 150)])
def test_softmax_matches_reference(shape, dtype):
    def compute_output(x):
        return ops.quantize(ops.softmax(dequantize_input(x, 0.11)), 1 / 256, np.iinfo(dtype).min, dtype=dtype)

    check_quantized(compute_output, generate_quantized(*shape, dtype=dtype), kernel="qsoftmax")


@parametrize_dtypes
def test_mean_and_average_pool_match_reference(dtype):
    x = generate_quantized(2, 7, 9, 70, dtype=dtype)
    for average in (lambda x: ops.mean(x, axis=(1, 2)), lambda x: ops.average_pool(x, (7, 9))):
        check_quantized(
            lambda x, f=average: quantize_output(f(dequantize_input(x)), 0.0123, dtype), x, kernel="qreduce_sum"
        )

    def compute_output(x):
        return quantize_output(ops.average_pool(dequantize_input(x), (2, 3), strides=2), 0.0345, dtype)

    check_quantized(compute_output, x, kernel="qconv_depthwise")


@pytest.mark.parametrize("seed", range(16))
def test_max_pool_matches_reference(seed):
    rng = np.random.default_rng(seed)
    window, sizes, geometry = generate_geometry(rng, 1 + (seed % 4 > 0))
    x = generate_quantized(2, *sizes, rng.choice([1, 24, 70]), dtype=("int8", "uint8")[seed % 2])
    runtime = check_function(lambda x: ops.max_pool(x, window, **geometry), x, symbolic=seed % 5 == 0)
    assert list_kernels(runtime) == ["qpool_max"]


def test_data_movement_stays_quantized():
    def compute_output(x):
        y = ops.pad(ops.concat([dequantize_input(x), dequantize_input(x)[:, ::-1]], 1), [(0, 0), (1, 1), (0, 0)])
        return quantize_output(ops.clip(ops.max_pool(y, (2,)), -100, 100).mT.reshape(-1), 0.05, "int8")

    assert not any(
        kernel.startswith(("fused_elementwise", "quantize", "qadd", "qmultiply", "qpad", "table_lookup"))
        for kernel in list_kernels(check_function(compute_output, generate_quantized(2, 5, 3)))
    )


def test_embedding_table_stays_quantized():
    table, scales = generate_quantized(5000, 64), np.linspace(0.1, 1, 5000, dtype="f4")[:, None]
    runtime = check_function(lambda ids: ops.take(ops.dequantize(table, scales, 3), ids), np.array([[4999, 0, 17]]))
    assert any(kernel.startswith("fused_elementwise") for kernel in list_kernels(runtime))


@pytest.mark.parametrize(
    "x, weights, geometry",
    [
        ((500, 200), (200, 100), {}),
        ((3, 1024), (1024, 1100), {}),
        ((2, 30, 30, 8), (3, 3, 4, 40), {"groups": 2, "pads": "same"}),
        ((3, 50, 50, 48), (3, 3, 1, 48), {"groups": 48, "pads": "same"}),
        ((3, 50, 50, 48), (5, 5, 1, 48), {"groups": 48, "pads": "same"}),
    ],
)
def test_thread_count_does_not_change_results(x, weights, geometry):
    model = trace_function(make_layer(weights, "uint8", **geometry), x := generate_quantized(*x, dtype="uint8"))
    single_threaded, multithreaded = (nnrt.Runtime(model, threads=threads).execute([x])[0] for threads in (1, 3))
    np.testing.assert_array_equal(single_threaded, multithreaded)


@pytest.mark.parametrize(
    "weights, geometry",
    [((8, 20), {}), ((3, 3, 8, 20), {"pads": "same"}), ((3, 3, 1, 8), {"groups": 8, "pads": "same"})],
)
def test_symbolic_plan_supports_all_input_sizes(weights, geometry):
    function = make_layer(weights, "int8", **geometry)
    model = nnrt.trace(function, nnrt.TensorSpec("x", "int8", ["n", "h", "w", 8]))
    runtime = nnrt.Runtime(model, threads=1)
    for shape in [(2, 5, 6), (3, 4, 9), (0, 4, 4), (1, 1, 1), (2, 0, 3), (2, 3, 0), (1, 40, 2)]:
        x = generate_quantized(*shape, 8)
        np.testing.assert_allclose(runtime.execute([x])[0].astype(int), run_model(model, [x])[0], atol=1)


def test_large_padding_is_not_materialized():
    distance = 1 << 20
    function = make_layer((3, 3, 4, 20), "int8", dilations=distance, pads=[(distance, distance)] * 2)
    runtime = nnrt.Runtime(trace_function(function, x := generate_quantized(1, 5, 5, 4)), threads=1)
    (result,) = runtime.execute([x])
    assert result.shape == (1, 5, 5, 20)
    assert "qpad" not in list_kernels(runtime)


def test_large_windows_use_interruptible_kernels():
    x, depthwise = generate_quantized(1, 1, 1200, 4), make_layer((1, 1100, 1, 4), "int8", groups=4)
    assert "qpool_max" not in list_kernels(check_function(lambda x: ops.max_pool(x, (1, 1100)), x))
    assert "qconv_depthwise" not in list_kernels(nnrt.Runtime(trace_function(depthwise, x)))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (3, 2, 0, 1), (3, 0, 1, 2), (2, 3, 1, 0)])
@pytest.mark.parametrize("window, channels, filters", [((1, 1), 70, 45), ((3, 3), 37, 5), ((5, 7), 16, 3)])
def test_weights_are_packed_from_any_memory_order(axes, window, channels, filters):
    weights = np.ascontiguousarray(generate_quantized(*window, channels, filters).transpose(axes))
    x = generate_quantized(1, 9, 9, channels, dtype="uint8")
    check_exact_sums(x, 3, weights.transpose(np.argsort(axes)), groups=1, pads=[(0, 0), (0, 0)])


def test_weights_of_a_reduced_range_absorb_their_zero_point():
    x, weights = generate_quantized(1, 40, dtype="uint8"), generate_quantized(40, 50, dtype="uint8") // 2

    def apply_layer(x):
        return quantize_output(dequantize_input(x) @ ops.dequantize(weights, 0.01, 60), 0.3, "uint8")

    check_quantized(apply_layer, x, kernel="qgemv")
