"""The products of a loop are split by what their inputs depend on."""

import nnrt
from nnrt import ops
from tests.support import check_function, generate_normal


def test_invariant_part_of_a_concatenation_is_multiplied_once():
    weights, frequencies = generate_normal(192, 64) / 14, generate_normal(1, 64)

    def denoise(x, observation):
        def compute_step(step, state):
            embedding = ops.sin(step.astype("float32") * frequencies)
            return ops.tanh(ops.concat([state, observation, embedding], -1) @ weights)

        return nnrt.fori_loop(0, 10, compute_step, x)

    inputs = [generate_normal(1, 64, seed=seed) for seed in range(2)]
    rows = check_function(denoise, *inputs).profile(inputs, runs=1).rows
    assert sorted(row.calls for row in rows if row.kernel.startswith("gem")) == [1, 1, 10]
