"""Implements `onnx.backend`. The module itself is the backend, as `onnx.backend.test.BackendTest` expects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from nnrt.errors import UnsupportedError
from nnrt.frontends import dispatch
from nnrt.frontends.onnx.schemas import ML, NEWEST_ML_OPSET
from nnrt.model import load
from nnrt.outputs import Outputs
from nnrt.runtime import Runtime


class BackendRep(base.BackendRep):
    """A model loaded by `prepare`. The attribute `runtime` is the underlying `nnrt.Runtime`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def run(self, inputs: Any, **options: Any) -> Outputs:
        """Execute the model on `inputs` and return its outputs. `options` are passed to `Runtime.execute`."""
        return self.runtime.execute(inputs, **options)


class Backend(base.Backend):
    """The ONNX backend. Its class methods are also functions of this module."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether `device` is `"CPU"`, with or without an index as in `"CPU:0"`."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Return whether `device` and all operators, inputs and outputs of `model` are supported."""
        return cls.supports_device(device) and not dispatch.list_unsupported_operators(load(model.SerializeToString()))

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """Load `model` for repeated runs. `options` are passed to `Runtime`. `device` must be the CPU."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"unsupported device: expected 'CPU', got {device!r}")
        return BackendRep(Runtime(model.SerializeToString(), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> Outputs:
        """Run `node` on `inputs` in the opset `options["opset_version"]`, by default the newest.

        `outputs_info` is ignored, and the other `options` are passed to `Runtime`.
        """
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph(
            [node], "node", input_infos, list(map(helper.make_empty_tensor_value_info, filter(None, node.output)))
        )
        newest_version = NEWEST_ML_OPSET if node.domain == ML else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", newest_version))
        # An output that is not a numeric tensor must be declared.
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[opset]))
        return cls.prepare(model, device, **options).run(arrays)


supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
