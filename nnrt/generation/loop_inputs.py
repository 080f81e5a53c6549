"""The inputs and outputs of the generation loop, which the engine and the traced function share.

The loop is resumable: it takes a state, and returns a new one once the search has finished, the rows have
`pause_length` tokens, or `pause_row_count` of them have finished. Each row is a sequence, or one beam of a sequence.
Rows are padded on the left to one length.
"""

import enum
from typing import NamedTuple

from nnrt.generation.decoder_interface import DecoderInterface
from nnrt.graph import TensorSpec

MAX_MATCH_LENGTH = 8
"""The length of the longest n-gram that drafts distinguish."""


class Mode(enum.IntEnum):
    ARGMAX = 0
    """Greedy search whose options need no logit but the largest."""
    SCORES = 1
    """Greedy search or sampling on processed logits."""
    BEAMS = 2
    LOGITS = 3
    """Store the last token's logits in the input `logits`, and stop."""
    PREFILL = 4
    """Only fill the cache."""


class LoopState[T](NamedTuple):
    counters: T
    """The number of cached tokens, the number of tokens, and whether the search has finished."""
    tokens: T
    is_row_finished: T
    beam_scores: T
    hypothesis_tokens: T
    """The best finished beams of each sequence, best first."""
    hypothesis_scores: T
    hypothesis_lengths: T
    """0 where a sequence has fewer finished beams."""
    can_improve: T


STATE_SPECS = LoopState(
    TensorSpec("counters", "int64", (3,)),
    TensorSpec("tokens", "int64", ("rows", "token_capacity")),
    TensorSpec("is_row_finished", "bool", ("rows",)),
    TensorSpec("beam_scores", "float32", ("sequences", "beams")),
    TensorSpec("hypothesis_tokens", "int64", ("sequences", "beams", "hypothesis_capacity")),
    TensorSpec("hypothesis_scores", "float32", ("sequences", "beams")),
    TensorSpec("hypothesis_lengths", "int64", ("sequences", "beams")),
    TensorSpec("can_improve", "bool", ("sequences",)),
)
_SCALAR_NAMES = {
    "int64": "mode prompt_length max_length pause_length pause_row_count key top_k no_repeat_ngram_size eos_count",
    "float32": "temperature top_p min_p repetition_penalty length_penalty",
    "bool": "do_sample renormalize_logits stops_early bounds_by_max_length",
}


def describe_loop_inputs(interface: DecoderInterface) -> list[TensorSpec]:
    """Return the loop's inputs. They are stored with its plan, so a cached start learns the interface from them."""
    vocabulary_size = interface.vocabulary_size
    return [
        *STATE_SPECS,
        *(TensorSpec(name, dtype, ()) for dtype, names in _SCALAR_NAMES.items() for name in names.split()),
        TensorSpec("is_eos", "bool", (vocabulary_size,)),
        TensorSpec("phase_ends", "int64", ("phases",)),
        TensorSpec("is_phase_forced", "bool", ("phases",)),
        TensorSpec("token_masks", "float32", ("phases", vocabulary_size)),
        TensorSpec("logits", "float32", ("rows", vocabulary_size)),
        *[TensorSpec("chunk_size", "int64", ())] * (not interface.is_single_step),
        *[TensorSpec("draft_counts", "int64", (MAX_MATCH_LENGTH + 1,))] * interface.supports_drafts,
        *[TensorSpec("padding", "int64", ("rows",))] * interface.supports_padding,
        *(group.spec for group in interface.caches),
        *interface.context,
    ]
