import numpy as np
import pytest

import nnrt
from tests.frontends.tflite.comparison import RandomValues, assert_matches_litert, make_quantized_output
from tests.frontends.tflite.writer import (
    Graph,
    Tensor,
    apply_operator,
    make_constant,
    make_input,
    make_tensor_like,
    write_model,
)

parametrize_dtype = pytest.mark.parametrize("dtype", ["float32", "int64", "int8"])
parametrize_operand_kind = pytest.mark.parametrize("make_operand", [make_constant, make_input])


@parametrize_dtype
@pytest.mark.parametrize(
    "kind, shape, parameters, options",
    [
        ("RESHAPE", (2, 3, 4), [[4, -1]], {}),
        ("RESHAPE", (0, 3), [[3, 0, 2]], {}),
        ("RESHAPE", (2, 3, 4), [], {"new_shape": [-1, 2, 1]}),
        ("RESHAPE", (1, 1), [], {"new_shape": [0]}),
        ("SQUEEZE", (1, 3, 1, 2), [], {"squeeze_dims": []}),
        ("SQUEEZE", (1, 3, 1, 2), [], {"squeeze_dims": [-2]}),
        ("EXPAND_DIMS", (2, 3), [-1], {}),
        ("EXPAND_DIMS", (), [[0]], {}),
        ("TRANSPOSE", (2, 3, 4, 5, 2), [[3, 0, 4, 2, 1]], {}),
        ("TRANSPOSE", (17, 9), [[-1, 0]], {}),
        ("TILE", (2, 1, 3), [[2, 3, 1]], {}),
        ("TILE", (2, 3), [np.int64([0, 2])], {}),
        ("BROADCAST_TO", (3, 1), [[2, 3, 5]], {}),
        ("REVERSE_V2", (2, 3, 4), [[-1]], {}),
        ("REVERSE_V2", (2, 3, 4), [[0, 1]], {}),
        ("SLICE", (4, 5, 6), [[1, 0, 2], [2, -1, -1]], {}),
        ("SLICE", (4, 5), [np.int64([4, 1]), np.int64([0, 3])], {}),
        ("PAD", (2, 3, 4), [[[0, 1], [2, 0], [1, 3]]], {}),
        ("PAD", (1, 3, 4, 2), [np.int64([[0, 0], [1, 1], [0, 2], [0, 0]])], {}),
        ("MIRROR_PAD", (3, 4), [[[2, 1], [0, 3]]], {"mode": 0}),
        ("MIRROR_PAD", (3, 4), [[[3, 1], [2, 4]]], {"mode": 1}),
        ("DEPTH_TO_SPACE", (2, 3, 2, 18), [], {"block_size": 3}),
        ("SPACE_TO_DEPTH", (2, 4, 6, 3), [], {"block_size": 2}),
        ("SPACE_TO_BATCH_ND", (2, 5, 4, 3), [[3, 2], [[1, 0], [2, 2]]], {}),
        ("SPACE_TO_BATCH_ND", (2, 5, 3), [[4], [[1, 2]]], {}),
        ("BATCH_TO_SPACE_ND", (12, 2, 3, 2), [[3, 2], [[1, 0], [2, 1]]], {}),
        ("BATCH_TO_SPACE_ND", (4, 3, 2), [[2], [[0, 1]]], {}),
        ("GATHER", (4, 5, 3), [[[3, 0], [1, 1]]], {"axis": 1}),
        ("GATHER", (4, 5), [np.int64(2)], {"axis": -1}),
        ("GATHER", (2, 3, 5, 2), [[[[4, 0]], [[1, 3]]]], {"axis": 2, "batch_dims": 1}),
        ("GATHER", (2, 5), [[[4, 0, 0], [1, 3, 2]]], {"axis": 1, "batch_dims": -1}),
        ("GATHER_ND", (3, 4, 2), [[[[2, 3], [0, 0]], [[1, 2], [2, 0]]]], {}),
        ("GATHER_ND", (3, 4), [np.int64([2])], {}),
        ("MATRIX_DIAG", (2, 3), [], {}),
    ],
)
def test_rearrangement_matches_litert(values, kind, shape, parameters, options, dtype):
    x = values.make_input(shape, dtype)
    for make_operand in (make_constant, make_input)[: 1 + bool(parameters)]:
        assert_matches_litert(apply_operator(kind, x, *map(make_operand, parameters), **options))


@pytest.mark.parametrize("seed", range(60))
def test_strided_slice_matches_litert(seed):
    values = RandomValues(seed)
    rng, shape = values.rng, (4, 3, 5, 2)[seed % 3 :]
    count = int(rng.integers(1, len(shape) + 1))
    masks = {f"{name}_mask": int(rng.integers(1 << count)) for name in ("begin", "end")}
    roles = rng.choice(["slice", "shrink_axis", "new_axis"], count, p=[0.6, 0.25, 0.15]).astype(object)
    if seed % 4 == 0:
        roles[rng.integers(count)] = "ellipsis"
    for role in ("shrink_axis", "new_axis", "ellipsis"):
        masks[f"{role}_mask"] = sum(1 << index for index in range(count) if roles[index] == role)
    shrinks = roles == "shrink_axis"
    begins = np.where(shrinks, rng.integers(-2, 2, count), rng.integers(-6, 6, count))
    steps = np.where(shrinks, 1, rng.choice([-2, -1, 1, 1, 2, 3], count))
    make_operand = make_input if seed % 2 else make_constant
    parameters = (make_operand(x.astype(np.int32)) for x in (begins, rng.integers(-6, 7, count), steps))
    assert_matches_litert(apply_operator("STRIDED_SLICE", values.make_input(shape), *parameters, **masks))


@parametrize_operand_kind
def test_strided_slice_with_offsets_matches_litert(values, make_operand):
    assert_matches_litert(
        apply_operator("STRIDED_SLICE", values.make_input((9, 8)), make_operand([2, -3]), [4, 2], [2, 1], offset=True)
    )


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_pad_with_a_value_matches_litert(values, dtype):
    assert_matches_litert(
        apply_operator("PADV2", values.make_input((2, 3), dtype), [[1, 2], [0, 1]], values.make_input((1,), dtype))
    )


@parametrize_dtype
@pytest.mark.parametrize("axis", [0, -1])
def test_concatenation_and_pack_matches_litert(values, axis, dtype):
    parts = [values.make_input((3, size) if axis else (size, 3), dtype) for size in (2, 0, 5)]
    assert_matches_litert(apply_operator("CONCATENATION", *parts, axis=axis))
    assert_matches_litert(
        apply_operator("PACK", *(values.make_input((2, 3), dtype) for _ in range(3)), axis=axis, values_count=3)
    )


def test_concatenation_rescales_uint8(values):
    parts = values.make_input((2, 3), "uint8"), values.make_input((2, 5), "uint8", -1, 1)
    assert_matches_litert(
        apply_operator("CONCATENATION", *parts, out=make_quantized_output("uint8", 2), axis=1), integer_tolerance=1
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "int8"])
@pytest.mark.parametrize("axis", [0, -1])
def test_split_and_unpack_match_litert(values, axis, dtype):
    x = values.make_input((6, 2, 6), dtype)
    assert_matches_litert(apply_operator("SPLIT", axis, x, out=[make_tensor_like(x) for _ in range(3)], num_splits=3))
    assert_matches_litert(apply_operator("UNPACK", x, out=[make_tensor_like(x) for _ in range(6)], num=6, axis=axis))
    for make_operand in (make_constant, make_input):
        assert_matches_litert(
            apply_operator(
                "SPLIT_V",
                x,
                make_operand([1, -1, 0, 2]),
                make_operand(axis),
                out=[make_tensor_like(x) for _ in range(4)],
                num_splits=4,
            )
        )


@pytest.mark.parametrize("shape", [(), (2, 0, 3)])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_shape_and_rank_matches_litert(values, shape, dtype):
    x = values.make_input(shape)
    assert_matches_litert(
        [
            apply_operator("SHAPE", x, out=dtype, out_type={"int32": 2, "int64": 4}[dtype]),
            apply_operator("RANK", x, out="int32"),
        ]
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_fill_and_zeros_like_matches_litert(values, dtype):
    assert_matches_litert(apply_operator("FILL", make_input([2, 3]), values.make_input((), dtype), out=dtype))
    assert_matches_litert(apply_operator("ZEROS_LIKE", values.make_input((2, 3), dtype)))


@pytest.mark.parametrize("limits", [(2, 11, 3), (5, -4, -2), (3, 3, 1), (0.5, 2.0, 0.25), np.int64([0, 4, 1])])
def test_range_matches_litert(limits):
    assert_matches_litert(apply_operator("RANGE", *map(make_input, limits)))


def test_broadcast_args_matches_litert():
    assert_matches_litert(apply_operator("BROADCAST_ARGS", make_input([3, 1, 5]), make_input([2, 1, 4, 1])))


@pytest.mark.parametrize("starts", [[1, 2], [-3, 9]])
@parametrize_dtype
def test_dynamic_update_slice_matches_litert(values, starts, dtype):
    assert_matches_litert(
        apply_operator(
            "DYNAMIC_UPDATE_SLICE",
            values.make_input((4, 5), dtype),
            values.make_input((2, 3), dtype),
            make_input(starts),
        )
    )


@pytest.mark.parametrize("axis", [-1, 0, 1])
@pytest.mark.parametrize("on, off", [(2.0, -1.0), (True, False), (7, 0)])
def test_one_hot_matches_litert(axis, on, off):
    on = make_input(on)
    assert_matches_litert(
        apply_operator("ONE_HOT", make_input([[0, 3, -1], [4, 1, 1]]), make_input(4), on, off, out=on.dtype, axis=axis)
    )


@pytest.mark.parametrize("time, batch", [(0, 2), (2, 0)])
def test_reverse_sequence_matches_litert(values, time, batch):
    assert_matches_litert(
        apply_operator(
            "REVERSE_SEQUENCE", values.make_input((4, 2, 4, 3)), make_input([2, 0, 4, 3]), seq_dim=time, batch_dim=batch
        )
    )


@pytest.mark.parametrize("shape", [(3, 3), (2, 2, 4), (4, 2)])
def test_matrix_set_diag_matches_litert(values, shape):
    assert_matches_litert(
        apply_operator("MATRIX_SET_DIAG", values.make_input(shape), values.make_input((*shape[:-2], min(shape[-2:]))))
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_scatter_nd_sums_duplicate_indices(values, dtype):
    indices = make_input([[1, 0], [2, 2], [1, 0]])
    assert_matches_litert(apply_operator("SCATTER_ND", indices, values.make_input((3, 4), dtype), [3, 3, 4], out=dtype))


@pytest.mark.parametrize(
    "indices, shape, updates", [(3, [5], 7.0), ([0, 4], [5], [1.0, 2.0]), ([[0, 1], [2, 0]], [3, 2], 5.0)]
)
def test_sparse_to_dense_matches_litert(indices, shape, updates):
    assert_matches_litert(
        apply_operator("SPARSE_TO_DENSE", make_input(indices), shape, make_input(updates), -1.0, out="float32")
    )


@pytest.mark.parametrize("dtype, axis", [("float32", None), ("int8", None), ("int8", 0)])
def test_embedding_lookup_matches_litert(values, dtype, axis):
    assert_matches_litert(
        apply_operator(
            "EMBEDDING_LOOKUP", make_input([4, 0, 4]), values.make_weights((5, 2, 3), dtype, axis), out="float32"
        )
    )


def test_embedding_lookup_in_int4_matches_litert():
    table = Tensor("INT4", (3, 4), [0.5, 1.0, 2.0], data=bytes([0x21, 0xF7, 0x8A, 0x03, 0x5C, 0xE9]))
    assert_matches_litert(apply_operator("EMBEDDING_LOOKUP", make_input([2, 0, 1]), table, out="float32"))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_hashtable_lookup_matches_litert(values, dtype):
    inputs = make_input([7, -3, 4, 90]), [-3, 0, 7, 12], values.make_input((4, 3), dtype)
    assert_matches_litert(apply_operator("HASHTABLE_LOOKUP", *inputs, out=[dtype, "uint8"]))


@pytest.mark.parametrize("kind, is_weighted", [(1, False), (1, True), (2, True)])
def test_lsh_projection_matches_litert(values, kind, is_weighted):
    inputs = (
        values.make_array((3, 4)),
        values.make_input((5, 2), "int32", 0, 9999),
        *[values.make_array(5)] * is_weighted,
    )
    assert_matches_litert(apply_operator("LSH_PROJECTION", *inputs, out="int32", type=kind))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("indices", [[[0], [2]], [[0], [1], [3], [3], [3]]])
def test_quantized_scatter_nd_fills_and_adds_relative_to_the_zero_point(values, dtype, indices):
    updates = values.make_input((len(indices), 2), dtype, -1, 1)
    assert_matches_litert(
        apply_operator("SCATTER_ND", indices, updates, [4, 2], out=Tensor(dtype, (), updates.scale, updates.zero_point))
    )


def test_quantized_zeros_like_returns_the_zero_point():
    graph = Graph([apply_operator("ZEROS_LIKE", make_input(np.int8([1, 2]), 0.5, -9))])
    assert nnrt.Runtime(write_model(graph)).execute(graph.get_examples())[0].tolist() == [-9, -9]
