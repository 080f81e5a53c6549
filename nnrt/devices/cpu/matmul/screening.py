"""Finds the largest elements of a product with a large constant matrix, without reading most of that matrix.

An integer product with an int8 copy gives an interval for each element, by the Cauchy-Schwarz inequality. An element
whose interval is below those of `count` others cannot be among the largest. Only the rest are computed in float32, and
the original argmax or top-k then runs on the mixture, so it treats ties and NaN as it always does.

"selected_product" takes `(x, columns, mask, defaults)` and computes `where(mask, defaults, x @ columns.T)`.
"""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.matmul.epilogue import match_sole_local_producer
from nnrt.devices.cpu.matmul.packing import copy_contiguous, get_weights_key, narrow_losslessly
from nnrt.devices.cpu.quantized.weight_only import emit_weight_only_gemm
from nnrt.executor.memory import is_mapped
from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.ir.builder import emit, emit_multiple, make_constant
from nnrt.ir.registry import define_operation
from nnrt.ir.tensor import Tensor
from nnrt.kernels.gemm.packed import FORMATS
from nnrt.kernels.gemm.screening import QUANTIZATION_BLOCK_SIZE, quantize_columns
from nnrt.passes.rewriting import Rule, UseCounts, apply_rules, get_uniform_value
from nnrt.target.thresholds import thresholds

# For each kind, the inputs in which each element of the result is monotonic, in either direction.
_MONOTONIC_INPUTS = {
    "reshape": (0,),
    "add": (0, 1),
    "subtract": (0, 1),
    "multiply": (0, 1),
    "divide": (0,),
    "where": (1, 2),
}
_MAX_CHAIN_LENGTH = 8
_MAX_ROWS = 32  # A product of more rows is bound by arithmetic, and most of its columns are some row's candidate.
_MAX_NORM = 1e12  # With norms within this factor of 1, nothing overflows, and _MIN_ERROR covers every underflow.
_MIN_ERROR = 1e-15
_CENTER_SAMPLE_COUNT = 1024

type _Chain = list[tuple[Operation, int]]
"""The operations that follow a product, each with the index of the input that depends on it."""


class SelectedProductAttributes(TypedDict):
    weight_type: str


define_operation(
    "selected_product", lambda *inputs, **_: (inputs[3].dtype, inputs[3].shape), attributes=SelectedProductAttributes
)


class _ScreenedWeights(NamedTuple):
    """A matrix, and its approximation `center[:, None] + dequantize_blocks(quantized, scales)`."""

    columns: np.ndarray
    weight_type: str
    center: np.ndarray
    quantized: np.ndarray
    scales: np.ndarray
    errors: np.ndarray
    """Of each column, a bound on the error of a product per unit of the row's norm, including rounding."""
    norm_ratio: float
    """A bound on the ratio of each dequantized column's norm to its entry in `errors`."""


def _quantize_weights(weights: np.ndarray, lookups: list[Operation]) -> _ScreenedWeights | None:
    """Return None if `weights` are not finite, or too large. `lookups` gather its columns, and share the transpose."""
    columns, (depth, column_count) = copy_contiguous(weights.T), weights.shape
    # Embeddings often share a large component, which would coarsen the scales.
    center = columns[:: -(-column_count // _CENTER_SAMPLE_COUNT)].mean(0)
    quantized, norms = np.empty(columns.shape, np.int8), np.empty((2, column_count), np.float32)
    scales = np.empty((column_count, depth // QUANTIZATION_BLOCK_SIZE), np.float32)
    quantize_columns(columns, center, quantized, scales, norms)
    total_norms = norms.sum(0) + np.linalg.norm(center)
    if not total_norms.max() < _MAX_NORM:
        return None
    # A sum of `depth` products, in any order, is within `rounding` of the sum of their magnitudes.
    rounding = (depth + 16) * float(np.finfo(np.float32).eps)
    errors = norms[0] + 4 * rounding * total_norms + _MIN_ERROR
    # The ratio is nearly the same for all columns. Raising the errors to fit it saves a term for each element.
    norm_ratio = max(float(np.median(norms.sum(0) / errors)), 1)
    errors = np.maximum(errors, norms.sum(0) / norm_ratio)
    if not weights.T.flags.c_contiguous:
        for lookup in lookups:
            lookup.inputs[0] = make_constant(columns)
    is_shared = lookups or is_mapped(columns)
    weight_type, columns = ("float32", columns) if is_shared else narrow_losslessly(columns, FORMATS)
    return _ScreenedWeights(columns, weight_type, center, quantized.T, scales.T, errors, norm_ratio)


def _match_product(x: Operand, uses: UseCounts, max_length: int) -> tuple[Operation, _Chain] | None:
    """Match a product with constant weights, of whose elements those of `x` are monotonic functions."""
    producer = match_sole_local_producer(x, uses, "matmul", *_MONOTONIC_INPUTS)
    if not producer:
        return None
    if producer.kind == "matmul":
        return (producer, []) if producer.inputs[1].value is not None else None
    for index in _MONOTONIC_INPUTS[producer.kind] if max_length else ():
        source = producer.inputs[index]
        if source.size == x.size and (match := _match_product(source, uses, max_length - 1)):
            return match[0], [*match[1], (producer, index)]
    return None


def _replay_chain(chain: _Chain, product: Tensor) -> Tensor:
    for operation, index in chain:
        inputs = [*operation.inputs]
        inputs[index] = product.reshape(inputs[index].shape)
        product = emit(operation.kind, *inputs, **operation.attributes)
    return product


def _is_nondecreasing(operation: Operation, index: int) -> bool:
    if operation.kind in ("multiply", "divide"):
        return bool(0 < (get_uniform_value(operation.inputs[1 - index]) or 0) < np.inf)
    return (operation.kind, index) != ("subtract", 1)


def _get_selected_count(operation: Operation) -> int | None:
    """Return how many of the largest values of the last axis `operation` finds, if that is what it does."""
    attributes = operation.attributes
    if operation.kind == "arg_reduce":
        return 1 if attributes == {"function": "max", "axis": operation.inputs[0].ndim - 1} else None
    return attributes["count"] if attributes["largest"] and isinstance(attributes["count"], int) else None


def _is_screening_profitable(product: Operation, count: int) -> bool:
    weights = np.asarray(product.inputs[1].value)
    if weights.dtype != np.float32 or weights.ndim != 2 or weights.nbytes < thresholds.min_screened_weight_bytes:
        return False
    depth, column_count = weights.shape
    return (
        depth >= thresholds.min_screened_depth
        and depth % QUANTIZATION_BLOCK_SIZE == 0
        and 0 < count * thresholds.min_screened_columns_per_result <= column_count
        and not dims.is_provably_true(product.outputs[0].size > _MAX_ROWS * column_count)
    )


def _emit_norms(rows: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(rows * rows, -1, keepdims=True))


def _emit_intervals(x: Tensor, weights: _ScreenedWeights) -> tuple[Tensor, Tensor]:
    """Return the centers and the radii of intervals that contain `x @ weights`. Either is NaN where none is proved."""
    block = QUANTIZATION_BLOCK_SIZE
    quantized, zero_point = make_constant(weights.quantized), make_constant(0, np.int8)
    centers = emit_weight_only_gemm(
        x, quantized, weights.scales, zero_point, bits=8, block=block, allows_int8_input=True
    )
    norms = _emit_norms(x)
    norms = ops.where((norms > 1 / _MAX_NORM) & (norms < _MAX_NORM), norms, np.nan)
    # The integer kernel's rounding of `x`. It may break a near tie the other way, with an error of the same magnitude.
    blocks = x.reshape(*x.shape[:-1], len(weights.scales), block)
    steps = ops.maximum(ops.max(ops.abs(blocks), -1, keepdims=True), _MIN_ERROR / _MAX_NORM) / 127
    input_errors = _emit_norms((blocks - ops.round(blocks / steps) * steps).reshape(x.shape))
    offsets = ops.sum(x * weights.center, -1, keepdims=True)
    return centers + offsets, (norms + input_errors * weights.norm_ratio) * weights.errors


def _emit_screened_product(x: Tensor, weights: _ScreenedWeights, chain: _Chain, count: int) -> Tensor:
    """Return a tensor that equals `x @ weights` wherever `chain` could make it one of a row's `count` largest."""
    centers, radii = _emit_intervals(x, weights)
    lower, upper = (_replay_chain(chain, end) for end in (centers - radii, centers + radii))
    if not all(_is_nondecreasing(*step) for step in chain):
        lower, upper = ops.minimum(lower, upper), ops.maximum(lower, upper)
    if count == 1:  # A NaN excludes nothing in its row.
        cutoffs = ops.max(lower, -1, keepdims=True)
    else:
        cutoffs = ops.top_k(ops.where(ops.isnan(lower), -np.inf, lower), count)[0][..., -1:]
    columns = make_constant(weights.columns)
    return emit("selected_product", x, columns, upper < cutoffs, centers, weight_type=weights.weight_type)


def screen_products(main: Subgraph) -> None:
    """Compute a large product that only an argmax or top-k reads in int8, and then its candidates in float32."""
    lookups: dict[Hashable, list[Operation]] = collections.defaultdict(list)
    for operation in main.walk_operations():
        if operation.kind == "take" and (table := operation.inputs[0].value) is not None:
            lookups[get_weights_key(table.T)].append(operation)
    # Each entry keeps its matrix alive, and so its key valid.
    screened: dict[Hashable, tuple[np.ndarray, _ScreenedWeights | None]] = {}

    def screen_product(operation: Operation, uses: UseCounts) -> Any:
        (logits,), count = operation.inputs, _get_selected_count(operation)
        match = _match_product(logits, uses, _MAX_CHAIN_LENGTH)
        if not count or not match or not _is_screening_profitable(match[0], count):
            return None
        product, chain = match
        x, matrix = product.inputs[0], np.asarray(product.inputs[1].value)
        if logits.shape[-1] != matrix.shape[1]:
            return None
        if (key := get_weights_key(matrix)) not in screened:
            screened[key] = matrix, _quantize_weights(matrix, lookups[key])
        if not (weights := screened[key][1]):
            return None
        rows = ops.reshape(x, (*logits.shape[:-1], len(matrix)))
        mixture = _replay_chain(chain, _emit_screened_product(rows, weights, chain, count))
        return emit_multiple(operation.kind, mixture, **operation.attributes)

    apply_rules(main, [Rule("screen_product", ("arg_reduce", "top_k"), screen_product)], sweeps=1)


def select_selected_product(context: LoweringContext) -> None:
    x, columns, is_excluded, defaults = map(context.get_dense_view, context.operation.inputs)
    out = context.allocate_result(context.operation.outputs[0])
    context.emit_call(
        "gemm_selected_elements",
        in_place=[(defaults, out)],
        x=x,
        row_count=dims.product(x.shape[:-1]),
        depth=x.shape[-1],
        columns=columns,
        format=FORMATS[context.operation.get_attributes(SelectedProductAttributes)["weight_type"]],
        column_count=columns.shape[0],
        is_excluded=is_excluded,
        defaults=defaults,
        out=out,
    )
