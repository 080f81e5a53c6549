"""The CPU's implementation of Backend: its pass pipeline, kernel selection, copies and memory space."""

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.backend.interface import HostBackend, MemorySpace
from nnrt.backend.lowering_context import DECLINED, KernelSelector, LoweringContext
from nnrt.backend.views import VIEW_SELECTORS
from nnrt.devices.cpu.copies import select_copy_kernel
from nnrt.devices.cpu.kernel_table import KERNEL_SELECTORS, load_selector
from nnrt.devices.cpu.pipeline import PASSES
from nnrt.devices.cpu.subnormals import add_float_modes
from nnrt.errors import UnsupportedError, escape_unprintable
from nnrt.executor.memory import ALIGNMENT
from nnrt.graph import Subgraph


def select_kernels(context: LoweringContext) -> None:
    operation = context.operation
    for name in KERNEL_SELECTORS.get(operation.kind, ()):
        if load_selector(name)(context) is not DECLINED:
            return
    if operation.kind not in VIEW_SELECTORS:
        raise UnsupportedError(escape_unprintable(f"{operation.name}: the CPU device cannot run {operation}"))
    VIEW_SELECTORS[operation.kind](context)


class CpuBackend(HostBackend):
    name = "cpu"
    memory_space = MemorySpace(ALIGNMENT)
    passes = PASSES
    optional_algorithms = (
        "conv_winograd",
        "conv_inner_product",
        "conv_small_n",
        "conv_dot",
        "conv_sparse_input",
        "gemm_inner_product",
        "gemm_sparse_input",
        "gemm_strassen",
        "qconv_winograd",
        "qgemm_int16_blocks",
        "sort_k_groups",
    )

    def create_kernel_selector(self, graph: Subgraph) -> KernelSelector:
        return add_float_modes(select_kernels, graph)

    def select_copy_kernel(self, source: View, target: View) -> tuple[str, Fields]:
        return select_copy_kernel(source, target)
