"""Sessions: their caches, their interruption and their use from several threads."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnrt
from tests.generation.networks import compute_all_logits
from tests.generation.reference import generate_reference

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
LAYOUTS = ["optimum", "genai", "recurrent", "merged", "uncached"]


def check_continuation(session, layout, turn=(8, 2), **options):
    history = [*session.token_ids, *turn]
    expected = generate_reference(history, layout, max_new_tokens=5, **options)
    assert session.generate(turn, max_new_tokens=5, **options) == expected
    assert session.token_ids == history + expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_turns_rewinds_and_copies_match_the_reference(get_generator, layout):
    session = get_generator(layout).create_session()
    check_continuation(session, layout, PROMPT)
    check_continuation(session, layout, ())
    branch = session.copy()
    session.rewind(6)
    assert session.token_ids == PROMPT[:6]
    check_continuation(session, layout, ())
    check_continuation(branch, layout, num_beams=2)
    check_continuation(branch, layout, repetition_penalty=2)
    session.rewind(0)
    check_continuation(session, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_returns_the_last_logits(get_generator, layout):
    session = get_generator(layout).create_session()
    expected = compute_all_logits(PROMPT, is_rotary=layout == "genai", is_recurrent=layout == "recurrent")
    for start, end in ((0, 5), (5, 6), (6, 8), (8, 8)):
        assert np.allclose(session.append(PROMPT[start:end]), expected[end - 1], atol=1e-4)
    check_continuation(session, layout, ())


def test_session_decodes_one_input_of_an_encoder(get_generator):
    session = get_generator("merged-encoder").create_session(PROMPT)
    tokens = session.generate(max_new_tokens=3) + session.generate(max_new_tokens=3)
    assert tokens == generate_reference(PROMPT, "merged-encoder", max_new_tokens=6)
    assert np.allclose(session.append([4]), compute_all_logits([0, *tokens, 4], source=PROMPT)[-1], atol=1e-4)


@pytest.mark.parametrize("layout", ["optimum", "recurrent"])
def test_closed_iterator_leaves_the_tokens_that_it_yielded(get_generator, layout):
    """With one allowed token every draft is accepted, so the loop is ahead of the iterator."""
    session = get_generator(layout).create_session()
    for count in (7, 8, 9):
        history = session.token_ids
        tokens = session.generate_tokens(PROMPT, max_new_tokens=100, suppress_tokens=list(range(1, 24)))
        assert [next(tokens) for _ in range(count)] == [0] * count
        tokens.close()
        assert session.token_ids == history + PROMPT + [0] * count
        check_continuation(session, layout)


def test_iterator_fails_after_another_call(get_generator):
    session = get_generator("optimum").create_session()
    tokens = session.generate_tokens(PROMPT)
    next(tokens)
    session.copy()
    next(tokens)
    session.rewind(2)
    with pytest.raises(nnrt.ExecutionError, match="another call has used the session"):
        next(tokens)


@pytest.mark.parametrize("layout", ["genai", "recurrent"])
def test_timeout_leaves_the_session_unchanged(get_generator, layout):
    session = get_generator(layout).create_session()
    session.append(PROMPT)
    for timeout in (0, 0.002):
        with pytest.raises(nnrt.DeadlineError, match=f"timeout={timeout}"):
            session.generate([1], max_new_tokens=1000, do_sample=True, timeout=timeout)
        assert session.token_ids == PROMPT
    with pytest.raises(nnrt.DeadlineError):
        next(session.copy().generate_tokens([1], timeout=0))
    check_continuation(session, layout)


def test_keyboard_interrupt_leaves_the_session_usable(get_generator):
    session = get_generator("optimum").create_session()
    session.append(PROMPT)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            session.generate([1], max_new_tokens=1000, num_beams=20)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert session.token_ids == PROMPT
    check_continuation(session, "optimum")


def test_threads_share_one_plan(get_generator):
    generator, prompts = get_generator("genai"), [PROMPT[:length] for length in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: generator.create_session().generate(prompt), prompts))
    assert results == [generate_reference(prompt, "genai", max_new_tokens=20) for prompt in prompts]
    assert generator.plan_count == 1
