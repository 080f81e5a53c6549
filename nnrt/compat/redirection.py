"""Redirects other programs' imports of ONNX Runtime and LiteRT to `nnrt.compat`."""

from nnrt.io.import_redirection import set_redirection


def install() -> None:
    """Make later imports of `onnxruntime`, `ai_edge_litert.interpreter` and `tflite_runtime.interpreter` give nnrt's.

    The real packages need not be installed. A module that has already imported one of them keeps it.
    """
    set_redirection(True)


def uninstall() -> None:
    """Undo `install` for later imports."""
    set_redirection(False)
