"""Recognizes the ONNX decomposition of `resample`, so that an exported model resizes as fast as its source."""

from typing import Any

from nnrt import ops
from nnrt.graph import Operation
from nnrt.ir.attributes import AxisAttributes, ReduceAttributes
from nnrt.passes.rewriting import UseCounts, rule


@rule("recognise_resampling", kinds=("reduce",), requires=("take",))
def recognise_resampling(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a weighted sum over a `take` with a table of indices as `resample`."""
    product = uses.match_sole_producer(operation.inputs[0], "multiply")
    lookup = uses.match_sole_producer(product.inputs[0], "take") if product else None
    if not product or not lookup or operation.get_attributes(ReduceAttributes)["function"] != "sum":
        return None
    (x, indices), weights, axis = lookup.inputs, product.inputs[1], lookup.get_attributes(AxisAttributes)["axis"]
    is_table = indices.ndim == 2 and weights.shape == indices.shape + (1,) * (x.ndim - 1 - axis)
    if not is_table or x.dtype.kind != "f" or operation.get_attributes(ReduceAttributes)["axes"] != (axis + 1,):
        return None
    return ops.expand_dims(ops.resample(x, indices, ops.reshape(weights, indices.shape), axis), axis + 1)


RULES = [recognise_resampling]
