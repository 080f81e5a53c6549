"""Compares attention with an online softmax with the NumPy reference, on its row-wise and tiled paths."""

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import ops
from nnrt.frontends.composites.attention import expand_ranged_attention
from nnrt.ir.operations.attention import attend_to_ranges
from nnrt.target.thresholds import thresholds
from tests.frontends.onnx.comparison import create_onnxruntime_oracle
from tests.kernels.gemm.test_memory_bounds import copy_with_guard_pages
from tests.reference import run_model
from tests.support import assert_outputs_close, check_function, generate_normal, list_kernels, trace_function

FLOAT32_MIN = np.finfo(np.float32).min


def attend(query, key, value, mask):
    return ops.softmax(query @ key.mT * 0.25 + mask) @ value


def attend_with_nan_guard(query, key, value, mask):
    weights = ops.softmax(query @ key.mT * 0.25 + mask)
    return ops.where(ops.isnan(weights), 0, weights) @ value


def generate_operands(query_count, key_count, depth=12, value_size=9):
    shapes = (query_count, depth), (key_count, depth), (key_count, value_size)
    return [generate_normal(2, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def create_band_mask(query_count, key_count, masked_value):
    distances = np.arange(key_count - query_count, key_count)[:, None] - np.arange(key_count)
    return np.where((distances >= 0) & (distances < 70), 0, masked_value).astype("float32")


@pytest.mark.parametrize("seed", range(16))
def test_ranged_attention_matches_reference_for_random_key_ranges(seed):
    rng = np.random.default_rng(seed)
    query_count = int(rng.choice([1, 3, 4, 50]))
    key_count, head_size, value_size = rng.choice([1, 7, 16, 17, 40, 100, 270], 3).tolist()
    key_ranges = np.sort(rng.integers(-3, key_count + 4, (2, 1, query_count, 2)))
    arrays = [
        generate_normal(2, 4, query_count, head_size),
        generate_normal(2, 2, key_count, head_size, seed=1),
        generate_normal(2, 2, key_count, value_size, seed=2),
        key_ranges,
        generate_normal(1, 4, 1, 1),
        generate_normal(2, 1, query_count, key_count),
    ]
    options = {"scale": 0.25, "softcap": 2.0 * (seed % 2), "masked_score": 0.5}
    model = trace_function(lambda *inputs: attend_to_ranges(*inputs, **options), *arrays)
    expansion = trace_function(lambda *inputs: expand_ranged_attention(*inputs, **options), *arrays)
    assert_outputs_close(run_model(expansion, arrays), run_model(model, arrays))
    arrays[1][0, 0, key_count // 2] = arrays[2][1, 1, key_count // 3] = np.nan
    for threads in (1, 3):
        assert_outputs_close(nnrt.Runtime(model, threads=threads).execute(arrays), run_model(model, arrays))


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 600), (8, 257), (10, 97), (26, 200), (320, 330)])
@pytest.mark.parametrize(("depth", "value_size"), [(5, 3), (64, 100)])
def test_kernel_stays_inside_its_operands_and_is_independent_of_thread_count(
    query_count, key_count, depth, value_size, monkeypatch
):
    arrays = [
        *generate_operands(query_count, key_count, depth, value_size),
        create_band_mask(query_count, key_count, -1e4),
    ]
    arrays = [copy_with_guard_pages(array, at_end=True) for array in arrays]
    monkeypatch.setattr(thresholds, "min_online_head_size", 1)
    serial = check_function(attend, *arrays)
    assert list_kernels(serial) == ["attention_online"]
    parallel = nnrt.Runtime(trace_function(attend, *arrays), threads=3)
    np.testing.assert_array_equal(serial.execute(arrays)[0], parallel.execute(arrays)[0])


@pytest.mark.parametrize("function", [attend, attend_with_nan_guard])
@pytest.mark.parametrize("masked_value", [-np.inf, FLOAT32_MIN])
@pytest.mark.parametrize("query_count", [2, 60])
def test_fully_masked_rows_have_the_values_of_the_graph(function, masked_value, query_count):
    mask = create_band_mask(query_count, 150, masked_value)
    mask[::7] = masked_value
    assert list_kernels(check_function(function, *generate_operands(query_count, 150), mask)) == ["attention_online"]


@pytest.mark.parametrize("function", [attend, attend_with_nan_guard])
@pytest.mark.parametrize(("operand_index", "value"), [(0, np.nan), (1, np.nan), (1, 1e7), (2, np.nan), (2, np.inf)])
@pytest.mark.parametrize("row", [3, -2])
def test_masked_keys_are_not_skipped_if_they_change_the_result(function, operand_index, value, row):
    arrays = generate_operands(60, 200)
    arrays[operand_index][0, row, 1] = value
    check_function(function, *arrays, create_band_mask(60, 200, -1e4))


@pytest.mark.parametrize("mask_row_count", [1, 70])
def test_repeated_last_queries_are_distinguished_by_their_masks(mask_row_count):
    query, key, value = generate_operands(70, 70)
    query[0, 20:], query[1] = query[0, 20], query[1, 0]
    mask = generate_normal(mask_row_count, 70)
    mask[50:] = mask[-1]
    check_function(attend, query, key, value, mask, threads=2)


@pytest.mark.parametrize("query_count", [1, 20])
def test_repeated_heads_are_not_copied(query_count):
    def attend_to_repeated_heads(query, key, value, mask):
        key, value = (ops.broadcast_to(x[:, :, None], (2, 2, 3, 11, 8)).reshape(2, 6, 11, 8) for x in (key, value))
        return attend(query, key, value, mask)

    arrays = (
        generate_normal(2, 6, query_count, 8),
        *generate_normal(2, 2, 2, 11, 8),
        generate_normal(6, query_count, 11),
    )
    assert list_kernels(check_function(attend_to_repeated_heads, *arrays)) == ["attention_online"]


def test_symbolic_plan_supports_empty_sequences():
    runtime = check_function(attend, *generate_operands(7, 11), generate_normal(7, 11), symbolic=True)
    for query_count, key_count in ((0, 5), (5, 0), (30, 0)):
        arrays = [*generate_operands(query_count, key_count), generate_normal(query_count, key_count)]
        np.testing.assert_array_equal(runtime.execute(arrays)[0], np.zeros((2, query_count, 9)))


def test_key_ranges_are_exported_to_onnx(tmp_path):
    arrays = [generate_normal(1, 4, 3, 8), *generate_normal(2, 1, 2, 6, 8), np.array([[0, 2], [1, 4], [3, 3]])]
    arrays[2][:, :, 4:] = np.nan
    model = trace_function(lambda *inputs: attend_to_ranges(*inputs, scale=0.5), *arrays)
    model.save(tmp_path / "model.onnx")
    assert_outputs_close(
        create_onnxruntime_oracle(onnx.load(tmp_path / "model.onnx"))(arrays), run_model(model, arrays)
    )


def test_one_query_with_narrow_heads_uses_the_fused_kernel():
    arrays = [*generate_operands(1, 600, 16, 16), create_band_mask(1, 600, -1e4)]
    assert list_kernels(check_function(attend, *arrays)) == ["attention_fused"]
