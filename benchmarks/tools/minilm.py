"""The sentence encoder all-MiniLM-L6-v2 as a Chainer model, with weights from Hugging Face."""

from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from . import hub
from .gpt2 import gelu, normalise

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS, POSITIONS, WIDTH, HEADS, DEPTH = 30522, 512, 384, 12, 6
LONGEST = 32  # tokens that a sentence keeps

# Our links, by their names in the published file.
PARTS = {
    "attention.self.query": "query",
    "attention.self.key": "key",
    "attention.self.value": "value",
    "attention.output.dense": "merge",
    "attention.output.LayerNorm": "first_norm",
    "intermediate.dense": "widen",
    "output.dense": "narrow",
    "output.LayerNorm": "second_norm",
}


class Layer(chainer.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.query, self.key, self.value, self.merge = L.Linear(WIDTH, WIDTH).repeat(4)
            self.widen, self.narrow = L.Linear(WIDTH, 4 * WIDTH), L.Linear(4 * WIDTH, WIDTH)
            self.first_norm = L.LayerNormalization(WIDTH, eps=1e-12)
            self.second_norm = L.LayerNormalization(WIDTH, eps=1e-12)

    def forward(self, h: chainer.Variable, penalty: chainer.Variable) -> chainer.Variable:
        def heads(link: L.Linear) -> chainer.Variable:
            return F.swapaxes(link(h, 2).reshape(*h.shape[:2], HEADS, -1), 1, 2)

        scores = F.matmul(heads(self.query), F.swapaxes(heads(self.key), 2, 3))
        attention = F.softmax(scores / (WIDTH / HEADS) ** 0.5 + penalty, axis=3)
        mixed = F.swapaxes(F.matmul(attention, heads(self.value)), 1, 2)
        h = normalise(self.first_norm, h + self.merge(mixed, 2))
        return normalise(self.second_norm, h + self.narrow(gelu(self.widen(h, 2)), 2))


class MiniLM(chainer.Chain):
    """Maps padded tokens, and a mask of ones where they are real, to unit vectors."""

    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.word, self.position = L.EmbedID(WORDS, WIDTH), L.EmbedID(POSITIONS, WIDTH)
            self.norm = L.LayerNormalization(WIDTH, eps=1e-12)
            self.layers = chainer.ChainList(*(Layer() for _ in range(DEPTH)))

    def forward(self, tokens: Any, mask: Any) -> chainer.Variable:
        places = self.xp.arange(tokens.shape[1], dtype=np.int32)
        h = normalise(self.norm, self.word(tokens) + self.position(places))
        penalty = 1e4 * (F.expand_dims(F.expand_dims(mask, 1), 1) - 1)
        for layer in self.layers:
            h = layer(h, penalty)
        total = F.sum(h * F.expand_dims(mask, 2), axis=1)
        return total / F.sqrt(F.sum(F.square(total), axis=1, keepdims=True))


def pretrained() -> MiniLM:
    model, stored = MiniLM(), hub.weights(NAME)
    links = {
        "embeddings.word_embeddings": model.word,
        "embeddings.position_embeddings": model.position,
        "embeddings.LayerNorm": model.norm,
    }
    for i, layer in enumerate(model.layers):
        links.update({f"encoder.layer.{i}.{theirs}": layer[ours] for theirs, ours in PARTS.items()})
    hub.fill(links, stored)
    model.position.W.array += stored["embeddings.token_type_embeddings.weight"][0]
    model.cleargrads()
    return model


def tokenise(sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The model's two inputs."""
    tokenizer = hub.tokenizer(NAME)
    tokens = np.zeros((len(sentences), LONGEST), np.int32)
    for row, sentence in zip(tokens, sentences):
        *body, end = filter(None, tokenizer.encode(sentence).ids)
        kept = [*body[: LONGEST - 1], end]
        row[: len(kept)] = kept
    return tokens, (tokens > 0).astype(np.float32)


def without_padding(model: MiniLM, batch: tuple[np.ndarray, np.ndarray]) -> chainer.Variable:
    """A ``forward=`` that drops the columns in which no sentence has a token."""
    length = int(batch[1].sum(1).max())
    return model(batch[0][:, :length], batch[1][:, :length])
