import numpy as np
import pytest

import nnrt
from nnrt.frontends.composites.lookup import look_up_hashtable, project_lsh
from tests.frontends.tflite.comparison import LiteRT
from tests.frontends.tflite.writer import Graph, apply_operator, build_model, make_input, pack_model
from tests.support import generate_normal, trace_function


@pytest.mark.parametrize("row_bytes", [1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 125, 300])
def test_lsh_projection_matches_litert_for_every_key_length_range(row_bytes):
    seeds, weights = generate_normal(6, 8), generate_normal(3)
    x = np.random.default_rng(row_bytes).integers(0, 256, (3, row_bytes), "u1")
    for code, kind in ((1, "sparse"), (2, "dense")):
        projected = apply_operator("LSH_PROJECTION", seeds, make_input(x), weights, out="int32", type=code)
        (expected,) = LiteRT(pack_model(build_model(Graph([projected])))).execute([x])
        model = trace_function(
            lambda seeds, x, weights, kind=kind: project_lsh(seeds, x, weights, kind), seeds, x, weights
        )
        np.testing.assert_array_equal(nnrt.Runtime(model).execute([seeds, x, weights])[0], expected)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 33])
def test_hashtable_lookup_matches_a_dict(size):
    keys = np.sort(np.random.default_rng(size).choice(100, size, replace=False)).astype("i4") - 50
    lookups, values = np.arange(-52, 52, dtype="i4"), generate_normal(size)
    model = trace_function(
        lambda lookups, keys, values: look_up_hashtable(lookups, keys, values, 9), lookups, keys, values
    )
    actual, hits = nnrt.Runtime(model).execute([lookups, keys, values])
    table = dict(zip(keys.tolist(), values.tolist(), strict=True))
    assert actual.tolist() == [table.get(key, 9) for key in lookups.tolist()]
    assert hits.tolist() == [key in table for key in lookups.tolist()]
