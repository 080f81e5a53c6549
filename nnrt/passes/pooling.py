"""The rewrite of global pools, which backends apply after partitioning."""

from typing import Any

from nnrt import ops
from nnrt.graph import Operation
from nnrt.ir.attributes import PoolAttributes
from nnrt.passes.rewriting import UseCounts, rule


@rule("replace_global_pool_with_reduce", kinds=("pool",))
def replace_global_pool_with_reduce(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a pool whose window is the entire input into a max or mean reduction."""
    (x,), (result,), attributes = operation.inputs, operation.outputs, operation.get_attributes(PoolAttributes)
    axes = zip(result.shape[1:-1], attributes["dilations"], attributes["pads"], strict=True)
    if attributes["window"] != x.shape[1:-1] or any((size, step, pads[0]) != (1, 1, 0) for size, step, pads in axes):
        return None
    return (ops.max if attributes["function"] == "max" else ops.mean)(x, range(1, x.ndim - 1), keepdims=True)
