"""The CUDA device's implementation of Backend: its passes and kernel selection."""

import functools
from collections.abc import Sequence

import numpy as np

from nnrt.backend.actions import Load
from nnrt.backend.buffers import Address, Buffer, View
from nnrt.backend.interface import Backend, MemorySpace
from nnrt.backend.lowering_context import KernelSelector, LoweringContext
from nnrt.backend.views import VIEW_SELECTORS, slice_along_axis
from nnrt.devices.cuda.calls import GeneratedCall, LibraryCall
from nnrt.devices.cuda.codegen import indexing
from nnrt.devices.cuda.codegen.attention import write_attention
from nnrt.devices.cuda.codegen.contractions import write_conv, write_matmul
from nnrt.devices.cuda.codegen.elements import ELEMENT_FUNCTIONS, GroupWriter, write_elementwise_loop
from nnrt.devices.cuda.codegen.reductions import ROW_FUNCTIONS
from nnrt.devices.cuda.codegen.winograd import WINOGRAD_FUNCTIONS
from nnrt.devices.cuda.expansions import (
    ATTENTION_KINDS,
    MAX_DFT_SIZE,
    expand_cache_update,
    expand_dft_to_matmul,
    fuse_softmax_attention,
    has_supported_heads,
    replace_pointwise_conv,
    select_library_products,
    split_long_reduction,
)
from nnrt.devices.cuda.fusion import GroupAttributes, advance_products, fuse_kernels, is_anchor
from nnrt.devices.cuda.sizes import TYPICAL_COMPUTED_SIZE, estimate_size
from nnrt.graph import Dim, Operand, Operation, Shape, Subgraph, dims
from nnrt.passes import Pass, layout, movement
from nnrt.passes.dead_code import remove_dead_code
from nnrt.passes.hoisting import hoist_invariants
from nnrt.passes.pooling import replace_global_pool_with_reduce
from nnrt.passes.rewriting import make_rewrite_pass
from nnrt.planner.partition.costs import PRODUCT_KINDS, REGISTER_KINDS, count_multiply_adds

PASSES = (
    Pass("remove_dead_code", remove_dead_code, is_required=True),
    layout.DROP_UNIT_TRANSPOSES,
    make_rewrite_pass("expand_for_cuda", [expand_dft_to_matmul, expand_cache_update], is_required=True),
    make_rewrite_pass(
        "simplify_for_cuda", [replace_pointwise_conv, replace_global_pool_with_reduce, fuse_softmax_attention]
    ),
    make_rewrite_pass("split_reductions", [split_long_reduction], once=True),
    make_rewrite_pass("simplify_movement", movement.RULES),
    Pass("hoist_invariants", hoist_invariants),
    Pass("select_library_products", select_library_products),
    Pass("advance_products", advance_products),
    Pass("fuse_kernels", fuse_kernels),
    Pass("wrap_single_kernels", functools.partial(fuse_kernels, skip_grouping=True), is_required=True),
)
_MAX_UNTILED_ROWS = 3
_ANCHOR_FUNCTIONS = {
    "matmul": write_matmul,
    "conv": write_conv,
    "conv_transpose": write_conv,
    **dict.fromkeys(ATTENTION_KINDS, write_attention),
    **ROW_FUNCTIONS,
    **WINOGRAD_FUNCTIONS,
}
SUPPORTED_KINDS = frozenset(
    (
        *ELEMENT_FUNCTIONS,
        *_ANCHOR_FUNCTIONS,
        *VIEW_SELECTORS,
        *REGISTER_KINDS,
        "if",
        "while",
        "dft",
        "store_cache",
        "store_slice",
        "update_cache",
        "nonzero",
        "scatter",
        "top_k",
    )
)


def is_supported(operation: Operation) -> bool:
    if operation.kind == "dft":
        return isinstance(size := operation.inputs[0].shape[-1], int) and 0 < size <= MAX_DFT_SIZE
    if operation.kind == "ranged_attention":
        return has_supported_heads(operation.inputs[0], operation.inputs[2])
    if operation.kind == "conv_transpose":
        # Its kernels multiply the zeros between the inputs too, which would spread a filter that is not finite.
        filters = operation.inputs[1].value
        if filters is None or not np.isfinite(filters).all():
            return False
    operands = (*operation.inputs, *operation.outputs)
    return operation.kind in SUPPORTED_KINDS and all(x.dtype.kind in "biuf" for x in operands)


def estimate_work(operation: Operation) -> Dim:
    """Return the elements that `operation` reads, counting each of an elementwise operation's as several."""
    (result, *_), kind = operation.outputs, operation.kind
    if kind in PRODUCT_KINDS:
        return count_multiply_adds(operation) + 4 * result.size
    if kind in ATTENTION_KINDS:
        return 8 * result.size * operation.inputs[1].shape[2]
    if kind == "pool":
        return 4 * result.size * dims.product(operation.attributes["window"])
    return 4 * (operation.inputs[0] if kind in ROW_FUNCTIONS else result).size


def _emit_function(
    writer: GroupWriter,
    name: str,
    work: Dim,
    in_place: Sequence[tuple[View, View]] = (),
    modified_inputs: Sequence[Buffer] = (),
) -> None:
    function = writer.finish()
    create_call = functools.partial(GeneratedCall, function=function, modified_inputs=modified_inputs)
    writer.context.append_call(create_call, name, list(function.addresses), work, in_place)


def _write_anchor(writer: GroupWriter, anchor: Operation, host_symbols: frozenset[dims.Symbol]) -> None:
    """A size that the step computes, such as a decoder's token count, is mostly small, and often 1."""
    write_function, size = _ANCHOR_FUNCTIONS[anchor.kind], anchor.outputs[0].size
    if dims.find_symbols(size) <= host_symbols:
        write_function(writer, anchor)
        return
    writer.typical_size = TYPICAL_COMPUTED_SIZE
    if anchor.kind not in ("matmul", *ATTENTION_KINDS):
        write_function(writer, anchor)
        return
    with writer.open_block(f"if ({writer.format_dim(size > _MAX_UNTILED_ROWS * estimate_size(size, 1))})"):
        write_function(writer, anchor)
    writer.typical_size = 1
    with writer.open_block("else"):
        write_function(writer, anchor)


def _select_group(context: LoweringContext, host_symbols: frozenset[dims.Symbol]) -> None:
    members = context.operation.get_attributes(GroupAttributes)["members"]
    work = max(map(estimate_work, members), key=lambda member_work: dims.get_bounds(member_work)[1])
    writer = GroupWriter(context, work, members)
    if anchor := next(filter(is_anchor, members), None):
        _write_anchor(writer, anchor, host_symbols)
    else:
        write_elementwise_loop(writer, members[-1].outputs[0].shape)
    _emit_function(writer, anchor.kind if anchor else "elementwise", work, writer.list_in_place_pairs())


def _select_top_k(context: LoweringContext) -> None:
    writer = GroupWriter(context, work := indexing.estimate_top_k_work(context.operation))
    indexing.write_top_k(writer, *map(context.allocate_result, context.operation.outputs))
    _emit_function(writer, "top_k", work)


def _select_nonzero(context: LoweringContext) -> None:
    (mask,), (result,) = context.operation.inputs, context.operation.outputs
    indices, count = context.allocate_temporary(np.int64, mask.shape), context.allocate_temporary(np.int64, ())
    writer = GroupWriter(context, 1)  # One team scans the mask.
    indexing.write_nonzero(writer, indices, count)
    _emit_function(writer, "nonzero", mask.size)
    context.append_action(Load(list(result.get_defined_symbols()), count, reads=[count.buffer]))
    context.bind_view(result, indices.slice_window((0,), result.shape))


def _select_scatter(context: LoweringContext) -> None:
    x, _, updates = context.operation.inputs
    result = context.allocate_result(context.operation.outputs[0])
    context.emit_copy(context.get_view(x), result)
    writer = GroupWriter(context, 4 * updates.size)
    indexing.write_scatter(writer, result)
    _emit_function(writer, "scatter", updates.size)


def _select_cache_store(context: LoweringContext) -> None:
    buffer, rows = context.get_view(context.operation.inputs[0]), context.operation.inputs[1]
    writer = GroupWriter(context, 4 * rows.size)
    indexing.write_cache_store(writer, slice_along_axis(buffer, 0, context.operation.attributes["layer"], 1))
    _emit_function(writer, "store_cache", rows.size, modified_inputs=[buffer.buffer])
    context.bind_view(context.operation.outputs[0], buffer)


def _is_library_matrix(view: View) -> bool:
    """Whether the last two axes of `view` are a row-major or a column-major matrix, with a valid leading dimension."""
    return any(
        view.strides[inner] == 1 and dims.is_provably_true(view.strides[outer] >= view.shape[inner])
        for inner, outer in ((-1, -2), (-2, -1))
    )


def _select_library_matmul(context: LoweringContext, host_symbols: frozenset[dims.Symbol]) -> None:
    (a, b), (result,) = context.operation.inputs, context.operation.outputs
    batch_shape = result.shape[:-2]
    batch_count, row_count = dims.product(batch_shape), a.shape[-2]
    if shares_weights := dims.product(b.shape[:-2]) == 1:
        batch_count, row_count = 1, batch_count * row_count

    def get_matrices(x: Operand, source_shape: Shape, shape: Shape) -> View:
        source = context.get_view(x).broadcast(source_shape)
        view = source.try_reshape(shape)
        is_host_known = view and dims.find_symbols((view.offset, view.strides, view.buffer.size)) <= host_symbols
        if view and is_host_known and _is_library_matrix(view):
            return view
        copy = context.allocate_temporary(x.dtype, source_shape, x.name)
        context.emit_copy(source, copy)
        return View.from_buffer(copy.buffer, x.dtype, shape)

    left = get_matrices(a, (*batch_shape, *a.shape[-2:]), (batch_count, row_count, a.shape[-1]))
    right = get_matrices(b, b.shape if shares_weights else (*batch_shape, *b.shape[-2:]), (batch_count, *b.shape[-2:]))
    output = View.from_buffer(context.allocate_result(result).buffer, a.dtype, (batch_count, row_count, b.shape[-1]))
    context.append_call(
        functools.partial(LibraryCall, a=left, b=right, result=output),
        "cublas_gemm",
        [Address(view.buffer, view.offset) for view in (left, right, output)],
        2 * count_multiply_adds(context.operation),
    )


class CudaBackend(Backend):
    name = "cuda"
    memory_space = MemorySpace(256)
    passes = PASSES

    def create_kernel_selector(self, graph: Subgraph) -> KernelSelector:
        host_symbols = dims.find_symbols([x.shape for x in graph.inputs])
        selectors: dict[str, KernelSelector] = VIEW_SELECTORS | {
            "kernel_group": functools.partial(_select_group, host_symbols=host_symbols),
            "cublas_matmul": functools.partial(_select_library_matmul, host_symbols=host_symbols),
            "top_k": _select_top_k,
            "nonzero": _select_nonzero,
            "scatter": _select_scatter,
            "store_cache": _select_cache_store,
        }
        return lambda context: selectors[context.operation.kind](context)
