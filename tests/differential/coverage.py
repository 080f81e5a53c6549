"""Which passes, rewrite rules, kernel selectors and kernels exist, and which of them planning reaches."""

import collections
import contextlib
import copy
import functools
import re
import sys
from unittest import mock

from nnrt.kernels.quantized.microkernel import USES_INT16_DOT

from nnrt import kernels, passes
from nnrt.backend.lowering_context import DECLINED
from nnrt.devices.cpu import backend
from nnrt.devices.cpu.kernel_table import KERNEL_SELECTORS, load_selector
from nnrt.devices.cpu.pipeline import PASSES
from nnrt.kernels.signatures import list_kernels
from nnrt.passes import rewriting
from nnrt.passes.graph_check import take_snapshot

_ALL_PASSES = tuple(passes.expand_groups((*passes.SIMPLIFICATIONS, *PASSES)))


def _list_kernels():
    for name in list_kernels():
        if name == "qconv_winograd" and not USES_INT16_DOT:
            continue
        # An elementwise kernel for a fixed size is chosen only if that size fits one vector.
        fixed_size = re.fullmatch(r"fused_elementwise_vector_(\d+)", name)
        if not fixed_size or int(fixed_size[1]) <= kernels.LANES:
            yield f"kernel {name}"


def list_targets():
    """Return the names of the passes, rules, selectors and kernels that the quick run must reach."""
    return {
        *(f"pass {graph_pass.name}" for graph_pass in _ALL_PASSES),
        *(f"rule {name}" for graph_pass in _ALL_PASSES for name in graph_pass.rule_descriptions),
        *(f"selector {name}" for names in KERNEL_SELECTORS.values() for name in names),
        *_list_kernels(),
    }


def list_skippable_names():
    """Return the names of the passes and rules that NNRT_SKIP accepts."""
    return set(passes.describe_skippable_names(_ALL_PASSES))


@contextlib.contextmanager
def record_coverage():
    """Yield a Counter of the targets that planning uses, and the set of rule names that optional passes try.

    A pass counts only if it changes the graph. A rule that is tried but never matches has a count of 0.
    """
    counts, optional_rule_names = collections.Counter(), set()
    run_passes, get_kernel_address = passes.run_passes, kernels.get_kernel_address
    apply_rules, accept_match = rewriting.apply_rules, rewriting._Sweep._accept_match
    current_pass = current_rule = None

    def record_passes(graph, sequence):
        nonlocal current_pass
        before = take_snapshot(graph)
        for current_pass in passes.expand_groups(sequence):
            run_passes(graph, [current_pass])
            after = take_snapshot(graph)
            counts[f"pass {current_pass.name}"] += before[0] != after[0]
            before = after

    def try_rule(rule, operation, uses):
        nonlocal current_rule
        current_rule = rule
        return rule.function(operation, uses)

    def record_rule_names(graph, rules, *arguments, **options):
        if not current_pass.is_required:
            optional_rule_names.update(rule.name for rule in rules)
        wrapped_rules = [copy.replace(rule, function=functools.partial(try_rule, rule)) for rule in rules]
        apply_rules(graph, wrapped_rules, *arguments, **options)

    def record_rule(sweep, operation, results):
        is_applied = accept_match(sweep, operation, results)
        counts[f"rule {current_rule.name}"] += is_applied
        return is_applied

    def record_kernel(kernel):
        counts[f"kernel {kernel}"] += 1
        return get_kernel_address(kernel)

    def wrap_selector(name):
        def record_selector(context):
            result = load_selector(name)(context)
            counts[f"selector {name}"] += result is not DECLINED
            return result

        return record_selector

    with (
        mock.patch.object(passes, "run_passes", record_passes),
        mock.patch.object(rewriting._Sweep, "_accept_match", record_rule),
        mock.patch.object(kernels, "get_kernel_address", record_kernel),
        mock.patch.object(backend, "load_selector", wrap_selector),
        contextlib.ExitStack() as patches,
    ):
        for name, module in list(sys.modules.items()):  # Passes import `apply_rules` by name.
            if name.startswith("nnrt.") and vars(module).get("apply_rules") is apply_rules:
                patches.enter_context(mock.patch.object(module, "apply_rules", record_rule_names))
        yield counts, optional_rule_names
