"""Print the speech segments of a WAV file. The whole recording goes through Silero VAD in one native call.

    python -m examples.voice_activity silero_vad.onnx speech.wav

The model is in the `silero-vad` package and at github.com/snakers4/silero-vad, from version 5 on.
"""

import argparse
import wave

import numpy as np

import nnrt

FRAME_SECONDS, CONTEXT_SECONDS = 0.032, 0.004
ONSET_THRESHOLD, OFFSET_THRESHOLD = 0.5, 0.35
MIN_SPEECH_SECONDS, MIN_PAUSE_SECONDS = 0.25, 0.1


def read_wav(path: str) -> tuple[np.ndarray, int]:
    """Return mono samples in [-1, 1) and their rate, resampled to 16 kHz unless the file's is 8 or 16 kHz."""
    with wave.open(path) as file:
        rate, channels = file.getframerate(), file.getnchannels()
        if file.getsampwidth() != 2:
            raise wave.Error(f"expected 16-bit samples, got {8 * file.getsampwidth()}-bit")
        data = file.readframes(file.getnframes())
    samples = np.frombuffer(data, np.int16, len(data) // (2 * channels) * channels).reshape(-1, channels)
    audio = samples.mean(axis=1, dtype=np.float32) / 32768
    return (audio, rate) if rate in (8000, 16000) else (resample(audio, rate, 16000), 16000)


def resample(audio: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    sample_count = len(audio) * new_rate // rate
    if rate == new_rate or not sample_count:
        return audio[:sample_count]
    return np.fft.irfft(np.fft.rfft(audio), sample_count) * (sample_count / len(audio))


def compute_speech_probabilities(runtime: nnrt.Runtime, audio: np.ndarray, rate: int) -> np.ndarray:
    """Return one probability per frame. The last frame is padded with zeros."""
    if not len(audio):
        return audio
    length = round(FRAME_SECONDS * rate)
    stream = runtime.stream(
        carry={"stateN": "state"},
        initial={"state": np.zeros((2, 1, 128), np.float32)},
        fixed={"sr": rate},
        context={"input": round(CONTEXT_SECONDS * rate)},  # The model needs the end of the previous frame.
    )
    frames = np.pad(audio, (0, -len(audio) % length)).reshape(-1, 1, length)
    return stream.execute_many({"input": frames})["output"].ravel()


def find_segments(probabilities: np.ndarray) -> list[tuple[float, float]]:
    """Return the start and end of each segment in seconds, after merging short pauses and dropping short segments."""
    frame_ranges: list[list[int]] = []
    is_speech = False
    for frame, probability in enumerate(probabilities):
        is_speech = probability >= (OFFSET_THRESHOLD if is_speech else ONSET_THRESHOLD)
        if is_speech and frame_ranges and (frame - 1 - frame_ranges[-1][1]) * FRAME_SECONDS < MIN_PAUSE_SECONDS:
            frame_ranges[-1][1] = frame + 1
        elif is_speech:
            frame_ranges.append([frame, frame + 1])
    times = [(start * FRAME_SECONDS, end * FRAME_SECONDS) for start, end in frame_ranges]
    return [(start, end) for start, end in times if end - start > MIN_SPEECH_SECONDS]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("wav")
    options = parser.parse_args(arguments)
    try:
        audio, rate = read_wav(options.wav)
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"cannot read {options.wav} as a 16-bit PCM WAV file: {error}") from None
    segments = find_segments(compute_speech_probabilities(nnrt.Runtime(options.model), audio, rate))
    print("\n".join(f"{start:8.2f} s to {end:8.2f} s" for start, end in segments) or "no speech")


if __name__ == "__main__":
    main()
