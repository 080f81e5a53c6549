"""Test data of every type, including edge values."""

import numpy as np

INTEGERS = "int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()
NUMBERS = [*INTEGERS, "float32", "float64"]
TYPES = ["bool", *NUMBERS]


def generate_sample(dtype, *shape, seed=0):
    """Small values, with many ties among the integers."""
    values = np.random.default_rng([seed, *shape]).normal(size=shape) * 4
    kind = np.dtype(dtype).kind
    return np.asarray(values > 0 if kind == "b" else np.abs(values) if kind == "u" else values).astype(dtype)


def get_edge_values(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, -7.25, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -1, -2, -7, limits.min, limits.min + 1, limits.max - 1, limits.max]
    return np.array([value for value in values if value >= limits.min], dtype)
