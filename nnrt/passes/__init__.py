"""Device-independent graph passes. SIMPLIFICATIONS lists those that run before partitioning, in order."""

from collections.abc import Sequence

from nnrt.passes import algebra, layout, movement, pattern_recognition, resampling
from nnrt.passes.dead_code import remove_dead_code
from nnrt.passes.driver import (
    Pass,
    Pipeline,
    check_skipped_names,
    describe_skippable_names,
    expand_groups,
    make_kind_predicate,
    pass_group,
    run_passes,
    settings,
)
from nnrt.passes.rewriting import make_rewrite_pass

_SIMPLIFY = make_rewrite_pass("simplify", movement.RULES, layout.RULES, algebra.RULES)


@pass_group(make_kind_predicate("negative"))
def _recognise_rotary_embeddings() -> Sequence[Pass]:
    from nnrt.passes.attention_recognition import recognise_rotary

    return [make_rewrite_pass("recognise_rotary_embeddings", [recognise_rotary])]


@pass_group(lambda analyses: analyses.kinds >= {"softmax", "where", "matmul"})
def _recognise_attention() -> Sequence[Pass]:
    from nnrt.passes.attention_recognition import recognise_causal_attention

    return [make_rewrite_pass("recognise_attention", [recognise_causal_attention])]


@pass_group(make_kind_predicate("slice", "take"))
def _hoist_slices() -> Sequence[Pass]:
    from nnrt.passes.dead_rows.slice_hoisting import hoist_slices

    return [Pass("hoist_slices", hoist_slices, cleanup_passes=(_SIMPLIFY,))]


@pass_group(make_kind_predicate("non_max_suppression"))
def _limit_suppressions() -> Sequence[Pass]:
    from nnrt.passes.dead_rows.suppression_limits import limit_suppressions

    return [Pass("limit_suppressions", limit_suppressions)]


@pass_group(make_kind_predicate("while"))
def _optimize_loops() -> Sequence[Pass]:
    from nnrt.passes.hoisting import hoist_invariants
    from nnrt.passes.in_place_append import append_in_place
    from nnrt.passes.iteration_batching import batch_iterations
    from nnrt.passes.loop_matmuls import LOOP_MATMUL_RULE_DESCRIPTIONS, shrink_loop_products

    return (
        Pass("shrink_loop_products", shrink_loop_products, rule_descriptions=LOOP_MATMUL_RULE_DESCRIPTIONS),
        Pass("hoist_invariants", hoist_invariants),
        Pass("batch_iterations", batch_iterations, cleanup_passes=(_SIMPLIFY,)),
        Pass("append_in_place", append_in_place),
    )


SIMPLIFICATIONS: Pipeline = (
    Pass("remove_dead_code", remove_dead_code, is_required=True),
    make_rewrite_pass("recognise_patterns", pattern_recognition.RULES, resampling.RULES),
    _recognise_rotary_embeddings,
    _SIMPLIFY,
    _recognise_attention,
    _hoist_slices,
    _limit_suppressions,
    _optimize_loops,
)

__all__ = [
    "SIMPLIFICATIONS",
    "Pass",
    "Pipeline",
    "check_skipped_names",
    "describe_skippable_names",
    "expand_groups",
    "run_passes",
    "settings",
]
