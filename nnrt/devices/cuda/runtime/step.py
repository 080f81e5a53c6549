"""CudaStep: a compiled step with its constants on the GPU. Each frame runs it through a CudaRunner of its own."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

from nnrt.backend.native_step import NativeStep
from nnrt.devices.cuda.codegen.prelude import HEADER_LENGTH
from nnrt.devices.cuda.program import CudaProgram, FailureKind
from nnrt.devices.cuda.runtime.arrays import CudaArray
from nnrt.devices.cuda.runtime.compiler import load_or_compile
from nnrt.devices.cuda.runtime.driver import (
    MIN_DRIVER_VERSION,
    Allocation,
    Gpu,
    call_driver,
    check_process,
    create_driver_error,
)
from nnrt.devices.cuda.runtime.graphs import ExecutableGraph, GraphBuilder
from nnrt.devices.cuda.runtime.launcher import Launcher
from nnrt.devices.cuda.runtime.regions import RegionTable
from nnrt.errors import DeadlineError, ExecutionError
from nnrt.executor.program import DebugInfo, TensorBinding
from nnrt.graph import ModelGraph, dims
from nnrt.limits import limits

_MAX_CACHED_GRAPHS = 64
_LAUNCHER_FUNCTIONS = (b"cuCtxPushCurrent", b"cuCtxPopCurrent", b"cuGraphLaunch", b"cuStreamQuery", b"cuMemcpyAsync")


class CudaStep(NativeStep):
    def __init__(self, gpu: Gpu, model: ModelGraph, program: CudaProgram, cache_dir: Path | None) -> None:
        super().__init__(model, program.calls)
        self.gpu, self.program = gpu, program
        cubin = load_or_compile(program.source, gpu.architecture, cache_dir)
        with gpu.make_current():
            module = call_driver(driver.cuModuleLoadData, cubin)
            gpu.release_with(self, driver.cuModuleUnload, module)
            self.get_function = functools.cache(
                lambda name: call_driver(driver.cuModuleGetFunction, module, name.encode())
            )
            regions = (location.region for location in program.locations.values())
            self.constants = {x: gpu.upload_constant(x.data) for x in regions if x.data is not None}
        for buffer, (region, _) in program.locations.items():
            if region.data is not None:
                buffer.data, region.data = None, np.empty(0)  # The host's copy is no longer needed.

    def allocate_array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> CudaArray:
        return CudaArray.allocate(self.gpu, dtype, shape)

    def create_runner(self, inputs: Sequence[TensorBinding], outputs: Sequence[TensorBinding]) -> CudaRunner:
        return CudaRunner(self, inputs, outputs)


class CudaRunner(Launcher):
    """The slow paths of Launcher. It allocates nothing until its first launch."""

    def __init__(self, step: CudaStep, inputs: Sequence[TensorBinding], outputs: Sequence[TensorBinding]) -> None:
        program = step.program
        size_indexes = [transfer.size_index for transfer in (*program.inputs, *program.outputs)]
        modified_inputs = [index for index, transfer in enumerate(program.inputs) if not transfer.region.is_host]
        super().__init__(inputs, outputs, size_indexes, modified_inputs, program.has_sized_library_calls)
        self._step, self._regions = step, RegionTable(step.gpu, program, step.constants)
        self._graphs: dict[tuple[int, ...], ExecutableGraph] = {}  # In order of last use.
        self._input_sizes: dict[dims.Symbol, int] = {}

    @functools.cached_property
    def _state(self) -> Allocation:
        return Allocation(self._step.gpu, 8 * (3 + self._step.program.symbol_count))

    @functools.cached_property
    def _builder(self) -> GraphBuilder:
        step = self._step
        self._reset_state()
        return GraphBuilder(step.gpu, step.program, step.get_function, self._regions, self._state.address)

    def _get_header(self) -> np.ndarray:
        header = self._regions.allocations[self._step.program.header]
        return np.frombuffer((ctypes.c_char * header.size).from_address(header.address), np.int64)

    def _reset_state(self) -> None:
        state = np.zeros(self._state.size // 8, np.uint64)
        state[1] = self._regions.allocations[self._step.program.header].address
        self._step.gpu.copy_memory(self._state.address, state.ctypes.data, state.nbytes)
        self._get_header()[:HEADER_LENGTH] = 0

    def copy_retained_output(self, index: int, address: int, byte_count: int) -> None:
        source = self._regions.allocations[self._step.program.outputs[index].region]
        self._step.gpu.copy_memory(address, source.address, byte_count)

    def _configure(self, header_sizes: dict[int, int], is_resident: list[bool]) -> None:
        """Provide the memory and the graph for inputs with these sizes, by index in the header."""
        gpu, program = self._step.gpu, self._step.program
        self._input_sizes = {symbol: header_sizes[index] for symbol, index in program.input_symbols.items()}
        key = tuple(self._input_sizes.values()) if program.has_sized_library_calls else ()
        regions = [transfer.region for transfer in (*program.inputs, *program.outputs)]
        with gpu.make_current():
            if self._regions.reserve_regions(self._input_sizes, set(itertools.compress(regions, is_resident))):
                self._graphs.clear()
            graph = self._graphs.pop(key) if key in self._graphs else self._builder.build_graph(self._input_sizes)
            self._graphs[key] = graph
            if len(self._graphs) > _MAX_CACHED_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        header, *staging = (self._regions.allocations[region] for region in (program.header, *regions))
        handles = int(gpu.context), int(self._builder.stream), int(graph.handle)
        self._bind(_load_launcher_functions(), *handles, header.address, [(x.address, x.size) for x in staging])

    def _recover(self) -> None:
        """Handle the failure that kernels have reported: raise it, or prepare for another attempt."""
        _, failure_number, *values = self._get_header()[:HEADER_LENGTH].tolist()
        with self._step.gpu.make_current():
            self._reset_state()
        failure = self._step.program.failures[failure_number - 1]
        debug_info = DebugInfo(failure.node_name)
        if failure.kind is not FailureKind.REGION_TOO_SMALL:
            error_class = DeadlineError if failure.kind is FailureKind.LOOP_TIMEOUT else ExecutionError
            raise error_class(debug_info.format_error(failure.message, values[: failure.message.count("{}")]))
        if not 0 <= values[0] <= limits.memory_bytes:
            message = f"a tensor of {values[0]} bytes would exceed nnrt.limits.memory_bytes={limits.memory_bytes}"
            raise ExecutionError(debug_info.format_error(message))
        self._regions.record_overflow(failure, values[0], self._input_sizes)

    def _raise_driver_error(self, status: int) -> None:
        check_process()
        raise create_driver_error("the launch of a CUDA graph", status)


@functools.cache
def _load_launcher_functions() -> list[Any]:
    return [int(call_driver(driver.cuGetProcAddress, name, MIN_DRIVER_VERSION, 0)[0]) for name in _LAUNCHER_FUNCTIONS]
