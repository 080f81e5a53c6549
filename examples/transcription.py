"""Transcribe a WAV file with Whisper tiny, in windows of 30 seconds that are decoded as one batch.

pip install 'optimum-onnx[onnxruntime]'
optimum-cli export onnx --model openai/whisper-tiny whisper-tiny

pip install 'tokenizers>=1'
python -m examples.transcription whisper-tiny speech.wav
"""

import argparse
from pathlib import Path

import numpy as np

import nnrt
from examples.voice_activity import read_wav, resample

RATE, FFT_SIZE, HOP_LENGTH, MEL_COUNT = 16000, 400, 160, 80
WINDOW_LENGTH = 30 * RATE


def create_mel_filters() -> np.ndarray:
    """Return triangular filters of equal area on Slaney's mel scale: linear up to 1 kHz, and then logarithmic."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / log_step, MEL_COUNT + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    frequencies = np.fft.rfftfreq(FFT_SIZE, 1 / RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, x, [0, 2 / (x[2] - x[0]), 0]) for x in triangles])


def compute_log_mel_windows(audio: np.ndarray, rate: int) -> list[np.ndarray]:
    """Return Whisper's features, of shape (80, 3000), for each 30 seconds of `audio`."""
    audio, filters, windows = resample(audio, rate, RATE), create_mel_filters(), []
    for samples in np.pad(audio, (0, -len(audio) % WINDOW_LENGTH)).reshape(-1, WINDOW_LENGTH):
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, FFT_SIZE // 2, "reflect"), FFT_SIZE)
        power = abs(np.fft.rfft(frames[:-1:HOP_LENGTH] * np.hanning(FFT_SIZE + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(filters @ power.T, 1e-10))
        windows.append((np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32))
    return windows


def main(arguments: list[str] | None = None) -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("wav", help="a 16-bit PCM file")
    options = parser.parse_args(arguments)

    tokenizer = Tokenizer.from_file(str(options.directory / "tokenizer.json")).compile()
    windows = compute_log_mel_windows(*read_wav(options.wav))
    for token_ids in nnrt.Generator(options.directory).generate_batch(windows):
        print(tokenizer.decode(token_ids).strip())


if __name__ == "__main__":
    main()
