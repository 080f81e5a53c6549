"""Separable image resizing. The index and weight tables fold to constants if the sizes are static."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import DTypeLike

from nnrt.errors import ModelError
from nnrt.graph import Dim, dims
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike, arange, asarray
from nnrt.ir.operations.indexing import take
from nnrt.ir.operations.movement import broadcast_to, expand_dims, reshape, reshape_along_axis
from nnrt.ir.operations.spatial import resample
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor

_REAL = np.float32
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
    "tf_crop_and_resize",
    "tf_half_pixel_align_corners",
)
_ROUNDINGS = ("floor", "ceil", "floor_unless_shrinking", "round_prefer_floor", "round_prefer_ceil")
_TIE_TOLERANCE = 1e-6  # ONNX Runtime's tolerance for the rounding error of a float32 scale such as 0.3.
# The (coordinates, rounding) pairs for which nearest upsampling by an integer factor repeats each value.
_REPEATING_MODES = {
    ("asymmetric", "floor"),
    ("asymmetric", "floor_unless_shrinking"),
    ("tf_half_pixel_for_nn", "floor"),
    *((name, rounding) for name in _COORDINATES[:3] for rounding in ("round_prefer_floor", "round_prefer_ceil")),
}


class Ratio(NamedTuple):
    """An exact rational scale."""

    numerator: Dim
    denominator: Dim


class _ResizeAxis(Struct, frozen=True):
    """The resize of one axis from `input_size` to `output_size`."""

    input_size: Dim
    output_size: Dim
    scale: Tensor | Ratio
    crop: tuple[TensorLike, TensorLike]

    def find_integer_factor(self) -> int | None:
        """Return the upsampling factor if it is provably an integer, else None."""
        factor = dims.floor_divide(
            self.output_size, dims.maximum(self.input_size, 1) if isinstance(self.input_size, int) else self.input_size
        )
        factor = dims.get_bounds(factor)[1]
        if isinstance(self.scale, Ratio):
            is_scale_equal = self.scale.numerator == self.scale.denominator * factor
        else:
            is_scale_equal = self.scale.value is not None and bool(self.scale.value == factor)
        return factor if factor > 0 and self.input_size * factor == self.output_size and is_scale_equal else None

    def compute_scale(self, dtype: DTypeLike) -> Tensor:
        if isinstance(self.scale, Ratio):
            return asarray(self.scale.numerator, dtype) / asarray(self.scale.denominator, dtype)
        return self.scale.astype(dtype)

    def compute_positions(self, coordinates: str, dtype: DTypeLike, tensorflow_arithmetic: bool) -> Tensor:
        """Return the input coordinate of each output index. Ties are exact if the scale is a binary fraction."""
        index, input_size, output_size = (
            arange(self.output_size).astype(dtype),
            asarray(self.input_size, dtype),
            asarray(self.output_size, dtype),
        )
        interval_count = ew.maximum(output_size - 1, 1)

        def apply_inverse_scale(position: Tensor) -> Tensor:
            return (
                position * (input_size / output_size) if tensorflow_arithmetic else position / self.compute_scale(dtype)
            )

        match coordinates:
            case "asymmetric":
                return apply_inverse_scale(index)
            case "tf_half_pixel_for_nn":
                return apply_inverse_scale(index + 0.5)
            case "align_corners":
                return (
                    index * ((input_size - 1) / interval_count)
                    if tensorflow_arithmetic
                    else index * (input_size - 1) / interval_count
                )
            case "tf_half_pixel_align_corners":
                return (index + 0.5) * ew.where(output_size > 1, (input_size - 1) / interval_count, input_size)
            case "tf_crop_and_resize":
                start, end = (asarray(edge, dtype) for edge in self.crop)
                steps = index * (end - start) * (input_size - 1) / interval_count
                return ew.where(
                    output_size > 1, steps + (input_size - 1) * start, (input_size - 1) * (start + end) * 0.5
                )
            case "half_pixel_symmetric":
                return apply_inverse_scale(index + 0.5 - output_size / 2) + (input_size - 1) / 2
        centered = apply_inverse_scale(index + 0.5) - 0.5
        return ew.where(output_size > 1, centered, 0) if coordinates == "pytorch_half_pixel" else centered

    def compute_exact_positions(self, coordinates: str) -> tuple[Tensor, Dim] | None:
        """Return the coordinates as int64 numerators and a common denominator, or None if they involve a float."""
        if not isinstance(self.scale, Ratio):
            return None
        index, (numerator, denominator) = arange(self.output_size), self.scale
        centers = (index * 2 + 1) * denominator
        match coordinates:
            case "asymmetric":
                return index * denominator, numerator
            case "tf_half_pixel_for_nn":
                return centers, 2 * numerator
            case "align_corners":
                return index * (self.input_size - 1), dims.maximum(self.output_size - 1, 1)
            case "half_pixel":
                return centers - numerator, 2 * numerator
            case "pytorch_half_pixel":
                return (centers - numerator) * dims.less(1, self.output_size), 2 * numerator
            case "half_pixel_symmetric":
                return centers + ((self.input_size - 1) * numerator - self.output_size * denominator), 2 * numerator
        return None

    def find_nearest_indices(self, coordinates: str, rounding: str, tensorflow_arithmetic: bool) -> Tensor:
        """Return the input index that each output index copies."""
        if not tensorflow_arithmetic and (exact := self.compute_exact_positions(coordinates)):
            numerators, denominator = exact
            lower = ew.floor_divide(numerators, denominator)
            remainder = numerators - lower * denominator
            is_above_half, is_below_half = remainder * 2 > denominator, remainder * 2 < denominator
        else:
            positions = self.compute_positions(coordinates, _REAL, tensorflow_arithmetic)
            lower, tolerance = ew.floor(positions), 0 if tensorflow_arithmetic else _TIE_TOLERANCE
            remainder = positions - lower
            is_above_half, is_below_half = remainder > 0.5 + tolerance, remainder < 0.5 - tolerance
        match rounding:
            case "floor":
                return _clamp_indices(lower, self.input_size)
            case "ceil":
                rounds_up = remainder > 0
            case "floor_unless_shrinking":
                rounds_up = ew.logical_and(remainder > 0, ew.less(self.output_size, self.input_size))
            case "round_prefer_floor":
                rounds_up = is_above_half
            case _:
                rounds_up = ~is_below_half
        return _clamp_indices(ew.where(rounds_up, lower + 1, lower), self.input_size)

    def compute_filter_stretch(self, dtype: DTypeLike) -> Tensor:
        """Return the factor by which antialiasing widens the filter support."""
        return ew.maximum(1 / self.compute_scale(dtype), 1)


def _evaluate_filter(distance: Tensor, mode: str, a: float) -> Tensor:
    if mode == "linear":
        return ew.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ew.where(distance <= 1, near, ew.where(distance < 2, far, 0))


def compute_filter_taps(
    positions: Tensor, mode: str, cubic_coefficient: float = -0.75, stretch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the integer coordinates around `positions` and their "linear" or "cubic" weights, on a new last axis."""
    radius = _RADII[mode] if stretch is None else to_dim(ew.ceil(stretch * _RADII[mode]).astype(np.int64))
    taps = expand_dims(ew.floor(positions), -1) + arange(1 - radius, 1 + radius).astype(positions.dtype)
    distances = ew.abs(taps - expand_dims(positions, -1))
    return taps, _evaluate_filter(distances if stretch is None else distances / stretch, mode, cubic_coefficient)


def _clamp_indices(positions: Tensor, size: Dim) -> Tensor:
    return ew.clip(positions.astype(np.int64), 0, size - 1)


def _repeat_values(x: Tensor, factors: Mapping[int, int]) -> Tensor:
    expanded = expand_dims(x, [axis + 1 + offset for offset, axis in enumerate(sorted(factors))])
    broadcast_shape = [
        n for axis, size in enumerate(x.shape) for n in ([size, factors[axis]] if axis in factors else [size])
    ]
    return reshape(
        broadcast_to(expanded, broadcast_shape), [size * factors.get(axis, 1) for axis, size in enumerate(x.shape)]
    )


def resize(
    x: TensorLike,
    sizes: Mapping[int, TensorLike],
    mode: str = "linear",
    *,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    scales: Mapping[int, TensorLike | Ratio] | None = None,
    crops: Mapping[int, tuple[TensorLike, TensorLike]] | None = None,
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    outside_value: float = 0.0,
    tensorflow_arithmetic: bool = False,
) -> Tensor:
    """Resize each axis of `x` that is a key of `sizes`. `mode` is "nearest", "linear" or "cubic".

    The options are those of ONNX's Resize, where `rounding` is `nearest_mode`, or the "floor_unless_shrinking" of
    opset 10. Integers are interpolated as floats and rounded.

    Rounding errors can change the nearest index, so an axis without a float in `scales` computes it in exact integer
    arithmetic. With `tensorflow_arithmetic`, coordinates are multiplied by input size / output size in float32 instead.
    """
    x = asarray(x)
    for value, choices in ((mode, _RADII), (coordinates, _COORDINATES), (rounding, _ROUNDINGS)):
        if value not in choices:
            raise ModelError(f"expected one of {list(choices)}, got {value!r}")
    if x.dtype == bool and mode != "nearest":
        raise ModelError(f"booleans can be resized only by nearest values, not by {mode} interpolation")
    is_cropped, axes = coordinates == "tf_crop_and_resize", {}
    for axis, size in sizes.items():
        input_size, output_size = x.shape[normalize_axis(axis, x.ndim)], to_dim(size)
        scale_argument = (scales or {}).get(axis, Ratio(output_size, input_size))
        scale = scale_argument if isinstance(scale_argument, Ratio) else asarray(scale_argument, _REAL)
        resize_axis = _ResizeAxis(input_size, output_size, scale, (crops or {}).get(axis, (0.0, 1.0)))
        if resize_axis.find_integer_factor() != 1 or (is_cropped and axis in (crops or {})):
            axes[axis % x.ndim] = resize_axis

    if mode == "nearest" and (coordinates, rounding) in _REPEATING_MODES:
        factors = {axis: factor for axis, resize_axis in axes.items() if (factor := resize_axis.find_integer_factor())}
        x, axes = (
            _repeat_values(x, factors),
            {axis: resize_axis for axis, resize_axis in axes.items() if axis not in factors},
        )
    dtype = np.result_type(x.dtype, _REAL) if mode != "nearest" else np.dtype(_REAL)  # float64 for 32-bit integers.
    result = x if mode == "nearest" or x.dtype.kind == "f" or not axes else x.astype(dtype)
    is_outside = asarray(False)
    # Inner axes cost more to resample, so they are resampled while the tensor is smallest.
    is_downsampling = all(
        dims.is_provably_true(resize_axis.output_size <= resize_axis.input_size) for resize_axis in axes.values()
    )
    for axis, resize_axis in sorted(axes.items(), reverse=not is_downsampling):
        if mode == "nearest":
            result = take(result, resize_axis.find_nearest_indices(coordinates, rounding, tensorflow_arithmetic), axis)
        else:
            positions = resize_axis.compute_positions(coordinates, dtype, tensorflow_arithmetic)
            taps, weights = compute_filter_taps(
                positions, mode, cubic_coefficient, resize_axis.compute_filter_stretch(dtype) if antialias else None
            )
            if exclude_outside:
                weights = ew.where((taps >= 0) & (taps < resize_axis.input_size), weights, 0)
            if exclude_outside or antialias:
                weights = weights / reduction.sum(weights, -1, keepdims=True)
            result = resample(result, _clamp_indices(taps, resize_axis.input_size), weights, axis)
        if is_cropped:
            positions = resize_axis.compute_positions(coordinates, dtype, tensorflow_arithmetic)
            is_axis_outside = (positions < 0) | (positions > resize_axis.input_size - 1)
            is_outside = is_outside | reshape_along_axis(is_axis_outside, axis, x.ndim)
    result = ew.where(is_outside, asarray(outside_value, result.dtype), result)
    if result.dtype == x.dtype:
        return result
    limits = np.iinfo(x.dtype)
    # The maximum of a 64-bit type rounds up to a float64 that the type does not hold.
    highest = float(limits.max) if limits.bits < 64 else math.nextafter(limits.max, 0)
    return ew.clip(ew.round(result), float(limits.min), highest).astype(x.dtype)


def resize_image(x: Tensor, size: Sequence[Dim], mode: str, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    """Resize channels-last `x` to the (height, width) `size` as TensorFlow does. `mode` is "linear" or "nearest"."""
    if align_corners and half_pixel_centers:
        if mode == "linear":
            raise ModelError("align_corners and half_pixel_centers cannot both be true in a bilinear resize")
        coordinates = "tf_half_pixel_align_corners"
    elif align_corners:
        coordinates = "align_corners"
    elif half_pixel_centers:
        coordinates = "half_pixel" if mode == "linear" else "tf_half_pixel_for_nn"
    else:
        coordinates = "asymmetric"
    rounding = "round_prefer_ceil" if align_corners else "floor"
    sizes = {1: size[0], 2: size[1]}
    return resize(x, sizes, mode, coordinates=coordinates, rounding=rounding, tensorflow_arithmetic=True)
