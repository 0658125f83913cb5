"""Pretrained models, each with samples, other inputs to test on, and its users' own measure."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np

from . import gpt2, minilm, resnet, speech, whisper

WORDNET = Path("/usr/share/wordnet")  # Debian's wordnet-base


class Task(NamedTuple):
    model: chainer.Link
    x: Any
    forward: Any
    judge: Callable[[Callable[..., Any]], float]  # what is lost, so lower is better


class Source(NamedTuple):
    make: Callable[[str], Task]
    name: str  # on Hugging Face
    measure: str


def sentences() -> list[str]:
    """The usage examples in Princeton's WordNet, shuffled."""
    text = "".join((WORDNET / f"data.{part}").read_text() for part in ("noun", "verb", "adj"))
    found = sorted(
        {it for it in re.findall(r'"([A-Za-z][^"]+)"', text) if 8 <= len(it.split()) <= 20}
    )
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


def outputs(run: Callable[..., Any], batch: tuple[np.ndarray, ...]) -> np.ndarray:
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        return chainer.as_array(run(*batch))


def language_model(name: str) -> Task:
    model, rows = gpt2.pretrained(name), gpt2.tokenise(name, sentences()[:3000])
    test = [(batch,) for batch in np.split(rows[:24], 6)]

    def log_perplexity(run: Callable[..., Any]) -> float:
        pairs = ((outputs(run, it)[:, :-1].reshape(-1, gpt2.WORDS), it[0][:, 1:]) for it in test)
        return float(np.mean([F.softmax_cross_entropy(y, t.ravel()).item() for y, t in pairs]))

    dense = log_perplexity(model)
    return Task(model, rows[24:], None, lambda run: 100 * np.expm1(log_perplexity(run) - dense))


def classifier(name: str) -> Task:
    model, test = resnet.pretrained(name), [(it,) for it in np.split(resnet.crops(100, 1), 5)]

    def log_p(run: Callable[..., Any]) -> np.ndarray:
        return F.log_softmax(np.concatenate([outputs(run, batch) for batch in test])).array

    dense = log_p(model)

    def divergence(run: Callable[..., Any]) -> float:
        return float((np.exp(dense) * (dense - log_p(run))).sum(1).mean())

    return Task(model, resnet.crops(200, 0), None, divergence)


def encoder(name: str) -> Task:
    model, text = minilm.pretrained(), sentences()
    test = [minilm.tokenise(text[start : start + 50]) for start in range(0, 500, 50)]

    def embed(run: Callable[..., Any]) -> np.ndarray:
        return np.concatenate([outputs(run, batch) for batch in test])

    dense, x = embed(model), minilm.tokenise(text[500:1500])

    def distance(run: Callable[..., Any]) -> float:
        return 1 - float((embed(run) * dense).sum(1).mean())

    return Task(model, x, minilm.without_padding, distance)


def recogniser(name: str) -> Task:
    model, text = whisper.pretrained(), [it for it in sentences() if len(it.split()) <= 10][:400]
    x, test = np.split(np.stack([speech.spectrogram(it) for it in text]), [200])

    def transcripts(run: Any, spoken: np.ndarray) -> np.ndarray:
        return np.concatenate([whisper.transcribe(run, it) for it in np.split(spoken, 4)])

    dense = whisper.texts(transcripts(model, test))

    def words_changed(run: Callable[..., Any]) -> float:
        return 100 * speech.share_of_words_changed(dense, whisper.texts(transcripts(run, test)))

    return Task(model, (x, transcripts(model, x)), whisper.without_padding, words_changed)


TASKS = {
    "distilgpt2": Source(language_model, "distilbert/distilgpt2", "perplexity up, %"),
    "ResNet-18": Source(classifier, "timm/resnet18.a1_in1k", "KL on other photos"),
    "MiniLM": Source(encoder, minilm.NAME, "1 - cosine"),
    "Whisper-tiny": Source(recogniser, whisper.NAME, "words changed, %"),
    "ResNet-50": Source(classifier, "timm/resnet50.a1_in1k", "KL on other photos"),
}


def load(name: str) -> Task:
    return TASKS[name].make(TASKS[name].name)
