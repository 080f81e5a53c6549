"""Convolution, pooling and resampling over any number of spatial axes.

Images are channels last: (batch, *spatial, channels). Filters are (*window, channels / groups, filters).
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, Shape, dims
from nnrt.ir.attributes import AxisAttributes, ConvAttributes, Pads, PoolAttributes
from nnrt.ir.builder import emit, evaluate_operation, require
from nnrt.ir.operations.creation import TensorLike, as_shape, asarray, promote_operands, require_sizes
from nnrt.ir.operations.reduction import get_identity, widen_for_accumulation
from nnrt.ir.registry import TensorType, define_operation, document_function
from nnrt.ir.scalars import require_static_dim
from nnrt.ir.shapes import normalize_axis, replace_axis, unify_dtypes, unify_sizes
from nnrt.ir.tensor import Tensor

type Ints = tuple[int, ...]
type PadsLike = str | Sequence[Sequence[Dim]]
"""A (before, after) pair per spatial axis, "valid", "same" (odd padding at the end) or "same_lower" (at the start)."""
_NUMPY_CALL_OVERHEAD = 2000


def get_effective_kernel_size(window: Dim, dilation: int) -> Dim:
    """Return the number of input positions that a dilated window spans."""
    return (window - 1) * dilation + 1


def compute_same_padding(size: Dim, span: Dim, stride: int) -> Dim:
    """Return the total padding with which a window of effective size `span` gives `ceil(size / stride)` outputs."""
    return dims.maximum((dims.ceil_divide(size, stride) - 1) * stride + span - size, 0)


def _check_geometry(x: Operand, window: Shape, strides: Ints, dilations: Ints, pads: Pads) -> None:
    if not x.ndim - 2 == len(window) == len(strides) == len(dilations) == len(pads) or not window:
        raise ModelError(f"window {window}, strides {strides}, dilations {dilations} and pads {pads} do not fit {x}")
    bounds = [bound for step in {*window, *strides, *dilations} for bound in dims.get_bounds(step)]
    if min(bounds) < 1 or max(bounds) > dims.MAX_SIZE:
        raise ModelError(f"window {window}, strides {strides} and dilations {dilations} must be positive")


def _infer_window_output_sizes(x: Operand, window: Shape, strides: Ints, dilations: Ints, pads: Pads) -> Shape:
    _check_geometry(x, window, strides, dilations, pads)
    sizes = []
    for size, taps, stride, dilation, pair in zip(x.shape[1:-1], window, strides, dilations, pads, strict=True):
        padded, span = size + sum(require_sizes(pair)), get_effective_kernel_size(taps, dilation)
        require(padded + stride >= span, "a window of {} does not fit a padded size of {}", span, padded)
        sizes.append((padded - span) // stride + 1)
    return tuple(sizes)


def _infer_filter_count(x: Operand, filters: Operand, groups: int) -> Dim:
    if groups < 1 or filters.ndim != x.ndim or x.ndim < 3:
        raise ModelError(f"filters {filters} in {groups} groups do not fit {x}")
    unify_sizes(x.shape[-1], filters.shape[-2] * groups, "the channels of the input and of the filters")
    require(dims.equal(filters.shape[-1] % groups, 0), "{} filters do not form {} groups", filters.shape[-1], groups)
    return filters.shape[-1]


def _infer_conv(x: Operand, filters: Operand, *, groups: int, **geometry: Any) -> TensorType:
    count = _infer_filter_count(x, filters, groups)
    return unify_dtypes(x, filters, kinds="if"), (
        x.shape[0],
        *_infer_window_output_sizes(x, filters.shape[:-2], **geometry),
        count,
    )


def _infer_conv_transpose(
    x: Operand, filters: Operand, *, groups: int, strides: Ints, dilations: Ints, pads: Pads
) -> TensorType:
    count = _infer_filter_count(x, filters, groups)
    _check_geometry(x, filters.shape[:-2], strides, dilations, pads)
    axes = zip(x.shape[1:-1], filters.shape, strides, dilations, pads, strict=False)
    sizes = tuple(
        (size - 1) * stride + get_effective_kernel_size(taps, dilation) - sum(pair)
        for size, taps, stride, dilation, pair in axes
    )
    return unify_dtypes(x, filters, kinds="if"), (x.shape[0], *require_sizes(sizes), count)


def _infer_pool(x: Operand, *, function: str, **geometry: Any) -> TensorType:
    return unify_dtypes(x, kinds="iuf" if function == "max" else "f"), (
        x.shape[0],
        *_infer_window_output_sizes(x, **geometry),
        x.shape[-1],
    )


def _iterate_taps(
    padded: np.ndarray, window: Ints, strides: Ints, dilations: Ints
) -> Iterator[tuple[Ints, np.ndarray]]:
    """Yield each tap of the window, with the strided view of `padded` that it reads."""
    for tap in itertools.product(*map(range, window)):
        axes = zip(padded.shape[1:-1], tap, window, strides, dilations, strict=True)
        slices = (slice(t * d, max(size - (taps - 1 - t) * d, 0), s) for size, t, taps, s, d in axes)
        yield tap, padded[(slice(None), *slices)]


def _pad_spatial_axes(x: np.ndarray, pads: Any, fill: Any = 0) -> np.ndarray:
    return np.pad(x, ((0, 0), *pads, (0, 0)), constant_values=fill)


def _multiply_by_group(x: np.ndarray, weights: np.ndarray, groups: int) -> np.ndarray:
    (depth, count), rows = weights.shape, math.prod(x.shape[:-1])
    x_by_group = x.reshape(rows, groups, depth).swapaxes(0, 1)
    by_group = x_by_group @ weights.reshape(depth, groups, count // groups).swapaxes(0, 1)
    return by_group.swapaxes(0, 1).reshape(*x.shape[:-1], count)


def _evaluate_conv(
    x: np.ndarray, filters: np.ndarray, *, groups: int, strides: Ints, dilations: Ints, pads: Any
) -> Any:
    taps = _iterate_taps(_pad_spatial_axes(widen_for_accumulation(x), pads), filters.shape[:-2], strides, dilations)
    return sum(_multiply_by_group(view, widen_for_accumulation(filters[tap]), groups) for tap, view in taps)


def _evaluate_conv_transpose(
    x: np.ndarray, filters: np.ndarray, *, groups: int, strides: Ints, dilations: Ints, pads: Any
) -> np.ndarray:
    x, window = widen_for_accumulation(x), filters.shape[:-2]
    sizes = [
        (n - 1) * s + (taps - 1) * d + 1
        for n, s, taps, d in zip(x.shape[1:-1], strides, window, dilations, strict=True)
    ]
    uncropped = np.zeros((len(x), *sizes, filters.shape[-1]), x.dtype)
    for tap, view in _iterate_taps(uncropped, window, strides, dilations):
        view += _multiply_by_group(x, widen_for_accumulation(filters[tap]), groups)
    uncropped = _pad_spatial_axes(uncropped, [(max(-before, 0), max(-after, 0)) for before, after in pads])
    crop_slices = (
        slice(max(before, 0), size - max(after, 0))
        for size, (before, after) in zip(uncropped.shape[1:-1], pads, strict=True)
    )
    return uncropped[(slice(None), *crop_slices)]


def _evaluate_pool(x: np.ndarray, *, function: str, pads: Any, **geometry: Any) -> np.ndarray:
    def get_tap_views(values: np.ndarray, fill: Any = 0) -> list[np.ndarray]:
        return [view for _, view in _iterate_taps(_pad_spatial_axes(values, pads, fill), **geometry)]

    if function == "max":
        return np.maximum.reduce(get_tap_views(x, get_identity("max", x.dtype)))
    tap_counts = sum(get_tap_views(np.ones(x.shape)))
    return sum(get_tap_views(widen_for_accumulation(x))) / np.maximum(tap_counts, 1)


def _infer_resample(x: Operand, indices: Operand, weights: Operand, *, axis: int) -> TensorType:
    if indices.ndim != 2 or weights.ndim != 2 or indices.dtype != np.int64:
        raise ModelError(f"expected tables of int64 indices and of weights, got {indices} and {weights}")
    for a, b in zip(indices.shape, weights.shape, strict=True):
        unify_sizes(a, b, "the sizes of the indices and of the weights")
    return unify_dtypes(x, weights, kinds="f"), replace_axis(x.shape, axis, indices.shape[0])


def _evaluate_resample(x: np.ndarray, indices: np.ndarray, weights: np.ndarray, *, axis: int) -> np.ndarray:
    total = np.zeros((*x.shape[:axis], len(indices), *x.shape[axis + 1 :]))
    for tap_indices, tap_weights in zip(indices.T, weights.T.astype(np.float64), strict=True):
        (gathered,) = evaluate_operation("take", [x, tap_indices], {"axis": axis}, [x.dtype])
        factors = tap_weights.reshape(-1, *(1,) * (x.ndim - 1 - axis))
        total += (gathered if factors.all() else np.where(factors == 0, 0, gathered)) * factors
    return total


def _estimate_work(
    x: Any, filters: Any = None, *, strides: Ints, dilations: Ints, pads: Any, window: Ints = (), **_: Any
) -> int:
    """Return an upper bound on the evaluation cost: each tap reads a padded image that is upsampled by the strides."""
    window, channels = window or filters.shape[:-2], max(x.shape[-1], filters.shape[-1] if filters is not None else 1)
    axes = zip(x.shape[1:-1], window, strides, dilations, pads, strict=True)
    extents = (size * stride + taps * dilation + sum(map(abs, pair)) for size, taps, stride, dilation, pair in axes)
    return math.prod(window) * (x.shape[0] * math.prod(extents) * channels + _NUMPY_CALL_OVERHEAD)


define_operation(
    "conv",
    _infer_conv,
    _evaluate_conv,
    estimate_folding_work=_estimate_work,
    attributes=ConvAttributes,
    description="(x, filters): channels-last convolution. `filters` is (*window, channels / groups, outputs).",
)
define_operation(
    "conv_transpose",
    _infer_conv_transpose,
    _evaluate_conv_transpose,
    estimate_folding_work=_estimate_work,
    attributes=ConvAttributes,
    description="(x, filters): channels-last transposed convolution. `pads` crop the output.",
)
define_operation(
    "pool",
    _infer_pool,
    _evaluate_pool,
    estimate_folding_work=_estimate_work,
    attributes=PoolAttributes,
    description="(x): the maximum or average of each `window` of channels-last `x`, excluding padding.",
)
define_operation(
    "resample",
    _infer_resample,
    _evaluate_resample,
    attributes=AxisAttributes,
    description="(x, indices, weights): along `axis`, output `i` is `sum(weights[i] * x[indices[i]])`.",
)


def _expand_per_axis(value: int | Sequence[int], count: int) -> Ints:
    return tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),) * count


def _make_window_attributes(x: Tensor, window: Shape, strides: Any, dilations: Any, pads: PadsLike) -> dict[str, Any]:
    strides, dilations = _expand_per_axis(strides, len(window)), _expand_per_axis(dilations, len(window))
    pairs: Any = ((0, 0),) * len(window) if isinstance(pads, str) else tuple(map(as_shape, pads))
    _check_geometry(x, window, strides, dilations, pairs)
    if pads in ("same", "same_lower"):
        axes = zip(x.shape[1:-1], window, strides, dilations, strict=True)
        totals = [compute_same_padding(n, get_effective_kernel_size(taps, d), s) for n, taps, s, d in axes]
        pairs = tuple((total // 2, total - total // 2)[:: 1 if pads == "same" else -1] for total in totals)
    elif isinstance(pads, str) and pads != "valid":
        raise ModelError(f"expected pads 'valid', 'same', 'same_lower' or a sequence of pairs, got {pads!r}")
    return {"strides": strides, "dilations": dilations, "pads": pairs}


def _emit_convolution(
    kind: str, x: TensorLike, filters: TensorLike, bias: TensorLike, groups: int, *geometry: Any
) -> Tensor:
    x, filters = promote_operands(x, filters)
    window = tuple(require_static_dim(size, "the shape of the filters") for size in filters.shape)[:-2]
    result = emit(kind, x, filters, groups=int(groups), **_make_window_attributes(x, window, *geometry))
    return result if bias is None else result + bias


def conv(
    x: TensorLike,
    filters: TensorLike,
    bias: TensorLike = None,
    *,
    strides: int | Sequence[int] = 1,
    dilations: int | Sequence[int] = 1,
    pads: PadsLike = "valid",
    groups: int = 1,
) -> Tensor:
    """Return the convolution of `x`, (batch, *spatial, channels), with `filters`, plus `bias`.

    `filters` is (*window, channels / groups, output channels). `pads` is "valid", "same", "same_lower", or a
    (before, after) pair for each spatial axis.
    """
    return _emit_convolution("conv", x, filters, bias, groups, strides, dilations, pads)


def conv_transpose(
    x: TensorLike,
    filters: TensorLike,
    bias: TensorLike = None,
    *,
    strides: int | Sequence[int] = 1,
    dilations: int | Sequence[int] = 1,
    pads: Sequence[Sequence[Dim]] | None = None,
    groups: int = 1,
) -> Tensor:
    """Return the transposed convolution of `x` with `filters`, plus `bias`, in the layouts of `conv`.

    Each input position adds its product with the filters to a window of the result. `pads` crop the result, and
    negative ones extend it.
    """
    return _emit_convolution("conv_transpose", x, filters, bias, groups, strides, dilations, pads or "valid")


def _make_pool_function(function: str, meaning: str) -> Callable[..., Tensor]:
    def pool(
        x: TensorLike,
        window: Sequence[int],
        *,
        strides: int | Sequence[int] = 1,
        dilations: int | Sequence[int] = 1,
        pads: PadsLike = "valid",
    ) -> Tensor:
        x, window = asarray(x), tuple(map(int, window))
        return emit(
            "pool", x, function=function, window=window, **_make_window_attributes(x, window, strides, dilations, pads)
        )

    docstring = f"Return the {meaning} of each `window` of `x`, (batch, *spatial, channels). Padding is excluded."
    return document_function(pool, f"{function}_pool", docstring)


max_pool, average_pool = _make_pool_function("max", "maximum"), _make_pool_function("average", "mean")


def resample(x: TensorLike, indices: TensorLike, weights: TensorLike, axis: int) -> Tensor:
    """Return the tensor whose entry `i` along `axis` is the sum over `t` of `weights[i, t] * x[indices[i, t]]`."""
    x = asarray(x)
    return emit("resample", x, asarray(indices, np.int64), asarray(weights, x.dtype), axis=normalize_axis(axis, x.ndim))
