"""Symbolic sizes with known bounds, from which shape rules prove most of their checks at plan time."""

from collections.abc import Iterable

import numpy as np

from nnrt.graph import Dim, dims
from nnrt.graph.specialization import NonzeroSizesRequired
from nnrt.ir.builder import emit, make_dims_tensor, require
from nnrt.ir.scalars import define_value_symbols
from nnrt.ir.tensor import Tensor


def require_nonempty(inputs: Iterable[Tensor]) -> None:
    """Restart lowering with every size of `inputs` at least 1, before the model is lowered."""
    if symbols := {symbol for symbol in dims.find_symbols([x.shape for x in inputs]) if symbol.low == 0}:
        raise NonzeroSizesRequired(symbols)


def define_size(name: str, value: Dim, low: int) -> Dim:
    """Return one symbol that equals `value`, after a check that it is at least `low`."""
    if isinstance(value, int):
        return value
    high = dims.MAX_SIZE // 2  # The sum of two such sizes is a valid size.
    require(dims.all_of(value >= low, value <= high), f"{name} must be from {low} to {high}, got {{}}", value)
    copy = emit("read", make_dims_tensor(value, np.int64))
    if not copy.is_tracked:
        (symbol,) = define_value_symbols(copy)
        symbol.name, symbol.low, symbol.high, symbol.is_size = name, low, high, True
        copy.tracked_values = (symbol.dim,)
    return copy.get_scalar()
