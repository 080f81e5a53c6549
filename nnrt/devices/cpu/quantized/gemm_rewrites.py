"""Rewrites matrix products and convolutions of quantized operands into integer GEMM operations.

A float result never comes from an overflowed accumulator: if K is too large, the product stays in float32.

Each of the three operations has the ConvAttributes if it is a convolution, and lacks them if it is a matrix product.
Zero points are int32. `weight_zero_point` is per tensor or per column. `x_zero_point` and `x_scale` are per tensor,
or have one value per index of the leading axes of `x`.

    quantized_gemm_to_int32(x, weights, x_zero_point, weight_zero_point): the int32 sums, which wrap.
    quantized_gemm(x, weights, x_zero_point, weight_zero_point, offsets, scales): `(sums + offsets) * scales`,
        converted to 8 bits by `requantization`.
    quantized_gemm_to_float(x, scales, bias, weights, x_zero_point, weight_zero_point, x_scale, *epilogue_inputs):
        float32, with an `epilogue`.
"""

import math
from collections.abc import Callable
from copy import replace
from typing import Any, TypedDict, cast

import numpy as np

from nnrt import ops
from nnrt.devices.cpu.matmul.epilogue import Epilogue, match_sole_local_producer
from nnrt.devices.cpu.quantized.operand_matching import (
    QuantizedOperand,
    QuantizedProduct,
    count_leading_axes,
    get_conv_attributes,
    is_depthwise,
    is_per_column,
    match_quantized_operand,
    match_quantized_product,
)
from nnrt.devices.cpu.quantized.qdq_propagation import evaluate_constant
from nnrt.devices.cpu.quantized.requantization import (
    QuantizeMatch,
    RequantizationAttributes,
    broadcast_per_column,
    fits_dtype,
    get_constant_value,
    match_per_tensor_dequantize,
    match_quantize,
)
from nnrt.graph import Operand, Operation, Shape, dims
from nnrt.ir.attributes import ConvAttributes, Pads, PoolAttributes
from nnrt.ir.builder import emit, get_current_scope, make_constant
from nnrt.ir.operations.branches import build_if
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.kernels import LANES
from nnrt.kernels.quantized.microkernel import MAX_PANEL_WIDTH
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule

_INT32_LIMIT = 2**31 - 256  # Leaves a margin for rounding to float32.
_MAX_BIAS_ERROR = 0.01  # In output quantization steps, from rounding a float bias to an integer.
_MAX_POOLED_TAPS = 256
_MAX_PACKED_COST_RATIO = 0.92  # The cycle estimate is no more accurate than this.
FLOAT_GEMM_INPUT_COUNT = 7


class QGemmToInt32Attributes(TypedDict, total=False):
    """The ConvAttributes, which a matrix product omits."""

    groups: int
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads


class QGemmAttributes(QGemmToInt32Attributes, RequantizationAttributes):
    pass


class QGemmToFloatAttributes(QGemmToInt32Attributes):
    epilogue: Epilogue


def _infer_shape(x: Operand, weights: Operand, conv: dict[str, Any]) -> Shape:
    float_operands = (Operand(shape=operand.shape) for operand in (x, weights))
    return DEFINITIONS["conv" if conv else "matmul"].infer(*float_operands, **conv)[1]  # type: ignore[return-value]


define_operation(
    "quantized_gemm_to_int32",
    lambda x, weights, *_, **conv: (np.dtype(np.int32), _infer_shape(x, weights, conv)),
    attributes=QGemmToInt32Attributes,
)
define_operation(
    "quantized_gemm",
    lambda x, weights, *_, requantization, **conv: (requantization.dtype, _infer_shape(x, weights, conv)),
    attributes=QGemmAttributes,
)
define_operation(
    "quantized_gemm_to_float",
    lambda x, scales, bias, weights, *_, epilogue, **conv: (np.dtype(np.float32), _infer_shape(x, weights, conv)),
    attributes=QGemmToFloatAttributes,
)


def _emit_gemm(kind: str, product: QuantizedProduct, *inputs: Operand, **attributes: Any) -> Operand:
    return emit(kind, *inputs, **dict(product.conv or {}), **attributes)


def _split_bias(operand: Operand, uses: UseCounts) -> tuple[Operand, np.ndarray]:
    """Split `operand` into a tensor and the per-column constant that was added to it."""
    add = uses.match_sole_producer(operand, "add")
    for x, other in (add.inputs, add.inputs[::-1]) if add else ():
        is_row = x.shape == operand.shape and other.size in (1, *other.shape[-1:])
        if is_row and (bias := evaluate_constant(other)) is not None:
            return x, bias.reshape(-1)
    return operand, np.zeros(1, np.float32)


def _multiply_in_float32(product: QuantizedProduct) -> Operand:
    """Emit the float32 matrix product. It avoids "dequantize", so that no rule matches it again."""
    x, weights = (
        (ops.astype(quantized, np.float32) - ops.astype(zero_point, np.float32)) * scale
        for quantized, scale, zero_point in (product.x, product.weights)
    )
    return emit("matmul", x, weights)


def _guard_overflow(
    product: QuantizedProduct, in_int32: Callable[[], Operand], in_float32: Callable[[], Operand]
) -> Operand:
    """Return `in_int32()` if the sums of `product` fit int32, else `in_float32()`. A symbolic K decides at run time."""
    return build_if(product.max_accumulator < _INT32_LIMIT, lambda: [in_int32()], lambda: [in_float32()])[0]


def _bound_sums(product: QuantizedProduct, is_selected: np.ndarray) -> np.ndarray:
    """Return a bound on the magnitude of each column's sum. Those of the selected columns follow from their weights."""
    weights = get_constant_value(product.weights.quantized)
    bounds = np.full(weights.shape[-1], product.max_accumulator, np.int64)
    columns = np.flatnonzero(np.broadcast_to(is_selected, bounds.shape))
    zero_points = broadcast_per_column(product.weights.zero_point, product.weights.quantized)[columns]
    magnitudes = np.abs(weights[..., columns] - zero_points.astype(np.int16))
    bounds[columns] = 255 * magnitudes.reshape(-1, len(columns)).sum(0, np.int64)
    return bounds


def _shrink_constant_offsets(
    offsets: np.ndarray, scales: np.ndarray, max_sums: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return offsets and scales with the same results, where a column could overflow but its result is constant.

    Quantizers give a filter with negligible weights a bias near the limit of int32.
    """
    low, high = (np.rint((offsets + sums) * scales) for sums in (-max_sums, max_sums))
    magnitudes = np.maximum(np.abs(low), 1 / 8)
    is_replaced = (max_sums + np.abs(offsets) >= _INT32_LIMIT) & (low == high) & (magnitudes * max_sums < 2**28)
    return (
        np.where(is_replaced, np.copysign(2**30, low), offsets),
        np.where(is_replaced, magnitudes / 2**30, scales).astype(np.float32),
    )


def _emit_requantized_gemm(product: QuantizedProduct, bias: np.ndarray, result: QuantizeMatch) -> Operand | None:
    x_scale, weight_scales = get_uniform_value(product.x.scale), product.weights.scale.value
    if x_scale is None or weight_scales is None or get_uniform_value(product.x.zero_point) is None:
        return None
    if not product.is_prepackable and (bias.any() or weight_scales.size > 1):
        return None
    with np.errstate(all="ignore"):
        accumulator_scales = np.float32(x_scale) * weight_scales.reshape(-1)
        scales = accumulator_scales / result.scale
        exact_offsets = np.where(bias == 0, 0, bias.astype(np.float64) / accumulator_scales)
        offsets = np.rint(exact_offsets)
        if not (np.abs((offsets - exact_offsets) * scales) < _MAX_BIAS_ERROR).all():
            return None
        max_sums = np.asarray(dims.get_bounds(product.max_accumulator)[0], np.float64)
        if product.is_prepackable and (max_sums + np.abs(offsets) >= _INT32_LIMIT).any():
            max_sums = _bound_sums(product, max_sums + np.abs(offsets) >= _INT32_LIMIT)
            offsets, scales = _shrink_constant_offsets(offsets, scales, max_sums)
        if not ((max_sums + np.abs(offsets)) * np.maximum(np.abs(scales), 1) < _INT32_LIMIT).all():
            return None
    if not dims.is_static(product.weights.quantized.shape) and np.abs(scales).max() >= 1:
        return None
    parameters = make_constant(offsets.astype(np.int32)), make_constant(scales)
    requantization = result.requantization

    def requantize_in_float32() -> Operand:
        # Only a product with dynamic weights has a symbolic K, and it has no bias.
        clip_range = (
            np.float32(limit - requantization.zero_point) * result.scale
            for limit in (requantization.low, requantization.high)
        )
        clipped = ops.clip(_multiply_in_float32(product), *clip_range)
        return ops.quantize(clipped, result.scale, requantization.zero_point, dtype=requantization.dtype)

    return _guard_overflow(
        product,
        lambda: _emit_gemm("quantized_gemm", product, *product.operands, *parameters, requantization=requantization),
        requantize_in_float32,
    )


@rule("requantize_product", kinds=("quantize",))
def requantize_product(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite dequantize, matmul or conv, bias, clamp and quantize into one integer GEMM with 8-bit output."""
    if not (result := match_quantize(operation, uses)):
        return None
    source, bias = _split_bias(result.source, uses)
    producer = match_sole_local_producer(source, uses, "matmul", "conv")
    if not producer or not (product := match_quantized_product(producer)):
        return None
    get_current_scope().build.name = producer.name
    return _emit_requantized_gemm(product, bias, result)


@rule("requantize_average_pool", kinds=("quantize",))
def requantize_average_pool(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite an unpadded quantized average pool into a quantized depthwise convolution with weights of one."""
    result = match_quantize(operation, uses)
    pool = result and match_sole_local_producer(result.source, uses, "pool")
    if not result or not pool or not (x := match_per_tensor_dequantize(pool.inputs[0])):
        return None
    attributes = pool.get_attributes(PoolAttributes)
    window, pads = cast("tuple[int, ...]", attributes["window"]), attributes["pads"]
    channels, taps = x.operand.shape[-1], math.prod(window)
    if not isinstance(channels, int) or not channels or len(window) > 2:
        return None
    if attributes["function"] != "average" or taps > _MAX_POOLED_TAPS or set(pads) != {(0, 0)}:
        return None
    ones = QuantizedOperand(
        make_constant(np.ones((*window, 1, channels), np.int8)),
        make_constant(1 / taps, "f4"),
        make_constant(0, np.int32),
    )
    conv = ConvAttributes(groups=channels, strides=attributes["strides"], dilations=attributes["dilations"], pads=pads)
    quantized = QuantizedOperand(x.operand, make_constant(x.scale), make_constant(x.zero_point, np.int32))
    return _emit_requantized_gemm(QuantizedProduct(quantized, ones, conv), np.zeros(1), result)


@rule("repeat_multiplied_channels", kinds=("quantized_gemm",))
def repeat_multiplied_channels(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a quantized depthwise convolution with a channel multiplier into one over repeated input channels."""
    (x, weights, *parameters), conv = operation.inputs, get_conv_attributes(operation)
    if not conv or not is_depthwise(weights, conv) or (filters := weights.shape[-1]) == conv["groups"]:
        return None
    # `ops.reshape` would test each symbolic size for -1, and the changed shape would void the replacement.
    repeated = emit("broadcast", emit("reshape", x, shape=(*x.shape, 1)), shape=(*x.shape, filters // conv["groups"]))
    repeated = emit("reshape", repeated, shape=(*x.shape[:-1], filters))
    attributes = operation.attributes | {"groups": filters}
    return emit("quantized_gemm", repeated, weights, *parameters, **attributes)


def _estimate_row_cycles(segment_count: int, segment_depth: int, columns: int) -> float:
    """Estimate the cycles per tile row with VNNI. A tile that is one vector wide is bound by its loads."""
    vectors = -(-columns // LANES)
    return segment_count * -(-segment_depth // 4) * max(vectors / 2, 0.6) + 1.6 * vectors + 2.5


@rule("pack_quantized_positions", kinds=("quantized_gemm",))
def pack_quantized_positions(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a quantized convolution with few filters into a wider one that computes several adjacent pixels.

    The additional output columns fill vector lanes that would otherwise be idle.
    """
    (x, weights, x_zero_point, *parameters), conv = operation.inputs, get_conv_attributes(operation)
    shape = operation.outputs[0].shape
    if not conv or conv["groups"] > 1 or conv["dilations"][-1] > 1 or not isinstance(shape[-2], int):
        return None
    (*outer_window, taps, depth, filters), stride = get_constant_value(weights).shape, conv["strides"][-1]
    costs = {
        count: _estimate_row_cycles(math.prod(outer_window), (taps + (count - 1) * stride) * depth, count * filters)
        / count
        for count in range(1, MAX_PANEL_WIDTH // filters + 1)
        if shape[-2] % count == 0
    }
    pixel_count = min(costs, key=costs.__getitem__, default=1)
    if pixel_count == 1 or stride > taps or costs[pixel_count] > _MAX_PACKED_COST_RATIO * costs[1]:
        return None
    zero_points, offsets, scales = (
        np.tile(broadcast_per_column(operand, weights), pixel_count) for operand in parameters
    )
    if not fits_dtype(zero_points, weights.dtype):
        return None
    wide_weights = np.empty(
        (*outer_window, taps + (pixel_count - 1) * stride, depth, pixel_count * filters), weights.dtype
    )
    wide_weights[...] = zero_points
    for pixel in range(pixel_count):
        wide_weights[..., pixel * stride : pixel * stride + taps, :, pixel * filters : (pixel + 1) * filters] = (
            weights.value
        )
    attributes = operation.attributes | {"strides": (*conv["strides"][:-1], stride * pixel_count)}
    result = emit(
        "quantized_gemm",
        x,
        make_constant(wide_weights),
        x_zero_point,
        *map(make_constant, (zero_points, offsets, scales)),
        **attributes,
    )
    return result.reshape(shape)


def _emit_float_gemm(product: QuantizedProduct) -> Operand | None:
    x, weights = product.x, product.weights
    if (
        not product.is_prepackable
        or weights.scale.value is None
        or not _have_same_row_axes(x.scale, x.zero_point, x.quantized)
    ):
        return None
    scales, x_scale = broadcast_per_column(weights.scale, weights.quantized), x.scale
    if (constant_scale := get_uniform_value(x_scale)) is not None:
        scales, x_scale = scales * np.float32(constant_scale), make_constant(1, np.float32)
    parameters = make_constant(scales), make_constant(np.zeros_like(scales))
    return _emit_gemm(
        "quantized_gemm_to_float",
        product,
        x.quantized,
        *parameters,
        *product.operands[1:],
        x_scale,
        epilogue=Epilogue(),
    )


def _have_same_row_axes(scale: Operand, zero_point: Operand, x: Operand) -> bool:
    """Return whether the dynamic ones among `scale` and `zero_point` vary along the same leading axes of `x`."""
    axes = {
        count_leading_axes(parameter, x) for parameter in (scale, zero_point) if get_uniform_value(parameter) is None
    }
    return len(axes) <= 1 and None not in axes


@rule("convert_to_integer_matmul", kinds=("matmul", "conv"))
def convert_to_integer_matmul(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a matmul or conv of 8-bit operands into an integer GEMM with int32 or float32 output."""
    product = match_quantized_product(operation)
    if not product or product.is_depthwise:
        return None
    if operation.outputs[0].dtype == np.int32:
        return _emit_gemm("quantized_gemm_to_int32", product, *product.operands)
    axes = count_leading_axes(product.x.scale, product.x.quantized)
    if dims.is_provably_true(product.max_accumulator >= _INT32_LIMIT) or axes is None or (product.conv and axes > 1):
        return None
    if (gemm := _emit_float_gemm(product)) is not None:
        return gemm

    def dequantize_sums() -> Operand:
        sums = _emit_gemm("quantized_gemm_to_int32", product, *product.operands)
        return ops.dequantize(sums, ops.multiply(product.x.scale, product.weights.scale))

    return _guard_overflow(product, dequantize_sums, lambda: _multiply_in_float32(product))


@rule("transpose_quantized_operand", kinds=("conv_transpose",))
def transpose_quantized_operand(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a quantized transposed convolution into an ordinary convolution whose weights stay quantized.

    The float decomposition only rearranges the weights, so it applies equally to centered quantized values.
    """
    from nnrt.devices.cpu.convolution.polyphase import decompose_conv_transpose  # It imports the float kernels.

    x, weights = map(match_quantized_operand, operation.inputs)
    if not x or not weights or not all(is_per_column(operand, weights.quantized) for operand in weights[1:]):
        return None
    centered = get_constant_value(weights.quantized) - broadcast_per_column(weights.zero_point, weights.quantized)
    if operation.get_attributes(ConvAttributes)["groups"] > 1 or not fits_dtype(centered, np.dtype(np.int8)):
        return None
    float_operation = replace(operation, inputs=[operation.inputs[0], make_constant(centered, np.float32)])
    if (result := decompose_conv_transpose.function(float_operation, uses)) is None:
        return None
    unpack = match_producer(result, "unpack")
    if not (convolution := match_producer(unpack.inputs[0] if unpack else result, "conv")):
        return None
    quantized = get_constant_value(convolution.inputs[1]).astype(np.int8)
    filters = ops.dequantize(
        quantized, np.resize(broadcast_per_column(weights.scale, weights.quantized), quantized.shape[-1])
    )
    packed = emit("conv", convolution.inputs[0], filters, **convolution.attributes)
    return emit("unpack", packed, **unpack.attributes) if unpack else packed


@rule("fuse_accumulator_conversion", kinds=("cast",))
def fuse_accumulator_conversion(operation: Operation, uses: UseCounts) -> Any:
    """Fuse a cast from int32 sums to float32 into the integer GEMM or depthwise convolution that computes them."""
    source = match_sole_local_producer(operation.inputs[0], uses, "quantized_gemm_to_int32", "conv")
    if not source or operation.outputs[0].dtype != np.float32:
        return None
    get_current_scope().build.name = source.name
    if source.kind == "quantized_gemm_to_int32":
        (x, weights, x_zero_point, weight_zero_point), one = source.inputs, make_constant(1, np.float32)
        return _emit_float_gemm(
            QuantizedProduct(
                QuantizedOperand(x, one, x_zero_point),
                QuantizedOperand(weights, one, weight_zero_point),
                get_conv_attributes(source),
            )
        )
    # The sums of a depthwise convolution are small enough to be exact in float32.
    if (product := match_quantized_product(source)) and dims.is_provably_true(product.max_accumulator <= 1 << 24):
        assert product.conv
        return emit("conv", emit("dequantize", *product.x), emit("dequantize", *product.weights), **product.conv)
    return None


@rule("fold_dynamic_input_scale", kinds=("multiply",))
def fold_dynamic_input_scale(operation: Operation, uses: UseCounts) -> Any:
    """Fold a multiplication by a dynamic quantization scale into the integer GEMM that precedes it.

    ONNX multiplies the sums by that scale, either alone or combined with the weight scales.
    """
    for result, input_scale in (operation.inputs, operation.inputs[::-1]):
        gemm = match_sole_local_producer(result, uses, "quantized_gemm_to_float")
        if (
            not gemm
            or gemm.get_attributes(QGemmToFloatAttributes)["epilogue"] != Epilogue()
            or input_scale.value is not None
        ):
            continue
        x, scales, bias, weights, x_zero_point, weight_zero_point, x_scale = gemm.inputs
        scale_product = match_producer(input_scale, "multiply")
        input_scale, weight_scales = (
            scale_product.inputs
            if scale_product and scale_product.inputs[1].value is not None
            else (input_scale, make_constant(1, np.float32))
        )
        is_unscaled = get_uniform_value(x_scale) == 1 and get_uniform_value(bias) == 0
        is_compatible = (
            input_scale.size == 1 and is_per_column(weight_scales, weights) and weight_scales.size in (1, scales.size)
        )
        if is_unscaled and is_compatible and _have_same_row_axes(input_scale, x_zero_point, x):
            scales = make_constant(get_constant_value(scales) * broadcast_per_column(weight_scales, weights))
            get_current_scope().build.name = gemm.name
            return emit(
                "quantized_gemm_to_float",
                x,
                scales,
                bias,
                weights,
                x_zero_point,
                weight_zero_point,
                input_scale,
                **gemm.attributes,
            )
    return None


REQUANTIZATION_RULES = (requantize_product, requantize_average_pool)
INTEGER_GEMM_RULES = (
    convert_to_integer_matmul,
    transpose_quantized_operand,
    fuse_accumulator_conversion,
    fold_dynamic_input_scale,
)
