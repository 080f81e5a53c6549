"""The operation "fused_conv": a convolution with an epilogue. Its filters are constant, unless a gate scales them."""

from typing import Any, NotRequired, cast

import numpy as np

from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.convolution.algorithm_selection import Convolution, plan_convolution
from nnrt.devices.cpu.convolution.geometry import get_geometry
from nnrt.devices.cpu.convolution.masks import CONVOLUTIONS
from nnrt.devices.cpu.convolution.window_params import emit_window_call, plan_empty_epilogue
from nnrt.devices.cpu.matmul.epilogue import Epilogue, match_sole_local_producer, plan_epilogue
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import ConvAttributes, PadAttributes, TransposeAttributes
from nnrt.ir.builder import emit, emit_variant, make_constant, use_node_name
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.kernels.conv.dispatch import Algorithm
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule

_PANEL_ALGORITHMS = (Algorithm.GEMM, Algorithm.SPARSE_INPUT, Algorithm.SMALL_N)  # They accept a narrow residual.


class FusedConvAttributes(ConvAttributes):
    epilogue: Epilogue
    input_slope: NotRequired[float]
    """The negative slope of a leaky ReLU on the input."""
    mask: NotRequired[bytes]


def _infer_fused_conv(
    x: Operand,
    filters: Operand,
    *_: Operand,
    epilogue: Epilogue,
    input_slope: float = 1.0,
    mask: bytes = b"",
    **attributes: Any,
) -> Any:
    return DEFINITIONS["conv"].infer(x, filters, **attributes)


define_operation("fused_conv", _infer_fused_conv, attributes=FusedConvAttributes)


def has_kernel(operation: Operation) -> bool:
    """Return whether the float32 kernels support this "conv". Otherwise a generic kernel runs it."""
    x, filters = operation.inputs[:2]
    has_static_filters = dims.is_static(filters.shape) and 0 not in filters.shape and x.shape[-1] != 0
    return (
        x.dtype == np.float32
        and has_static_filters
        and isinstance(x.shape[-1], int)
        and get_geometry(operation) is not None
    )


@rule("convert_to_fused_conv", kinds=CONVOLUTIONS)
def convert_to_fused_conv(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a convolution with constant filters into a "fused_conv" with a zero bias and an empty epilogue."""
    x, filters = operation.inputs
    if filters.value is None or not has_kernel(operation):
        return None
    bias = make_constant(np.zeros(filters.value.shape[-1], np.float32))
    return emit_variant(operation, "fused_conv", (x, filters, bias), operation.attributes | {"epilogue": Epilogue()})


def _match_leaky_relu(x: Operand) -> tuple[Operand, float] | None:
    """Return the input and the negative slope of the leaky ReLU that produces `x`, or None."""
    if not (where := match_producer(x, "where")):
        return None
    comparison, scaled, source = (
        match_producer(where.inputs[0], "less"),
        match_producer(where.inputs[1], "multiply"),
        where.inputs[2],
    )
    if not (comparison and scaled and comparison.inputs[0] is scaled.inputs[0] is source) or source.shape != x.shape:
        return None
    slope = get_uniform_value(scaled.inputs[1])
    return (
        (source, slope)
        if get_uniform_value(comparison.inputs[1]) == 0 and slope is not None and 0 < slope < 1
        else None
    )


@rule("fuse_input_leaky_relu", kinds=("fused_conv",))
def fuse_input_leaky_relu(operation: Operation, _: UseCounts) -> Any:
    """Rewrite conv(leaky_relu(x)) into a 1-D Winograd convolution that applies the slope in its input transform.

    Vocoders have a leaky ReLU before each convolution.
    """
    leaky_relu = _match_leaky_relu(operation.inputs[0])
    variants = (
        Convolution.from_operation(operation).choose_algorithm().variants
        if leaky_relu and "input_slope" not in operation.attributes
        else None
    )
    if not leaky_relu or not variants or variants[0].points > 1:
        return None
    return emit("fused_conv", leaky_relu[0], *operation.inputs[1:], **operation.attributes, input_slope=leaky_relu[1])


@rule("drop_residual_padding", kinds=("fused_conv",))
def drop_residual_padding(operation: Operation, _: UseCounts) -> Any:
    """Rewrite conv(x) + pad(residual), with trailing zero channels, into a "fused_conv" with the unpadded residual."""
    x, filters, bias, *epilogue_inputs = operation.inputs
    pad = (
        match_producer(epilogue_inputs[0], "pad")
        if operation.get_attributes(FusedConvAttributes)["epilogue"].has_residual
        else None
    )
    if not pad or get_uniform_value(pad.inputs[1]) != 0:
        return None
    *positions, (before, after) = pad.get_attributes(PadAttributes)["pads"]
    if any(pair != (0, 0) for pair in positions) or before != 0 or not dims.is_provably_true(after >= 0):
        return None
    if Convolution.from_operation(operation).choose_algorithm().algorithm not in _PANEL_ALGORITHMS:
        return None
    return emit("fused_conv", x, filters, bias, pad.inputs[0], *epilogue_inputs[1:], **operation.attributes)


@rule("reorder_shuffled_filters", kinds=("transpose",))
def reorder_shuffled_filters(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a pixel shuffle of a convolution to permute the filters, so that it copies contiguous channels."""
    (split,), axes = operation.inputs, operation.get_attributes(TransposeAttributes)["axes"]
    reshape = match_sole_local_producer(split, uses, "reshape")
    conv = reshape and match_sole_local_producer(reshape.inputs[0], uses, "fused_conv")
    if not conv or conv.attributes["groups"] > 1 or "mask" in conv.attributes:
        return None
    (x, *parameters), epilogue = conv.inputs, conv.get_attributes(FusedConvAttributes)["epilogue"]
    if epilogue.has_residual or epilogue.negative_slopes or epilogue.expression:
        return None
    filter_count = conv.outputs[0].shape[-1]
    first_axis = next((axis for axis in range(split.ndim) if dims.product(split.shape[axis:]) == filter_count), None)
    if first_axis is None or axes[-1] < first_axis or not dims.is_static(split.shape[first_axis:]):
        return None
    channel_axes = [axis for axis in axes if axis >= first_axis]
    indices = np.arange(np.asarray(parameters[1].value).size).reshape(cast("tuple[int, ...]", split.shape[first_axis:]))
    order = indices.transpose([axis - first_axis for axis in channel_axes])
    if np.array_equal(order.ravel(), indices.ravel()):
        return None
    parameters = [make_constant(np.take(np.asarray(item.value), order.ravel(), -1)) for item in parameters]
    with use_node_name(conv.name):
        reordered = emit("fused_conv", x, *parameters, **conv.attributes)
    new_axes = [axis if axis < first_axis else first_axis + channel_axes.index(axis) for axis in axes]
    return reordered.reshape((*split.shape[:first_axis], *order.shape)).transpose(new_axes)


def select_fused_conv(context: LoweringContext) -> None:
    params = plan_convolution(context)
    emit_window_call(context, params, plan_epilogue(context, params.x))


def select_conv(context: LoweringContext) -> object:
    if not has_kernel(context.operation):
        return DECLINED
    params = plan_convolution(context)
    emit_window_call(context, params, plan_empty_epilogue(context, params.x))
    return None
