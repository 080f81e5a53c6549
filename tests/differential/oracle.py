"""The expected results of a graph, in float64, and the tolerance that rounding explains.

Integer and Boolean results must be equal, so the families apply discontinuous functions only to exact values.
The exception is quantization. A value within `_TIE_MARGIN` of a tie may round either way, so its result is NaN here.
NaN propagates to all dependent elements, and those elements are not compared.

A float result passes if it is within a fixed fraction of the tensor's largest value. If it is not, the graph is
interpreted again with a rounding error injected into every operation, and the tolerance grows with their effect.
"""

import numpy as np

from nnrt.ir.registry import DEFINITIONS
from tests.reference import Interpreter

_TIE_MARGIN = 4e-4  # In quantization steps: 26 float32 roundings at 255.
# Winograd's convolution has errors of up to 1e-5 in float32.
_RELATIVE_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-14}
_PERTURBED_RUNS, _PERTURBATION_FACTOR = 4, 12
# Their rounding errors are in proportion to the sum of their terms' magnitudes, which cancellation does not reduce.
_SUMMATION_KINDS = ("matmul", "conv", "conv_transpose", "resample", "reduce", "cumulate", "pool")
# They cancel internally, so they can magnify a rounding error of their input.
_COMPOSITE_KINDS = ("normalize", "softmax", "dft", "ranged_attention")


def _compute_max_magnitude(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def _round_and_saturate(values, zero_point, dtype):
    limits = np.iinfo(dtype)
    below, above = (
        np.clip(np.rint(values + margin) + zero_point, limits.min, limits.max) for margin in (-_TIE_MARGIN, _TIE_MARGIN)
    )
    return np.where(below == above, below, np.nan)


def _fit_quantization(x, *, kept_axes):
    axes = tuple(range(kept_axes, x.ndim))
    low, high = (extreme.reduce(x, axes, keepdims=kept_axes > 0, initial=0) for extreme in (np.minimum, np.maximum))
    scale = np.where(high == low, 1, (high - low) / 255)
    return [scale, _round_and_saturate(-low / scale, 0, np.uint8)]


def _cast(x, *, dtype):
    stays_float = dtype.kind == "f" or (x.dtype.kind == "f" and np.isnan(x).any())
    return x if stays_float else DEFINITIONS["cast"].evaluate(x, dtype=dtype)


_EVALUATORS = {
    "quantize": lambda x, scale, zero_point, *, dtype: _round_and_saturate(x / scale, zero_point, dtype),
    "dequantize": lambda x, scale, zero_point: (x.astype(np.float64) - zero_point) * scale,
    "fit_quantization": _fit_quantization,
    "cast": _cast,
    "entropy": lambda: 0,
}


class Float64Interpreter(Interpreter):
    """With a `noise` generator, it adds a random rounding error of the operand's own type to each inexact result."""

    def __init__(self, noise=None):
        super().__init__()
        self._noise = noise

    def check_type(self, operand, value):
        assert value.shape == self.resolve_symbols(operand.shape), operand

    def read_operands(self, operands):
        return [x.astype(np.float64, copy=False) if x.dtype.kind == "f" else x for x in super().read_operands(operands)]

    def evaluate(self, operation, inputs, attributes):
        function = _EVALUATORS.get(operation.kind) or DEFINITIONS[operation.kind].evaluate
        if operation.kind in ("bitcast", "native"):
            inputs = [x.astype(operand.dtype) for x, operand in zip(inputs, operation.inputs, strict=True)]
        if self._noise and operation.kind in _COMPOSITE_KINDS:
            largest, dtype = (
                max(_compute_max_magnitude(x) for x in inputs if x.dtype.kind == "f"),
                operation.outputs[0].dtype,
            )
            inputs = [self._perturb(x, largest, dtype) if x.dtype.kind == "f" else x for x in inputs]
        results = function(*inputs, **attributes)
        converted = []
        for result, output in zip(results if isinstance(results, list) else [results], operation.outputs, strict=True):
            result = np.asarray(result)
            is_real = output.dtype.kind == "f" or (result.dtype.kind == "f" and np.isnan(result).any())
            result = result.astype(np.float64 if is_real else output.dtype, copy=False)
            if self._noise and output.dtype.kind == "f" and not DEFINITIONS[operation.kind].is_data_movement:
                if operation.kind in _SUMMATION_KINDS:
                    result = self._perturb(result, function(*map(np.abs, inputs), **attributes), output.dtype)
                elif output.dtype == np.float64 or (result != result.astype(output.dtype)).any():
                    result = self._perturb(result, result, output.dtype)
            converted.append(result)
        return converted

    def _perturb(self, values, terms, dtype):
        amplitude = _compute_max_magnitude(np.asarray(terms)) * float(np.finfo(dtype).eps)
        return np.asarray(values + self._noise.uniform(-amplitude, amplitude, values.shape))


@np.errstate(all="ignore")
def compare_results(model, arrays, results, extra_tolerance=0):
    """Raise AssertionError unless `results` are those of `model` for `arrays`."""
    expected, perturbed = Float64Interpreter().run(model.main, arrays), []
    for index, (actual, reference, spec) in enumerate(zip(results, expected, model.outputs, strict=True)):
        assert (actual.dtype, actual.shape) == (spec.dtype, reference.shape), (
            f"output {index} has the wrong type or shape"
        )
        is_mismatch, tolerance = (actual != reference) & (reference == reference), 0
        if actual.dtype.kind == "f":
            errors = np.abs(actual - reference)
            tolerance = (_RELATIVE_TOLERANCES[actual.dtype.name] + extra_tolerance) * _compute_max_magnitude(reference)
            if (is_mismatch & ~(errors <= tolerance)).any():
                seeds = range(len(perturbed), _PERTURBED_RUNS)
                perturbed += [Float64Interpreter(np.random.default_rng(seed)).run(model.main, arrays) for seed in seeds]
                tolerance += _PERTURBATION_FACTOR * max(
                    _compute_max_magnitude(run[index] - reference) for run in perturbed
                )
            is_mismatch &= ~(errors <= tolerance)
        if is_mismatch.any():
            first = tuple(np.argwhere(is_mismatch)[0].tolist())
            raise AssertionError(
                f"output {index}, {actual.dtype}{list(actual.shape)}: {is_mismatch.sum()} elements differ by more than "
                f"{tolerance:.2g}; at {first} the result is {actual[first]}, expected {reference[first]}"
            )
