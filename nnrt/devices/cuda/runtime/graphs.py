"""Builds a program's nodes into an executable CUDA graph, for one set of addresses and input sizes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver

from nnrt.devices.cuda.codegen.prelude import THREAD_COUNT
from nnrt.devices.cuda.program import (
    Capacity,
    Conditional,
    CudaProgram,
    KernelLaunch,
    LibraryLaunch,
    Location,
    Node,
    Parameter,
)
from nnrt.devices.cuda.runtime.driver import Gpu, call_driver
from nnrt.devices.cuda.runtime.regions import RegionTable
from nnrt.graph import dims

if TYPE_CHECKING:
    from nnrt.devices.cuda.runtime.cublas import Blas

_NodeType = driver.CUgraphConditionalNodeType


class ExecutableGraph:
    def __init__(self, gpu: Gpu, graph: Any) -> None:
        self.handle = call_driver(driver.cuGraphInstantiate, graph, 0)
        gpu.release_with(self, driver.cuGraphExecDestroy, self.handle)


class GraphBuilder:
    """Each block of nodes is a chain, in which a node depends on the previous one."""

    def __init__(
        self, gpu: Gpu, program: CudaProgram, get_function: Callable[[str], Any], regions: RegionTable, state: int
    ) -> None:
        self._gpu, self._program, self._get_function = gpu, program, get_function
        self._regions, self._state_address = regions, state
        self._condition_handles: dict[Conditional, Any] = {}
        self._input_sizes: Mapping[dims.Symbol, int] = {}
        self.stream = gpu.create_stream()
        gpu.release_with(self, driver.cuStreamDestroy, self.stream)

    @functools.cached_property
    def _blas(self) -> Blas:
        from nnrt.devices.cuda.runtime.cublas import Blas  # Loading cuBLAS takes a tenth of a second.

        return Blas(self._gpu, int(self.stream))

    def build_graph(self, input_sizes: Mapping[dims.Symbol, int]) -> ExecutableGraph:
        self._input_sizes, graph = input_sizes, call_driver(driver.cuGraphCreate, 0)
        try:
            self._add_nodes(graph, self._program.nodes)
            return ExecutableGraph(self._gpu, graph)
        finally:
            driver.cuGraphDestroy(graph)

    def _add_nodes(self, graph: Any, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Conditional):
                create_handle = driver.cuGraphConditionalHandleCreate
                self._condition_handles[node] = call_driver(create_handle, graph, self._gpu.context, 0, 0)
        dependencies: list[Any] = []
        for node in nodes:
            if isinstance(node, KernelLaunch):
                dependencies = [self._add_kernel(graph, node, dependencies)]
            elif isinstance(node, Conditional):
                dependencies = [self._add_conditional(graph, node, dependencies)]
            elif all(dims.substitute(node.preconditions, self._input_sizes)):
                dependencies = self._capture_library_call(graph, node, dependencies)

    def _resolve_parameter(self, parameter: Parameter) -> int:
        if isinstance(parameter, Location):
            return self._regions.get_address(parameter)
        if isinstance(parameter, Capacity):
            return self._regions.allocations[parameter.region].size
        return parameter if isinstance(parameter, int) else int(self._condition_handles[parameter])

    def _add_kernel(self, graph: Any, launch: KernelLaunch, dependencies: list[Any]) -> Any:
        values = np.array([self._state_address, *map(self._resolve_parameter, launch.parameters)], np.uint64)
        pointers = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.uint64)
        block_count = (
            min(launch.block_count, self._gpu.multiprocessor_count) if launch.is_cooperative else launch.block_count
        )
        parameters = driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = self._get_function(launch.name), pointers.ctypes.data
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = block_count, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = THREAD_COUNT, 1, 1
        node = call_driver(driver.cuGraphAddKernelNode, graph, dependencies, len(dependencies), parameters)
        if launch.is_cooperative:
            value = driver.CUkernelNodeAttrValue()
            value.cooperative = 1
            attribute = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            call_driver(driver.cuGraphKernelNodeSetAttribute, node, attribute, value)
        return node

    def _add_conditional(self, graph: Any, node: Conditional, dependencies: list[Any]) -> Any:
        parameters = driver.CUgraphNodeParams()
        parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = parameters.conditional
        conditional.type = _NodeType.CU_GRAPH_COND_TYPE_WHILE if node.is_loop else _NodeType.CU_GRAPH_COND_TYPE_IF
        conditional.handle, conditional.ctx = self._condition_handles[node], self._gpu.context
        conditional.size = len(node.blocks)
        added = call_driver(driver.cuGraphAddNode, graph, dependencies, None, len(dependencies), parameters)
        for body, block in zip(conditional.phGraph_out, node.blocks, strict=True):
            self._add_nodes(body, block)
        return added

    def _capture_library_call(self, graph: Any, launch: LibraryLaunch, dependencies: list[Any]) -> list[Any]:
        blas, mode = self._blas, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call_driver(driver.cuStreamBeginCaptureToGraph, self.stream, graph, dependencies, None, len(dependencies), mode)
        try:
            locations = self._program.locations
            blas.enqueue_product(launch.call, self._input_sizes, lambda x: self._regions.get_address(locations[x]))
            # The driver owns this list only until the capture ends.
            return [
                driver.CUgraphNode(int(node)) for node in call_driver(driver.cuStreamGetCaptureInfo, self.stream)[3]
            ]
        finally:
            call_driver(driver.cuStreamEndCapture, self.stream)
