"""Each rewrite matches the NumPy reference, and applies only when its preconditions hold."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.support import check_function, generate_normal, list_kernels, skip_passes, trace_function


def make_affine_indices(start, *axes):
    return start + sum(np.ix_(*(np.arange(size) * step for size, step in axes)))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("indices", "is_regular"),
    [
        (make_affine_indices(2, (5, 3), (20, 1)), True),
        (make_affine_indices(39, (2, -1), (3, 0), (9, -4)).ravel(), True),
        (np.append(make_affine_indices(0, (3, 2), (9, 1)), 7), False),
        (make_affine_indices(0, (3, 2), (9, 1)) + np.eye(3, 9, 6, int), False),
        (make_affine_indices(-5, (3, 2), (9, 1)), False),
    ],
)
def test_affine_take_becomes_view(indices, is_regular, axis):
    runtime = check_function(lambda x: ops.take(x[::-1], indices, axis), generate_normal(40, 41))
    assert ("gather_rows" not in list_kernels(runtime)) == is_regular


@pytest.mark.parametrize("row", [(), (3,)])
@pytest.mark.parametrize(
    ("indices", "is_window"),
    [
        (make_affine_indices(13, (4, 12), (5, 1)), True),
        (make_affine_indices(27, (2, 60), (3, 12), (2, 2)), True),
        (make_affine_indices(10, (4, 12), (5, 1)), False),
        (make_affine_indices(0, (4, 7), (5, 1)), False),
        (make_affine_indices(0, (4, 2), (5, 1)), False),
        (make_affine_indices(0, (4, 1), (5, 12)), False),
    ],
)
def test_affine_scatter_becomes_slice_update(indices, is_window, row):
    runtime = check_function(
        lambda x, y: ops.scatter(x, indices.ravel(), y), generate_normal(120, *row), generate_normal(indices.size, *row)
    )
    assert ("scatter_rows" not in list_kernels(runtime)) == is_window


@pytest.mark.parametrize(("bias", "is_folded"), [(generate_normal(1, 1, 16), True), (generate_normal(30, 16), False)])
def test_elementwise_folds_into_constant_table(bias, is_folded):
    def embed_indices(indices):
        x = ops.take(generate_normal(9, 16), indices) + bias
        return x * ops.tanh(x)

    runtime = check_function(embed_indices, np.random.default_rng(0).integers(-9, 9, (2, 30)))
    assert (list_kernels(runtime) == ["gather_rows"]) == is_folded


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("softmax", [ops.softmax, ops.log_softmax])
def test_max_and_argmax_eliminate_softmax(softmax, axis):
    runtime = check_function(
        lambda x: [f(softmax(x, axis), axis) for f in (ops.max, ops.argmax)], generate_normal(20, 70)
    )
    assert not any(kernel.startswith("softmax") for kernel in list_kernels(runtime))
    check_function(lambda x: [f(softmax(x, axis), 1 - axis) for f in (ops.max, ops.argmax)], generate_normal(20, 70))


def test_tiled_constants_collapse_axes():
    def apply_scale(x, y):
        return x * generate_normal(3) + generate_normal(50, 1) + generate_normal(4, 1, 1) + y

    arrays = generate_normal(4, 50, 3), generate_normal(4, 1, 1)
    assert list_kernels(check_function(apply_scale, *arrays)) == ["fused_elementwise_matrix"]
    with skip_passes("tile_elementwise_constants"):
        assert list_kernels(check_function(apply_scale, *arrays)) == ["fused_elementwise_batched"]


@pytest.mark.parametrize("count", [2, 3, 7, 20])
def test_stack_on_last_axis_uses_transpose(count):
    def stack_inputs(x):
        return ops.stack([x[:, ::-1], *(ops.sin(x + index) for index in range(1, count))], -1)

    assert list_kernels(check_function(stack_inputs, generate_normal(9, 30))).count("copy") <= 3
    check_function(stack_inputs, generate_normal(9, 30), symbolic=True)


def test_argmin_of_softmax_returns_first_underflow():
    x = np.array([0, -200, -300], "float32")
    assert check_function(lambda x: ops.argmin(ops.softmax(x)), x).execute(x)[0] == 1


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("size", [4, 70])
@pytest.mark.parametrize("softmax", [ops.softmax, ops.log_softmax])
def test_max_and_argmax_of_masked_softmax_match_onnxruntime(softmax, size, axis, tmp_path):
    rows = np.full((8, size), -np.inf, "float32")
    rows[0, 1:3], rows[1, 2], rows[2, 1:4], rows[3, 1:3] = (1, 2), 5, (-1e30, -np.inf, -1e29), (-3e38, 3e38)
    rows[4] = np.finfo("float32").min
    rows[6, 1:3], rows[7, 1:3] = (1, np.inf), (1, np.nan)
    finite_count = 5  # The softmax of each later row is all NaN.
    x = rows if axis else rows.T.copy()
    model = trace_function(lambda x: [f(softmax(x, axis), axis) for f in (ops.max, ops.argmax)], x)
    model.save(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    expected_max, expected_indices = session.run(None, {session.get_inputs()[0].name: x})
    actual_max, actual_indices = nnrt.Runtime(model).execute([x])
    np.testing.assert_allclose(actual_max[:finite_count], expected_max[:finite_count], rtol=1e-6)
    np.testing.assert_array_equal(np.signbit(actual_max[:finite_count]), np.signbit(expected_max[:finite_count]))
    np.testing.assert_array_equal(actual_indices[:finite_count], expected_indices[:finite_count])
    assert np.isnan(actual_max[finite_count:]).all()
