"""No model file causes a crash, an out-of-bounds access, or unbounded use of time or memory."""

import re

import numpy as np
import pytest

import nnrt
from tests.frontends.onnx.comparison import parse_model
from tests.frontends.tflite.writer import Graph, apply_operator, make_input, write_model
from tests.safety.fuzzing import limit_address_space, restart_cpu_timeout
from tests.support import run_python

_HUGE = 2**30


def _format_node_sequence(count, node, first="v0 = Identity(x)"):
    """Return `count` copies of `node`, in which `{v}` is the output of the previous node."""
    nodes = " ".join(f"v{n + 1} = {node.format(v=f'v{n}')}" for n in range(count))
    return f"{first} {nodes} y = Identity(v{count})"


def _format_nested_ifs(depth):
    nodes = "r0 = Neg(x)"
    for n in range(depth):
        nodes = f"""r{n + 1} = If(c) <then_branch = a () => (float[] r{n}) {{ {nodes} }},
            else_branch = b () => (float[] e) {{ e = Abs(x) }}>"""
    return f"c = Cast<to = 9>(x) {nodes} y = Identity(r{depth})"


def _build_onnx(nodes, shape=(), *, sizes=None):
    """Return a serialized model and its inputs. `sizes` is a graph input if it is an array, and else a constant."""
    is_input = isinstance(sizes, np.ndarray)
    declaration = f", int64[{len(sizes)}] sizes" if is_input else ""
    constant = "" if is_input or not sizes else f"sizes = Constant<value_ints = {sizes}>()"
    model = parse_model(f"g (float{list(shape) or ''} x{declaration}) => (float[] y) {{ {constant} {nodes} }}")
    return model.SerializeToString(), [np.ones(shape, "f4"), *[sizes] * is_input]


def _build_tflite(kind, shape, *constants, copies=1, **options):
    graph = Graph(
        [apply_operator(kind, make_input(np.ones(shape, "f4")), *constants, **options) for _ in range(copies)]
    )
    return write_model(graph), graph.get_examples()


_ONE = "one = Constant<value = float[1, 1, 1, 1] {1}>()"
_INITIAL_CONSTANT = "v0 = Constant<value_floats = [1.0]>()"
_SUM = "wide = Expand(x, sizes)  y = ReduceSum(wide)"
_CUMULATIVE_SUM = "z = Constant<value_int = 0>()  wide = Expand(x, sizes)  sums = CumSum(wide, z)  y = ReduceMax(sums)"
_PRODUCT = "wide = Expand(x, sizes)  p = MatMul(wide, wide)  y = ReduceMax(p)"
_PADDED_CONV = "wide = Expand(x, sizes)  y = Conv<pads = [2000, 2000, 2000, 2000]>(wide, wide)"
_LARGE_KERNEL_CONV = """k = Constant<value_ints = [1, 1, 3000, 3000]>()  w = Expand(x, k)
    wide = Expand(x, sizes)  y = Conv(wide, w)"""
_WINDOW = f"kernel_shape = [{_HUGE}, {_HUGE}], pads = [{_HUGE // 2}, {_HUGE // 2}, {_HUGE // 2}, {_HUGE // 2}]"
_SAME = {"padding": 0, "stride_w": 1, "stride_h": 1}
_IMAGE = (1, 1, 4, 4)

EXCEEDS_LIMIT = {
    "rank": ("rank", _build_onnx("y = Reshape(x, sizes)", sizes=[1] * 17)),
    "nesting": ("nesting", _build_onnx(_format_nested_ifs(12))),
    "operations": ("operations", _build_onnx(_format_node_sequence(5001, "Neg({v})"))),
    "a constant": ("memory_bytes", _build_onnx("y = ConstantOfShape(sizes)", sizes=[_HUGE, _HUGE])),
    "a constant that doubles": (
        "memory_bytes",
        _build_onnx(_format_node_sequence(60, "Concat<axis = 0>({v}, {v})", _INITIAL_CONSTANT)),
    ),
    "a size that overflows": ("memory_bytes", _build_onnx("y = Expand(x, sizes)", sizes=np.array([_HUGE, _HUGE, 16]))),
    "a size that overflows with a known one": (
        "memory_bytes",
        _build_onnx(
            f"k = Constant<value_ints = [{4 * _HUGE}]>()  s = Concat<axis = 0>(sizes, k)  y = Expand(x, s)",
            sizes=np.array([_HUGE]),
        ),
    ),
    "a sum of a view": ("memory_bytes", _build_onnx(_SUM, sizes=[2**21] * 2)),
    "a sum of a view of unknown size": ("memory_bytes", _build_onnx(_SUM, sizes=np.array([2**21] * 2))),
    "a product of views": ("step_work", _build_onnx(_PRODUCT, sizes=[2**15] * 2)),
    "a convolution of views": ("step_work", _build_onnx(_PADDED_CONV, sizes=[1, 1, 3000, 3000])),
    "a convolution of unknown size": ("step_work", _build_onnx(_LARGE_KERNEL_CONV, sizes=np.array([1, 1, 6000, 6000]))),
    "outputs": ("memory_bytes", _build_tflite("BROADCAST_TO", (1,), [_HUGE], copies=5)),
    "padding": ("memory_bytes", _build_onnx(f"{_ONE} y = Conv<pads = [{_HUGE}, 0, 0, {_HUGE}]>(x, one)", _IMAGE)),
    "tiles in TFLite": ("memory_bytes", _build_tflite("TILE", (2, 2), [_HUGE // 4] * 2)),
}
WITHIN_LIMITS = {
    "a stride over a padded constant": _build_onnx(
        f"{_ONE} y = Conv<pads = [0, 0, {_HUGE}, {_HUGE}], strides = [{_HUGE}, {_HUGE}]>(one, one)"
    ),
    "a window": _build_onnx(f"y = AveragePool<{_WINDOW}>(x)", _IMAGE),
    "a window over a constant": _build_onnx(f"{_ONE} y = MaxPool<{_WINDOW}>(one)"),
    "a window in TFLite": _build_tflite("MAX_POOL_2D", _IMAGE, filter_width=_HUGE, filter_height=_HUGE, **_SAME),
    "a dilation": _build_tflite(
        "CONV_2D", _IMAGE, np.ones((1, 3, 3, 4), "f4"), [0.0], dilation_w_factor=2**28, dilation_h_factor=2**28, **_SAME
    ),
    "a constant that grows by steps": _build_onnx(
        _format_node_sequence(400, "Pad({v}, sizes)", _INITIAL_CONSTANT).replace("Identity", "ReduceSum"),
        sizes=[0, 20_000],
    ),
}
OUT_OF_MEMORY = {
    "an output": _build_onnx("y = Expand(x, sizes)", sizes=[_HUGE]),
    "a temporary": _build_onnx(_CUMULATIVE_SUM, sizes=[_HUGE]),
}


def print_outcomes():
    """Print each case's outcome. This sets resource limits, so it must run in a subprocess."""
    nnrt.limits.nesting, nnrt.limits.operations = 10, 5000
    limit_address_space()
    for name, (data, inputs) in (
        {name: file for name, (_, file) in EXCEEDS_LIMIT.items()} | WITHIN_LIMITS | OUT_OF_MEMORY
    ).items():
        restart_cpu_timeout()
        try:
            nnrt.Runtime(data, threads=1).execute(inputs)
            print(f"{name}: ran")
        except nnrt.Error as error:
            print(f"{name}: {error}")


@pytest.fixture(scope="module")
def outcomes():
    stdout = run_python(f"from {__name__} import print_outcomes; print_outcomes()")
    return dict(line.split(": ", 1) for line in stdout.splitlines())


@pytest.mark.parametrize("name", EXCEEDS_LIMIT)
def test_model_exceeding_limit_is_rejected_in_bounded_time_and_memory(outcomes, name):
    assert f"nnrt.limits.{EXCEEDS_LIMIT[name][0]}" in outcomes[name]


@pytest.mark.parametrize("name", WITHIN_LIMITS)
def test_huge_attributes_with_little_work_execute_in_bounded_time_and_memory(outcomes, name):
    assert outcomes[name] == "ran"


@pytest.mark.parametrize("name", OUT_OF_MEMORY)
def test_allocation_failure_raises_error(outcomes, name):
    assert "allocate" in outcomes[name]


def test_mutations_raise_only_nnrt_errors():
    stdout = run_python("import sys; from tests.safety.fuzzing import main; sys.argv[1:] = ['--count', '500']; main()")
    assert stdout.startswith("500 mutations, 0 faults:"), stdout
    assert int(re.search(r"(\d+) ran", stdout)[1]) > 120
