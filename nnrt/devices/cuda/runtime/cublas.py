"""Blas: enqueues a library call on a stream, with cuBLAS."""

from collections.abc import Callable, Mapping

import numpy as np
from nvmath.bindings import cublas

from nnrt.backend.buffers import Buffer, View
from nnrt.devices.cuda.calls import LibraryCall
from nnrt.devices.cuda.runtime.driver import Allocation, Gpu
from nnrt.errors import ExecutionError
from nnrt.graph import dims

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2}  # cudaDataType_t
_WORKSPACE_BYTES = 32 << 20  # NVIDIA's recommendation for Hopper. A conditional node may not allocate.


class Blas:
    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._workspace = Allocation(gpu, _WORKSPACE_BYTES)
        self._handle = cublas.create()
        gpu.release_with(self, cublas.destroy, self._handle)
        cublas.set_stream(self._handle, stream)
        cublas.set_workspace(self._handle, self._workspace.address, _WORKSPACE_BYTES)
        # This mode has no TF32, and sums float16 products in float32 throughout.
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def enqueue_product(
        self, call: LibraryCall, sizes: Mapping[dims.Symbol, int], get_address: Callable[[Buffer], int]
    ) -> None:
        """cuBLAS is column-major, so it computes the transposed result, as `b.T @ a.T`."""
        dtype = call.result.dtype
        (batch_count, row_count, column_count), depth = dims.substitute((call.result.shape, call.a.shape[2]), sizes)
        if min(batch_count, row_count, column_count) <= 0:
            return

        def describe_matrix(view: View) -> tuple[int, tuple[int, int, int, int]]:
            offset, shape, strides = dims.substitute((view.offset, view.shape, view.strides), sizes)
            is_row_major = strides[2] == 1 and strides[1] >= shape[2]
            leading_size = max(strides[1] if is_row_major else strides[2], 1)
            layout = get_address(view.buffer) + offset, _DATA_TYPES[dtype.name], leading_size, strides[0]
            return cublas.Operation.N if is_row_major else cublas.Operation.T, layout

        (b_operation, b), (a_operation, a), (_, result) = map(describe_matrix, (call.b, call.a, call.result))
        one, zero = (np.array(value, np.promote_types(dtype, np.float32)) for value in (1, 0))
        compute_type = cublas.ComputeType.COMPUTE_64F if dtype == np.float64 else cublas.ComputeType.COMPUTE_32F
        try:
            cublas.gemm_strided_batched_ex_64(
                *(self._handle, b_operation, a_operation, column_count, row_count, depth),
                *(one.ctypes.data, *b, *a, zero.ctypes.data, *result),
                *(batch_count, compute_type, cublas.GemmAlgo.DEFAULT),
            )
        except cublas.cuBLASError as error:
            raise ExecutionError(f"cuBLAS failed: {error}") from error
