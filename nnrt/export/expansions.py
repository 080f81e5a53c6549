"""Decomposes core operations that ONNX lacks, entirely or for some types or attributes, into exportable ones."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.frontends.composites.attention import expand_ranged_attention, expand_rotary, expand_update_cache
from nnrt.frontends.composites.detection import expand_suppression
from nnrt.frontends.composites.sampling import expand_grid_sample
from nnrt.graph import Dim, Shape, dims
from nnrt.ir.builder import emit, require
from nnrt.ir.operations.block_quantization import expand_blocks
from nnrt.ir.operations.dynamic_quantization import UINT8_STEPS
from nnrt.ir.operations.loops import build_counted_loop, build_while
from nnrt.ir.operations.random import GOLDEN_GAMMA, mix_bits
from nnrt.ir.operations.reduction import get_identity
from nnrt.ir.operations.spatial import Ints, Pads, get_effective_kernel_size
from nnrt.ir.operations.trees import Trees
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import replace_axis
from nnrt.ir.tensor import Tensor

Expansion = Callable[..., Tensor | list[Tensor]]
EXPANSIONS: dict[str, Expansion] = {
    "dequantize_blocks": expand_blocks,
    "grid_sample": expand_grid_sample,
    "ranged_attention": expand_ranged_attention,
    "rotary": expand_rotary,
    "update_cache": expand_update_cache,
    "non_max_suppression": expand_suppression,
}


def register_expansion(kind: str) -> Callable[[Expansion], Expansion]:
    """Return a decorator that registers its function as the expansion of operation `kind`."""

    def register_function(function: Expansion) -> Expansion:
        EXPANSIONS[kind] = function
        return function

    return register_function


def _get_unsigned_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")


@register_expansion("expm1")
def _expand_expm1(x: Tensor) -> Tensor:
    return ops.tanh(x * 0.5) * (ops.exp(x) + 1)  # Unlike exp(x) - 1, this does not cancel near zero.


@register_expansion("log1p")
def _expand_log1p(x: Tensor) -> Tensor:
    rounded = x + 1  # The quotient below undoes this rounding.
    return ops.where((rounded == 1) | (x == math.inf), x, ops.log(rounded) * (x / (rounded - 1)))


@register_expansion("trunc")
def _expand_trunc(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


@register_expansion("atan2")
def _expand_atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = ops.atan(ops.where(ops.abs(y) == ops.abs(x), ops.sign(y), y / ops.abs(x)))
    return ops.where(ops.signbit(x), ops.copysign(ops.asarray(math.pi, x.dtype), y) - angle, angle)


@register_expansion("remainder")
def _expand_remainder(a: Tensor, b: Tensor) -> Tensor:
    remainder = ops.fmod(a, b)
    return ops.where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


@register_expansion("pow")
def _expand_pow(base: Tensor, exponent: Tensor) -> Tensor:
    """Exponentiate by squaring, because ONNX Runtime's integer Pow computes in floating point."""

    def build_squaring_step(carries: list[Tensor]) -> list[Tensor]:
        result, factor, bits = carries
        return [ops.where(bits % 2 == 1, result * factor, result), factor * factor, bits // 2]

    base, exponent = ops.broadcast_arrays(base, exponent)
    initial = [ops.ones_like(base), base, ops.where(exponent < 0, exponent % 2, exponent)]
    result = build_while(lambda carries: ops.any(carries[2] != 0), build_squaring_step, initial, key="pow")[0]
    return ops.where((exponent < 0) & (ops.abs(base) != 1), 0, result)


@register_expansion("bitwise_left_shift")
def _expand_bitwise_left_shift(x: Tensor, count: Tensor) -> Tensor:
    return (x.astype(_get_unsigned_dtype(x.dtype)) << count.astype(_get_unsigned_dtype(x.dtype))).astype(x.dtype)


@register_expansion("bitwise_right_shift")
def _expand_bitwise_right_shift(x: Tensor, count: Tensor) -> Tensor:
    sign = -(x < 0).astype(x.dtype)
    return ((x ^ sign).astype(_get_unsigned_dtype(x.dtype)) >> count.astype(_get_unsigned_dtype(x.dtype))).astype(
        x.dtype
    ) ^ sign


@register_expansion("bitcast")
def _expand_bitcast(x: Tensor, *, dtype: np.dtype[Any]) -> Tensor:
    narrow, wide = sorted(
        (_get_unsigned_dtype(x.dtype), _get_unsigned_dtype(dtype)), key=lambda candidate: candidate.itemsize
    )
    bits = ops.bitcast(x, _get_unsigned_dtype(x.dtype)).astype(wide)
    shifts = np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    if dtype.itemsize == narrow.itemsize:
        return ops.bitcast((ops.expand_dims(bits, -1) >> shifts).astype(narrow), dtype)
    return ops.bitcast(functools.reduce(ops.bitwise_or, ops.unstack(bits << shifts, -1)), dtype)


@register_expansion("quantize")
def _expand_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, *, dtype: np.dtype[Any]) -> Tensor:
    limits, rounded = np.iinfo(dtype), ops.round(x / scale).astype(np.float32 if dtype.itemsize <= 2 else np.float64)
    return ops.clip(rounded + zero_point.astype(rounded.dtype), limits.min, limits.max).astype(dtype)


@register_expansion("dequantize")
def _expand_dequantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    wide = np.int32 if x.dtype.itemsize <= 2 else np.int64
    return (x.astype(wide) - zero_point.astype(wide)).astype(np.float32) * scale


@register_expansion("uniform")
def _expand_uniform(key: Tensor, *, shape: Shape) -> Tensor:
    counters = (ops.arange(dims.product(shape)) + 1).astype(np.uint64)
    bits = mix_bits(mix_bits(key.astype(np.uint64)) + counters * GOLDEN_GAMMA)
    return emit("reshape", (bits >> 40).astype(np.float32) * 2.0**-24, shape=shape)


@register_expansion("positions")
def _expand_positions(indices: Tensor, *, size: Dim) -> Tensor:
    indices = indices.astype(np.int64)
    require(to_dim(ops.all((indices >= -size) & (indices < size))), "an index is out of range for size {}", size)
    return ops.where(indices < 0, indices + size, indices)


@register_expansion("update_slice")
def _expand_update_slice(x: Tensor, update: Tensor, *, starts: Shape) -> Tensor:
    for axis, (start, size, extent) in enumerate(zip(starts, update.shape, x.shape, strict=True)):
        if size != extent:
            start = dims.select(dims.equal(size, 0), 0, start)  # An empty window may start anywhere.
            before, inside, after = ops.split(x, [start, size, extent - start - size], axis)
            return ops.concat([before, _expand_update_slice(inside, update, starts=starts), after], axis)
    return update


@register_expansion("cumulate")
def _expand_cumulate(x: Tensor, *, function: str, axis: int) -> Tensor:
    rows = ops.moveaxis(x, axis, 0)
    if rows.shape[0] == 0:
        return x
    initial = [ops.ones(rows.shape[1:], x.dtype)]
    _, products = build_counted_loop(
        rows.shape[0], lambda row, product: [product[0] * rows[row]] * 2, initial, key=function
    )
    return ops.moveaxis(products, 0, axis)


@register_expansion("normalize")
def _expand_normalize(x: Tensor, *, axes: tuple[int, ...], epsilon: float, center: bool) -> Tensor:
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    if center:
        wide = wide - ops.mean(wide, axes, keepdims=True)
    return (wide / ops.sqrt(ops.mean(wide * wide, axes, keepdims=True) + epsilon)).astype(x.dtype)


@register_expansion("resample")
def _expand_resample(x: Tensor, indices: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    return ops.sum(ops.take(x, indices, axis) * weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis)), axis + 1)


def _pad_spatial(x: Tensor, pads: Any, value: Any = 0) -> Tensor:
    return ops.pad(x, [(0, 0), *pads, (0, 0)], value=value)


def _iterate_taps(x: Tensor, window: Ints, strides: Ints, dilations: Ints) -> Iterator[tuple[Ints, Tensor]]:
    """Yield each tap of `window` with the strided slice of the padded `x` that it reads."""
    axes = zip(x.shape[1:-1], window, strides, dilations, strict=True)
    sizes = (x.shape[0], *((n - get_effective_kernel_size(taps, d)) // s + 1 for n, taps, s, d in axes), x.shape[-1])
    for tap in itertools.product(*map(range, window)):
        starts = (0, *(tap_index * dilation for tap_index, dilation in zip(tap, dilations, strict=True)), 0)
        yield tap, ops.window(x, starts, sizes, (1, *strides, 1))


@register_expansion("conv")
def _expand_conv(x: Tensor, filters: Tensor, *, groups: int, pads: Pads, **geometry: Any) -> Tensor:
    x = _pad_spatial(x, pads)
    if x.dtype.char in "ef":
        return ops.conv(x, filters, groups=groups, **geometry)
    *window, depth, count = filters.shape
    products = []
    for tap, tap_input in _iterate_taps(x, tuple(map(int, window)), **geometry):  # type: ignore[arg-type]
        rows = tap_input.reshape(dims.product(tap_input.shape[:-1]), groups, depth).swapaxes(0, 1)
        product = rows @ filters[tap].reshape(depth, groups, count // groups).swapaxes(0, 1)
        products.append(product.swapaxes(0, 1).reshape(*tap_input.shape[:-1], count))
    return functools.reduce(ops.add, products)


@register_expansion("conv_transpose")
def _expand_conv_transpose(
    x: Tensor, filters: Tensor, *, groups: int, strides: Ints, dilations: Ints, pads: Pads
) -> Tensor:
    if x.dtype.char in "ef":
        uncropped = ops.conv_transpose(x, filters, groups=groups, strides=strides, dilations=dilations)
    else:
        # Insert zeros between the input values, then convolve with the flipped filters.
        for axis, stride in enumerate(strides, 1):
            gaps = [(0, stride - 1 if padded_axis == axis + 1 else 0) for padded_axis in range(x.ndim + 1)]
            x = ops.pad(ops.expand_dims(x, axis + 1), gaps).reshape(replace_axis(x.shape, axis, x.shape[axis] * stride))
        axes = zip(filters.shape, dilations, strides, strict=False)
        margins = [
            (get_effective_kernel_size(taps, d) - 1, get_effective_kernel_size(taps, d) - stride)
            for taps, d, stride in axes
        ]
        flipped_filters = ops.flip(filters, range(len(strides)))
        uncropped = ops.conv(_pad_spatial(x, margins), flipped_filters, groups=groups, dilations=dilations)
    return _pad_spatial(uncropped, [(-before, -after) for before, after in pads])


@register_expansion("pool")
def _expand_pool(x: Tensor, *, function: str, pads: Pads, **geometry: Any) -> Tensor:
    def reduce_windows(combine: Callable[..., Tensor], values: Tensor, fill: Any = 0) -> Tensor:
        return functools.reduce(
            combine, (tap_input for _, tap_input in _iterate_taps(_pad_spatial(values, pads, fill), **geometry))
        )

    if function == "max":
        return reduce_windows(ops.maximum, x, get_identity("max", x.dtype))
    return reduce_windows(ops.add, x) / ops.maximum(
        reduce_windows(ops.add, ops.ones((1, *x.shape[1:-1], 1), x.dtype)), 1
    )


@register_expansion("tree_ensemble")
def _expand_tree_ensemble(x: Tensor, *, trees: Trees, function: str) -> Tensor:
    """Descend all trees one level per iteration. ONNX Runtime's tree operators refuse shared subtrees or float64."""
    references = ops.full((x.shape[0], len(trees.roots)), ops.asarray(trees.roots))

    def descend_level(_: Dim, carries: list[Tensor]) -> list[Tensor]:
        branches = ops.maximum(carries[0], 0)
        values = ops.take_along_axis(x, ops.take(trees.features, branches), axis=1)
        is_low = (values <= ops.take(trees.thresholds, branches)) | (
            ops.isnan(values) & ops.take(trees.is_nan_low, branches)
        )
        children = ops.take(trees.children.ravel(), 2 * branches + (~is_low).astype(np.int64))
        return [ops.where(carries[0] < 0, carries[0], children)]

    if depth := int(trees.depths.max(initial=0)):
        (references,) = build_counted_loop(depth, descend_level, [references], key=trees)
    values, reduce = ops.take(trees.leaf_values, -1 - references), ops.sum if function == "sum" else ops.max
    if trees.leaf_values.shape[1] == trees.target_count:
        return reduce(values, axis=1)
    bounds = np.searchsorted(trees.targets, np.arange(trees.target_count + 1)).tolist()
    return ops.concat([reduce(values[:, start:end], axis=1) for start, end in itertools.pairwise(bounds)], 1)


@register_expansion("fit_quantization")
def _expand_fit_quantization(x: Tensor, *, kept_axes: int) -> list[Tensor]:
    axes = tuple(range(kept_axes, x.ndim))
    low, high = (extreme(x, axis=axes, keepdims=kept_axes > 0) for extreme in (ops.min, ops.max))
    low, high = ops.minimum(low, 0), ops.maximum(high, 0)
    scale = ops.where(high == low, 1, (high - low) / UINT8_STEPS)
    return [scale, ops.clip(ops.round(-low / scale), 0, UINT8_STEPS).astype(np.int32)]
