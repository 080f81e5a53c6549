"""Lowers a model that is a Python function around another model. It is traced once, directly into each plan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnrt.frontends import dispatch
from nnrt.graph import ModelGraph
from nnrt.ir.tensor import Tensor


class ModelFunction(NamedTuple):
    """The `frontend_data` of this format."""

    function: Callable[[dict[str, Tensor]], Sequence[Tensor]]
    """Maps the inputs, by name, to the outputs."""
    callee: ModelGraph


def lower_model(model: ModelGraph[ModelFunction], inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(model.frontend_data.function({spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}))


def list_unsupported_operators(model: ModelGraph[ModelFunction]) -> list[str]:
    return dispatch.list_unsupported_operators(model.frontend_data.callee)
