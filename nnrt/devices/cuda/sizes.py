"""The sizes that the CUDA device's heuristics assume, for a large GPU and for symbolic dimensions."""

from nnrt.graph import Dim, dims

TYPICAL_MULTIPROCESSOR_COUNT = 128
TYPICAL_SIZE = 128
TYPICAL_COMPUTED_SIZE = 8
"""Of a size that does not follow from the step's inputs."""


def estimate_size(size: Dim, typical_size: int = TYPICAL_SIZE) -> int:
    """Return `size` with each symbol at `typical_size`, and at least 1."""
    return max(dims.estimate_value(size, typical_size), 1)
