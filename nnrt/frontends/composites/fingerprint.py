"""FarmHash Fingerprint64, vectorized over keys. It is bit-exact, because LSH projection is defined by its values."""

from typing import Any

import numpy as np

from nnrt.graph import Dim
from nnrt.ir.operations.creation import zeros_like
from nnrt.ir.operations.elementwise import bitcast
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.operations.movement import slice_axis
from nnrt.ir.scalars import require_static_dim
from nnrt.ir.tensor import Tensor

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_SEED = 81
_BLOCK_BYTES = 64


def _load_uint(keys: Tensor, offset: Dim, size: int = 8) -> Tensor:
    return bitcast(slice_axis(keys, -1, offset, size), f"u{size}").astype(np.uint64)


def _rotate_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) | (x << (64 - bits))


def _shift_mix(x: Any) -> Any:
    return x ^ (x >> 47)


def _hash_16_bytes(u: Tensor, v: Tensor, multiplier: Any) -> Tensor:
    return _shift_mix((v ^ _shift_mix((u ^ v) * multiplier)) * multiplier) * multiplier


def _mix_four_values(a: Tensor, b: Tensor, c: Tensor, d: Tensor, salt: Any) -> tuple[Tensor, Tensor]:
    return _rotate_right(a + b, 43) + _rotate_right(c, 30) + d, a + _rotate_right(b + salt, 18) + c


def compute_fingerprint64(keys: Tensor) -> Tensor:
    """Return the uint64 hash of each key. The last axis of uint8 `keys` holds a key's 4 or more bytes."""
    length = require_static_dim(keys.shape[-1], "the length of a key")
    multiplier = _K2 + 2 * length
    if length > _BLOCK_BYTES:
        return _hash_long_keys(keys, length)
    if length < 8:
        return _hash_16_bytes((_load_uint(keys, 0, 4) << 3) + length, _load_uint(keys, length - 4, 4), multiplier)
    first, last = _load_uint(keys, 0), _load_uint(keys, length - 8)
    if length <= 16:
        first = first + _K2
        return _hash_16_bytes(
            _rotate_right(last, 37) * multiplier + first, (_rotate_right(first, 25) + last) * multiplier, multiplier
        )
    first = first * (_K1 if length <= 32 else _K2)
    u, v = _mix_four_values(first, _load_uint(keys, 8), last * multiplier, _load_uint(keys, length - 16) * _K2, _K2)
    partial_hash = _hash_16_bytes(u, v, multiplier)
    if length <= 32:
        return partial_hash
    c, d = (u + _load_uint(keys, length - 32)) * multiplier, (partial_hash + _load_uint(keys, length - 24)) * multiplier
    return _hash_16_bytes(
        *_mix_four_values(_load_uint(keys, 16) * multiplier, _load_uint(keys, 24), c, d, first), multiplier
    )


def _hash_block(keys: Tensor, offset: Dim, state: list[Tensor], multiplier: Any, weight: int) -> list[Tensor]:
    """Update the seven uint64 values of `state` with the 64-byte block at `offset`."""
    x, y, z, v0, v1, w0, w1 = state
    block_values = [_load_uint(keys, offset + start) for start in range(0, _BLOCK_BYTES, 8)]

    def hash_half_block(values: list[Tensor], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        a = a + values[0]
        total = a + values[1] + values[2]
        return total + values[3], _rotate_right(b + a + values[3], 21) + _rotate_right(total, 44) + a

    x = (_rotate_right(x + y + v0 + block_values[1], 37) * multiplier) ^ (w1 * weight)
    y = _rotate_right(y + v1 + block_values[6], 42) * multiplier + v0 * weight + block_values[5]
    z = _rotate_right(z + w0, 33) * multiplier
    return [
        z,
        y,
        x,
        *hash_half_block(block_values[:4], v1 * multiplier, x + w0),
        *hash_half_block(block_values[4:], z + w1, y + block_values[2]),
    ]


def _hash_long_keys(keys: Tensor, length: int) -> Tensor:
    first, modulus = _load_uint(keys, 0), 1 << 64
    zero, start = zeros_like(first), (_SEED * _K1 + 113) % modulus
    state = [
        first + _SEED * _K2 % modulus,
        zero + start,
        zero + _shift_mix((start * _K2 + 113) % modulus) * _K2 % modulus,
    ]
    x, y, z, v0, v1, w0, w1 = build_counted_loop(
        (length - 1) // _BLOCK_BYTES,
        lambda block_index, previous_state: _hash_block(keys, block_index * _BLOCK_BYTES, previous_state, _K1, 1),
        [*state, zero, zero, zero, zero],
        key=_hash_long_keys,
    )
    multiplier, w0 = ((z & 0xFF) << 1) + _K1, w0 + (length - 1) % _BLOCK_BYTES
    x, y, z, v0, v1, w0, w1 = _hash_block(
        keys, length - _BLOCK_BYTES, [x, y, z, v0 + w0, v1, w0 + v0 + w0, w1], multiplier, 9
    )
    return _hash_16_bytes(
        _hash_16_bytes(v0, w0, multiplier) + _shift_mix(y) * _K0 + z, _hash_16_bytes(v1, w1, multiplier) + x, multiplier
    )
