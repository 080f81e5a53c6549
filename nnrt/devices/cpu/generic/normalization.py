"""Lowers normalization: to one kernel along the last axes, and otherwise to two reductions and elementwise code."""

from typing import Any, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import LoweringContext
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import NormalizeAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import define_operation
from nnrt.passes.rewriting import UseCounts, rule


class NormalizeRowsAttributes(TypedDict):
    first_axis: int
    """The axes from this one on are normalized."""
    epsilon: float
    center: bool
    roles: tuple[str, ...]
    """The role of each input after the first: "residual", "scale" or "bias"."""


define_operation("normalize_rows", lambda x, *_, **__: (x.dtype, x.shape), attributes=NormalizeRowsAttributes)


@rule("expand_normalize", kinds=("normalize",))
def expand_normalize(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `normalize` into `normalize_rows` for the last axes of float32, or else into reductions."""
    (x,), attributes = operation.inputs, operation.get_attributes(NormalizeAttributes)
    axes, epsilon, center = attributes["axes"], attributes["epsilon"], attributes["center"]
    first_axis = min(axes, default=x.ndim)
    if x.dtype == np.float32 and all(axis in axes or x.shape[axis] == 1 for axis in range(first_axis, x.ndim)):
        return emit("normalize_rows", x, first_axis=first_axis, epsilon=epsilon, center=center, roles=())
    mean = _compute_shifted_mean(x, axes) if center else ops.zeros((1,) * x.ndim, x.dtype)
    if x.dtype == np.float32:
        variance = emit("fused_reduce", x, mean, function="squares", axes=axes, is_mean=True)
    else:
        variance = ops.mean(ops.square(x - mean), axes, keepdims=True)
    return (x - mean) * ops.rsqrt(variance + epsilon)


def _compute_shifted_mean(x: Operand, axes: tuple[int, ...]) -> Any:
    """The mean as the first element plus the mean deviation from it, whose rounding error is relative to the spread."""
    sizes = tuple(dims.minimum(size, 1) if axis in axes else size for axis, size in enumerate(x.shape))
    pivot = ops.sum(ops.window(x, (0,) * x.ndim, sizes), axes, keepdims=True)  # Zero if `axes` are empty.
    if x.dtype == np.float32:
        return emit("fused_reduce", x, pivot, function="deviations", axes=axes, is_mean=True) + pivot
    return ops.mean(ops.subtract(x, pivot), axes, keepdims=True) + pivot


def _add_input(normalization: Operation, inputs: list[Operand], role: str) -> Operand:
    attributes = normalization.attributes
    return emit("normalize_rows", *inputs, **{**attributes, "roles": (*attributes["roles"], role)})


@rule("fuse_residual_into_normalize", kinds=("normalize_rows",))
def fuse_residual_into_normalize(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `normalize_rows(x + residual)` into one `normalize_rows` with a residual input."""
    x = operation.inputs[0]
    addition = uses.match_sole_producer(x, "add")
    if not addition or "residual" in operation.attributes["roles"]:
        return None
    if any(term.shape != x.shape for term in addition.inputs):
        return None
    return _add_input(operation, [addition.inputs[0], *operation.inputs[1:], addition.inputs[1]], "residual")


@rule("fuse_scale_and_bias_into_normalize", kinds=("multiply", "add"), requires=("normalize_rows",))
def fuse_scale_and_bias_into_normalize(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `normalize_rows(x) * scale` or `normalize_rows(x) + bias` into one `normalize_rows`."""
    role = "scale" if operation.kind == "multiply" else "bias"
    for x, parameter in (operation.inputs, operation.inputs[::-1]):
        normalization = uses.match_sole_producer(x, "normalize_rows")
        if not normalization or {role, "bias"} & set(normalization.attributes["roles"]):
            continue
        row_shape = x.shape[normalization.attributes["first_axis"] :]
        if parameter.shape[-len(row_shape) :] == row_shape and parameter.size == dims.product(row_shape):
            return _add_input(normalization, [*normalization.inputs, parameter], role)
    return None


def select_normalize_rows(context: LoweringContext) -> None:
    (x, *optional_inputs), attributes = (
        context.operation.inputs,
        context.operation.get_attributes(NormalizeRowsAttributes),
    )
    inputs_by_role = dict(zip(attributes["roles"], optional_inputs, strict=True))
    shape = dims.product(x.shape[: attributes["first_axis"]]), dims.product(x.shape[attributes["first_axis"] :])
    terms = [
        context.get_reshaped_view(term, shape, unit_stride=True)
        for term in (x, inputs_by_role.get("residual"))
        if term is not None
    ]
    parameters = [
        context.get_dense_view(inputs_by_role[role]) if role in inputs_by_role else None for role in ("scale", "bias")
    ]
    result = context.allocate_result(context.operation.outputs[0])
    buffers = [view.buffer for view in (*terms, *parameters) if view]
    context.emit_call(
        "layer_norm_row" if shape[0] == 1 else "layer_norm_rows",
        work=8 * x.size,
        in_place=[(term, result) for term in terms if term.is_dense and buffers.count(term.buffer) == 1],
        x=terms[0],
        residual=terms[1] if "residual" in inputs_by_role else None,
        scale=parameters[0],
        bias=parameters[1],
        out=result,
        row_count=shape[0],
        size=shape[1],
        x_stride=terms[0].strides[0],
        residual_stride=terms[1].strides[0] if "residual" in inputs_by_role else 0,  # A null pointer takes no offset.
        is_centered=attributes["center"],
        epsilon=float(attributes["epsilon"]),
    )
