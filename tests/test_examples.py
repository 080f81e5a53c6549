"""Tests of each example, on small models."""

import io
import shutil
import subprocess
import wave

import numpy as np
import onnxruntime
import pytest

import nnrt
from examples import chat, sentence_embeddings, transcription, voice_activity
from nnrt import TensorSpec, ops
from tests.generation.networks import write_directory, write_tokenizer
from tests.generation.reference import generate_reference
from tests.support import SHARED, assert_outputs_close, generate_normal, save_function


def write_wav(path, audio, rate):
    with wave.open(str(path), "w") as file:
        file.setparams((audio.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((audio * 32767).astype("<i2").tobytes())
    return str(path)


def run_reference_frames(path, audio, rate):
    """Silero's framing: 512 samples after 64 of context at 16 kHz, and half of each at 8 kHz."""
    length, context = (512, 64) if rate == 16000 else (256, 32)
    session, state = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), "f4")
    padded = np.pad(audio, (context, length))
    for start in range(0, len(audio), length):
        window = padded[None, start : start + context + length]
        output, state = session.run(None, {"input": window, "state": state, "sr": np.array(rate)})
        yield output[0, 0]


@pytest.fixture(scope="module")
def loudness_detector(tmp_path_factory):
    """A model with Silero's inputs and outputs."""

    def detect_speech(input, state, sr):
        level = ops.tanh(10 * ops.mean(abs(input), axis=1, keepdims=True) + state[0, :, :1] / sr.astype("float32"))
        return {"output": level, "stateN": state + level}

    specs = (TensorSpec(shape=(1, None)), TensorSpec(shape=(2, 1, 128)), TensorSpec(dtype="int64", shape=()))
    return str(save_function(detect_speech, tmp_path_factory.mktemp("vad") / "loudness.onnx", *specs))


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 1), (44100, 2)])
def test_voice_activity_finds_the_segments(loudness_detector, tmp_path, capsys, rate, channels):
    time = np.arange(3 * rate) / rate
    bursts = [(0.64, 1.0), (1.06, 1.6), (2.0, 2.1)]  # A short pause to bridge, and a short sound to drop.
    tone = 0.5 * np.sin(2000 * time) * sum((start <= time) & (time < end) for start, end in bursts)
    path = write_wav(tmp_path / "tone.wav", np.stack([tone] * channels, 1), rate)
    voice_activity.main([loudness_detector, path])
    start, end = map(float, capsys.readouterr().out.split()[::3])
    assert (start, end) == pytest.approx((0.64, 1.6), abs=0.04)
    audio, rate = voice_activity.read_wav(path)
    actual = voice_activity.compute_speech_probabilities(nnrt.Runtime(loudness_detector), audio, rate)
    assert_outputs_close([actual], [list(run_reference_frames(loudness_detector, audio, rate))])


def test_voice_activity_handles_empty_and_invalid_files(loudness_detector, tmp_path, capsys):
    voice_activity.main([loudness_detector, write_wav(tmp_path / "empty.wav", np.zeros((0, 1)), 22050)])
    assert capsys.readouterr().out == "no speech\n"
    with pytest.raises(SystemExit, match="16-bit PCM"):
        voice_activity.main([loudness_detector, loudness_detector])


def test_silero_detects_synthesized_speech(tmp_path):
    model = SHARED / "models" / "silero_vad.onnx"
    if not model.exists() or not shutil.which("espeak-ng"):
        pytest.skip("needs Silero and espeak-ng")
    subprocess.run(["espeak-ng", "-w", tmp_path / "speech.wav", "We were away a year ago"], check=True)
    speech, rate = voice_activity.read_wav(str(tmp_path / "speech.wav"))
    audio = np.pad(speech, rate)
    actual = voice_activity.compute_speech_probabilities(nnrt.Runtime(model), audio, rate)
    assert_outputs_close([actual], [list(run_reference_frames(model, audio, rate))], 1e-3)
    ((start, end),) = voice_activity.find_segments(actual)
    assert (start, end) == pytest.approx((1, 1 + len(speech) / rate), abs=0.4)


def test_pooling_excludes_padding():
    table, spec = generate_normal(10, 8), TensorSpec(dtype="int64", shape=("batch", "length"))
    encoder = nnrt.trace(lambda input_ids, attention_mask, token_type_ids: ops.asarray(table)[input_ids], *[spec] * 3)
    runtime = nnrt.Runtime(sentence_embeddings.add_pooling(encoder))
    means = np.stack([table[[1, 2, 3]].mean(0), table[4]])
    vectors = runtime.execute({"tokens": [[1, 2, 3], [4, 0, 0]], "mask": [[1, 1, 1], [1, 0, 0]]})
    assert_outputs_close(vectors, [means / np.linalg.norm(means, axis=1, keepdims=True)])


def test_minilm_ranks_the_relevant_sentence_first(capsys, monkeypatch):
    pytest.importorskip("tokenizers", "1.0")
    hub = pytest.importorskip("huggingface_hub")
    for name in ("tokenizer.json", "onnx/model.onnx"):
        if not isinstance(hub.try_to_load_from_cache(sentence_embeddings.REPOSITORY, name), str):
            pytest.skip("needs the model, which a run of the example downloads")
    monkeypatch.setattr(hub, "hf_hub_download", hub.try_to_load_from_cache)
    sentence_embeddings.main([])
    query, best, *_ = capsys.readouterr().out.splitlines()
    assert query.startswith(" 1.000") and "dough" in best


def test_chat_continues_one_conversation(tmp_path, capsys, monkeypatch):
    words = write_tokenizer(write_directory(tmp_path, "genai"))
    monkeypatch.setattr("sys.stdin", io.StringIO("w7 w8\nw9\n"))
    chat.main([str(tmp_path), "--tokens", "4", "--system", "w6"])
    history, replies = "<|im_start|> system w6 <|im_end|>".split(), []
    for message in ("w7 w8", "w9"):
        history += f"<|im_start|> user {message} <|im_end|> <|im_start|> assistant".split()
        tokens = generate_reference(list(map(words.index, history)), "genai", max_new_tokens=4, eos_token_id=[2])
        history += [words[token] for token in tokens if token != 2] + ["<|im_end|>"]
        replies.append([words[token] for token in tokens if token > 2])
    assert [line.split()[1:] for line in capsys.readouterr().out.splitlines()[:2]] == replies


def test_transcription_decodes_each_window(tmp_path, capsys):
    words = write_tokenizer(write_directory(tmp_path, "speech", max_new_tokens=4))
    audio = 0.5 * np.sin(2 * np.pi * 1000 / 16000 * np.arange(31 * 16000))
    path = write_wav(tmp_path / "tone.wav", audio[:, None], 16000)
    transcription.main([str(tmp_path), path])
    windows = transcription.compute_log_mel_windows(*voice_activity.read_wav(path))
    assert [window.shape for window in windows] == [(80, 3000)] * 2
    # 1,000 Hz is 15 on Slaney's scale, which has 45.2 up to 8,000 Hz. Silence is 80 dB below the maximum.
    assert (windows[0].argmax(0)[2:-2] == round(15 / 45.245 * 81) - 1).all()
    assert np.allclose(windows[1][:, 200:], windows[1].max() - 2)
    expected = [generate_reference(window, "speech", max_new_tokens=4) for window in windows]
    assert capsys.readouterr().out.split() == [words[token] for tokens in expected for token in tokens if token > 2]


def test_dask_workers_reuse_their_runtimes(tmp_path):
    distributed = pytest.importorskip("distributed")
    from examples import dask_batches

    weights, rows = generate_normal(4, 3), generate_normal(50, 4)
    model = save_function(lambda x: ops.tanh(x @ weights), tmp_path / "model.onnx", TensorSpec(shape=("batch", 4)))

    def has_plans(dask_worker):
        """The worker's own runtime has plans only if the batches ran on it."""
        return len(dask_worker.plugins["nnrt"].runtime._variants.executables) > 0

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(n_workers=2, threads_per_worker=2, processes=False, protocol="tcp", **loopback) as client:
        assert_outputs_close([dask_batches.predict_in_batches(client, model, rows, 8)], [np.tanh(rows @ weights)])
        assert list(client.run(has_plans).values()) == [True, True]
