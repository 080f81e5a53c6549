"""Measures Generator beside ONNX Runtime in a Python loop and onnxruntime-genai.

It takes each subdirectory of --generative-models that has a decoder-only or an encoder-decoder model.
"""

import functools
import importlib.util
import itertools
import subprocess
import sys

import numpy as np
import pytest

import nnrt
from benchmarks import genai_peer
from nnrt.generation.decoder_interface import get_present_name
from nnrt.generation.directory import read_directory

NEW_TOKEN_COUNT, BATCH_SIZE, ROUNDS = 64, 8, 3
GREEDY = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": False, "num_beams": 1, "eos_token_id": []}
GREEDY |= {"suppress_tokens": [], "begin_suppress_tokens": []}
_seeds = itertools.count()


def pytest_generate_tests(metafunc):
    root = metafunc.config.option.generative_models
    directories = sorted({path.parent for path in root.glob("*/*.onnx")}) if root else []
    metafunc.parametrize("directory", directories, ids=[path.name for path in directories], scope="module")


@pytest.fixture(scope="module")
def generator(directory, pytestconfig):
    return nnrt.Generator(directory, threads=pytestconfig.option.threads)


@pytest.fixture(scope="module")
def genai_model(directory, pytestconfig):
    """None unless onnxruntime-genai is installed and the directory is its builder's."""
    is_available = importlib.util.find_spec("onnxruntime_genai") and (directory / "genai_config.json").exists()
    return genai_peer.load_model(str(directory), pytestconfig.option.threads) if is_available else None


def create_tokens(length):
    """Return other ids each time, so that no engine can reuse an earlier request."""
    return np.random.default_rng(next(_seeds)).integers(100, 30000, length)


class OnnxRuntimeLoop:
    """Greedy search from Python. An encoder-decoder model needs a merged decoder, and starts with token 0."""

    def __init__(self, directory, thread_count):
        onnxruntime, files = pytest.importorskip("onnxruntime"), read_directory(directory, None, None)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count, 3
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # It then folds quantized embeddings.
        self.decoder = onnxruntime.InferenceSession(files.decoder, options)
        self.encoder = files.encoder and onnxruntime.InferenceSession(files.encoder, options)
        self._head_size = files.head_size

    def create_source(self, length):
        shape = self.encoder.get_inputs()[0].shape[1:] if self.encoder else ()
        is_features = len(shape) > 1
        return (
            np.random.default_rng(next(_seeds)).normal(size=shape).astype("f4")
            if is_features
            else create_tokens(length)
        )

    def generate(self, source):
        specs, output_names = self.decoder.get_inputs(), [spec.name for spec in self.decoder.get_outputs()]
        caches = {
            x.name: np.zeros((1, x.shape[1], 0, x.shape[3] if isinstance(x.shape[3], int) else self._head_size), "f4")
            for x in specs
            if x.name.startswith("past")
        }
        feed, tokens, length, results = dict(caches), source[None], 0, []
        if self.encoder:
            mask, tokens = np.ones((1, len(source)), "int64"), np.array([[0]])
            inputs = dict(zip([x.name for x in self.encoder.get_inputs()], [source[None], mask], strict=False))
            feed |= {"encoder_hidden_states": self.encoder.run(None, inputs)[0], "encoder_attention_mask": mask}
        for step in range(NEW_TOKEN_COUNT):
            feed |= {"input_ids": tokens, "position_ids": length + np.arange(tokens.size)[None]}
            length += tokens.size
            feed |= {"attention_mask": np.ones((1, length), "int64"), "use_cache_branch": np.array([step > 0])}
            values = self.decoder.run(None, {spec.name: feed[spec.name] for spec in specs})
            outputs = dict(zip(output_names, values, strict=True))
            feed |= {name: outputs[get_present_name(name)] for name in caches if step == 0 or ".encoder." not in name}
            tokens = outputs["logits"][:, -1:].argmax(-1)
            results.append(tokens.item())
        return results


@pytest.mark.parametrize("length", [128, 1024])
def test_request(measure_alternately, directory, generator, genai_model, pytestconfig, length):
    """A whole greedy request: the prompt or the encoder, and then 64 tokens."""
    if generator.has_encoder and length > 128:
        pytest.skip("only a prompt is that long")
    loop = OnnxRuntimeLoop(directory, pytestconfig.option.threads)
    options = GREEDY | ({"decoder_input_ids": [0]} if generator.has_encoder else {})
    engines = {"nnrt": functools.partial(generator.generate, **options), "onnxruntime": loop.generate}
    if genai_model:
        engines["genai"] = lambda prompt: genai_peer.generate(genai_model, prompt, NEW_TOKEN_COUNT)
    functions = {name: lambda engine=engine: engine(loop.create_source(length)) for name, engine in engines.items()}
    measure_alternately(f"request: {directory.name}, {length} inputs", functions, ROUNDS)


def test_batch(measure_alternately, directory, generator):
    """A batch of eight prompts of unequal length, beside the same prompts one at a time."""
    if generator.has_encoder:
        pytest.skip("it measures decoder-only models")
    prompts = [create_tokens(8 + index) for index in range(BATCH_SIZE)]
    functions = {
        "nnrt": lambda: generator.generate_batch(prompts, **GREEDY),
        "one at a time": lambda: [generator.generate(prompt, **GREEDY) for prompt in prompts],
    }
    measure_alternately(f"batch of {BATCH_SIZE}: {directory.name}", functions, 1)


def test_step_with_long_cache(measure_alternately, directory, generator, genai_model):
    """One token after 4,096, without drafts."""
    if not genai_model:
        pytest.skip("needs onnxruntime-genai and its builder's directory")
    prompt, session = create_tokens(4096), generator.create_session()
    session.append(prompt)
    peer = genai_peer.start_request(genai_model, prompt, 4 * NEW_TOKEN_COUNT)
    functions = {"nnrt": lambda: session.generate(max_new_tokens=1), "genai": peer.generate_next_token}
    measure_alternately(f"step after 4,096 tokens: {directory.name}", functions, 5 * ROUNDS)


@pytest.mark.parametrize("is_cached", [False, True], ids=["uncached", "cached"])
def test_first_reply(measure_alternately, directory, genai_model, pytestconfig, tmp_path, is_cached):
    """The lifetime of a process that answers one request, imports included."""
    if not genai_model:
        pytest.skip("needs onnxruntime-genai and its builder's directory")
    prompt, threads = create_tokens(128).tolist(), pytestconfig.option.threads
    cache = str(tmp_path) if is_cached else None
    scripts = {
        "nnrt": f"""import nnrt
nnrt.Generator({str(directory)!r}, threads={threads}, cache_dir={cache!r}).generate({prompt}, **{GREEDY})""",
        "genai": f"""from benchmarks import genai_peer
genai_peer.generate(genai_peer.load_model({str(directory)!r}, {threads}), {prompt}, {NEW_TOKEN_COUNT})""",
    }
    functions = {
        label: functools.partial(subprocess.run, [sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
        for label, script in scripts.items()
    }
    measure_alternately(f"first reply, {'cached' if is_cached else 'uncached'}: {directory.name}", functions, ROUNDS)
