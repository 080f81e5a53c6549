import numpy as np
import pytest

from tests.frontends.tflite.comparison import assert_matches_litert, make_quantized_output
from tests.frontends.tflite.writer import Tensor, apply_operator, make_constant, make_input, make_tensor_like


@pytest.mark.parametrize("axes, keep_dims", [([1, 2], True), ([-1, 0, 0], False), (np.int32([]), False), (2, False)])
@pytest.mark.parametrize(
    "kind, dtype",
    [(kind, dtype) for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN") for dtype in ("float32", "int32", "int8")]
    + [("MEAN", "uint8"), ("MEAN", "int16"), ("REDUCE_PROD", "float32"), ("REDUCE_PROD", "int64")]
    + [("REDUCE_ANY", "bool"), ("REDUCE_ALL", "bool")],
)
def test_reduce_matches_litert(values, kind, dtype, axes, keep_dims):
    x = values.make_input((2, 3, 2, 5), dtype)
    is_rescaled = kind in ("MEAN", "SUM") and x.scale is not None and np.size(axes) > 0
    out = make_quantized_output(dtype, 2 if kind == "MEAN" else 12) if is_rescaled else make_tensor_like(x)
    assert_matches_litert(
        apply_operator(kind, x, axes, out=out, keep_dims=keep_dims), integer_tolerance=int(is_rescaled)
    )


def test_reduce_accepts_axes_as_an_input(values):
    x = values.make_input((2, 3, 4))
    assert_matches_litert(
        apply_operator("SUM", x, make_input([1]), keep_dims=False), inputs=[[x.example, np.int32([-1])]]
    )


@pytest.mark.parametrize("kind", ["SUM", "REDUCE_PROD"])
def test_empty_reduction_returns_the_identity(values, kind):
    assert_matches_litert(apply_operator(kind, values.make_input((2, 0, 3)), [1], keep_dims=False))


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
@pytest.mark.parametrize("kind", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize("axis, out, code", [(-1, "int32", 2), ([1], "int64", 4)])
def test_arg_reduce_matches_litert(values, kind, dtype, axis, out, code):
    assert_matches_litert(apply_operator(kind, values.make_input((3, 4, 9), dtype), axis, out=out, output_type=code))


@pytest.mark.parametrize("beta", [1.0, 0.3])
@pytest.mark.parametrize(
    "dtype, out",
    [
        ("float32", ("float32",)),
        ("uint8", ("uint8", (), 1 / 256, 0)),
        ("int8", ("int8", (), 1 / 256, -128)),
        ("int8", ("int16", (), 1 / 65536, -32768)),
        ("int16", ("int16", (), 1 / 32768, 0)),
    ],
)
def test_softmax_matches_litert(values, dtype, out, beta):
    result = apply_operator("SOFTMAX", values.make_input((2, 3, 11), dtype), out=Tensor(*out), beta=beta)
    assert_matches_litert(result, integer_tolerance=8 if dtype == "int16" else 1)


@pytest.mark.parametrize("out", [("float32",), ("uint8", (), 1 / 16, 255), ("int8", (), 1 / 16, 127)])
def test_log_softmax_matches_litert(values, out):
    assert_matches_litert(
        apply_operator("LOG_SOFTMAX", values.make_input((3, 13), out[0]), out=Tensor(*out)), integer_tolerance=1
    )


@pytest.mark.parametrize("out", [("float32",), ("uint8", (), 1 / 128, 128), ("int8", (), 1 / 128, 0)])
def test_l2_normalization_matches_litert(values, out):
    x = values.make_input((2, 3, 7), out[0])
    x.example[0, 1] = x.zero_point
    assert_matches_litert(
        apply_operator("L2_NORMALIZATION", x, out=Tensor(*out), fused_activation_function=0), integer_tolerance=1
    )


@pytest.mark.parametrize("radius, beta", [(0, 1.0), (2, 0.5), (3, 0.75), (20, 0.75)])
def test_local_response_normalization_matches_litert(values, radius, beta):
    options = {"radius": radius, "bias": 1.5, "alpha": 0.2, "beta": beta}
    assert_matches_litert(apply_operator("LOCAL_RESPONSE_NORMALIZATION", values.make_input((1, 2, 3, 9)), **options))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype, axis", [("float32", 1), ("int32", -1), ("int64", 0)])
def test_cumsum_matches_litert(values, dtype, axis, exclusive, reverse):
    assert_matches_litert(
        apply_operator("CUMSUM", values.make_input((2, 4, 5), dtype), axis, exclusive=exclusive, reverse=reverse)
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
@pytest.mark.parametrize("count", [make_constant(1), make_constant(9), make_input(4)])
def test_top_k_matches_litert(values, dtype, count):
    x = values.make_input((2, 3, 9), dtype)
    assert_matches_litert(apply_operator("TOPK_V2", x, count, out=[make_tensor_like(x), "int32"]))


@pytest.mark.parametrize("shape, dtype", [((9,), "bool"), ((2, 3, 4), "int32"), ((0, 2), "float32")])
def test_where_matches_litert(values, shape, dtype):
    assert_matches_litert(apply_operator("WHERE", values.make_input(shape, dtype), out="int64"))


@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.parametrize("dtype, out, code", [("int32", "int32", 2), ("float32", "int64", 4)])
def test_unique_matches_litert(values, size, dtype, out, code):
    x = make_input(values.make_array(size, "int32", -5, 5).astype(dtype))
    assert_matches_litert(apply_operator("UNIQUE", x, out=[dtype, out], idx_out_type=code))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_segment_sum_matches_litert(values, dtype):
    assert_matches_litert(apply_operator("SEGMENT_SUM", values.make_input((5, 3), dtype), make_input([0, 0, 1, 2, 2])))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("function", ["SUM", "PROD", "MIN", "MAX"])
def test_unsorted_segments_match_litert(values, function, dtype):
    ids = make_input([[3, 0, -1], [0, 3, 1]])
    assert_matches_litert(
        apply_operator(f"UNSORTED_SEGMENT_{function}", values.make_input((2, 3, 4), dtype), ids, make_input(5))
    )
