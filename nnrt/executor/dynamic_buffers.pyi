from collections.abc import Callable

import numpy as np

def set_allocator(allocator: Callable[[int], np.ndarray] | None) -> None: ...
