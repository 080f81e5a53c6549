"""Tests of the tolerance rules that `nnrt check` applies."""

import numpy as np
import pytest

from nnrt.cli.comparison import RULES, compare_outputs, find_mismatch


@pytest.mark.parametrize(
    ("actual", "expected", "is_match"),
    [
        ([1.0001, np.nan, np.inf], [1, np.nan, np.inf], True),
        ([1.01, np.inf], [1, np.inf], False),
        ([1, np.nan], [1, 0.0], False),
        ([1, 0.0], [1, np.nan], False),
        ([-np.inf], [np.inf], False),
        ([[1.0]], [1.0], False),
        ([1], [1.0], False),
        ([2**62 + 1], [2**62], False),
        ([True], [False], False),
        (np.uint8([0]), np.uint8([1]), True),
        (np.uint8([0]), np.uint8([255]), False),
    ],
)
def test_outputs_match_only_within_tolerance(actual, expected, is_match):
    assert (not find_mismatch([np.array(actual)], [[np.array(expected)]])) == is_match


@pytest.mark.parametrize(
    ("references", "rule", "limit"),
    [
        (np.float32([[10], [10]]), "relative", 2e-3 + 1e-6),
        (np.float16([[10], [10]]), "precision", 40 * 2**-10 + 1e-6),
        (np.float32([[0], [0]]), "absolute", 1e-6),
        (np.int8([[10], [10]]), "8-bit", 3),
        (np.int32([[10], [10]]), "exact", 0),
        (np.float32([[10], [12]]), "spread", 6),
        (np.float32([[10], [np.nan]]), "relative", 2e-3 + 1e-6),
    ],
)
def test_comparison_names_the_rule_that_set_its_limit(references, rule, limit):
    (comparison,) = compare_outputs([references[0]], references[:, None])
    assert (comparison.rule, comparison.limit) == (rule, pytest.approx(limit)) and rule in RULES
