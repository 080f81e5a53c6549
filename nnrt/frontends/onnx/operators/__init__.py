"""Lowers ONNX operators to core operations. Importing a family's module registers its lowerings in `LOWERINGS`."""

import functools
import importlib

from nnrt.frontends.onnx.node import LOWERINGS, Lowering
from nnrt.frontends.onnx.schemas import ML

# The frequent operators of the later families, for which the earlier ones need not be imported.
_FAMILIES_BY_KIND = {
    **dict.fromkeys(("Gemm", "MatMul"), "linear"),
    **dict.fromkeys(("Conv", "GlobalAveragePool", "MaxPool"), "windows"),
    **dict.fromkeys(("BatchNormalization", "LayerNormalization"), "normalization"),
    "Gather": "indexing",
    **dict.fromkeys(("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"), "quantization"),
    "Resize": "images",
    **dict.fromkeys(("If", "Loop"), "control_flow"),
}
# Most models need only the first few. Every other module of this package is searched after these.
_COMMON_FAMILIES = (
    "elementwise",
    "shapes",
    "reduction",
    "linear",
    "windows",
    "normalization",
    "indexing",
    "quantization",
    "images",
    "microsoft.fused",
    "microsoft.group_query_attention",
    "microsoft.block_quantized",
    "control_flow",
)
_ML_FAMILIES = ("ml.trees", "ml.encoders", "ml.preprocessing", "ml.linear")


def find_lowering(domain: str, kind: str) -> Lowering | None:
    """Return the lowering of an operator, or None. Families are imported until one has registered it."""
    key = domain, kind
    if key in LOWERINGS:
        return LOWERINGS[key]
    known_families = (_FAMILIES_BY_KIND[kind],) if kind in _FAMILIES_BY_KIND else ()
    for family in (*known_families, *(_ML_FAMILIES if domain == ML else _COMMON_FAMILIES)):
        importlib.import_module(f"{__name__}.{family}")
        if key in LOWERINGS:
            return LOWERINGS[key]
    import_all_families()
    return LOWERINGS.get(key)


@functools.cache
def import_all_families() -> None:
    import pkgutil

    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
