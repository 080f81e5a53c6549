"""nnrt.ops and Tensor's methods against NumPy, with static and with symbolic sizes."""

import numpy as np
import pytest

import nnrt
from nnrt import ops, trace
from nnrt.tracing.trees import flatten_tree
from tests.reference import Interpreter

rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, 3, 4, 5)).astype(np.float32)
V, W = rng.integers(0, 6, (2, 9))
EDGES = np.array([0, -0.0, 1, -1, 1e30, -1e-30, np.inf, -np.inf, 3.5], np.float32)
GRID = EDGES[:, None], np.append(EDGES, np.float32(np.nan))

CASES = {
    "log2": (lambda xp, x: (xp.log2(abs(x)), xp.log10(abs(x)), +x), A),
    "signbit": (lambda xp, x: xp.signbit(x), EDGES),
    "copysign": (lambda xp, a, b: 1 / xp.copysign(a, b), *GRID),
    "hypot": (lambda xp, a, b: xp.hypot(a, b), *GRID),
    "logaddexp": (lambda xp, a, b: xp.logaddexp(a, b), *GRID),
    "nextafter": (lambda xp, a, b: xp.nextafter(a, b) - a, *GRID),
    "var": (lambda xp, x: (xp.var(x), xp.std(x, axis=(0, 2), correction=1, keepdims=True), x.std(1)), A),
    "count_nonzero": (lambda xp, x: xp.count_nonzero(x > 0, axis=1), A),
    "diff": (lambda xp, a, b: (xp.diff(a, n=2, axis=1, prepend=b), xp.diff(a > 0), xp.diff(a, n=7)), A, B),
    "tensordot": (lambda xp, a, b: (xp.tensordot(a, b, ([2, 0], [2, 0])), xp.tensordot(a, b.T, 1)), A, B),
    "vecdot": (lambda xp, a, b: (xp.vecdot(a, b[0], axis=-2), xp.outer(a[0], b[1, 1])), A, B),
    "broadcast_arrays": (lambda xp, a, b: xp.broadcast_arrays(a[:, :1], b[0]), A, B),
    "roll": (lambda xp, x, n: (xp.roll(x, 7), xp.roll(x, (1, -6), (0, 2)), xp.roll(x, n[0], 1)), A, V),
    "repeat": (lambda xp, x, n: (xp.repeat(x, 2), x.repeat(n[1], 1), xp.repeat(x, n[:5], axis=-1)), A, V),
    "triangles": (lambda xp, x: (xp.tril(x), xp.triu(x, k=1), xp.tril(x > 0, k=-2)), A),
    "eye": (lambda xp, x: xp.eye(x.shape[0], x.shape[2], k=1, dtype=xp.int32), A),
    "linspace": (lambda xp, x: [xp.linspace(-1, 3, n, dtype=xp.float32) for n in (0, 1, x.shape[2])], A),
    "open linspace": (lambda xp, x: xp.linspace(x[0], 9, 4, dtype=xp.float64, endpoint=False), V),
    "meshgrid": (lambda xp, a, b: (xp.meshgrid(a, b[:3], a[:2]), xp.meshgrid(a, b[:3], indexing="ij")), V, W),
    "unique": (lambda xp, x: (xp.unique_all(x.reshape(3, 3)), xp.unique_counts(x), xp.unique_inverse(x)), V),
    "unique of nothing": (lambda xp, x: (xp.unique_counts(x[:0]), xp.sort(xp.unique_values(x))), V),
    "searchsorted": (lambda xp, a, b: [xp.searchsorted(xp.sort(a), b, side=s) for s in ("left", "right")], V, W),
    "sorter": (lambda xp, a, b: xp.searchsorted(a, b, sorter=xp.argsort(a, stable=True)), V, W),
    "isin": (lambda xp, a, b: (xp.isin(a, b[:3]), xp.isin(a, b[:0], invert=True)), V, W),
    "cumulative": (lambda xp, x: xp.cumulative_prod(x, axis=1, include_initial=True, dtype=xp.float64), A),
    "sum": (lambda xp, x: (xp.sum(x, dtype=xp.float32), x.cumsum(), x.prod(), x.max(), x.argmin()), V),
    "narrow totals": (
        lambda xp, x: [
            (xp.sum(y), y.prod(), xp.cumulative_sum(y)) for y in (x.astype("u1") + 200, x.astype("i1") + 99)
        ],
        V[:5],
    ),
    "take_along_axis": (lambda xp, x, n: [xp.take_along_axis(y, n[None, :, None] % 4, 1) for y in (x, x[:1])], A, V),
    "pad": (lambda xp, x: (xp.pad(x, 1), xp.pad(x[0], (2, 1), "edge"), xp.pad(x[0], np.array([[0, 1], [2, 0]]))), A),
    "no indices": (lambda xp, x: x[:, []], A),
    "lists": (lambda xp, x: (xp.asarray([[x[0], 2], [x[1], x[2]]]), xp.concat([x[None], x], axis=None)), V),
    "methods": (lambda xp, x: (x.transpose(1, 0, 2), x.swapaxes(0, -1), x.ravel(), x.clip(0, 1), x.mean(0)), A),
    "masks": (lambda xp, x: (x[x > 0], x[x[:, 0, 0] > 0], x[..., x[0] > 0], x[:, [True, False, True, True]]), A),
    "fft": (lambda xp, x: (xp.fft.fft(x), xp.fft.ifft(x, 7, 0), xp.fft.fft(x, 3, norm="forward")), A),
    "rfft": (lambda xp, x: (xp.fft.rfft(x), xp.fft.rfft(x, 8, 1, "ortho"), xp.fft.rfft(x, 1)), A),
    "irfft": (lambda xp, a, b: [xp.fft.irfft(a + 1j * b, n, norm="ortho") for n in (None, 1, 2, 5, 9, 12)], A, B),
    "complex": (
        lambda xp, a, b: [(z * z.conj() - a, 2j / z, b / z, z / (1 + 2j), 1 - z, -z, z[1:]) for z in [a + 1j * b]],
        A,
        B,
    ),
    "polar": (
        lambda xp, a, b: [(abs(z), xp.angle(z), xp.imag(xp.conj(z)), z @ b[0].T) for z in [a * xp.exp(1j * b)]],
        A,
        B,
    ),
}


def trace_and_interpret(function, arrays, symbolic):
    specs = [nnrt.TensorSpec(dtype=x.dtype, shape=[None if symbolic else n for n in x.shape]) for x in arrays]
    return Interpreter().run(trace(function, *specs).main, arrays)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_functions_agree_with_numpy(name, symbolic):
    function, *arrays = CASES[name]
    with np.errstate(all="ignore"):
        results = map(np.asarray, flatten_tree(function(np, *arrays)))
    expected = [part for x in results for part in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]
    outputs = trace_and_interpret(lambda *tensors: function(ops, *tensors), arrays, symbolic)
    for actual, expected_output in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(actual, expected_output, rtol=2e-5, atol=2e-6 * (name != "nextafter"), strict=True)


KEYS = [
    1,
    (-1, 2, 0),
    (slice(1, None), ..., slice(-3, -1)),
    (None, slice(5, 9)),
    (slice(None, None, -2), 1),
    np.array([2, 0]),
    (slice(None), [[0], [3]], [1, -1]),
    A > 0,
    (..., A[0] > 0),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_updates_agree_with_assignment(key, symbolic):
    def apply_updates(x, y):
        at = x.at[key]
        return at.set(y[key]), at.set(7), at.add(y[key]), at.subtract(2), at.multiply(y[key]), at.min(0), at.max(0)

    old, new = A[key], B[key]
    values = new, 7, old + new, old - 2, old * new, np.minimum(old, 0), np.maximum(old, 0)
    for actual, value in zip(trace_and_interpret(apply_updates, [A, B], symbolic), values, strict=True):
        expected = A.copy()
        expected[key] = value
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_add_accumulates_at_repeated_indices():
    (counts,) = trace_and_interpret(lambda x: ops.zeros(6, ops.int64).at[x].add(1), [V], symbolic=True)
    np.testing.assert_array_equal(counts, np.bincount(V, minlength=6))


def test_one_hot_matches_identity_rows():
    (outputs,) = trace_and_interpret(lambda x: ops.one_hot(x, 4, axis=0), [V], symbolic=True)
    np.testing.assert_array_equal(outputs, np.eye(6, 4)[V].T)


def test_namespace_exports_every_array_api_function():
    standard = """abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2 atanh
    bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_arrays
    broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff
    divide empty empty_like equal exp expand_dims expm1 eye finfo flip floor floor_divide full full_like greater
    greater_equal hypot iinfo imag isdtype isfinite isinf isnan less less_equal linspace log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum
    moveaxis multiply negative nextafter nonzero not_equal ones ones_like permute_dims positive pow prod real reciprocal
    remainder repeat reshape result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze stack
    std subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc unique_all unique_counts
    unique_inverse unique_values unstack var vecdot where zeros zeros_like"""
    assert set(standard.split()) <= set(ops.__all__)
