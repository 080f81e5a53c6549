"""Tests the lowering of subgraphs, functions, sequences and optionals."""

import numpy as np
import pytest

import nnrt
from tests.frontends.onnx.comparison import (
    choose_random,
    compare_with_oracle,
    create_reference_oracle,
    make_float32,
    parse_model,
)
from tests.reference import run_model
from tests.support import assert_outputs_close, generate_normal

X = generate_normal(3, 4)


def execute_model(proto, *inputs):
    return nnrt.Runtime(proto.SerializeToString(), threads=1).execute(inputs)


@pytest.mark.parametrize(("count", "condition"), [("n", '""'), ("n", "go"), ('""', "go")])
def test_loop_terminates_on_trip_count_or_condition(count, condition):
    proto = parse_model(f"""g (int64 n, bool go, float[2] x) => (float[2] y, float[?, 2] all, int64[?] indices) {{
        y, all, indices = Loop({count}, {condition}, x) <body = b (int64 i, bool c, float[2] v)
            => (bool d, float[2] w, float[2] s, int64 t) {{
            w = Add(v, x)  s = Neg(v)  t = Identity(i)  top = ReduceMax<keepdims = 0>(w)
            limit = Constant<value_float = 9.0>()  d = Less(top, limit) }}> }}""")
    compare_with_oracle(
        proto,
        (3, True, make_float32(1, 0)),
        (20, True, make_float32(1, 2)),
        (2, False, make_float32(5, 1)),
        (0, True, make_float32(4, 4)),
    )


def test_deeply_nested_loops_that_may_break_are_lowered():
    nodes = "r0 = Add(v0, x)"
    for n in range(24):
        nodes = f"""r{n + 1} = Loop(n, "", v{n + 1}) <body = b (int64 i{n}, bool c{n}, float v{n})
            => (bool go{n}, float r{n}) {{ {nodes}  go{n} = Less(r{n}, x) }}>"""
    model = nnrt.load(parse_model(f"g (float x, int64 n, float v24) => (float r24) {{ {nodes} }}").SerializeToString())
    assert run_model(model, [np.float32(1), 1, np.float32(-3)])[0] == -2


def test_nested_subgraphs_shadow_and_capture_outer_names():
    proto = parse_model("""g (float[2] x, int64 n) => (float[2] y) <float[2] k = {1, 2}> {
        t = Mul(x, k)
        y = Loop(n, "", x) <body = outer (int64 i, bool c, float[2] x)
            => (bool c, float[2] next) <float[2] k = {10, 20}> {
            one = Constant<value_int = 1>()  first = Less(i, one)
            next = If(first) <then_branch = a () => (float[2] r) { t = Add(t, x)  r = Add(t, k) },
                              else_branch = b () => (float[2] r) { r = Sub(x, t) }> }> }""")
    x, t = make_float32(3, 5), make_float32(3, 10)
    assert_outputs_close(execute_model(proto, x, 3), [t + x + make_float32(10, 20) - 2 * t])


def test_ill_formed_subgraph_fails_only_when_executed():
    proto = parse_model("""g (float[3, 4] x, bool c, int64 n) => (float[3, 4] y, float[?] z) {
        y = If(c) <then_branch = a () => (float[3, 4] r) { r = Neg(x) },
                   else_branch = b () => (float[3, 4] r) { [bad_branch] r = MatMul(x, x) }>
        z = Loop(n, "") <body = l (int64 i, bool k) => (bool k, float r) { [bad_body] r = MatMul(x, x) }> }""")
    assert_outputs_close(execute_model(proto, X, True, 0), [-X, make_float32()])
    for inputs, node in (((False, 0), "bad_branch"), ((True, 1), "bad_body")):
        with pytest.raises(nnrt.ExecutionError, match=node):
            execute_model(proto, X, *inputs)


def test_if_output_has_the_rank_of_the_taken_branch():
    proto = parse_model("""g (float[1] x, bool c) => (float[] y) {
        y = If(c) <then_branch = a () => (float r) { r = Squeeze(x) }, else_branch = b ()
            => (float[1] r) { r = Neg(x) }> }""")
    runtime = nnrt.Runtime(proto.SerializeToString())
    assert [runtime.execute([make_float32(2), c])[0].tolist() for c in (True, False, True)] == [2, [-2], 2]


def test_if_in_loop_accepts_scalar_and_single_element_outputs():
    proto = parse_model("""g (float x, int64 n) => (float y) <float[1] start = {7}, float three = {3}> {
        y = Loop(n, "", x) <body = l (int64 i, bool c, float v) => (bool c, float w) {
            small = Less(v, three)
            w = If(small) <then_branch = a () => (float[1] r) { r = Identity(start) },
                           else_branch = b () => (float r) { r = Sub(v, three) }> }> }""")
    assert [execute_model(proto, np.float32(5), n)[0].tolist() for n in range(4)] == [5, 2, 7, 4]


def test_scan_supports_axes_and_directions():
    proto = parse_model("""g (float[3] s, float[3, n] x, float[n, 3] z)
        => (float[3] last, float[3, n] a, float[n, 3] b) {
        last, a, b = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = f (float[3] v, float[3] p, float[3] q) => (float[3] w, float[3] c, float[3] d) {
                c = Mul(v, p)  w = Add(c, q)  d = Neg(w) }> }""")
    compare_with_oracle(proto, *((generate_normal(3), generate_normal(3, n), generate_normal(n, 3)) for n in (4, 1, 6)))


def test_functions_forward_attributes_and_apply_defaults():
    proto = parse_model("""g (float[3, 4] x) => (float[3, 4] y) { a = local.Twice<slope = 0.5>(x)  y = local.Leak(a) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (x) => (y) { once = local.Leak<alpha: float = @slope>(x)
            y = local.Leak<alpha: float = @slope>(once) }
        <domain: "local", opset_import: ["": 21]>
        Leak <alpha: float = 0.25> (x, low)
            => (y) { leaked = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(leaked, low) }""")
    assert_outputs_close(execute_model(proto, X), [np.where(X < 0, X / 16, X)])


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 1), (-1, 1), (0, 0), (1, 0)])
def test_loop_appends_to_sequence(axis, new_axis):
    proto = parse_model(f"""g (float[a, 4] x, int64 n) => (float[] y, int64 length) {{
        none = SequenceEmpty()
        all, last = Loop(n, "", none, x) <body = b (int64 i, bool c, seq(float[]) s, float[a, 4] v)
            => (bool d, seq(float[]) t, float[a, 4] w) {{
            d = Identity(c)  w = Sin(v)  t = SequenceInsert(s, w) }}>
        length = SequenceLength(all)
        y = ConcatFromSequence<axis = {axis}, new_axis = {new_axis}>(all) }}""")
    runtime = compare_with_oracle(proto, (X, 3), (X, 1), (generate_normal(5, 4), 40))
    with pytest.raises(nnrt.ExecutionError, match="empty"):
        runtime.execute([X, 0])


_SEQUENCE_STEPS = [
    "{t} = SequenceInsert({s}, x)",
    "{t} = SequenceInsert({s}, part)",
    "{t} = SequenceInsert({s}, part, k)",
    "{t} = SequenceInsert({s}, x, zero)",
    "{t}_item = SequenceAt({s}, k)  {t}_new = Neg({t}_item)  {t} = SequenceInsert({s}, {t}_new)",
    "{t}_more = SequenceInsert({s}, part)  {t} = SequenceErase({t}_more, k)",
    "{t} = SequenceMap({s}, k) <body = f (float[] e, int64 j) => (float[] r) {{ r = Concat<axis = 1>(e, e) }}>",
    "{t} = SplitToSequence<axis = 1>(x, two)",
]


def _generate_sequence_program(rng, source, name, depth):
    """Return ONNX text that computes the sequence `name` from `source`. It always has at least two tensors."""
    if depth == 0:
        return choose_random(rng, *_SEQUENCE_STEPS).format(s=source, t=name)
    first, second = (
        _generate_sequence_program(rng, *names, depth - 1) for names in ((source, f"{name}a"), (f"{name}a", f"{name}b"))
    )
    kind = choose_random(rng, "sequential", "if", "loop")
    if kind == "sequential":
        return f"{first}  {second}  {name} = Identity({name}b)"
    if kind == "if":
        return f"""{first}  {name} = If(c) <then_branch = a () => (seq(float[]) {name}b) {{ {second} }},
            else_branch = b () => (seq(float[]) {name}c) {{ {name}c = Identity({name}a) }}>"""
    body = _generate_sequence_program(rng, f"{name}s", f"{name}b", depth - 1)
    return f"""{first}  {name} = Loop(n, "", {name}a) <body = l (int64 {name}i, bool {name}c, seq(float[]) {name}s)
        => (bool {name}d, seq(float[]) {name}b) {{ {name}d = Identity({name}c)  {body} }}>"""


@pytest.mark.parametrize("seed", range(16))
def test_random_sequence_programs_match_onnx_runtime(seed):
    proto = parse_model(f"""g (float[3, m] x, int64 n, bool c, int64 k) => (float[3, ?] y, float[3, ?] item)
        <int64 zero = {{0}}, int64 two = {{2}}, int64[1] one = {{1}}, int64[1] end = {{99}}> {{
        part = Slice(x, one, end, one)  start = SequenceConstruct(x, x)
        {_generate_sequence_program(np.random.default_rng(seed), "start", "s", 2)}
        y = ConcatFromSequence<axis = 1>(s)  item = SequenceAt(s, k) }}""")
    compare_with_oracle(
        proto,
        (X, 2, True, 1),
        (X, 0, False, -1),
        (generate_normal(3, 5), 2, False, 0),
        (generate_normal(3, 7), 1, True, -2),
    )


@pytest.mark.parametrize("split", ["", ", one"])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_split_to_sequence_yields_unit_slices(keepdims, split):
    proto = parse_model(f"""g (float[3, m] x, int64 k) => (float[] row, float[] y) {{
        one = Constant<value_int = 1>()
        rows = SplitToSequence<axis = 1, keepdims = {keepdims}>(x{split})  row = SequenceAt(rows, k)
        rest = SequenceErase(rows)  y = ConcatFromSequence<axis = 0, new_axis = 1>(rest) }}""")
    runtime = compare_with_oracle(proto, (X, 1), (generate_normal(3, 6), -2))
    with pytest.raises(nnrt.ExecutionError, match="out of range"):
        runtime.execute([X, 4])


def test_concat_from_sequence_rejects_mismatched_shapes():
    proto = parse_model("""g (float[m] x, int64[k] sizes) => (float[] y) {
        chunks = SplitToSequence(x, sizes)  y = ConcatFromSequence<axis = 0, new_axis = 1>(chunks) }""")
    runtime = compare_with_oracle(
        proto, (generate_normal(6), [3, 3]), (generate_normal(6), [2, 2, 2]), oracle=create_reference_oracle
    )
    with pytest.raises(nnrt.ExecutionError, match="do not match"):
        runtime.execute([generate_normal(6), [2, 1, 3]])


def test_loop_carries_initially_empty_optional():
    proto = parse_model("""g (int64 n, optional(float[2]) start) => (float[2] y) <float[2] seed = {1, 2}> {
        last = Loop(n, "", start) <body = l (int64 i, bool c, optional(float[2]) o) => (bool c, optional(float[2]) p) {
            has = OptionalHasElement(o)
            v = If(has) <then_branch = a () => (float[2] r) { e = OptionalGetElement(o)  r = Add(e, e) },
                         else_branch = b () => (float[2] r) { r = Identity(seed) }>
            p = Optional(v) }>
        y = OptionalGetElement(last) }""")
    assert_outputs_close(execute_model(proto, 3, None), [make_float32(4, 8)])
    assert_outputs_close(execute_model(proto, 2, make_float32(5, 0)), [make_float32(20, 0)])
    with pytest.raises(nnrt.ExecutionError, match="empty"):
        execute_model(proto, 0, None)
