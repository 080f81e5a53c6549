"""Greedy search with onnxruntime-genai. It imports neither nnrt nor pytest, so that a new process can be timed."""

import json


def load_model(directory, thread_count):
    import onnxruntime_genai as genai

    config = genai.Config(directory)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": thread_count}}}}))
    return genai.Model(config)


def start_request(model, prompt, new_token_count):
    """Return a generator that has read `prompt`."""
    import onnxruntime_genai as genai

    parameters, length = genai.GeneratorParams(model), len(prompt) + new_token_count
    parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    return generator


def generate(model, prompt, new_token_count):
    generator = start_request(model, prompt, new_token_count)
    while not generator.is_done():
        generator.generate_next_token()
