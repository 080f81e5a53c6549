"""nnrt's `tflite_runtime`, which is LiteRT's former name."""

__version__ = "2.14.0"
