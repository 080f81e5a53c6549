"""What needs no GPU: placement, the form of a step's graph, and compiling its kernels with NVRTC."""

import math

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cuda import backend
from nnrt.devices.cuda.program import Conditional, KernelLaunch, LibraryLaunch
from nnrt.devices.cuda.runtime import compiler
from nnrt.ir.builder import emit
from nnrt.ir.registry import DEFINITIONS, load_core_operations
from tests.devices.cuda.operator_cases import CASES, draw_array
from tests.devices.cuda.support import CompilingDevice, Remainder, find_gpu_error, scale_thresholds
from tests.differential.cases import FAMILIES, run_case
from tests.differential.control_flow_programs import RandomProgram
from tests.generation.networks import write_directory
from tests.support import assert_outputs_close, trace_function

X = draw_array("float32", 16, 64)


def plan_step(function, *arrays, symbolic=False, compiles=False):
    device = CompilingDevice(compiles=compiles)
    nnrt.Runtime(trace_function(function, *arrays, symbolic=symbolic), devices=[device]).prepare()
    (program,) = device.programs
    return program


def build_loop(width):
    weights = draw_array("float32", width, width)
    return lambda x: nnrt.while_loop(lambda x: ops.sum(x) > 1, lambda x: ops.tanh(x @ weights), x)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.endswith(("float16", "casts-bool", "wise-int8", "random", "samplers"))]
)
def test_operator_kernels_compile(name):
    function, arrays = CASES[name]
    assert "__global__" in plan_step(function, *arrays, compiles=True).source


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_graph_kernels_compile(family, seed):
    device = CompilingDevice()
    run_case(family, seed, devices=[device, Remainder()])
    assert device.programs


@pytest.mark.parametrize("threshold_factor", [1, 1e-4, 1e-9])
def test_nested_control_flow_compiles_in_each_form(threshold_factor):
    device = CompilingDevice()
    with scale_thresholds(threshold_factor):
        nnrt.Runtime(RandomProgram(3).build_model(symbolic=True), devices=[device]).prepare()
    assert len(device.programs) == 1


def test_unsupported_operations_are_those_that_the_guide_lists():
    load_core_operations()
    core_kinds = {kind for kind, definition in DEFINITIONS.items() if definition.description}
    assert core_kinds - backend.SUPPORTED_KINDS == {
        *("quantize", "dequantize", "dequantize_blocks", "fit_quantization", "non_max_suppression", "tree_ensemble"),
        *("callback", "native", "extension", "entropy"),
    }


def test_small_loop_is_one_block_with_its_transfers():
    (node,) = plan_step(build_loop(8), X[:, :8].copy()).nodes
    assert (node.block_count, node.is_cooperative) == (1, False)


def test_larger_loop_is_one_persistent_kernel():
    nodes = plan_step(build_loop(512), np.ones((16, 512), "float32")).nodes
    assert all(isinstance(node, KernelLaunch) for node in nodes)
    assert [node.block_count > 1 for node in nodes if node.is_cooperative] == [True]


def test_small_buffers_of_a_persistent_loop_need_no_grid_barrier():
    weights = draw_array("float32", 512, 512)

    def iterate(x):
        return nnrt.while_loop(lambda x: ops.max(x) > 1, lambda x: ops.layer_norm(x @ weights), x)

    source = plan_step(iterate, np.ones((1, 512), "float32"), compiles=True).source
    body = source.partition("while (s")[2].partition("\n  }")[0]
    assert body.count("synchronize_grid") == 2  # Only those around the product.


def test_large_convolution_is_a_product_of_winograd_tiles():
    filters = draw_array("float32", 3, 3, 64, 64)
    program = plan_step(lambda x: ops.relu(ops.conv(x, filters)), np.ones((16, 56, 56, 64), "float32"), compiles=True)
    assert [call.kernel for call in program.calls][1:-1] == ["winograd_input", "cublas_gemm", "winograd_output"]


def test_generation_loop_is_one_step_that_modifies_its_caches(tmp_path):
    device = CompilingDevice(compiles=False)
    nnrt.Generator(write_directory(tmp_path, "genai"), devices=[device])
    (program,) = (x for x in device.programs if any(call.kernel == "store_cache" for call in x.calls))
    assert sum(not transfer.region.is_host for transfer in program.inputs) == 2  # The caches and the logits.


def test_cache_store_compiles():
    def append_rows(buffer, rows, starts):
        def store_rows(count):
            emit("store_cache", buffer, rows, starts + count, layer=1, length=8)
            return count + 1

        return nnrt.while_loop(lambda count: count < 2, store_rows, 0)

    arrays = np.zeros((2, 1, 2, 8, 4), "float32"), np.ones((1, 2, 1, 4), "float32"), np.zeros(1, np.int64)
    assert "store_cache" in {call.kernel for call in plan_step(append_rows, *arrays, compiles=True).calls}


def test_transposed_convolution_with_computed_filters_stays_on_the_cpu():
    model = trace_function(ops.conv_transpose, np.ones((1, 5, 4, 8), "float32"), draw_array("float32", 3, 3, 8, 6))
    device = CompilingDevice(compiles=False)
    nnrt.Runtime(model, devices=[device, Remainder()])
    assert not device.programs


def test_quantized_product_stays_on_the_cpu():
    weights = draw_array("int32", 1024, 1024)

    def multiply(x):
        return ops.quantize(x, np.float32(0.1), np.int8(0), dtype="int8").astype("int32") @ weights

    device = CompilingDevice(compiles=False)
    nnrt.Runtime(
        trace_function(multiply, np.ones((512, 1024), "f4")), devices=[device, nnrt.devices.CpuDevice()], threads=1
    )
    assert not device.programs


def test_loop_around_a_library_product_is_a_conditional_node():
    nodes = plan_step(build_loop(512), np.ones((2048, 512), "float32")).nodes
    (loop,) = (node for node in nodes if isinstance(node, Conditional))
    assert loop.is_loop and sum(isinstance(node, LibraryLaunch) for node in loop.blocks[0]) == 1


def test_layer_is_one_kernel_that_repeated_layers_share():
    def apply_layers(x):
        for seed in range(4):
            x = ops.gelu(x @ draw_array("float32", 64, 64, seed=seed) + draw_array("float32", 64, seed=seed))
        return x

    program = plan_step(apply_layers, X)
    assert [call.kernel for call in program.calls] == ["upload", *["matmul"] * 4, "download"]
    assert program.source.count("void matmul_") == 1


def test_model_text_does_not_reach_the_source():
    name = "*/ #error model text"
    device = CompilingDevice(compiles=False)
    nnrt.Runtime(nnrt.trace(lambda x: x[3], nnrt.TensorSpec(name, "float32", (name,))), devices=[device]).prepare()
    assert "model text" not in device.programs[0].source


@pytest.mark.parametrize(("width", "expected_device"), [(16, "cpu"), (1024, "cuda")])
def test_only_a_large_model_moves_to_the_gpu(width, expected_device):
    model = trace_function(build_loop(width), np.ones((16, width), "float32"))
    plan = nnrt.Runtime(model, devices=[CompilingDevice(compiles=False), nnrt.devices.CpuDevice()], threads=1).plan()
    assert {step.device for step in plan.steps if step.device} == {expected_device}


def test_cache_serves_intact_code_only(tmp_path, monkeypatch):
    source = plan_step(ops.tanh, X).source
    expected = compiler.load_or_compile(source, "sm_90", tmp_path)
    (path,) = tmp_path.iterdir()
    assert not path.stat().st_mode & 0o077
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_source", None)
        assert compiler.load_or_compile(source, "sm_90", tmp_path) == expected
    damaged = path.read_bytes()[:-9]
    path.unlink()
    path.write_bytes(damaged)
    assert compiler.load_or_compile(source, "sm_90", tmp_path) == expected
    assert compiler.load_or_compile(source, "sm_80", tmp_path) != expected


@pytest.mark.skipif(find_gpu_error() is None, reason="there is a GPU")
def test_missing_gpu_is_an_error_or_a_fallback():
    x = np.ones((1024, 1024), "float32")
    model = trace_function(lambda x: x @ x, x)
    with pytest.raises(nnrt.ExecutionError, match=r"NVIDIA driver|NO_DEVICE"):
        nnrt.Runtime(model, devices=[nnrt.devices.CudaDevice()])
    with pytest.warns(RuntimeWarning, match="the CPU runs it instead"):
        runtime = nnrt.Runtime(model, devices=[nnrt.devices.CudaDevice(), nnrt.devices.CpuDevice()], threads=1)
    assert_outputs_close(runtime.execute(x), [x * math.sqrt(x.size)])
