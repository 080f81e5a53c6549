"""The random graphs of tests/differential on the GPU. NNRT_SWEEP sets the number of seeds."""

import pytest

import nnrt
from tests.devices.cuda.support import list_gpu_devices, requires_gpu, scale_thresholds
from tests.differential.cases import FAMILIES, run_case
from tests.differential.control_flow_programs import RandomProgram
from tests.support import assert_outputs_close, parametrize_seeds

pytestmark = requires_gpu


@parametrize_seeds
@pytest.mark.parametrize("family", FAMILIES)
def test_random_graph_matches_reference(family, seed):
    run_case(family, seed, devices=list_gpu_devices())


@parametrize_seeds
def test_nested_control_flow_matches_numpy(seed):
    """The seeds cycle through one block, grid barriers and conditional nodes, with static and symbolic sizes."""
    program, is_symbolic = RandomProgram(seed), seed % 2
    with scale_thresholds((1, 1e-4, 1e-9)[seed % 3]):
        runtime = nnrt.Runtime(program.build_model(symbolic=is_symbolic), devices=list_gpu_devices())
        runtime.prepare(freeze=True)
    for count, size in ((3, 4), (1, 33), (0, 2), (2, 9)):
        inputs = program.generate_inputs(count, *[size] * is_symbolic)
        assert_outputs_close(runtime.execute(inputs), program.compute_expected(inputs), 1e-3)
