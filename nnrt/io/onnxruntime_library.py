"""Imports the optional onnxruntime package with its usage reporting off, and never `nnrt.compat` in its place."""

import functools
import importlib
import os
from typing import Any

from nnrt.errors import UnsupportedError
from nnrt.io.import_redirection import use_real_packages


@functools.cache
def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.
    try:
        with use_real_packages():
            onnxruntime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise UnsupportedError("ONNX Runtime is not installed: pip install onnxruntime") from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_session_options(threads: int | None) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = 4  # Failures are raised, and need not be printed as well.
    options.intra_op_num_threads = threads or 0
    # Each step has a pool of its own, which would spin while the next step runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # By default it quantizes the activations that are multiplied by quantized weights.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return options
