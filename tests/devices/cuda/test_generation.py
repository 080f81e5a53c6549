"""A Generator whose loop and caches are on the GPU, against the NumPy reference."""

import functools

import numpy as np
import pytest

import nnrt
from nnrt.backend.device_arrays import ResidentArray
from tests.devices.cuda.support import forbid_host_copies, requires_gpu
from tests.generation.networks import compute_all_logits, write_directory
from tests.generation.test_search import PROMPTS, check_batch
from tests.generation.test_sessions import check_continuation

pytestmark = requires_gpu


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    return functools.cache(lambda layout: write_directory(tmp_path_factory.mktemp(layout), layout))


@pytest.fixture(scope="module")
def get_generator(get_directory):
    return functools.cache(lambda layout: nnrt.Generator(get_directory(layout), devices=[nnrt.devices.CudaDevice()]))


@pytest.mark.parametrize("layout", ["optimum", "genai", "recurrent", "uncached", "merged", "merged-encoder"])
def test_searches_match_the_reference(get_generator, layout):
    for options in ({}, {"num_beams": 3}, {"repetition_penalty": 0.5, "eos_token_id": [5, 11]}):
        check_batch(get_generator(layout), layout, PROMPTS, max_new_tokens=8, **options)


def test_samples_match_the_cpu(get_generator, get_directory):
    options = {"do_sample": True, "top_k": 9, "top_p": 0.9, "seed": 1, "max_new_tokens": 12}
    expected = nnrt.Generator(get_directory("optimum")).generate_batch(PROMPTS, **options)
    assert get_generator("optimum").generate_batch(PROMPTS, **options) == expected


@pytest.mark.parametrize("layout", ["genai", "recurrent"])
def test_session_keeps_its_cache_on_the_gpu(get_generator, layout):
    session = get_generator(layout).create_session()
    session.generate(PROMPTS[0], max_new_tokens=40, eos_token_id=list(range(12)))  # It reserves the whole cache.
    with forbid_host_copies():
        check_continuation(session, layout)
        logits = session.append([4, 2])
    assert all(isinstance(buffer, ResidentArray) for buffer in session._cache.buffers.values())
    expected = compute_all_logits(session.token_ids, is_rotary=layout == "genai", is_recurrent=layout == "recurrent")
    np.testing.assert_allclose(logits, expected[-1], atol=1e-4)
    branch = session.copy()
    session.rewind(6)
    check_continuation(session, layout)
    check_continuation(branch, layout, num_beams=2)
