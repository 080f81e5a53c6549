"""Uses guard pages to check that GEMM and attention kernels never read outside their operands."""

import ctypes
import mmap

import numpy as np
import pytest

from nnrt import ops
from tests.support import check_function, generate_normal


def copy_with_guard_pages(array, at_end):
    """Return a copy of `array` that ends (`at_end`) or starts at an unreadable guard page."""
    accessible_bytes = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = np.frombuffer(mmap.mmap(-1, accessible_bytes + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + accessible_bytes):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(mapping.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    copy = mapping[mmap.PAGESIZE + (accessible_bytes - array.nbytes) * at_end :][: array.nbytes].view(array.dtype)
    copy[...] = array.reshape(-1)
    return copy.reshape(array.shape)


@pytest.mark.parametrize("seed", range(40))
def test_kernels_do_not_read_outside_operands(seed):
    row_count, depth, column_count = np.random.default_rng(seed).choice([1, 1, 2, 3, 4, 8, 9, 17, 35, 101], 3).tolist()

    def multiply_all_layouts(a, b, a_transposed, b_transposed, extra):
        results = [x @ y for x in (a, a_transposed.mT) for y in (b, b_transposed.mT)]
        attention = [ops.softmax(a * 2 @ keys + extra) @ b_transposed for keys in (b, b_transposed.mT)]
        return [*results, *attention, a @ generate_normal(depth, column_count) + extra]

    shapes = [
        (row_count, depth),
        (depth, column_count),
        (depth, row_count),
        (column_count, depth),
        (row_count, column_count),
    ]
    check_function(
        multiply_all_layouts,
        *(
            copy_with_guard_pages(generate_normal(*shape, seed=index), seed % 4 > 0)
            for index, shape in enumerate(shapes)
        ),
    )
