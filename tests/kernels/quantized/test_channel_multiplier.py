"""Quantized depthwise convolutions with several filters for each input channel."""

import numpy as np

import nnrt
from nnrt import ops


def test_multiplier_after_an_unpadded_convolution_of_symbolic_size():
    """The first convolution makes the width `n - 2`, which the planner cannot prove to differ from -1."""
    random = np.random.default_rng(0)
    x = random.integers(0, 3, (1, 4, 9, 8), dtype=np.uint8)
    first, second = (random.integers(0, 2, shape, dtype=np.int8) for shape in ((1, 3, 8, 8), (1, 1, 1, 16)))

    def convolve_twice(x):
        for weights, groups in ((first, 1), (second, 8)):
            y = ops.conv(ops.dequantize(x, 1.0, 0), ops.dequantize(weights, 1.0), groups=groups)
            x = ops.flip(ops.quantize(y, 1.0, 0, dtype=np.uint8), 2)
        return x

    runtime = nnrt.Runtime(nnrt.trace(convolve_twice, nnrt.TensorSpec("x", "uint8", (1, "rows", "columns", 8))))
    runtime.prepare(freeze=True)
    hidden = sum(x[:, :, tap : tap + 7].astype(int) @ first[0, tap] for tap in range(3))
    np.testing.assert_array_equal(runtime.execute(x)[0], hidden.repeat(2, -1) * second[0, 0, 0])
