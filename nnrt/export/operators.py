"""Translates each kind of core operation to ONNX nodes.

A translation takes the writer and the operation, then its attributes by keyword. It returns None if ONNX has no
equivalent for this case, and the operation's expansion is written instead.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import helper

from nnrt.export.integer_reductions import needs_scan
from nnrt.export.unsupported_nodes import translate_unsupported_node
from nnrt.export.writer import INT64, OnnxValue
from nnrt.graph import Dim, Operand, Operation, Shape, dims

if TYPE_CHECKING:
    from nnrt.export.graphs import GraphWriter

Translation = Callable[..., OnnxValue | list[OnnxValue] | None]
TRANSLATIONS: dict[str, Translation] = {"extension": translate_unsupported_node}
_BITCAST_OPSET = 26
_FLOAT32 = np.dtype(np.float32)


def _register_translation(*kinds: str) -> Callable[[Translation], Translation]:
    def register_function(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register_function


def _get_inputs(writer: GraphWriter, operation: Operation) -> list[OnnxValue]:
    return [writer.get_value(operand) for operand in operation.inputs]


# Elementwise operations

_SAME_NAME_KINDS = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh equal erf exp floor less log round sigmoid sign"
)
_SAME_NAME_KINDS += " sin sinh sqrt tan tanh"
_DIRECT_OPERATORS = {kind: kind.capitalize() for kind in _SAME_NAME_KINDS.split()} | {
    "bitwise_and": "BitwiseAnd",
    "bitwise_invert": "BitwiseNot",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "divide": "Div",
    "less_equal": "LessOrEqual",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "read": "Identity",
    "subtract": "Sub",
}
_BOOLEAN_OPERATORS = {"BitwiseAnd": "And", "BitwiseNot": "Not", "BitwiseOr": "Or", "BitwiseXor": "Xor"}


@_register_translation(*_DIRECT_OPERATORS)
def _translate_direct(writer: GraphWriter, operation: Operation) -> OnnxValue:
    operator, first, last = _DIRECT_OPERATORS[operation.kind], operation.inputs[0], operation.inputs[-1]
    if operator == "Max" and first.dtype.kind == "f" and last.value is not None and not last.ndim and last.value == 0:
        return writer.emit_operator("Relu", writer.get_value(first))
    return writer.emit_operator(
        _BOOLEAN_OPERATORS.get(operator, operator) if first.dtype == bool else operator, *_get_inputs(writer, operation)
    )


@_register_translation("not_equal")
def _translate_not_equal(writer: GraphWriter, operation: Operation) -> OnnxValue:
    return writer.emit_operator("Not", writer.emit_operator("Equal", *_get_inputs(writer, operation)))


@_register_translation("where")
def _translate_where(writer: GraphWriter, operation: Operation) -> OnnxValue:
    return writer.emit_where(*_get_inputs(writer, operation))


@_register_translation("truncate_divide", "floor_divide", "remainder", "fmod")
def _translate_divide(writer: GraphWriter, operation: Operation) -> OnnxValue | None:
    a, b = _get_inputs(writer, operation)
    if a.dtype.kind != "f":
        return writer.emit_division(operation.kind, a, b, operation.inputs[1].value)
    return writer.emit_operator("Mod", a, b, fmod=1) if operation.kind == "fmod" else None


@_register_translation("pow")
def _translate_pow(writer: GraphWriter, operation: Operation) -> OnnxValue | None:
    return (
        writer.emit_operator("Pow", *_get_inputs(writer, operation)) if operation.inputs[0].dtype.kind == "f" else None
    )


@_register_translation("bitwise_left_shift", "bitwise_right_shift")
def _translate_shift(writer: GraphWriter, operation: Operation) -> OnnxValue | None:
    x, count = _get_inputs(writer, operation)
    if x.dtype.kind != "u":
        return None
    bits, counts = 8 * x.dtype.itemsize, operation.inputs[1].value
    shifted = writer.emit_operator("BitShift", x, count, direction="LEFT" if "left" in operation.kind else "RIGHT")
    if counts is not None and (counts < bits).all():
        return shifted
    return writer.emit_where(writer.emit_operator("Less", writer.emit_cast(bits - 1, x.dtype), count), 0, shifted)


@_register_translation("cast")
def _translate_cast(writer: GraphWriter, operation: Operation, *, dtype: np.dtype[Any]) -> OnnxValue:
    (x,) = _get_inputs(writer, operation)
    wraps = x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8
    return writer.emit_cast(writer.emit_cast(x, INT64) if wraps else x, dtype)


@_register_translation("bitcast")
def _translate_bitcast(writer: GraphWriter, operation: Operation, *, dtype: np.dtype[Any]) -> OnnxValue | None:
    (x,) = _get_inputs(writer, operation)
    if x.dtype.itemsize != dtype.itemsize:
        return None
    if (x.dtype.kind == "f") == (dtype.kind == "f"):
        return writer.emit_cast(x, dtype)
    writer.context.require_opset("", _BITCAST_OPSET)
    return writer.add_node("BitCast", [x], [dtype], to=helper.np_dtype_to_tensor_dtype(dtype))[0]


@_register_translation("quantize", "dequantize")
def _translate_quantization(writer: GraphWriter, operation: Operation, **_: Any) -> OnnxValue | None:
    (x, scale, zero_point), (result,) = operation.inputs, operation.outputs
    quantized_dtype = result.dtype if operation.kind == "quantize" else x.dtype
    if scale.value is None or zero_point.value is None or result.shape != x.shape:
        return None
    scales, zero_points = np.broadcast_arrays(scale.value, zero_point.value)
    axes = [axis for axis, size in enumerate(scales.shape, x.ndim - scales.ndim) if size != 1]
    is_bias = (
        operation.kind == "dequantize" and x.value is not None and quantized_dtype == np.int32 and not zero_points.any()
    )
    if (
        len(axes) > 1
        or not (quantized_dtype.itemsize == 1 or is_bias)
        or (zero_points.astype(quantized_dtype) != zero_points).any()
    ):
        return None
    shape = (-1,) * len(axes)
    parameters = map(
        writer.context.add_constant, (scales.reshape(shape), zero_points.astype(quantized_dtype).reshape(shape))
    )
    operator, axis = f"{operation.kind.capitalize()}Linear", axes[0] if axes else None
    return writer.add_node(operator, [writer.get_value(x), *parameters], [result.dtype], axis=axis)[0]


# Tensor creation and data movement

TRANSLATIONS["check"] = lambda writer, operation, **_: []


@_register_translation("from_dims")
def _translate_from_dims(
    writer: GraphWriter, operation: Operation, *, values: Shape, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> OnnxValue:
    return writer.emit_cast(
        writer.emit_shape(values) if len(shape) == 1 else writer.emit_reshape(writer.emit_shape(values), shape), dtype
    )


@_register_translation("iota")
def _translate_iota(writer: GraphWriter, operation: Operation, *, size: Dim) -> OnnxValue:
    return writer.emit_operator(
        "Range", writer.add_int64_constant(0), writer.emit_reshape(writer.emit_size(size), ()), 1
    )


@_register_translation("empty")
def _translate_empty(writer: GraphWriter, operation: Operation, *, shape: Shape, dtype: np.dtype[Any]) -> OnnxValue:
    return writer.emit_operator("Expand", writer.emit_cast(0, dtype), extra_inputs=[writer.emit_shape(shape)])


@_register_translation("entropy")
def _translate_entropy(writer: GraphWriter, operation: Operation) -> OnnxValue:
    wide = np.dtype(np.float64)
    (random_value,) = writer.add_node(
        "RandomUniform", [], [wide], dtype=helper.np_dtype_to_tensor_dtype(wide), shape=[1], high=2.0**62
    )
    return writer.emit_reshape(writer.emit_cast(random_value, INT64), ())


@_register_translation("broadcast")
def _translate_broadcast(writer: GraphWriter, operation: Operation, *, shape: Shape) -> OnnxValue:
    return writer.emit_operator("Expand", *_get_inputs(writer, operation), extra_inputs=[writer.emit_shape(shape)])


@_register_translation("reshape")
def _translate_reshape(writer: GraphWriter, operation: Operation, *, shape: Shape) -> OnnxValue:
    static_sizes = [size if isinstance(size, int) else -1 for size in shape]
    if -1 not in static_sizes or (static_sizes.count(-1) == 1 and 0 not in static_sizes and not operation.checks):
        return writer.emit_reshape(writer.get_value(operation.inputs[0]), static_sizes)
    return writer.emit_operator(
        "Reshape", *_get_inputs(writer, operation), extra_inputs=[writer.emit_shape(shape)], allowzero=1
    )


@_register_translation("transpose")
def _translate_transpose(writer: GraphWriter, operation: Operation, *, axes: tuple[int, ...]) -> OnnxValue:
    return writer.emit_operator("Transpose", *_get_inputs(writer, operation), perm=axes)


@_register_translation("concat")
def _translate_concat(writer: GraphWriter, operation: Operation, *, axis: int) -> OnnxValue:
    return writer.emit_operator("Concat", *_get_inputs(writer, operation), axis=axis)


@_register_translation("pad")
def _translate_pad(writer: GraphWriter, operation: Operation, *, pads: tuple[tuple[Dim, Dim], ...]) -> OnnxValue:
    x, fill = _get_inputs(writer, operation)
    return writer.emit_operator(
        "Pad",
        x,
        extra_inputs=[
            writer.emit_shape(_flatten_pads(pads)),
            writer.emit_cast(fill, writer.get_kernel_dtype("Pad", x.dtype)),
        ],
    )


def _flatten_pads(pads: tuple[tuple[Dim, Dim], ...]) -> list[Dim]:
    return [pair[side] for side in (0, 1) for pair in pads]


@_register_translation("slice")
def _translate_slice(
    writer: GraphWriter, operation: Operation, *, starts: Shape, sizes: Shape, steps: Shape
) -> OnnxValue:
    (x,), windows = _get_inputs(writer, operation), []
    for axis, (extent, start, size, step) in enumerate(
        zip(operation.inputs[0].shape, starts, sizes, steps, strict=True)
    ):
        if size == 1 and not dims.is_static(start):
            x = writer.emit_operator(
                "Gather", x, extra_inputs=[writer.emit_size(start)], axis=axis
            )  # Its result has a known size.
        elif (start, size, step) != (0, extent, 1):
            windows.append((*_compute_slice_bounds(start, size, step), axis, step))
    if windows:
        x = writer.emit_operator(
            "Slice", x, extra_inputs=[writer.emit_shape(column) for column in zip(*windows, strict=True)]
        )
    if any(isinstance(sizes[axis], int) and not dims.is_static((start, end)) for start, end, axis, _ in windows):
        return writer.emit_operator(
            "Reshape", x, extra_inputs=[writer.emit_shape(sizes)], allowzero=1
        )  # Exposes the static sizes.
    return x


def _compute_slice_bounds(start: Dim, size: Dim, step: Dim) -> tuple[Dim, Dim]:
    """Return Slice's start and end. A negative end is relative, so a reversed slice through 0 ends at INT64_MIN."""
    start = dims.maximum(start, 0)  # Only an empty window starts lower.
    if step == 1:
        return start, start + size
    end = start + (size - 1) * step + dims.select(step > 0, 1, -1)
    return start, dims.select(dims.equal(size, 0), start, dims.select(end < 0, dims.INT64_MIN, end))


@_register_translation("update_slice")
def _translate_update_slice(writer: GraphWriter, operation: Operation, *, starts: Shape) -> OnnxValue | None:
    x, update = operation.inputs
    if update.shape != (1, *x.shape[1:]):
        return None
    return _scatter_rows(writer, writer.get_value(x), writer.emit_size(starts[0]), writer.get_value(update), None)


@_register_translation("scatter")
def _translate_scatter(writer: GraphWriter, operation: Operation, *, reduction: str | None) -> OnnxValue:
    x, rows, updates = _get_inputs(writer, operation)
    return _scatter_rows(writer, x, writer.emit_cast(rows, INT64), updates, reduction and reduction[:3])


def _scatter_rows(
    writer: GraphWriter, x: OnnxValue, rows: OnnxValue, updates: OnnxValue, reduction: str | None
) -> OnnxValue:
    extra_inputs = [
        writer.emit_operator("Unsqueeze", rows, extra_inputs=[writer.add_int64_constant([1])]),
        writer.emit_cast(updates, writer.get_kernel_dtype("ScatterND", x.dtype)),
    ]
    return writer.emit_operator("ScatterND", x, extra_inputs=extra_inputs, reduction=reduction)


@_register_translation("take")
def _translate_take(writer: GraphWriter, operation: Operation, *, axis: int) -> OnnxValue:
    x, indices = _get_inputs(writer, operation)
    return writer.emit_operator("Gather", x, extra_inputs=[indices], axis=axis)


# Operations along axes


@_register_translation("reduce")
def _translate_reduce(
    writer: GraphWriter, operation: Operation, *, function: str, axes: tuple[int, ...]
) -> OnnxValue | None:
    if needs_scan(operation.inputs[0], function):
        return None
    return writer.emit_operator(
        f"Reduce{function.capitalize()}",
        *_get_inputs(writer, operation),
        extra_inputs=[writer.add_int64_constant(axes)],
    )


@_register_translation("arg_reduce")
def _translate_arg_reduce(writer: GraphWriter, operation: Operation, *, function: str, axis: int) -> OnnxValue:
    return writer.emit_operator(f"Arg{function.capitalize()}", *_get_inputs(writer, operation), axis=axis)


@_register_translation("cumulate")
def _translate_cumulate(writer: GraphWriter, operation: Operation, *, function: str, axis: int) -> OnnxValue | None:
    return (
        writer.emit_operator("CumSum", *_get_inputs(writer, operation), extra_inputs=[writer.add_int64_constant(axis)])
        if function == "sum"
        else None
    )


@_register_translation("softmax")
def _translate_softmax(writer: GraphWriter, operation: Operation, *, axis: int, log: bool) -> OnnxValue:
    return writer.emit_operator("LogSoftmax" if log else "Softmax", *_get_inputs(writer, operation), axis=axis)


@_register_translation("normalize")
def _translate_normalize(
    writer: GraphWriter, operation: Operation, *, axes: tuple[int, ...], epsilon: float, center: bool
) -> OnnxValue | None:
    (x,) = operation.inputs
    first = x.ndim - len(axes)
    if not center or not axes or axes[0] != first or x.dtype != _FLOAT32 or not dims.is_static(x.shape[first:]):
        return None
    ones = writer.context.add_constant(np.ones(x.shape[first:], x.dtype))
    return writer.emit_operator("LayerNormalization", writer.get_value(x), ones, axis=first, epsilon=epsilon)


@_register_translation("top_k")
def _translate_top_k(writer: GraphWriter, operation: Operation, *, count: Dim, largest: bool) -> list[OnnxValue]:
    (x,) = _get_inputs(writer, operation)
    wide = writer.get_kernel_dtype("TopK", x.dtype)
    values, indices = writer.add_node(
        "TopK", [writer.emit_cast(x, wide), writer.emit_size(count)], [wide, INT64], largest=int(largest)
    )
    return [writer.emit_cast(values, x.dtype), indices]


@_register_translation("nonzero")
def _translate_nonzero(writer: GraphWriter, operation: Operation) -> OnnxValue:
    return writer.emit_operator(
        "Squeeze",
        *writer.add_node("NonZero", _get_inputs(writer, operation), [INT64]),
        extra_inputs=[writer.add_int64_constant([0])],
    )


@_register_translation("non_max_suppression")
def _translate_suppression(
    writer: GraphWriter, operation: Operation, *, limit: Dim, is_iou_inclusive: bool, is_score_inclusive: bool
) -> list[OnnxValue] | None:
    """ONNX's classes share their boxes, its thresholds are exclusive, and its IoU threshold is in [0, 1]."""
    boxes, scores, iou, score = operation.inputs
    if boxes.shape[1] != 1 or (is_iou_inclusive and iou.value is None) or (is_score_inclusive and score.value is None):
        return None
    if iou.value is not None and (not 0 <= iou.value <= 1 or (is_iou_inclusive and iou.value == 0)):
        return None

    def get_exclusive_threshold(threshold: Operand, is_inclusive: bool) -> OnnxValue | None:
        if not is_inclusive:
            return writer.get_value(threshold)
        value = np.asarray(threshold.value)
        return None if value == -np.inf else writer.context.add_constant(np.nextafter(value, -np.inf), _FLOAT32)

    inputs = [
        writer.emit_operator("Squeeze", writer.get_value(boxes), extra_inputs=[writer.add_int64_constant([1])]),
        writer.get_value(scores),
        writer.emit_size(limit),
        get_exclusive_threshold(iou, is_iou_inclusive),
        get_exclusive_threshold(score, is_score_inclusive),
    ]
    return writer.add_node("NonMaxSuppression", inputs, [INT64])


@_register_translation("dft")
def _translate_dft(writer: GraphWriter, operation: Operation) -> list[OnnxValue]:
    components = operation.inputs[:1] if _is_zero(operation.inputs[1]) else operation.inputs
    # DFT's input has a leading batch axis, and a trailing axis for the real and imaginary parts.
    parts = [
        writer.emit_operator("Unsqueeze", writer.get_value(part), extra_inputs=[writer.add_int64_constant([0, -1])])
        for part in components
    ]
    spectrum = writer.emit_operator(
        "Squeeze",
        writer.emit_operator("DFT", writer.emit_operator("Concat", *parts, axis=-1)),
        extra_inputs=[writer.add_int64_constant([0])],
    )
    return [
        writer.emit_operator("Gather", spectrum, extra_inputs=[writer.add_int64_constant(part)], axis=-1)
        for part in (0, 1)
    ]


def _is_zero(x: Operand) -> bool:
    if x.producer and x.producer.kind in ("broadcast", "reshape", "transpose"):
        return _is_zero(x.producer.inputs[0])
    return x.value is not None and not x.value.any()


# Sliding windows


def _emit_channels_first(
    writer: GraphWriter, operation: Operation, operator: str, *extra_inputs: OnnxValue, **attributes: Any
) -> OnnxValue:
    rank = operation.inputs[0].ndim
    x = writer.emit_operator(
        "Transpose", writer.get_value(operation.inputs[0]), perm=(0, rank - 1, *range(1, rank - 1))
    )
    # ONNX Runtime's quantized pooling refuses even dilations of 1.
    geometry = {
        name: operation.attributes[name] for name in ("strides", "dilations") if max(operation.attributes[name]) > 1
    }
    result = writer.emit_operator(
        operator, x, *extra_inputs, pads=_flatten_pads(operation.attributes["pads"]), **geometry, **attributes
    )
    return writer.emit_operator("Transpose", result, perm=(0, *range(2, rank), 1))


def _has_onnx_equivalent(operation: Operation) -> bool:
    """Return whether the ONNX operator supports the input dtype and the pads of `operation`."""
    pads = _flatten_pads(operation.attributes["pads"])
    return operation.inputs[0].dtype.char in "ef" and all(isinstance(pad, int) and pad >= 0 for pad in pads)


def _permute_filters(
    writer: GraphWriter, filters: Operand, split: Shape, axes: tuple[int, ...], merged: Shape
) -> OnnxValue:
    if filters.value is not None:
        return writer.context.add_constant(filters.value.reshape(split).transpose(axes).reshape(merged))  # type: ignore[arg-type]
    value = (
        writer.get_value(filters)
        if split == filters.shape
        else writer.emit_operator("Reshape", writer.get_value(filters), extra_inputs=[writer.emit_shape(split)])
    )
    value = writer.emit_operator("Transpose", value, perm=axes)
    return (
        value
        if len(merged) == len(split)
        else writer.emit_operator("Reshape", value, extra_inputs=[writer.emit_shape(merged)])
    )


@_register_translation("conv", "conv_transpose")
def _translate_conv(writer: GraphWriter, operation: Operation, *, groups: int, **_: Any) -> OnnxValue | None:
    if not _has_onnx_equivalent(operation):
        return None
    filters = operation.inputs[1]
    *window, depth, count = filters.shape
    rank, taps = len(window), range(len(window))
    if operation.kind == "conv":
        weights = _permute_filters(writer, filters, filters.shape, (rank + 1, rank, *taps), (count, depth, *window))
    else:
        split, merged = (*window, depth, groups, count // groups), (groups * depth, count // groups, *window)
        weights = _permute_filters(writer, filters, split, (rank + 1, rank, rank + 2, *taps), merged)
    operator = "Conv" if operation.kind == "conv" else "ConvTranspose"
    return _emit_channels_first(writer, operation, operator, weights, group=groups, kernel_shape=window)


@_register_translation("pool")
def _translate_pool(
    writer: GraphWriter, operation: Operation, *, function: str, window: tuple[int, ...], pads: Any, **_: Any
) -> OnnxValue | None:
    is_supported = _has_onnx_equivalent(operation) or (
        function == "max" and operation.inputs[0].dtype.itemsize == 1 and dims.is_static(pads)
    )
    if not is_supported or len(window) > 3 or any(max(pair) >= taps for pair, taps in zip(pads, window, strict=True)):
        return None
    return _emit_channels_first(writer, operation, f"{function.capitalize()}Pool", kernel_shape=window)
