import numpy as np
import pytest

import nnrt
from tests.differential.cases import FAMILIES
from tests.differential.oracle import compare_results
from tests.support import trace_function


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("seed", range(4))
def test_oracle_detects_small_error_in_one_element(name, seed):
    generator = FAMILIES[name].generate(seed)
    model, arrays = generator.build_model(), generator.draw_arrays()
    results = list(nnrt.Runtime(model, threads=1).execute(arrays))
    compare_results(model, arrays, results)
    wrong = results[0] = np.array(results[0])
    last = wrong.flat[-1]
    wrong.flat[-1] = last + 1e-3 * np.abs(wrong).max() if wrong.dtype.kind == "f" else last ^ 1
    with pytest.raises(AssertionError, match="1 elements differ"):
        compare_results(model, arrays, results)


def test_oracle_accepts_either_rounding_only_for_ties():
    arrays = [np.float32([2.5, 2.49])]
    model = trace_function(lambda x: nnrt.ops.quantize(x, 1, dtype="int8"), *arrays)
    compare_results(model, arrays, [np.int8([3, 2])])
    with pytest.raises(AssertionError, match=r"at \(1,\)"):
        compare_results(model, arrays, [np.int8([2, 3])])
