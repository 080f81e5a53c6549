"""Tabulates the options that depend only on the step, such as `suppress_tokens` and `min_new_tokens`."""

import numpy as np

from nnrt.generation.options import Options, TokenIds


def create_token_masks(
    options: Options, prompt_length: int, new_token_count: int, vocabulary_size: int
) -> dict[str, np.ndarray]:
    """Return the loop's inputs for the phases of a request, each a range of steps that allow the same tokens.

    A phase lasts until the step in `phase_ends`. Its row of `token_masks` is 0 for an allowed token, and else -inf.
    """
    min_count = options.min_length - prompt_length if options.min_new_tokens is None else options.min_new_tokens
    forces_first_token = prompt_length == 1 and bool(options.forced_bos_token_id)
    bad_words = tuple(token for token in options.bad_words_ids if token not in options.eos_token_id)

    def describe_step(step: int) -> tuple[bool, TokenIds]:
        """Return whether the step's tokens are forced, and those tokens, or else the suppressed ones."""
        if step == new_token_count - 1 and options.forced_eos_token_id:
            return True, options.forced_eos_token_id
        if step == 0 and forces_first_token:
            return True, options.forced_bos_token_id
        suppressed = options.suppress_tokens + bad_words
        suppressed += options.begin_suppress_tokens * (step == forces_first_token)
        return False, suppressed + options.eos_token_id * (step < min_count)

    ends = [
        end
        for end in sorted({1, 2, min_count, new_token_count - 1})
        if 0 < end < new_token_count and describe_step(end - 1) != describe_step(end)
    ] + [new_token_count]
    phases = [describe_step(end - 1) for end in ends]
    masks = np.empty((len(phases), vocabulary_size), np.float32)
    for mask, (is_forced, tokens) in zip(masks, phases, strict=True):
        mask[:], mask[list(tokens)] = (-np.inf, 0) if is_forced else (0, -np.inf)
    return {
        "phase_ends": np.array(ends, np.int64),
        "is_phase_forced": np.array([is_forced for is_forced, _ in phases]),
        "token_masks": masks,
    }
