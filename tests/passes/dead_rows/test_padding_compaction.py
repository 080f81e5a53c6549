"""Masked tokens are skipped, and every mask gives the results of the graph as written."""

import functools

import numpy as np
import pytest

import nnrt
from nnrt import ops, passes
from nnrt.passes.dead_rows.padding_compaction import compact_padded_tokens
from nnrt.planner.lowering import lower_variant
from nnrt.planner.options import InputVariant, SymbolicSize
from nnrt.target.thresholds import thresholds
from tests.passes.dead_rows.networks import (
    ATTENTION_SPELLINGS,
    LOWEST,
    WIDTH,
    apply_dense,
    apply_encoder,
    attend_with_added_mask,
    attend_with_filled_scores,
)
from tests.reference import Interpreter, run_model
from tests.support import assert_outputs_close, generate_normal

BATCH_SIZE, LENGTH = 3, 8
TOKENS = generate_normal(BATCH_SIZE, LENGTH, WIDTH)


def parse_mask(text):
    return np.array([list(map(int, item)) for item in text.split()])


RIGHT_PADDED = parse_mask("11111111 11000000 11110000")
LEFT_PADDED = parse_mask("00000111 01111111 00000001")
WITH_EMPTY_ITEM = parse_mask("11100000 00000000 01010100")
MASKS = [RIGHT_PADDED, LEFT_PADDED, WITH_EMPTY_ITEM, np.ones_like(RIGHT_PADDED), np.zeros_like(RIGHT_PADDED)]


@pytest.fixture(autouse=True)
def compact_small_layers(monkeypatch):
    for name in ("min_sliced_product_work", "min_compacted_rows", "min_compacted_element_work"):
        monkeypatch.setattr(thresholds, name, 1)


class EncoderCase:
    """A model of tokens and a mask, with one plan for all masks."""

    def __init__(self, function, symbolic=False, mask_dtype="int64", batch_size=BATCH_SIZE):
        shape = ("b", "t") if symbolic else (batch_size, LENGTH)
        specs = nnrt.TensorSpec("x", "float32", (*shape, WIDTH)), nnrt.TensorSpec("mask", mask_dtype, shape)
        self.model, self.symbolic = nnrt.trace(function, *specs), symbolic
        self.runtime = nnrt.Runtime(self.model)
        self.runtime.prepare([TOKENS[:batch_size], RIGHT_PADDED[:batch_size].astype(mask_dtype)])

    def check_outputs(self, mask, tokens=TOKENS):
        assert_outputs_close(self.runtime.execute([tokens, mask]), run_model(self.model, [tokens, mask]), 1e-4)

    def build_compacted_graph(self, mask, tokens=TOKENS):
        sizes = {0: SymbolicSize(), 1: SymbolicSize()} if self.symbolic else {}
        variants = [InputVariant(x.dtype, x.shape, sizes) for x in (tokens, mask)]
        graph = lower_variant(self.model, variants).graph
        passes.run_passes(graph, passes.SIMPLIFICATIONS)
        compact_padded_tokens(graph)
        return graph

    def list_row_counts(self, mask, tokens=TOKENS):
        """Return the sorted row counts of the products with a matrix, as the interpreter computes them."""
        graph, interpreter = self.build_compacted_graph(mask, tokens), Interpreter()
        interpreter.run(graph, [tokens, mask])
        products = [x.outputs[0] for x in graph.operations if x.kind == "matmul" and x.inputs[1].ndim == 2]
        return sorted(interpreter.values[product][..., 0].size for product in products)


def classify(x, mask, attend=attend_with_added_mask):
    return apply_encoder(x, mask, attend)[:, 0]


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e9, -10000, -3])
@pytest.mark.parametrize("attend", ATTENTION_SPELLINGS)
def test_every_mask_and_fill_value_gives_the_results_as_written(attend, fill):
    case = EncoderCase(functools.partial(classify, attend=functools.partial(attend, fill=fill)))
    # With float32's minimum, the interpreter's `ranged_attention` rounds the scores of an empty item in float64.
    for mask in MASKS if fill in (LOWEST, -np.inf, -3) else MASKS[:2]:
        case.check_outputs(mask)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("attend", ATTENTION_SPELLINGS)
def test_only_live_tokens_are_computed(attend, symbolic):
    case = EncoderCase(functools.partial(classify, attend=attend), symbolic)
    # The classifier reads the first token of each item, and an empty item attends to all of its tokens.
    for mask, live_count in ((RIGHT_PADDED, 14), (LEFT_PADDED, 11 + 3), (WITH_EMPTY_ITEM, 3 + 8 + 4)):
        case.check_outputs(mask)
        assert case.list_row_counts(mask) == [3] * 4 + [live_count] * 8
    if symbolic:
        case.check_outputs(RIGHT_PADDED[1:2, :5], TOKENS[:1, :5])
        case.check_outputs(RIGHT_PADDED[:1, :1], TOKENS[:1, :1])


@pytest.mark.parametrize("attend", ATTENTION_SPELLINGS)
def test_finite_fill_value_masks_bounded_scores(attend):
    # Only the bounds on the heads' norms are tight enough for this value.
    case = EncoderCase(functools.partial(classify, attend=functools.partial(attend, fill=-1000)))
    case.check_outputs(RIGHT_PADDED)
    assert case.list_row_counts(RIGHT_PADDED) == [3] * 4 + [14] * 8


def test_keys_are_expanded_by_rows_before_their_transpose():
    graph = EncoderCase(classify, batch_size=1).build_compacted_graph(LEFT_PADDED[:1], TOKENS[:1])
    gathers = [x for x in graph.operations if x.kind == "take" and x.outputs[0].dtype == np.float32]
    assert min(gather.outputs[0].shape[-1] for gather in gathers) > 1


def test_batch_of_one():
    case = EncoderCase(classify, batch_size=1)
    case.check_outputs(LEFT_PADDED[:1], TOKENS[:1])
    assert case.list_row_counts(LEFT_PADDED[:1], TOKENS[:1]) == [1] * 4 + [4] * 8


def test_row_count_has_a_lower_bound(monkeypatch):
    monkeypatch.setattr(thresholds, "min_compacted_rows", 20)
    case = EncoderCase(classify)
    case.check_outputs(LEFT_PADDED)
    assert case.list_row_counts(LEFT_PADDED) == [3] * 4 + [20] * 8


def pool_mean(y, mask):
    weights = ops.broadcast_to(mask[..., None], y.shape).astype("float32")
    return ops.sum(y * weights, 1) / ops.maximum(ops.sum(weights, 1), 1e-9)


HEADS = {
    "mean": (pool_mean, [14] * 12),
    "maximum": (lambda y, mask: ops.max(ops.where(mask[..., None] == 0, -1e9, y), 1), [14] * 12),
    "masked output": (lambda y, mask: ops.where(mask[..., None] != 0, y, 0), [14] * 12),
    "mean and a padded token": (lambda y, mask: pool_mean(y, mask) + y[:, 3], [15] * 12),
    "mean and a gather": (lambda y, mask: pool_mean(y, mask)[:, None] + y[:, np.array([-1, 0, 1])], [16] * 12),
    "last token": (lambda y, mask: y[ops.arange(BATCH_SIZE), ops.sum(mask, 1) - 1], [3] * 3 + [14] * 9),
    "mean of the padding": (lambda y, mask: pool_mean(y, 1 - mask), [24] * 12),
    # Only the keys and values of padded tokens are unused.
    "all tokens": (lambda y, mask: y, [14] * 4 + [24] * 8),
    "unmasked mean": (lambda y, mask: ops.mean(y, 1), [14] * 4 + [24] * 8),
}


@pytest.mark.parametrize("name", HEADS)
def test_tokens_that_the_head_reads_are_live(name):
    head, row_counts = HEADS[name]
    case = EncoderCase(lambda x, mask: head(apply_encoder(x, mask), mask))
    for mask in MASKS:
        case.check_outputs(mask)
    assert case.list_row_counts(RIGHT_PADDED) == row_counts


def test_soft_mask_values_are_live():
    def attend(query, key, value, bias):
        return ops.softmax(query @ key.mT / 3 + bias[:, None, None]) @ value

    case = EncoderCase(functools.partial(classify, attend=attend), mask_dtype="float32")
    bias = np.where(RIGHT_PADDED, 0, -np.inf).astype(np.float32)
    bias[1, 4:6] = -2, -300
    case.check_outputs(bias)
    assert case.list_row_counts(bias)[-1] == 16
    for value in (np.nan, np.inf, 1e30):
        bias[2, 1] = value
        case.check_outputs(bias)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_padded_token_propagates_as_written(value):
    case, tokens = EncoderCase(classify), TOKENS.copy()
    tokens[1, 5, 0] = value
    case.check_outputs(RIGHT_PADDED, tokens)
    assert np.isnan(case.runtime.execute([tokens, RIGHT_PADDED])[0]).any(1).tolist() == [False, True, False]


def test_scores_that_outweigh_the_mask_keep_padded_tokens_live():
    def attend(query, key, value, mask):
        return attend_with_added_mask(query * 2**15, key, value, mask, fill=-10000)

    case = EncoderCase(lambda x, mask: apply_encoder(x, mask, attend, layer_count=1)[:, 0])
    case.check_outputs(RIGHT_PADDED)
    assert case.list_row_counts(RIGHT_PADDED)[-2:] == [24, 24]


def test_layer_that_mixes_tokens_reads_the_padding():
    def function(x, mask):
        y = apply_encoder(x, mask, layer_count=1)
        return classify(y + y[:, ::-1], mask)

    case = EncoderCase(function)
    case.check_outputs(RIGHT_PADDED)
    assert case.list_row_counts(RIGHT_PADDED).count(24) >= 4


def test_function_that_is_undefined_only_at_a_padded_token_propagates_as_written():
    def function(x, mask):
        return classify(ops.log(ops.abs(apply_dense(x, WIDTH, 1) * mask[..., None].astype("float32"))), mask)

    EncoderCase(function).check_outputs(RIGHT_PADDED)


def test_causal_mask_alone_is_not_compacted():
    def attend(query, key, value, _):
        positions = ops.arange(query.shape[2])
        return ops.softmax(ops.where(positions[:, None] >= positions, query @ key.mT, LOWEST)) @ value

    assert "padding compaction" in str(
        EncoderCase(functools.partial(classify, attend=attend_with_filled_scores)).runtime.plan()
    )
    assert "padding compaction" not in str(EncoderCase(functools.partial(classify, attend=attend), True).runtime.plan())
