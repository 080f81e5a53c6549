"""Greedy search, sampling and beam search against NumPy, on every layout of files."""

import numpy as np
import pytest

from tests.generation.networks import CONTEXT_LENGTH, VOCABULARY_SIZE, compute_all_logits
from tests.generation.reference import compute_distribution, generate_reference

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6], [7], [2, 7, 1, 8], [1, 6, 1, 8]]
OPTIONS = [
    {},
    {"eos_token_id": [5, 11]},
    {"eos_token_id": list(range(12)), "min_new_tokens": 5},
    {"suppress_tokens": list(range(0, 24, 3)), "begin_suppress_tokens": list(range(1, 24, 2))},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.5, "no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 1, "forced_eos_token_id": 0},
    {"repetition_penalty": 0.3, "no_repeat_ngram_size": 3},
]


def check_batch(generator, layout, prompts, **options):
    expected = [generate_reference(prompt, layout, **options) for prompt in prompts]
    assert generator.generate_batch(prompts, **options) == expected
    assert generator.generate(prompts[0], **options) == expected[0]
    assert list(generator.generate_tokens(prompts[-1], **options)) == expected[-1]
    return expected


@pytest.mark.parametrize("layout", ["optimum", "genai", "recurrent", "uncached", "merged", "merged-encoder"])
@pytest.mark.parametrize("beam_count", [1, 3])
def test_every_layout_matches_the_reference(get_generator, layout, beam_count):
    expected = check_batch(get_generator(layout), layout, PROMPTS, max_new_tokens=12, num_beams=beam_count)
    assert len({token for tokens in expected for token in tokens}) > 4


def test_float16_model_matches_the_reference_logits(get_generator):
    session = get_generator("genai-float16").create_session()
    tokens = PROMPTS[0] + session.generate(PROMPTS[0], max_new_tokens=4)
    assert np.allclose(session.append([]), compute_all_logits(tokens, is_rotary=True)[-1], atol=0.03)


@pytest.mark.parametrize("layout", ["optimum", "genai", "merged-encoder"])
@pytest.mark.parametrize("beam_count", [1, 2])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_logit_options_match_the_reference(get_generator, layout, beam_count, options):
    check_batch(get_generator(layout), layout, PROMPTS[:3], max_new_tokens=10, num_beams=beam_count, **options)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-1, 0.5, 2])
def test_beam_search_stops_as_the_reference_does(get_generator, early_stopping, length_penalty):
    options = {"early_stopping": early_stopping, "length_penalty": length_penalty, "eos_token_id": [2, 5, 11, 20]}
    check_batch(get_generator("optimum"), "optimum", PROMPTS, max_new_tokens=10, num_beams=3, **options)


def test_decoder_input_ids_begin_with_the_start_token(get_generator):
    generator, options = get_generator("merged-encoder"), {"max_new_tokens": 6}
    expected = check_batch(generator, "merged-encoder", PROMPTS, decoder_input_ids=[0, 9, 4], **options)
    assert generator.generate(PROMPTS[0], decoder_input_ids=[9, 4], **options) == expected[0]
    assert generator.generate(PROMPTS[0], forced_bos_token_id=9, max_new_tokens=7) == [
        9,
        *generate_reference(PROMPTS[0], "merged-encoder", decoder_input_ids=[0, 9], **options),
    ]


@pytest.mark.parametrize("layout", ["optimum", "genai"])
def test_prompts_of_several_chunks_match_the_reference(get_generator, layout):
    prompts = [np.random.default_rng(size).integers(VOCABULARY_SIZE, size=size).tolist() for size in (300, 3, 150)]
    check_batch(get_generator(layout), layout, prompts, max_new_tokens=3)


@pytest.mark.parametrize("layout", ["optimum", "genai"])
def test_drafts_and_growing_buffers_keep_every_token_up_to_the_context(get_generator, layout):
    """With three allowed tokens, n-grams repeat, so that many drafts are accepted and many are rejected."""
    options = {"max_new_tokens": 10**12, "suppress_tokens": list(range(3, VOCABULARY_SIZE))}
    tokens = PROMPTS[0] + get_generator(layout).generate(PROMPTS[0], **options)
    assert len(tokens) == CONTEXT_LENGTH + 1
    logits = compute_all_logits(tokens[:-1], is_rotary=layout == "genai")[len(PROMPTS[0]) - 1 :, :3]
    assert np.allclose(logits[np.arange(len(logits)), tokens[len(PROMPTS[0]) :]], logits.max(-1), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 5, "temperature": 2},
        {"top_k": 0, "top_p": 0.8},
        {"top_k": 9, "top_p": 0.7, "temperature": 3},
        {"min_p": 0.2, "temperature": 1.5},
        {"top_p": 0},
    ],
    ids=str,
)
def test_sampling_has_the_reference_distribution(get_generator, options):
    count, probabilities = 2000, compute_distribution(compute_all_logits([7])[-1], **options)
    samples = get_generator("optimum").generate_batch(
        [[7]] * count, do_sample=True, seed=1, max_new_tokens=1, **options
    )
    counts = np.bincount(np.ravel(samples), minlength=VOCABULARY_SIZE)
    assert not counts[probabilities == 0].any()
    assert (abs(counts - count * probabilities) <= 4 * np.sqrt(count * probabilities * (1 - probabilities)) + 1).all()


@pytest.mark.parametrize("beam_count", [1, 3])
def test_seed_determines_the_sample(get_generator, beam_count):
    generator = get_generator("optimum")
    options = {"do_sample": True, "temperature": 5, "max_new_tokens": 20, "num_beams": beam_count}
    first, second, *unseeded = (generator.generate([7], seed=seed, **options) for seed in (1, 2, None, None))
    assert list(generator.generate_tokens([7], seed=1, **options)) == first
    assert len({tuple(tokens) for tokens in (first, second, *unseeded)}) == 4


def test_length_limits(get_generator):
    generator, expected = get_generator("optimum"), generate_reference([7, 3], "optimum", max_new_tokens=20)
    assert generator.generate([7, 3]) == expected
    assert generator.generate([7, 3], max_length=5) == expected[:3]
    assert generator.generate([7, 3], max_new_tokens=0) == list(generator.generate_tokens([7], max_new_tokens=0)) == []
    assert len(generator.generate([7, 3], min_length=6, eos_token_id=list(range(1, VOCABULARY_SIZE)))) >= 5
    assert generator.generate_batch([]) == []
    results = generator.generate_batch([[1] * (CONTEXT_LENGTH - 1), [7, 3]], max_new_tokens=4)
    assert (len(results[0]), results[1]) == (2, expected[:4])
