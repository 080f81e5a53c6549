"""Layer builders with seeded random weights, and checks shared by the convolution tests."""

import numpy as np

import nnrt
from nnrt import ops, passes
from nnrt.devices.cpu.pipeline import PASSES
from nnrt.planner.lowering import lower_variant
from nnrt.planner.options import InputVariant
from tests.reference import run_model
from tests.support import (
    assert_outputs_close,
    generate_normal,
    trace_function,
)


def apply_conv(x, window, filters, groups=1, pads="same", **geometry):
    depth = x.shape[-1] // groups
    weights = generate_normal(*window, depth, filters) / np.float32(np.sqrt(np.prod(window) * depth))
    return ops.conv(x, weights, generate_normal(filters), groups=groups, pads=pads, **geometry)


def apply_depthwise(x, taps=3, **geometry):
    return apply_conv(x, (taps, taps), x.shape[-1], x.shape[-1], **geometry)


def apply_conv_transpose(x, window, filter_count, groups=1, **geometry):
    weights = generate_normal(*window, x.shape[-1] // groups, filter_count) / np.float32(np.sqrt(x.shape[-1]))
    return ops.conv_transpose(x, weights, generate_normal(filter_count), groups=groups, **geometry)


def check_symbolic_plan(build_graph, shapes, thread_count):
    """Check one plan with symbolic batch and spatial sizes on each of `shapes`."""
    names = ["batch", *(f"size{axis}" for axis in range(len(shapes[0]) - 2)), shapes[0][-1]]
    model = nnrt.trace(build_graph, nnrt.TensorSpec("x", "float32", names))
    runtime = nnrt.Runtime(model, threads=thread_count)
    for shape in shapes:
        x = generate_normal(*shape)
        assert_outputs_close(runtime.execute([x]), run_model(model, [x]))
    return runtime


def check_thread_count_invariance(build_graph, x):
    results = [
        nnrt.Runtime(trace_function(build_graph, x), threads=thread_count).execute([x])[0] for thread_count in (1, 2, 3)
    ]
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def list_optimized_operations(build_graph, x):
    graph = lower_variant(trace_function(build_graph, x), [InputVariant(x.dtype, x.shape)]).graph
    passes.run_passes(graph, (*passes.SIMPLIFICATIONS, *PASSES))
    return [(operation.kind, [operand.shape for operand in operation.inputs]) for operation in graph.operations]
