"""Exports models to ONNX, for `Model.save` and for the steps that `OnnxRuntimeDevice` runs."""

from nnrt.export.graphs import is_exportable
from nnrt.export.models import ExportedModel, save_model

__all__ = ["ExportedModel", "is_exportable", "save_model"]
