"""The NNAPI model-building API: operands and operations are added by index, and the finished model is validated."""

from nnrt.frontends.nnapi.specification.enumerations import FuseCode, OperandType, OperationType, PaddingCode
from nnrt.nnapi.builder import ModelBuilder

__all__ = ["FuseCode", "ModelBuilder", "OperandType", "OperationType", "PaddingCode"]
