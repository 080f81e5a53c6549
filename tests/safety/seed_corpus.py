"""The built-in seed corpus: small valid models with loops, convolutions, quantization, indexing and RNN cells."""

import numpy as np

from tests.frontends.onnx.comparison import parse_model
from tests.frontends.tflite.comparison import RandomValues, make_quantized_output
from tests.frontends.tflite.test_control import build_subgraph, build_while_loop, compare_count_to_limit
from tests.frontends.tflite.writer import Graph, apply_operator, make_constant, make_input, make_variable, write_model
from tests.support import generate_normal


def _format_initializers(**shapes):
    """Return random initializers of `shapes` in ONNX's text syntax."""
    declarations = (
        f"float{list(shape)} {name} = {{{', '.join(f'{x:.2f}' for x in generate_normal(*shape).flat)}}}"
        for name, shape in shapes.items()
    )
    return ", ".join(declarations)


def _generate_onnx_models():
    yield (
        f"""g (float[t, 4] x, float[1, 4] h, int64 n) => (float[] last, float[] all, float[] rows)
        <{_format_initializers(w=(4, 4))}, int64[1] zero = {{0}}, float top = {{2}}> {{
        last, rows, all = Loop(n, "", h, h) <body = b (int64 i, bool c, float[] v, float[] prior)
            => (bool d, float[] next, float[] more, float[] out) {{
            row = Gather<axis = 0>(x, i)  p = MatMul(v, w)  s = Add(p, row)  m = ReduceMax<keepdims = 0>(s)
            d = Less(m, top)  more = Concat<axis = 0>(prior, s)  out = Squeeze(v, zero)
            next = If(d) <then_branch = a () => (float[] r) {{ r = Tanh(s) }},
                          else_branch = e () => (float[] r) {{ r = Neg(v) }}> }}> }}""",
        [generate_normal(5, 4), generate_normal(1, 4), np.array(4)],
    )
    yield (
        f"""g (float[1, 3, h, w] x) => (float[] y, float[] z)
        <{_format_initializers(a=(8, 3, 3, 3), b=(8, 1, 3, 3), c=(4, 8, 1, 1), d=(4, 2, 2, 2))},
         float[4] by = {{1, 1, 2, 2}}> {{
        p = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, a)  q = Relu(p)
        r = Conv<group = 8, dilations = [1, 1], pads = [1, 1, 1, 1]>(q, b)  s = Conv(r, c)
        t = MaxPool<kernel_shape = [2, 2], strides = [1, 1]>(s)  u = Resize<mode = "linear">(t, "", by)
        y = ConvTranspose<strides = [2, 2]>(u, d)  z = AveragePool<kernel_shape = [3, 3]>(u) }}""",
        [generate_normal(1, 3, 9, 11)],
    )
    yield (
        f"""g (float[1, 4, 5, 5] x) => (float[] y)
        <{_format_initializers(w=(3, 4, 3, 3))}, float s = {{0.05}}, int8 z = {{3}}, int8 o = {{0}},
         int64[2] flat = {{3, -1}}> {{
        q = QuantizeLinear(x, s, z)  k = QuantizeLinear(w, s, o)
        c = QLinearConv<pads = [1, 0, 1, 0]>(q, s, z, k, s, o, s, z)  r = Reshape(c, flat)  t = Transpose(r)
        m = MatMulInteger(r, t, z, z)  y = Cast<to = 1>(m) }}""",
        [generate_normal(1, 4, 5, 5)],
    )
    yield (
        """g (float[n, 6] x, int64[3] i) => (float[] y, float[] v, int64[] at, int64[] found)
        <int64[1] a = {1}, int64[1] b = {5}, int64[1] k = {2}, int64[4] pads = {0, 1, 0, 2}, int64[2] tiles = {2, 1},
         int64[3] wide = {2, 1, 1}> {
        g = Gather<axis = 1>(x, i)  s = Slice(x, a, b, a, k)  p = Pad<mode = "reflect">(g, pads)  t = Tile(p, tiles)
        c = Unsqueeze(i, a)  u = GatherND(t, c)  w = ScatterND(t, c, u)  e = Expand(w, wide)  y = ReduceSum(e, a)
        v, at = TopK(s, k)  found = NonZero(g) }""",
        [generate_normal(4, 6), np.array([0, 3, 2])],
    )
    yield (
        f"""g (float[t, 2, 3] x, int32[2] lengths) => (float[] y, float[] h)
        <{_format_initializers(w=(1, 8, 3), r=(1, 8, 2), u=(2, 6, 2), v=(2, 6, 2))}, int64[1] one = {{1}}> {{
        all = LSTM<hidden_size = 2>(x, w, r, "", lengths)  s = Squeeze(all, one)
        y, h = GRU<hidden_size = 2, direction = "bidirectional">(s, u, v) }}""",
        [generate_normal(4, 2, 3), np.array([4, 2], "i4")],
    )
    yield (
        f"""g (float[2, t, 4] x) => (float[] y) <{_format_initializers(w=(4, 4), g=(4,))}> {{
        n = LayerNormalization(x, g, g)  q = MatMul(n, w)  k = Transpose<perm = [0, 2, 1]>(n)
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x) }}""",
        [generate_normal(2, 5, 4)],
    )


def _generate_tflite_outputs():
    values, strides = RandomValues(), {"stride_w": 1, "stride_h": 1}
    weights = values.make_weights((4, 4))

    def build_body(count, limit, state, rows):
        state = apply_operator("TANH", apply_operator("FULLY_CONNECTED", state, weights, None))
        branches = {
            f"{side}_subgraph_index": build_subgraph(lambda x: [apply_operator("NEG", x)], state)
            for side in ("then", "else")
        }
        row = apply_operator("IF", apply_operator("LESS", count, 1, out="bool"), state, out="float32", **branches)
        return [apply_operator("ADD", count, 1), limit, state, apply_operator("CONCATENATION", rows, row, axis=0)]

    yield build_while_loop(
        compare_count_to_limit,
        build_body,
        make_input(0),
        make_input(3),
        values.make_input((1, 4)),
        values.make_input((1, 4)),
    )

    for dtype in ("float32", "int8"):
        x = values.make_input((1, 7, 9, 3), dtype)
        for kind, shape, axis in (("CONV_2D", (8, 3, 3, 3), 0), ("DEPTHWISE_CONV_2D", (1, 3, 3, 8), 3)):
            bias = make_constant(np.zeros(8, "f4" if dtype == "float32" else "i4"))
            x = apply_operator(
                kind, x, values.make_weights(shape, dtype, axis), bias, out=make_quantized_output(dtype, 9), **strides
            )
        x = apply_operator("MAX_POOL_2D", apply_operator("ADD", x, x), filter_width=2, filter_height=2, **strides)
        x = apply_operator(
            "AVERAGE_POOL_2D", apply_operator("RESIZE_BILINEAR", x, [4, 4]), filter_width=3, filter_height=3, **strides
        )
        yield [
            apply_operator(
                "FULLY_CONNECTED", apply_operator("MEAN", x, [1, 2]), values.make_weights((5, 8), dtype), None
            )
        ]

    x = apply_operator("GATHER", values.make_input((4, 6)), make_input([0, 3, 2]), axis=1)
    x = apply_operator("STRIDED_SLICE", apply_operator("PAD", x, [[1, 0], [0, 2]]), [0, 1], [4, 5], [2, 1], end_mask=1)
    x = apply_operator(
        "DYNAMIC_UPDATE_SLICE", apply_operator("TILE", x, [2, 1]), values.make_input((1, 2)), make_input([1, 1])
    )
    yield [
        apply_operator("GATHER_ND", x, make_input([[0, 1], [2, 2]])),
        *apply_operator("TOPK_V2", x, 2, out=["float32", "int32"]),
    ]

    cell = [values.make_weights(shape) for shape in [(2, 3)] * 4 + [(2, 2)] * 4]
    cell += [
        *[None] * 3,
        *(values.make_weights(2) for _ in range(4)),
        None,
        None,
        make_variable((1, 2)),
        make_variable((1, 2)),
    ]
    yield [
        apply_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", values.make_input((1, 4, 3)), *cell, fused_activation_function=4)
    ]


def build_seed_corpus():
    """Return a list of (serialized model, input arrays)."""
    files = [(parse_model(text).SerializeToString(), arrays) for text, arrays in _generate_onnx_models()]
    return files + [(write_model(graph), graph.get_examples()) for graph in map(Graph, _generate_tflite_outputs())]
