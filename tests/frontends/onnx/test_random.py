"""Tests the distributions of the random operators, and the state of seeded ones."""

import numpy as np
import pytest

import nnrt
from tests.frontends.onnx.comparison import (
    GraphInput,
    build_single_node_model,
    make_float32,
    parse_model,
)
from tests.support import assert_outputs_close, generate_normal

X = generate_normal(2, 3, 4, 5)


def _execute_twice(kind, *arrays, **attributes):
    proto, inputs = build_single_node_model(kind, *arrays, **attributes)
    runtime = nnrt.Runtime(proto.SerializeToString())
    return runtime.execute(inputs)[0], runtime.execute(inputs)[0]


def test_random_operators_follow_their_distributions():
    first, second = _execute_twice("RandomNormal", shape=[20000], mean=3.0, scale=2.0)
    np.testing.assert_allclose([first.mean(), first.std(), np.corrcoef(first, second)[0, 1]], [3, 2, 0], atol=0.1)
    first, _ = _execute_twice("RandomUniformLike", np.zeros(20000, np.float64), low=-1.0, high=3.0, seed=7.0)
    np.testing.assert_allclose([first.min(), first.mean(), first.max()], [-1, 1, 3], atol=0.1)
    assert abs(_execute_twice("Bernoulli", np.full(20000, 0.3, np.float32))[0].mean() - 0.3) < 0.03
    classes, _ = _execute_twice("Multinomial", make_float32([0, -np.inf, np.log(3)]), sample_size=20000)
    np.testing.assert_allclose(np.bincount(classes[0]) / 20000, [0.25, 0, 0.75], atol=0.03)
    dropped, _ = _execute_twice("Dropout", np.ones(20000, np.float32), np.float32(0.75), GraphInput(True))
    assert set(dropped.tolist()) == {0, 4}
    assert abs(dropped.mean() - 1) < 0.1


@pytest.mark.parametrize(
    ("kind", "arrays", "attributes"),
    [
        ("RandomUniform", [], {"shape": [64]}),
        ("RandomNormalLike", [X], {}),
        ("Bernoulli", [np.full(64, 0.5, np.float32)], {}),
        ("Multinomial", [make_float32([0, 0, 0])], {"sample_size": 64}),
        ("Dropout", [X, np.float32(0.5), GraphInput(True)], {}),
    ],
)
def test_seeded_operator_is_reproducible_and_advances_per_execution(kind, arrays, attributes, tmp_path):
    proto, inputs = build_single_node_model(kind, *arrays, seed=0 if kind == "Dropout" else 0.0, **attributes)
    runtime = nnrt.Runtime(proto.SerializeToString(), cache_dir=tmp_path)
    draws = [runtime.execute(inputs)[0] for _ in range(3)]
    assert len({array.tobytes() for array in draws}) == 3
    runtime.reset()
    for replay_runtime in (runtime, nnrt.Runtime(proto.SerializeToString(), cache_dir=tmp_path)):
        assert_outputs_close([replay_runtime.execute(inputs)[0] for _ in range(3)], draws, 0)


def test_dropout_for_inference_has_no_state():
    proto, _ = build_single_node_model("Dropout", X, seed=1)
    assert not nnrt.Runtime(proto.SerializeToString()).variables


def test_seeded_operator_advances_per_loop_iteration():
    proto = parse_model("""g (int64 n) => (float[n, 4] y) { y = Loop(n, "") <body = b (int64 i, bool c)
        => (bool d, float[4] r) {
        d = Identity(c)  r = RandomUniform<shape = [4], seed = 1.0>() }> }""")
    (rows,) = nnrt.Runtime(proto.SerializeToString()).execute([5])
    assert len(np.unique(rows)) == 20
