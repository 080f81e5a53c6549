"""Indices, sizes and divisors that LiteRT rejects are errors in nnrt too."""

import numpy as np
import pytest

import nnrt
from tests.frontends.tflite.comparison import LiteRT
from tests.frontends.tflite.writer import Graph, Tensor, apply_operator, make_constant, make_input, write_model

TABLE, IMAGE = np.ones((3, 2), "f4"), np.ones((1, 4, 4, 1), "f4")
BYTES = np.ones((1, 2, 2), "i1")
CASES = {
    # Each case takes the factory of the invalid operand: an input or a constant.
    "gather": lambda make: apply_operator("GATHER", make_input(TABLE), make([0, -1]), axis=0),
    "gather_scalar": lambda make: apply_operator("GATHER", make_input(TABLE), make(-1), axis=1),
    "gather_batched": lambda make: apply_operator(
        "GATHER", make_input(TABLE), make([[0], [-1], [1]]), axis=1, batch_dims=1
    ),
    "gather_nd": lambda make: apply_operator("GATHER_ND", make_input(TABLE), make([[1, -1]])),
    "embedding_lookup": lambda make: apply_operator("EMBEDDING_LOOKUP", make([-1]), make_input(TABLE), out="float32"),
    "scatter_nd": lambda make: apply_operator("SCATTER_ND", make([[-1]]), make_input([1.0]), [3], out="float32"),
    "sparse_to_dense": lambda make: apply_operator(
        "SPARSE_TO_DENSE", make([-1]), [3], make_input([1.0]), 0.0, out="float32"
    ),
    "segment_negative": lambda make: apply_operator("SEGMENT_SUM", make_input(TABLE), make([-1, 0, 1])),
    "segment_unsorted": lambda make: apply_operator("SEGMENT_SUM", make_input(TABLE), make([0, 1, 0])),
    "segment_gap": lambda make: apply_operator("SEGMENT_SUM", make_input(TABLE), make([0, 2, 2])),
    "unsorted_segment": lambda make: apply_operator("UNSORTED_SEGMENT_SUM", make_input(TABLE), make([0, 2, 1]), 2),
    "slice_begin": lambda make: apply_operator("SLICE", make_input(TABLE), make([-1, 0]), [1, 1]),
    "slice_size": lambda make: apply_operator("SLICE", make_input(TABLE), [0, 0], make([-2, 1])),
    "reverse_sequence": lambda make: apply_operator("REVERSE_SEQUENCE", make_input(TABLE), make([3, 1, 1]), seq_dim=1),
    "top_k": lambda make: apply_operator("TOPK_V2", make_input(TABLE), make(3), out=["float32", "int32"])[0],
    "pad": lambda make: apply_operator("PAD", make_input(TABLE), make([[0, -1], [0, 0]])),
    "mirror_pad": lambda make: apply_operator("MIRROR_PAD", make_input(TABLE), make([[3, 0], [0, 0]]), mode=0),
    "batch_to_space": lambda make: apply_operator(
        "BATCH_TO_SPACE_ND", make_input(IMAGE), [1, 1], make([[-1, 0], [0, 0]])
    ),
    "div": lambda make: apply_operator("DIV", make_input([4, 5]), make([2, 0])),
    "div_scalar": lambda make: apply_operator("DIV", make_input(4), make(0)),
    "div_quantized": lambda make: apply_operator("DIV", make_input(np.uint8([9]), 0.5, 3), make(np.uint8([3]), 0.5, 3)),
    "floor_div": lambda make: apply_operator("FLOOR_DIV", make_input([4, 5]), make([2, 0])),
    "floor_mod": lambda make: apply_operator("FLOOR_MOD", make_input([4, 5]), make([2, 0])),
    "pow": lambda make: apply_operator("POW", make_input([4, 5]), make([2, -1])),
    "resize_bilinear": lambda make: apply_operator(
        "RESIZE_BILINEAR", make(IMAGE), [2, 2], align_corners=True, half_pixel_centers=True
    ),
    "transpose_conv": lambda make: apply_operator(
        "TRANSPOSE_CONV", make([1, 4, 4, 1]), IMAGE, make_input(IMAGE), out="float32", padding=1, stride_w=1, stride_h=1
    ),
    "batch_matmul_zero_point": lambda make: apply_operator(
        "BATCH_MATMUL", make_input(BYTES, 0.5, 3), make(BYTES, 0.5), out=Tensor("int32"), adj_x=False
    ),
    "embedding_zero_point": lambda make: apply_operator(
        "EMBEDDING_LOOKUP", make_input([0]), make(BYTES, 0.5, 3), out="float32"
    ),
}


@pytest.mark.parametrize("make_operand", [make_input, make_constant])
@pytest.mark.parametrize("name", CASES)
def test_value_that_litert_rejects_is_an_error(name, make_operand):
    output = CASES[name](make_operand)
    graph = Graph([output])
    with pytest.raises(RuntimeError):
        LiteRT(write_model(graph)).execute(graph.get_examples())
    with pytest.raises(nnrt.Error, match=output.operator.kind):
        nnrt.Runtime(write_model(graph)).execute(graph.get_examples())
