"""Lowers the experimental operators that ONNX removed, with ONNX Runtime's semantics. Windows ML models use them."""

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.activations import resolve_activations
from nnrt.frontends.onnx.operators.shapes import lower_slice
from nnrt.graph import dims
from nnrt.ir.builder import require
from nnrt.ir.operations.movement import reshape_along_axis
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

register_lowering("DynamicSlice")(lambda node, x, starts, ends, axes=None: lower_slice(node, x, starts, ends, axes))
register_lowering("Scale")(lambda node, x: x * node.get("scale", 1.0))


@register_lowering("Affine", "ParametricSoftplus", "ScaledTanh")
def _lower_activation(node: Node, x: Tensor) -> Tensor:
    parameters = ([node[name]] if name in node.attributes else [] for name in ("alpha", "beta"))
    return resolve_activations([node.operation.kind], *parameters)[0](x)


@register_lowering("ImageScaler")
def _lower_image_scaler(node: Node, x: Tensor) -> Tensor:
    scaled = x * node.get("scale", 1.0)
    if "bias" not in node.attributes:
        return scaled
    unify_sizes(len(node["bias"]), x.shape[1], "the numbers of biases and of channels")
    return scaled + reshape_along_axis(ops.asarray(node["bias"], x.dtype), 1, x.ndim)


@register_lowering("Crop")
def _lower_crop(node: Node, x: Tensor) -> Tensor:
    """The attribute `scale` is the result's height and width, and overrides the bottom and right borders."""
    border = node["border"]
    if x.ndim != 4 or len(border) != 4 or min(border) < 0:
        raise ModelError(f"expected an input of rank 4 and 4 nonnegative borders, got {x.shape} and {border}")
    left, top, right, bottom = border
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    require(dims.all_of(height >= 0, width >= 0), "the cropped height and width, {} and {}, are invalid", height, width)
    return ops.slice_axis(ops.slice_axis(x, 2, top, height), 3, left, width)
