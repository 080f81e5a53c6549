"""Rewrites operations into those that the CUDA device generates, or into products for cuBLAS."""

import math
from typing import Any, TypedDict

import numpy as np

from nnrt import ops
from nnrt.devices.cuda.codegen.attention import MAX_HEAD_SIZE
from nnrt.devices.cuda.codegen.winograd import INPUT_TILE_SIZE, OUTPUT_TILE_SIZE, WINOGRAD_FUNCTIONS, transform_filters
from nnrt.devices.cuda.sizes import estimate_size
from nnrt.frontends.composites.attention import expand_update_cache
from nnrt.graph import Operand, Operation, Shape, Subgraph, dims
from nnrt.ir.attributes import NoAttributes, RangedAttentionAttributes, WindowAttributes
from nnrt.ir.builder import emit, require
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.ir.shapes import replace_axis
from nnrt.passes.attention_recognition import extract_scale, match_nan_guard
from nnrt.passes.rewriting import Rule, UseCounts, apply_rules, get_uniform_value, match_producer, rule
from nnrt.planner.partition.costs import PRODUCT_KINDS, count_multiply_adds
from nnrt.target.thresholds import thresholds

ATTENTION_KINDS = ("ranged_attention", "masked_attention")
MAX_DFT_SIZE = 4096
"""A transform is a product with a matrix of this size squared."""
_LIBRARY_DTYPES = (np.float16, np.float32, np.float64)
_MIN_LIBRARY_ROWS = 9  # Fewer rows are bound by reading the weights, which a generated kernel does as fast.
_MAX_SPLIT_RESULTS = 128


class PatchesAttributes(WindowAttributes):
    shape: Shape
    """(batch, *output positions, *window, channels)."""
    is_transposed: bool


class WinogradAttributes(TypedDict):
    shape: Shape
    padding: tuple[int, ...]
    """The rows above the image, and the columns to its left."""


for _kind in WINOGRAD_FUNCTIONS:
    define_operation(_kind, lambda x, *, shape, **_: (x.dtype, shape), attributes=WinogradAttributes)
define_operation("patches", lambda x, *, shape, **_: (x.dtype, shape), attributes=PatchesAttributes)
# As `ranged_attention`, but its last input is a boolean mask, which sets the other scores to -inf.
define_operation(
    "masked_attention",
    lambda *inputs, **attributes: DEFINITIONS["ranged_attention"].infer(*inputs, **attributes),
    attributes=RangedAttentionAttributes,
)
define_operation("cublas_matmul", lambda a, b: DEFINITIONS["matmul"].infer(a, b), attributes=NoAttributes)


@rule("expand_dft_to_matmul", kinds=("dft",))
def expand_dft_to_matmul(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a discrete Fourier transform into products with its matrix."""
    real, imaginary = operation.inputs
    size = real.shape[-1]
    assert isinstance(size, int)
    angles = np.outer(range(size), range(size)) % size * (math.tau / size)
    cosines, sines = (ops.asarray(function(angles).astype(real.dtype)) for function in (np.cos, np.sin))
    return real @ cosines + imaginary @ sines, imaginary @ cosines - real @ sines


@rule("expand_cache_update", kinds=("update_cache",))
def expand_cache_update(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a cache update into copies."""
    expand: Any = expand_update_cache
    return expand(*operation.inputs, **operation.attributes)


def has_supported_heads(query: Operand, value: Operand) -> bool:
    return all(isinstance(x.shape[3], int) and 0 < x.shape[3] <= MAX_HEAD_SIZE for x in (query, value))


@rule("fuse_softmax_attention", kinds=("matmul",))
def fuse_softmax_attention(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `softmax(query @ key) @ value`, with any scale and a bias or a mask, into one attention."""
    (weights, value), (result,) = operation.inputs, operation.outputs
    unguarded = match_nan_guard(weights, uses)
    softmax = (
        uses.match_sole_producer(weights, "softmax") if unguarded is None else match_producer(unguarded, "softmax")
    )
    if not softmax or weights.ndim != 4 or softmax.attributes != {"axis": 3, "log": False}:
        return None
    scores, biases = softmax.inputs[0], []
    if masking := uses.match_sole_producer(scores, "add", "where"):
        if masking.kind == "add":
            scores, *biases = sorted(masking.inputs, key=lambda x: x.shape != weights.shape)
        elif get_uniform_value(masking.inputs[2]) == -math.inf:
            biases, scores = masking.inputs[:1], masking.inputs[1]
    unscaled, scale = extract_scale(scores, uses, 0)
    product = uses.match_sole_producer(unscaled, "matmul")
    if not product or unscaled.shape != weights.shape:
        return None
    query, key = product.inputs
    if any(x.ndim != 4 or x.shape[:2] != result.shape[:2] for x in (query, key, value)) or not has_supported_heads(
        query, value
    ):
        return None
    for check in (*product.checks, *(masking.checks if masking else ())):
        require(check.condition, check.message, *check.values)
    key_ranges = ops.broadcast_to(np.array([0, dims.MAX_SIZE]), (query.shape[0], 1, query.shape[2], 2))
    sinks = ops.full((1, query.shape[1], 1, 1), -math.inf, dtype=query.dtype)
    attended = emit(
        "masked_attention" if biases and biases[0].dtype == np.bool_ else "ranged_attention",
        *(query, ops.matrix_transpose(key), value, key_ranges, sinks),
        *(ops.broadcast_to(bias, weights.shape) for bias in biases),
        scale=scale,
        softcap=0.0,
        masked_score=math.nan,  # No score is masked, so a row of -inf gives NaN, as the softmax does.
        zeroes_nan_weights=unguarded is not None,
    )
    return ops.moveaxis(attended, 1, 2)


@rule("split_long_reduction", kinds=("reduce",))
def split_long_reduction(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a long reduction with few results, which few blocks would compute, into two stages."""
    (x,), (result,), function = operation.inputs, operation.outputs, operation.attributes["function"]
    axes, shape = sorted(operation.attributes["axes"]), x.shape
    if not dims.is_static(shape) or not result.size or result.size > _MAX_SPLIT_RESULTS:
        return None
    axis = next((axis for axis in axes if shape[axis] != 1), None)
    if axis is None or x.size // result.size * min(result.size, 8) <= thresholds.max_single_block_work:
        return None
    part_count = max(count for count in range(1, _MAX_SPLIT_RESULTS + 1) if shape[axis] % count == 0)
    # float16 partial results would be rounded.
    parts = ops.astype(x, np.float32 if x.dtype == np.float16 else x.dtype)
    parts = emit("reshape", parts, shape=replace_axis(shape, axis, part_count, shape[axis] // part_count))
    partial = emit("reduce", parts, function=function, axes=tuple(other + (other >= axis) for other in axes))
    return emit("reduce", partial, function=function, axes=(axis,)).reshape(result.shape).astype(x.dtype)


def _multiply_rows(x: Operand, weights: Operand, result: Operand, kind: str) -> Any:
    depth = dims.product(weights.shape[:-1])
    rows = emit("reshape", x, shape=(dims.product(result.shape[:-1]), depth))
    return emit(
        "reshape", emit(kind, rows, emit("reshape", weights, shape=(depth, weights.shape[-1]))), shape=result.shape
    )


@rule("replace_pointwise_conv", kinds=("conv",))
def replace_pointwise_conv(operation: Operation, _: UseCounts) -> Any:
    """Rewrite an ungrouped convolution that maps each position to itself into a matrix product."""
    (x, filters), (result,), attributes = operation.inputs, operation.outputs, operation.attributes
    is_pointwise = all(size == 1 for size in (*filters.shape[:-2], *attributes["strides"], attributes["groups"]))
    return _multiply_rows(x, filters, result, "matmul") if is_pointwise and x.shape[:-1] == result.shape[:-1] else None


def _expand_winograd(operation: Operation) -> Any:
    """Return a large 3 x 3 convolution as 16 products with 4/9 of its work, or None."""
    (x, filters), (result,), attributes = operation.inputs, operation.outputs, operation.attributes
    padding = tuple(before for before, _ in attributes["pads"])
    if (
        (operation.kind, x.dtype, filters.shape[:-2]) != ("conv", np.float32, (3, 3))
        or filters.value is None
        or not dims.is_static(padding)
        or {*attributes["strides"], *attributes["dilations"]} != {1}
        or min(filters.value.shape[2:]) < thresholds.min_cuda_winograd_channels
        or estimate_size(count_multiply_adds(operation), 1) < thresholds.min_cuda_winograd_work
    ):
        return None
    tile_grid = (result.shape[0], *(dims.ceil_divide(size, OUTPUT_TILE_SIZE) for size in result.shape[1:3]))
    product_count = INPUT_TILE_SIZE**2
    tiles = emit("winograd_input", x, shape=(product_count, *tile_grid, x.shape[3]), padding=padding)
    rows = emit("reshape", tiles, shape=(product_count, dims.product(tile_grid), x.shape[3]))
    products = emit("cublas_matmul", rows, ops.asarray(transform_filters(filters.value)))
    products = emit("reshape", products, shape=(product_count, *tile_grid, result.shape[3]))
    return emit("winograd_output", products, shape=result.shape, padding=padding)


def select_library_products(graph: Subgraph) -> None:
    """Assign large products, and large convolutions as products of patches, to cuBLAS.

    It needs their sizes on the host, so those may depend only on the sizes of the step's inputs.
    """
    host_symbols = dims.find_symbols([x.shape for x in graph.inputs])
    loop_products: set[Operation] = set()
    excluded_products: set[Operation] = set()
    for body in (operation.subgraphs[0] for operation in graph.walk_operations() if operation.kind == "while"):
        works = {x: estimate_size(count_multiply_adds(x)) for x in body.walk_operations() if x.kind in PRODUCT_KINDS}
        loop_products.update(works)
        # A library call keeps its loop from being one persistent kernel, so those calls must be most of its work.
        if 2 * sum(work for x, work in works.items() if x.get_symbols() <= host_symbols) < sum(works.values()):
            excluded_products.update(works)

    def convert_operation(operation: Operation, _: UseCounts) -> Any:
        (x, weights), (result,), is_matmul = operation.inputs, operation.outputs, operation.kind == "matmul"
        row_count = result.shape[-2] if is_matmul and weights.ndim > 2 else dims.product(result.shape[:-1])
        work = estimate_size(count_multiply_adds(operation))
        # Patches cost a pass over memory, and a loop with a library call has a launch for each kernel.
        is_standalone = is_matmul and operation not in loop_products
        if (
            result.dtype not in _LIBRARY_DTYPES
            or operation.attributes.get("groups", 1) != 1
            or operation in excluded_products
            or not operation.get_symbols() <= host_symbols
            or dims.is_provably_true(row_count < _MIN_LIBRARY_ROWS)
            or work < (thresholds.min_cublas_work if is_standalone else thresholds.min_costly_cublas_work)
        ):
            return None
        if is_matmul:
            return emit("cublas_matmul", x, weights)
        if (expanded := _expand_winograd(operation)) is not None:
            return expanded
        geometry = {name: operation.attributes[name] for name in WindowAttributes.__required_keys__}
        shape = (*result.shape[:-1], *weights.shape[:-1])
        patches = emit("patches", x, shape=shape, is_transposed=operation.kind == "conv_transpose", **geometry)
        return _multiply_rows(patches, weights, result, "cublas_matmul")

    apply_rules(graph, [Rule("convert_to_cublas", PRODUCT_KINDS, convert_operation)], sweeps=1)
