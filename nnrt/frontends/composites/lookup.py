"""Hashtable lookup, multinomial sampling and locality-sensitive hash projection, composed of core operations."""

import numpy as np

from nnrt.errors import ModelError
from nnrt.frontends.composites.fingerprint import compute_fingerprint64
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike, arange, asarray, zeros
from nnrt.ir.operations.indexing import take, take_along_axis
from nnrt.ir.operations.movement import broadcast_to, concat, reshape
from nnrt.ir.operations.random import random_uniform
from nnrt.ir.scalars import require_static_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor


def _search_sorted_right(ascending: Tensor, values: Tensor) -> Tensor:
    """Count, by binary search, the entries in each row of `ascending` that are <= each of that row's `values`."""
    size, count = ascending.shape[-1], zeros(values.shape, np.int64)
    require(size > 0, "expected at least 1 key or class to search, got 0")
    for bit in reversed(range(min(dims.get_bounds(size)[1], dims.MAX_SIZE).bit_length())):
        candidate_count = ew.minimum(count + (1 << bit), size)
        count = ew.where(take_along_axis(ascending, candidate_count - 1) <= values, candidate_count, count)
    return count


def look_up_hashtable(lookups: Tensor, keys: Tensor, values: Tensor, fill: TensorLike = 0) -> tuple[Tensor, Tensor]:
    """Return the row of `values` for each of `lookups` in the ascending `keys` (`fill` on a miss), and the hit mask."""
    if lookups.ndim != 1 or keys.ndim != 1 or not values.ndim:
        raise ModelError(f"expected 1-D lookups and keys and non-scalar values, got {lookups}, {keys} and {values}")
    unify_sizes(keys.shape[0], values.shape[0], "the numbers of keys and of values")
    rows = ew.maximum(_search_sorted_right(keys, lookups) - 1, 0)
    hits = take(keys, rows) == lookups
    is_hit = reshape(hits, (*hits.shape, *[1] * (values.ndim - 1)))
    return ew.where(is_hit, take(values, rows), asarray(fill, values.dtype)), hits


def sample_multinomial(logits: Tensor, count: Dim, key: TensorLike = None) -> Tensor:
    """Draw `count` int64 samples from each row of the unnormalized `logits`. `key` is as for `random_uniform`."""
    if logits.ndim != 2:
        raise ModelError(f"expected logits of shape (batch, classes), got {logits.shape}")
    cumulative = reduction.cumulative_sum(reduction.softmax(logits).astype(np.float64), 1)
    samples = random_uniform((logits.shape[0], count), key).astype(np.float64) * cumulative[:, -1:]
    return ew.minimum(_search_sorted_right(cumulative, samples), logits.shape[1] - 1)


def project_lsh(seeds: Tensor, x: Tensor, weights: Tensor | None, kind: str) -> Tensor:
    """Compute one bit per element of the (functions, bits) `seeds`: the sign of the weighted sum of `x`'s row hashes.

    `kind` "dense" returns every bit. "sparse" packs each hash function's bits into one integer, offset into a disjoint
    range, and "sparse_without_offsets" omits that offset. The result is int32.
    """
    if seeds.ndim != 2 or not x.ndim or not (bits := require_static_dim(seeds.shape[1], "the number of bits")) <= 32:
        raise ModelError(f"expected seeds of shape (functions, at most 32) and non-scalar x, got {seeds} and {x}")
    rows, seed_bytes = x.shape[0], reshape(ew.bitcast(seeds.astype(np.float32), np.uint8), (seeds.size, 1, 4))
    row_bytes = reshape(ew.bitcast(x, np.uint8), (1, rows, dims.product(x.shape[1:]) * x.dtype.itemsize))
    keys = concat([broadcast_to(part, (seeds.size, rows, part.shape[2])) for part in (seed_bytes, row_bytes)], 2)
    hashes = ew.bitcast(compute_fingerprint64(keys), np.int64).astype(np.float64)
    if weights is not None:
        hashes = hashes * reshape(weights, (rows,)).astype(np.float64)
    signs = reduction.sum(hashes, 1) > 0
    if kind == "dense":
        return signs.astype(np.int32)
    signatures = reduction.sum(reshape(signs, seeds.shape).astype(np.int64) << np.arange(bits)[::-1], 1)
    offsets = arange(seeds.shape[0]) << bits if kind == "sparse" else 0
    return (signatures + offsets).astype(np.int32)
