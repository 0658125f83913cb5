"""GPT-2 as a Chainer model whose head is tied to its embedding, with weights from Hugging Face."""

from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from . import hub

WORDS, POSITIONS, WIDTH, HEADS = 50257, 1024, 768, 12
LENGTH = 64  # tokens in a sample

# Our links, by their names in the published file.
PARTS = {
    "ln_1": "first_norm",
    "attn.c_attn": "attend",
    "attn.c_proj": "merge",
    "ln_2": "second_norm",
    "mlp.c_fc": "widen",
    "mlp.c_proj": "narrow",
}


def normalise(norm: L.LayerNormalization, h: chainer.Variable) -> chainer.Variable:
    return norm(h.reshape(-1, h.shape[-1])).reshape(h.shape)


def gelu(a: chainer.Variable) -> chainer.Variable:
    """The tanh form."""
    return a * F.sigmoid(a * (1.5957691 + 0.0713548 * F.square(a)))


class Block(chainer.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.first_norm, self.second_norm = L.LayerNormalization(WIDTH, 1e-5).repeat(2)
            self.attend = L.Linear(WIDTH, 3 * WIDTH, initialW=0)
            self.merge = L.Linear(WIDTH, WIDTH, initialW=0)
            self.widen = L.Linear(WIDTH, 4 * WIDTH, initialW=0)
            self.narrow = L.Linear(4 * WIDTH, WIDTH, initialW=0)

    def forward(self, h: chainer.Variable, future: np.ndarray) -> chainer.Variable:
        parts = self.attend(normalise(self.first_norm, h), 2).reshape(*h.shape[:2], 3, HEADS, -1)
        query, key, value = F.separate(F.transpose(parts, (2, 0, 3, 1, 4)))
        scores = F.matmul(query, key, transb=True) / (WIDTH / HEADS) ** 0.5 + future
        h = h + self.merge(F.swapaxes(F.matmul(F.softmax(scores, axis=3), value), 1, 2), 2)
        return h + self.narrow(gelu(self.widen(normalise(self.second_norm, h), 2)), 2)


class GPT2(chainer.Chain):
    def __init__(self, depth: int) -> None:
        super().__init__()
        with self.init_scope():
            self.word = L.EmbedID(WORDS, WIDTH, initialW=0)
            self.position = L.EmbedID(POSITIONS, WIDTH, initialW=0)
            self.blocks = chainer.ChainList(*(Block() for _ in range(depth)))
            self.norm = L.LayerNormalization(WIDTH, 1e-5)
            self.head = L.Linear(WORDS, nobias=True)
        self.head.W = self.word.W

    def forward(self, tokens: Any) -> chainer.Variable:
        length = tokens.shape[1]
        future = np.triu(np.full((length, length), -1e4, np.float32), 1)
        h = self.word(tokens) + self.position(np.arange(length, dtype=np.int32))
        for block in self.blocks:
            h = block(h, future)
        return self.head(normalise(self.norm, h), 2)


def pretrained(name: str) -> GPT2:
    stored = {key.replace("transformer.", ""): it for key, it in hub.weights(name).items()}
    model = GPT2(depth=sum(key.endswith("ln_1.bias") for key in stored))
    links = {"wte": model.word, "wpe": model.position, "ln_f": model.norm}
    for i, block in enumerate(model.blocks):
        links.update({f"h.{i}.{theirs}": block[ours] for theirs, ours in PARTS.items()})
    # The file has a linear layer's inputs first.
    hub.fill(links, {key: it.T if key.startswith("h.") else it for key, it in stored.items()})
    model.cleargrads()
    return model


def tokenise(name: str, sentences: list[str]) -> np.ndarray:
    """The sentences as one text, cut into rows."""
    text = " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)
    tokens = np.array(hub.tokenizer(name).encode(text).ids, np.int32)
    return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
