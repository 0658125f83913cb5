"""The speech recogniser Whisper-tiny as a Chainer model, with weights from Hugging Face."""

import json
from pathlib import Path
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from . import hub
from .gpt2 import normalise
from .speech import BANDS

NAME = "openai/whisper-tiny"
WORDS, FRAMES, POSITIONS, WIDTH, HEADS, DEPTH = 51865, 1500, 448, 384, 6, 4
PROMPT, END = [50258, 50259, 50359, 50363], 50257  # to transcribe English, with no timestamps
LONGEST = 24  # tokens in a transcript, with the prompt

# Our links, by their names in the published file.
ATTENTION = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "merge"}


def gelu(a: chainer.Variable) -> chainer.Variable:
    return a * (0.5 + 0.5 * F.erf(a * 0.5**0.5))


class Attention(chainer.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.norm, self.key = L.LayerNormalization(WIDTH, 1e-5), L.Linear(WIDTH, WIDTH, True)
            self.query, self.value, self.merge = L.Linear(WIDTH, WIDTH).repeat(3)

    def forward(self, h: chainer.Variable, sound: Any = None, future: Any = 0) -> chainer.Variable:
        def heads(link: L.Linear, source: chainer.Variable) -> chainer.Variable:
            return F.swapaxes(link(source, 2).reshape(*source.shape[:2], HEADS, -1), 1, 2)

        asking = normalise(self.norm, h)
        source = asking if sound is None else sound
        scores = F.matmul(heads(self.query, asking), heads(self.key, source), transb=True)
        attention = F.softmax(scores / (WIDTH / HEADS) ** 0.5 + future, axis=3)
        return h + self.merge(F.swapaxes(F.matmul(attention, heads(self.value, source)), 1, 2), 2)


class Block(chainer.Chain):
    def __init__(self, listens: bool) -> None:
        super().__init__()
        with self.init_scope():
            self.attend, self.norm = Attention(), L.LayerNormalization(WIDTH, 1e-5)
            self.listen = Attention() if listens else None
            self.widen, self.narrow = L.Linear(WIDTH, 4 * WIDTH), L.Linear(4 * WIDTH, WIDTH)

    def forward(self, h: chainer.Variable, sound: Any = None, future: Any = 0) -> chainer.Variable:
        h = self.attend(h, future=future)
        h = h if self.listen is None else self.listen(h, sound)
        return h + self.narrow(gelu(self.widen(normalise(self.norm, h), 2)), 2)


class Stack(chainer.Chain):
    def __init__(self, positions: int, listens: bool) -> None:
        super().__init__()
        with self.init_scope():
            self.position, self.norm = (
                L.EmbedID(positions, WIDTH),
                L.LayerNormalization(WIDTH, 1e-5),
            )
            self.blocks = chainer.ChainList(*(Block(listens) for _ in range(DEPTH)))

    def forward(self, h: chainer.Variable, sound: Any = None, future: Any = 0) -> chainer.Variable:
        h = h + self.position(np.arange(h.shape[1], dtype=np.int32))
        for block in self.blocks:
            h = block(h, sound, future)
        return normalise(self.norm, h)


class Whisper(chainer.Chain):
    """Maps a spectrogram and the tokens so far to the logits of each next token."""

    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.first = L.Convolution1D(BANDS, WIDTH, 3, pad=1)
            self.second = L.Convolution1D(WIDTH, WIDTH, 3, stride=2, pad=1)
            self.encoder, self.decoder = Stack(FRAMES, False), Stack(POSITIONS, True)
            self.word, self.head = L.EmbedID(WORDS, WIDTH, 0), L.Linear(WORDS, nobias=True)
        self.head.W = self.word.W

    def encode(self, spectrogram: Any) -> chainer.Variable:
        return self.encoder(F.swapaxes(gelu(self.second(gelu(self.first(spectrogram)))), 1, 2))

    def decode(self, tokens: Any, sound: chainer.Variable) -> chainer.Variable:
        length = tokens.shape[1]
        future = np.triu(np.full((length, length), -1e4, np.float32), 1)
        return self.decoder(self.word(tokens), sound, future)

    def forward(self, spectrogram: Any, tokens: Any) -> chainer.Variable:
        return self.head(self.decode(tokens, self.encode(spectrogram)), 2)


def pretrained() -> Whisper:
    model = Whisper()
    links = {"encoder.conv1": model.first, "encoder.conv2": model.second}
    links["decoder.embed_tokens"] = model.word
    for side in ("encoder", "decoder"):
        stack = model[side]
        links |= {f"{side}.embed_positions": stack.position, f"{side}.layer_norm": stack.norm}
        for i, block in enumerate(stack.blocks):
            parts = {"fc1": block.widen, "fc2": block.narrow, "final_layer_norm": block.norm}
            for name, it in (("self_attn", block.attend), ("encoder_attn", block.listen)):
                if it is not None:
                    parts[f"{name}_layer_norm"] = it.norm
                    parts |= {f"{name}.{theirs}": it[ours] for theirs, ours in ATTENTION.items()}
            links |= {f"{side}.layers.{i}.{name}": link for name, link in parts.items()}
    hub.fill({f"model.{name}": link for name, link in links.items()}, hub.weights(NAME))
    model.cleargrads()
    return model


def transcribe(model: Any, spectrograms: np.ndarray) -> np.ndarray:
    """The likeliest token at each step, after the prompt, and padded with ``END``."""
    tokens = np.full((len(spectrograms), LONGEST), END, np.int32)
    tokens[:, : len(PROMPT)], going = PROMPT, np.arange(len(tokens))
    with chainer.no_backprop_mode():
        sound = model.encode(spectrograms)
        for step in range(len(PROMPT), LONGEST):
            logits = model.head(model.decode(tokens[going, :step], sound[going])[:, -1]).array
            tokens[going, step] = logits[:, : END + 1].argmax(1)
            if not len(going := going[tokens[going, step] != END]):
                break
    return tokens


def texts(tokens: np.ndarray) -> list[str]:
    from huggingface_hub import hf_hub_download

    stored = json.loads(Path(hf_hub_download(NAME, "tokenizer.json")).read_bytes())
    pieces = {number: it.replace("Ġ", " ") for it, number in stored["model"]["vocab"].items()}
    return ["".join(pieces[it] for it in row if it < END) for row in tokens.tolist()]


def without_padding(model: Whisper, batch: tuple[np.ndarray, np.ndarray]) -> chainer.Variable:
    """A ``forward=`` that returns the logits for the words alone."""
    spectrogram, tokens = batch
    is_word = (tokens != END) & (np.arange(LONGEST) >= len(PROMPT) - 1)
    return model.head(model.decode(tokens, model.encode(spectrogram))[is_word])
