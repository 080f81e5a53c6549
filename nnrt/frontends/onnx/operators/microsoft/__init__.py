"""Lowers ONNX Runtime's contrib operators, most of which are in the com.microsoft domain."""
