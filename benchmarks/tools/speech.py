"""Sentences spoken by espeak-ng, as the spectrograms that Whisper takes, and their word errors."""

import re
import subprocess

import numpy as np
from scipy import signal

SECONDS, RATE, BANDS = 6, 16_000, 80
WINDOW, HOP = 400, 160
ESPEAK_RATE, WAV_HEADER = 22_050, 44


def spectrogram(sentence: str) -> np.ndarray:
    """The logarithm of the power in each mel band, every 10 ms."""
    command = "espeak-ng", "-v", "en-us", "-s", "150", "--stdout", sentence
    wave = np.frombuffer(subprocess.check_output(command), "<i2", offset=WAV_HEADER) / 2**15
    wave = signal.resample_poly(wave, RATE, ESPEAK_RATE)[: SECONDS * RATE]
    wave = np.pad(wave, (WINDOW // 2, SECONDS * RATE - len(wave) + WINDOW // 2 - 1))
    frames = np.lib.stride_tricks.sliding_window_view(wave, WINDOW)[::HOP]
    power = abs(np.fft.rfft(frames * signal.get_window("hann", WINDOW))) ** 2
    bels = np.log10((_mel_filters() @ power.T).clip(1e-10))
    return (bels.clip(bels.max() - 8) / 4 + 1).astype(np.float32)


def _mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)
    edges = np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27)) * 1000
    hertz, corners = np.fft.rfftfreq(WINDOW, 1 / RATE), zip(edges, edges[1:], edges[2:])
    return np.array([np.interp(hertz, it, (0, 2 / (it[2] - it[0]), 0)) for it in corners])


def share_of_words_changed(originals: list[str], others: list[str]) -> float:
    """The edit distance in words, over their number. Case and punctuation do not count."""
    edits = count = 0
    for pair in zip(originals, others):
        ours, theirs = (re.findall(r"[\w']+", text.lower()) for text in pair)
        row = list(range(len(theirs) + 1))
        for word in ours:
            above, row = row, [row[0] + 1]
            for j, other in enumerate(theirs):
                row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
        edits, count = edits + row[-1], count + len(ours)
    return edits / count
