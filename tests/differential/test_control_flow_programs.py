"""Random programs with nested control flow, compared with NumPy, and the size of their arenas."""

import pytest

import nnrt
from tests.differential.control_flow_programs import RandomProgram
from tests.support import assert_outputs_close, skip_passes


@pytest.mark.parametrize("skipped", [(), ("all",)], ids=["optimized", "unoptimized"])
@pytest.mark.parametrize("seed", range(80))
def test_static_plan_matches_numpy_with_near_minimal_arena(seed, skipped):
    program = RandomProgram(seed)
    with skip_passes(*skipped):
        runtime = nnrt.Runtime(program.build_model())
    plan = runtime.plan()
    assert plan.peak_live_bytes <= plan.arena_bytes <= 1.1 * plan.peak_live_bytes + 4096
    for count in (3, 0, 2, 1):
        inputs = program.generate_inputs(count)
        assert_outputs_close(runtime.execute(inputs), program.compute_expected(inputs), 1e-3)


@pytest.mark.parametrize("seed", range(1000, 1050))
def test_symbolic_plan_matches_numpy_for_every_size(seed):
    program = RandomProgram(seed)
    runtime = nnrt.Runtime(program.build_model(symbolic=True))
    runtime.prepare(freeze=True)
    for count, size in ((3, 4), (1, 33), (0, 2), (2, 9)):
        inputs = program.generate_inputs(count, size)
        assert_outputs_close(runtime.execute(inputs), program.compute_expected(inputs), 1e-3)
