"""Traces Python functions into models, through the same graph builder that the front ends use."""

from nnrt.tracing.calls import call_model
from nnrt.tracing.control import cond, fori_loop, scan, switch, while_loop
from nnrt.tracing.functions import add_inputs, finish_model, trace_graph

__all__ = [
    "add_inputs",
    "call_model",
    "cond",
    "finish_model",
    "fori_loop",
    "scan",
    "switch",
    "trace_graph",
    "while_loop",
]
