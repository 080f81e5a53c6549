"""Rewrite rules that move operations which commute with upsampling, such as a pointwise convolution, before it."""

import itertools
from copy import replace
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.devices.cpu.convolution.geometry import get_window_axes
from nnrt.devices.cpu.matmul.epilogue import (
    Epilogue,
    get_channel_values,
    match_local_producer,
    match_sole_local_producer,
)
from nnrt.devices.cpu.matmul.winograd_inner_product import is_inner_product_profitable
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import AxisAttributes, ConvAttributes, ReduceAttributes
from nnrt.ir.builder import emit, make_constant
from nnrt.passes.rewriting import UseCounts, rule

_UPSAMPLING_KINDS = ("bilinear", "resample", "take", "broadcast", "reshape")


def _match_upsampling(x: Operand) -> list[Operation]:
    """Return the operations, in order, that upsample a tensor of the same rank and channel count to `x`, or []."""
    steps: list[Operation] = []
    upsampling: list[Operation] = []
    source = x
    while (step := match_local_producer(source, *_UPSAMPLING_KINDS)) and len(steps) < 6:
        source = step.inputs[0]
        if source.shape[-1:] != x.shape[-1:] or step.attributes.get("axis") == source.ndim - 1:
            break
        steps.insert(0, step)
        if source.ndim == x.ndim and not dims.is_provably_true(x.size < 2 * source.size) and source.size != x.size:
            upsampling = list(steps)
    return upsampling


def _emit_upsampling(x: Operand, steps: list[Operation]) -> Operand:
    """Apply the upsampling `steps` to `x`, whose channel count may differ from that of their original input."""
    for step in steps:
        shape = {"shape": (*step.outputs[0].shape[:-1], x.shape[-1])} if "shape" in step.attributes else {}
        x = emit(step.kind, x, *step.inputs[1:], **step.attributes | shape)
    return x


def _is_pointwise(operation: Operation) -> bool:
    is_identity_window = all(axis.is_pointwise for axis in get_window_axes(operation)) and set(
        operation.get_attributes(ConvAttributes)["strides"]
    ) == {1}
    return (
        is_identity_window
        and operation.get_attributes(ConvAttributes)["groups"] == 1
        and operation.inputs[0].dtype == np.float32
    )


@rule("hoist_conv_above_upsampling", kinds=("conv",))
def hoist_conv_above_upsampling(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a pointwise conv(upsample(x)) into upsample(conv(x))."""
    x, filters = operation.inputs
    steps = _match_upsampling(x) if _is_pointwise(operation) else []
    if not steps or not dims.is_provably_true(filters.shape[-1] <= 2 * x.shape[-1]):
        return None
    return _emit_upsampling(emit("conv", steps[0].inputs[0], filters, **operation.attributes), steps)


@rule("hoist_bias_above_upsampling", kinds=("add",), requires=("resample", "bilinear"))
def hoist_bias_above_upsampling(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite bilinear(x) + bias into bilinear(x + bias), if the interpolation weights of each output sum to 1."""
    x, shift = operation.inputs
    bilinear = match_sole_local_producer(x, uses, "bilinear")
    if not bilinear or x.shape != operation.outputs[0].shape or get_channel_values(shift, x.shape[-1]) is None:
        return None
    low_resolution, *tables = bilinear.inputs
    if not all(table.value is not None and np.allclose(table.value.sum(1), 1, 0, 2e-7) for table in tables[1::2]):
        return None
    return (
        emit("bilinear", ops.add(low_resolution, shift), *tables)
        if dims.is_provably_true(low_resolution.size < x.size)
        else None
    )


def _compute_mean_weights(positions: Operand, weights: Operand, size: Dim) -> np.ndarray | None:
    """Return each input position's weight in the mean of a resampled axis, normalized so that uniform is 1."""
    if positions.value is None or weights.value is None or not isinstance(size, int) or size > len(weights.value):
        return None
    mean_weights = np.bincount(positions.value.ravel(), weights.value.ravel(), size) * (size / len(weights.value))
    return mean_weights if (mean_weights > 0).all() else None


@rule("hoist_mean_above_upsampling", kinds=("reduce",))
def hoist_mean_above_upsampling(operation: Operation, _: UseCounts) -> Any:
    """Rewrite the spatial mean(bilinear(x)) into a weighted mean of x, so that the large image need not be stored."""
    bilinear, attributes = (
        match_local_producer(operation.inputs[0], "bilinear"),
        operation.get_attributes(ReduceAttributes),
    )
    if not bilinear or (attributes["function"], attributes["axes"]) != ("mean", (1, 2)):
        return None
    low_resolution, *tables = bilinear.inputs
    vertical, horizontal = (
        _compute_mean_weights(tables[0], tables[1], low_resolution.shape[1]),
        _compute_mean_weights(tables[2], tables[3], low_resolution.shape[2]),
    )
    if vertical is None or horizontal is None:
        return None
    mean_weights = np.outer(vertical, horizontal).astype(np.float32)[..., None]
    return emit(
        "reduce",
        low_resolution if (mean_weights == 1).all() else ops.multiply(low_resolution, mean_weights),
        **attributes,
    )


def match_channel_concat(x: Operand) -> list[Operand]:
    concat = match_local_producer(x, "concat")
    return concat.inputs if concat and concat.get_attributes(AxisAttributes)["axis"] == x.ndim - 1 else []


def has_upsampled_part(x: Operand) -> bool:
    return any(map(_match_upsampling, match_channel_concat(x)))


@rule("split_conv_over_concat", kinds=("fused_conv",))
def split_conv_over_concat(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a pointwise conv(concat(parts)) into one convolution per part, summed through their residuals."""
    (x, filters, bias, *epilogue_inputs), attributes = operation.inputs, operation.attributes
    parts, epilogue = match_channel_concat(x), attributes["epilogue"]
    sizes = [part.shape[-1] for part in parts if isinstance(part.shape[-1], int)]
    if (
        not parts
        or len(sizes) < len(parts)
        or not _is_pointwise(operation)
        or attributes.keys() & {"input_slope", "mask"}
    ):
        return None
    assert filters.value is not None
    channels, filter_count = filters.value.shape[-2:]
    if not has_upsampled_part(x):
        # Splitting stores a partial sum per part for each consumer; the concatenation is one copy for all consumers.
        loses_inner_product = is_inner_product_profitable(
            x.size, channels, filter_count
        ) and not is_inner_product_profitable(x.size, min(sizes), filter_count)
        if loses_inner_product or filter_count * (len(parts) - 1) * uses[x] > channels or min(sizes) < 16:
            return None
    weights = np.split(filters.value, list(itertools.accumulate(sizes))[:-1], -2)
    total, zeros = epilogue_inputs[:1] * epilogue.has_residual, make_constant(np.zeros(filter_count, np.float32))
    terms = sorted(
        ((_match_upsampling(part), part, part_weights) for part, part_weights in zip(parts, weights, strict=True)),
        key=lambda term: not term[0],
    )
    for steps, part, part_weights in terms[:-1]:
        if steps and not total:
            low_resolution = emit(
                "fused_conv",
                steps[0].inputs[0],
                make_constant(part_weights),
                zeros,
                **attributes | {"epilogue": Epilogue()},
            )
            total = [_emit_upsampling(low_resolution, steps)]
        else:
            partial_attributes = attributes | {"epilogue": Epilogue(has_residual=bool(total))}
            total = [emit("fused_conv", part, make_constant(part_weights), zeros, *total, **partial_attributes)]
    final_attributes = attributes | {"epilogue": replace(epilogue, has_residual=True)}
    return emit(
        "fused_conv",
        terms[-1][1],
        make_constant(terms[-1][2]),
        bias,
        *total,
        *epilogue_inputs[epilogue.has_residual :],
        **final_attributes,
    )
