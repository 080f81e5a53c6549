import os

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.operations.indexing import take_along_axis
from tests.kernels.generic.data import TYPES, generate_sample
from tests.support import check_function, list_kernels, trace_function


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize("columns", [1, 2, 3, 5, 9, 16, 37, 600])
def test_take_matches_reference(dtype, columns):
    indices = np.random.default_rng(0).integers(-3 * (columns > 2), 3, (7, 11))
    x = generate_sample(dtype, 3, 4, columns)

    def apply_takes(x, wide, narrow):
        return [ops.take(x, wide, 0), ops.take(x, narrow, 1), ops.take(x[:, ::-1, ::2], wide, 1)]

    check_function(apply_takes, x, indices, indices.astype("int32"), threads=2, symbolic=columns == 5)


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 32])
@pytest.mark.parametrize("count", [3, 4, 1001])
def test_take_supports_every_item_size(width, count):
    indices = np.random.default_rng(0).integers(7, size=count)
    check_function(
        lambda x, indices: ops.take(x, indices, 1), generate_sample("uint8", 900, 7, width), indices, threads=2
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(), (19,)])
def test_scatter_applies_updates_in_order(dtype, shape):
    reductions = [None, "minimum", "maximum"] + ["add", "multiply"] * (dtype != "bool")
    arrays = generate_sample(dtype, 5, *shape), np.array([4, -1, 0, 2, 0, -5]), generate_sample(dtype, 6, *shape)
    check_function(lambda *tensors: [ops.scatter(*tensors, reduction) for reduction in reductions], *arrays)
    check_function(lambda x, i, y: [ops.scatter(x, i % 5, y, reduction) for reduction in reductions], *arrays)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("repeat", ["broadcast", "tile"])
@pytest.mark.parametrize(
    ("shape", "axis", "source_shape", "index_shape"),
    [
        ((6, 5), 0, (9, 1), (9, 5)),
        ((6, 5), 0, (1, 1), (9, 5)),
        ((6, 5), 0, (1, 5), (9, 5)),
        ((6, 5), 0, (9, 1), (9, 4)),
        ((6, 5), 1, (6, 1), (6, 5)),
        ((6, 4, 5), 0, (9, 1, 1), (9, 4, 5)),
        ((6, 4, 5), 0, (9, 4, 1), (9, 4, 5)),
        ((6, 4, 5), 0, (9, 1, 1), (9, 3, 5)),
        ((6, 4, 5), 0, (9, 1, 5), (9, 4, 5)),
        ((3, 6, 5), 1, (3, 9, 1), (3, 9, 5)),
        ((3, 6, 5), -2, (1, 9, 1), (2, 9, 5)),
    ],
)
def test_repeated_indices_along_axis_match_numpy(shape, axis, source_shape, index_shape, repeat, symbolic):
    x, updates = generate_sample("int32", *shape), generate_sample("int32", *index_shape, seed=1)
    source = np.random.default_rng(0).integers(-shape[axis], shape[axis], source_shape)

    def gather_and_scatter(x, source, updates):
        repeats = tuple(map(int, np.floor_divide(index_shape, source_shape)))
        indices = ops.tile(source, repeats) if repeat == "tile" else ops.broadcast_to(source, updates.shape)
        return take_along_axis(x, indices, axis), ops.put_along_axis(x, indices, updates, axis, "add")

    coordinates, expected_sums = list(np.indices(index_shape)), x.copy()
    coordinates[axis] = np.broadcast_to(source, index_shape)
    np.add.at(expected_sums, tuple(coordinates), updates)
    runtime = check_function(gather_and_scatter, x, source, updates, symbolic=symbolic)
    gathered, sums = runtime.execute([x, source, updates])
    np.testing.assert_array_equal(gathered, x[tuple(coordinates)])
    np.testing.assert_array_equal(sums, expected_sums)


@pytest.mark.parametrize("repeat", [lambda i: ops.broadcast_to(i, (9, 64)), lambda i: ops.tile(i, (1, 64))])
def test_repeated_indices_select_whole_rows(repeat):
    def add_neighbors(x, sources, targets):
        return ops.put_along_axis(x, repeat(targets), ops.take_along_axis(x, repeat(sources), 0), 0, "add")

    sources, targets = np.random.default_rng(0).integers(6, size=(2, 9, 1))
    runtime = check_function(add_neighbors, generate_sample("float32", 6, 64), sources, targets)
    assert set(list_kernels(runtime)) == {"gather_rows", "scatter_rows", "copy"}


def test_index_that_is_repeated_over_an_empty_row_is_not_checked():
    x, indices = np.zeros((6, 0), "float32"), np.array([[99], [0]])
    runtime = check_function(lambda x, i: ops.take_along_axis(x, ops.broadcast_to(i, (2, 0)), 0), x, indices)
    assert runtime.execute([x, indices])[0].shape == (2, 0)


@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize(
    "function", [ops.take, lambda x, i: ops.scatter(x, i, ops.ones((100, 3))), lambda x, i: x[i, i * 0]]
)
def test_out_of_range_error_reports_index(function, index):
    x, indices = generate_sample("float32", 5, 3), np.zeros(100, "int64")
    runtime = check_function(function, x, indices)
    indices[77] = index
    with pytest.raises(nnrt.ExecutionError, match=f"index {index} is out of range for size 5"):
        runtime.execute([x, indices])


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
def test_nonzero_matches_reference(density):
    mask = np.random.default_rng(0).random((30, 41)) < density
    check_function(lambda mask: [*ops.nonzero(mask), ops.arange(ops.flatnonzero(mask).size)], mask)


def test_random_uniform_is_deterministic_with_key():
    check_function(lambda key: ops.random_uniform((3, 37), key), np.int64(-5), tolerance=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_random_uniform_without_key_differs_per_call_and_process():
    x = np.zeros(4, "float32")
    runtime = nnrt.Runtime(trace_function(lambda x: x + ops.random_uniform(4), x))
    draws = {runtime.execute(x)[0].tobytes()}
    read, write = os.pipe()
    if not (child := os.fork()):
        os._exit(os.write(write, runtime.execute(x)[0].tobytes()))
    os.close(write)
    os.waitpid(child, 0)
    draws |= {os.read(read, 16), runtime.execute(x)[0].tobytes()}
    os.close(read)
    assert [len(draw) for draw in draws] == [16] * 3


@pytest.mark.parametrize("reduction", ["minimum", "maximum"])
def test_scatter_of_float32_extremes_propagates_nan(reduction):
    x, updates = np.float32([0, np.nan, 2, 3]), np.float32([np.nan, 5, 1, -1, 4, 7, -7])
    indices = np.array([0, 0, 1, 2, 2, 3, 3])
    check_function(lambda *inputs: ops.scatter(*inputs, reduction), x, indices, updates)
