"""The attribute types of the core operations.

`Operation.attributes` is a plain dict, and `operation.get_attributes(ConvAttributes)` gives it its static type.
With NNRT_VERIFY, the graph verifier checks each operation's attributes against the type in its definition.
"""

from collections.abc import Callable
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from nnrt.graph import Dim, Shape

type Pads = tuple[tuple[Dim, Dim], ...]
"""The padding before and after each axis."""
type OutputTypes = tuple[tuple[np.dtype[Any], tuple[Dim | None, ...]], ...]
"""The dtype and shape of each output. None is a size that is known only at run time."""


class NoAttributes(TypedDict):
    pass


class ShapeAttributes(TypedDict):
    shape: Shape


class DtypeAttributes(TypedDict):
    dtype: np.dtype[Any]


class AxisAttributes(TypedDict):
    axis: int


class SizeAttributes(TypedDict):
    size: Dim


class EmptyAttributes(ShapeAttributes, DtypeAttributes):
    pass


class FromDimsAttributes(ShapeAttributes, DtypeAttributes):
    values: tuple[Dim, ...]


class CheckAttributes(TypedDict):
    condition: Dim
    message: str
    values: tuple[Dim, ...]


class TransposeAttributes(TypedDict):
    axes: tuple[int, ...]


class UpdateSliceAttributes(TypedDict):
    starts: Shape


class SliceAttributes(UpdateSliceAttributes):
    sizes: Shape
    steps: Shape


class PadAttributes(TypedDict):
    pads: Pads


class ScatterAttributes(TypedDict):
    reduction: Literal["add", "multiply", "minimum", "maximum"] | None


class ReduceAttributes(TypedDict):
    function: Literal["sum", "prod", "mean", "min", "max"]
    axes: tuple[int, ...]


class ArgReduceAttributes(AxisAttributes):
    function: Literal["min", "max"]


class CumulateAttributes(AxisAttributes):
    function: Literal["sum", "prod"]


class SoftmaxAttributes(AxisAttributes):
    log: bool


class NormalizeAttributes(TypedDict):
    axes: tuple[int, ...]
    epsilon: float
    center: bool


class TopKAttributes(TypedDict):
    count: Dim
    largest: bool


class SuppressionAttributes(TypedDict):
    limit: Dim
    is_iou_inclusive: bool
    is_score_inclusive: bool


SamplingPadding = Literal["zeros", "border", "reflection"]


class GridSampleAttributes(TypedDict):
    mode: Literal["nearest", "linear", "cubic"]
    padding: SamplingPadding
    align_corners: bool


class WindowAttributes(TypedDict):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads


class ConvAttributes(WindowAttributes):
    groups: int


class PoolAttributes(WindowAttributes):
    function: Literal["max", "average"]
    window: Shape


class FitQuantizationAttributes(TypedDict):
    kept_axes: int


class DequantizeBlocksAttributes(TypedDict):
    bits: int
    block: int
    depth: int
    allows_int8_input: bool


class RangedAttentionAttributes(TypedDict):
    scale: float
    softcap: float
    masked_score: float
    zeroes_nan_weights: bool


class RotaryAttributes(TypedDict):
    pair_count: Dim
    is_interleaved: bool


class UpdateCacheAttributes(TypedDict):
    axis: int
    length: Dim
    min_start: NotRequired[Dim]
    """A lower bound of the offsets, which tells whether earlier rows may be overwritten. The default is 0."""


class StoreCacheAttributes(TypedDict):
    layer: int
    length: Dim


class WhileAttributes(TypedDict):
    is_user_loop: NotRequired[bool]
    """False for a loop that nnrt introduced, which is exempt from `loop_timeout`. The default is True."""


class CallbackAttributes(TypedDict):
    """An extension's callback has `types`. A delegate call to a device has the other optional keys instead."""

    name: str
    function: Callable[..., Any]
    types: NotRequired[OutputTypes]
    device: NotRequired[str]
    model: NotRequired[Any]
    recover: NotRequired[Callable[..., Any]]
    create_runner: NotRequired[Callable[..., Any]]
    calls: NotRequired[list[Any]]


class NativeAttributes(TypedDict):
    name: str
    types: OutputTypes
    address: int
    owner: object
    """Keeps the function at `address` alive."""


class ExtensionAttributes(TypedDict):
    name: str
    types: OutputTypes
    onnx: NotRequired[Any]
    """The original node, if the operation is an ONNX operator that nnrt does not support."""
