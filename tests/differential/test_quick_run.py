import pytest

from tests.differential.cases import FAMILIES, ONNX_FAMILY, find_failure
from tests.differential.coverage import list_skippable_names, list_targets, record_coverage
from tests.differential.onnx_networks import BLOCKS

GRAPHS_PER_BLOCK = 6  # Three in isolation, and three with other blocks, views and random settings.


def test_random_graphs_match_the_reference_and_reach_every_rule_and_kernel():
    """This is one test because coverage is a property of all the graphs, which pytest-xdist would distribute."""
    cases = [(name, seed) for name, family in FAMILIES.items() for seed in range(GRAPHS_PER_BLOCK * len(family.blocks))]
    with record_coverage() as (counts, optional_rule_names):
        failures = [failure for case in cases if (failure := find_failure(*case))]
    failures += [
        f"no graph reaches the {target}" for target in sorted({*list_targets(), *counts}) if not counts[target]
    ]
    failures += [
        f"an optional pass applies the rule {name}, which NNRT_SKIP does not accept"
        for name in sorted(optional_rule_names - list_skippable_names())
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("seed", range(2 * len(BLOCKS)))
def test_image_networks_match_onnx_runtime(seed):
    if failure := find_failure(ONNX_FAMILY, seed):
        pytest.fail(failure, pytrace=False)
