"""The TFLite front end. Importing an operator family's module registers its operators in `LOWERINGS`."""

# ruff: noqa: F401
from nnrt.frontends.tflite import (
    control,
    conversion,
    detection,
    elementwise,
    layers,
    movement,
    random,
    recurrent,
    reduction,
    spectral,
    stablehlo,
)
from nnrt.frontends.tflite.lowering import CUSTOM_LOWERINGS, LOWERINGS, list_unsupported_operators, lower_model
from nnrt.frontends.tflite.reader import read_model

__all__ = ["CUSTOM_LOWERINGS", "LOWERINGS", "list_unsupported_operators", "lower_model", "read_model"]
