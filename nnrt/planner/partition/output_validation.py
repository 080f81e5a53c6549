"""Validates a step's derived output sizes, such as `n + 1` where the step itself computes `n`.

The executor checks each dtype and each size that is known before the call, but cannot check these.
"""

from collections.abc import Sequence

import numpy as np

from nnrt.backend.device import StepFunction
from nnrt.graph import ModelGraph, Operand, dims


def find_derived_axes(output: Operand, step_outputs: set[Operand]) -> list[int]:
    """Return the axes of `output` whose sizes are expressions of symbols that `step_outputs` define."""
    defining_axes = output.get_defined_symbols().values()
    return [
        axis
        for axis, size in enumerate(output.shape)
        if axis not in defining_axes and step_outputs.intersection(dims.find_sources(size))
    ]


def add_output_validation(function: StepFunction, model: ModelGraph) -> StepFunction:
    """Wrap `function` to raise ValueError if a derived size is inconsistent with the other outputs."""
    inputs, outputs, step_outputs = model.main.inputs, model.main.outputs, set(model.main.outputs)
    derived_indexes = [index for index, output in enumerate(outputs) if find_derived_axes(output, step_outputs)]
    symbols = [x.get_defined_symbols() for x in (*inputs, *outputs)]

    def run_and_validate(arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        results = [np.asarray(result) for result in function(arrays)]
        if (ranks := [result.ndim for result in results]) != [output.ndim for output in outputs]:
            raise ValueError(f"expected output ranks {[output.ndim for output in outputs]}, got {ranks}")
        values = {
            symbol: array.shape[index] if index < array.ndim else int(array.flat[index - array.ndim])
            for array, defined in zip((*arrays, *results), symbols, strict=True)
            for symbol, index in defined.items()
        }
        for index in derived_indexes:
            if results[index].shape != (expected := dims.substitute(outputs[index].shape, values)):
                raise ValueError(f"output {index}: expected shape {expected}, got {results[index].shape}")
        return results

    return run_and_validate if derived_indexes else function
