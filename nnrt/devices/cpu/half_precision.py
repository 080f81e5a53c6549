"""Emulates float16 arithmetic in float32. A value is rounded to float16 only where the model stores or casts it."""

from typing import Any

import numpy as np

from nnrt.devices.cpu.matmul.packing import widen_to_float32
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.ir.builder import emit_multiple, make_constant
from nnrt.ir.registry import DEFINITIONS
from nnrt.ops import astype
from nnrt.passes.rewriting import Rule, UseCounts, apply_rules

_BIT_PRESERVING_KINDS = ("bitcast", "pad", "take", "update_cache", "native", "callback")
_MIN_NATIVE_SIZE = 4096  # From this size, converting a constant natively is faster than constant folding.


def _is_large_half_constant(x: Operand) -> bool:
    return x.dtype == np.float16 and x.value is not None and x.value.size >= _MIN_NATIVE_SIZE and all(x.value.strides)


def widen_float16(graph: Subgraph) -> None:
    """Rewrite float16 arithmetic into float32 arithmetic between casts."""
    unrounded: dict[Operand, Operand] = {}

    def widen_operation(operation: Operation, _: UseCounts) -> Any:
        """Rewrite an operation on float16 inputs into a float32 operation whose results are cast back."""
        if operation.kind == "cast":
            (x,), (result,) = operation.inputs, operation.outputs
            # Only fused expressions convert float16, and only to and from float32.
            if np.float16 not in (x.dtype, result.dtype) or np.float32 in (x.dtype, result.dtype):
                return None
            return astype(astype(x, np.float32), result.dtype)
        if all(x.dtype != np.float16 for x in operation.inputs):
            return None
        for x in filter(_is_large_half_constant, operation.inputs):
            if x not in unrounded:
                unrounded[x] = make_constant(widen_to_float32(np.asarray(x.value)))
        inputs = [unrounded.get(x, x) for x in operation.inputs]
        inputs = [astype(x, np.float32) if x.dtype == np.float16 else x for x in inputs]
        wide_results = emit_multiple(operation.kind, *inputs, **operation.attributes)
        results = [astype(x, original.dtype) for x, original in zip(wide_results, operation.outputs, strict=True)]
        unrounded.update(zip(results, wide_results, strict=True))
        return results

    kinds = tuple(
        kind
        for kind, definition in DEFINITIONS.items()
        if not definition.is_data_movement and kind not in _BIT_PRESERVING_KINDS
    )
    apply_rules(graph, [Rule("widen", kinds, widen_operation)], sweeps=1)
