"""Target detection and cache-dependent thresholds, on mock processors."""

import copy

import pytest

from nnrt.target.caches import KIB, MIB, CacheSizes, read_cache_sizes
from nnrt.target.cpu_features import has_cpu_feature
from nnrt.target.cpu_target import detect_cpu_target
from nnrt.target.instruction_sets import get_instruction_sets
from nnrt.target.thresholds import Thresholds

AVX2 = {"avx2", "fma"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
ZEN_5 = AVX512 | {"amd", "avx512vnni", "avx512vp2intersect", "vpclmulqdq"}


def detect_x86(features, requested_isa=None):
    return detect_cpu_target(requested_isa, CacheSizes(), get_instruction_sets("x86_64"), features.__contains__)


@pytest.mark.parametrize(
    ("features", "requested_isa", "lane_count", "builds", "has_separate_fadd_units"),
    [
        ({"avx2"}, None, 4, ("baseline",), False),
        (AVX2 | {"amd"}, None, 8, ("avx2", "baseline"), False),
        (AVX512, None, 16, ("avx512", "baseline"), False),
        (ZEN_5 - {"amd"}, None, 16, ("avx512vnni", "avx512", "baseline"), False),
        (ZEN_5, None, 16, ("avx512vnni", "avx512", "baseline"), True),
        (AVX2 | {"vpclmulqdq"}, None, 8, ("avx2", "baseline"), False),
        (AVX2 | {"amd", "vpclmulqdq"}, None, 8, ("avx2", "baseline"), True),
        (ZEN_5 - {"avx512vp2intersect"}, None, 16, ("avx512vnni", "avx512", "baseline"), False),
        (ZEN_5, "avx2", 8, ("avx2", "baseline"), True),
    ],
)
def test_target_follows_features_and_request(features, requested_isa, lane_count, builds, has_separate_fadd_units):
    target = detect_x86(features, requested_isa)
    assert (target.lane_count, target.builds) == (lane_count, builds)
    assert target.has_separate_fadd_units == has_separate_fadd_units


def test_unsupported_isa_is_rejected():
    with pytest.raises(ImportError, match=r"'avx512'.*only baseline, avx2$"):
        detect_x86(AVX2, "avx512")


@pytest.mark.parametrize(
    ("features", "builds"),
    [
        (set(), ("baseline",)),
        ({"asimddp"}, ("dotprod", "baseline")),
        ({"asimddp", "i8mm"}, ("i8mm", "dotprod", "baseline")),
    ],
)
def test_arm_builds_follow_features(features, builds):
    assert detect_cpu_target(None, CacheSizes(), get_instruction_sets("arm64"), features.__contains__).builds == builds


def test_feature_query_accepts_only_listed_names():
    for row in get_instruction_sets():
        assert {has_cpu_feature(name) for name in row.required_features} <= {False, True}
    with pytest.raises(ValueError, match="'unknown'"):
        has_cpu_feature("unknown")


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (
            [(1, "Data", "48K"), (1, "Instruction", "16K"), (2, "Unified", "1024K"), (3, "Unified", "6144K")],
            (48 * KIB, MIB, 6 * MIB),
        ),
        ([(1, "Data", None), (2, "Unified", "256K")], (32 * KIB, 256 * KIB, 32 * MIB)),
        ([(1, "Data", "0K"), (2, "Unified", "unknown")], (32 * KIB, 512 * KIB, 32 * MIB)),
        ([], (32 * KIB, 512 * KIB, 32 * MIB)),
    ],
)
def test_cache_sizes_come_from_sysfs_or_default(tmp_path, entries, expected):
    for index, entry in enumerate(entries):
        directory = tmp_path / "cache" / f"index{index}"
        directory.mkdir(parents=True)
        for name, value in zip(("level", "type", "size"), entry, strict=True):
            if value is not None:
                (directory / name).write_text(f"{value}\n")
    assert read_cache_sizes(str(tmp_path / "cache")) == expected


@pytest.mark.parametrize(
    ("caches", "changes"),
    [
        (CacheSizes(32 * KIB, 512 * KIB, 32 * MIB), {}),
        (CacheSizes(64 * KIB, 2 * MIB, 96 * MIB), {}),
        (CacheSizes(l3_bytes=8 * MIB), {"uncached_model_bytes": 4 * MIB, "strassen_block_bytes": 384 * KIB}),
        (
            CacheSizes(l2_bytes=256 * KIB),
            {
                "iteration_block_bytes": 64 * KIB,
                "large_model_bytes": 2 * MIB,
                "min_depth_first_bytes": 256 * KIB,
                "integer_winograd_block_bytes": 192 * KIB,
                "tree_block_bytes": 64 * KIB,
                "l2_weight_bytes": 256 * KIB,
            },
        ),
        (
            CacheSizes(l1_bytes=16 * KIB),
            {
                "fused_loop_weight_bytes": 12 * KIB,
                "min_epilogue_size": 2048,
                "l1_weight_bytes": 16 * KIB,
                "max_dequantized_size": 4096,
                "convolution_block_size": 2048,
            },
        ),
    ],
)
def test_thresholds_shrink_only_with_their_cache_level(caches, changes):
    assert Thresholds().fit_to_caches(caches) == copy.replace(Thresholds(), **changes)
