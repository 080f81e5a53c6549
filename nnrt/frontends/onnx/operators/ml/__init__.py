"""Lowers the operators of the `ai.onnx.ml` domain: classical models and their preprocessing."""
