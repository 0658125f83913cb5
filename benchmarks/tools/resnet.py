"""timm's ResNets as Chainer models, with weights from Hugging Face, and photos to run them on."""

from pathlib import Path
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from . import hub

SIDE = 160
MEAN, SPREAD = np.array([0.485, 0.456, 0.406], "f"), np.array([0.229, 0.224, 0.225], "f")
# These come with scikit-image, and the last two with scikit-learn. Alternate ones form a group.
PHOTOS = [
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "camera.png",
    "coins.png",
    "brick.png",
    "china.jpg",
    "flower.jpg",
]


class Stage(chainer.Chain):
    """A convolution and its batch normalisation. ``names`` are theirs in the published file."""

    def __init__(self, stored: dict, names: tuple[str, str], stride: int) -> None:
        super().__init__()
        outputs, inputs, size, _ = stored[f"{names[0]}.weight"].shape
        with self.init_scope():
            self.conv = L.Convolution2D(inputs, outputs, size, stride, size // 2, True, 0)
            self.norm = L.BatchNormalization(outputs, eps=1e-5)
        hub.fill(dict(zip(names, (self.conv, self.norm))), stored)

    def forward(self, h: Any) -> chainer.Variable:
        return self.norm(self.conv(h))


class Block(chainer.Chain):
    def __init__(self, stored: dict, name: str, stride: int) -> None:
        super().__init__()
        depth = 3 if f"{name}.conv3.weight" in stored else 2
        with self.init_scope():
            self.stages = chainer.ChainList()
            for i in range(1, depth + 1):
                names = f"{name}.conv{i}", f"{name}.bn{i}"
                self.stages.append(Stage(stored, names, stride if i == depth - 1 else 1))
            names = f"{name}.downsample.0", f"{name}.downsample.1"
            self.skip = Stage(stored, names, stride) if f"{names[0]}.weight" in stored else None

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        h = self.stages[0](x)
        for stage in self.stages[1:]:
            h = stage(F.relu(h))
        return F.relu(h + (x if self.skip is None else self.skip(x)))


class ResNet(chainer.Chain):
    def __init__(self, stored: dict) -> None:
        super().__init__()
        names = sorted({key.partition(".conv")[0] for key in stored if ".conv" in key})
        strides = [2 if name.endswith(".0") and name != "layer1.0" else 1 for name in names]
        with self.init_scope():
            self.stem = Stage(stored, ("conv1", "bn1"), 2)
            self.blocks = chainer.Sequential(*(Block(stored, *it) for it in zip(names, strides)))
            self.fc = L.Linear(*stored["fc.weight"].shape[::-1])
        hub.fill({"fc": self.fc}, stored)
        self.cleargrads()

    def forward(self, x: Any) -> chainer.Variable:
        h = F.max_pooling_2d(F.relu(self.stem(x)), 3, 2, 1, cover_all=False)
        return self.fc(F.mean(self.blocks(h), axis=(2, 3)))


def pretrained(name: str) -> ResNet:
    return ResNet(hub.weights(name))


def crops(count: int, group: int) -> np.ndarray:
    """Random squares from five photos. Groups 0 and 1 have no photo in common."""
    import skimage
    import sklearn
    from PIL import Image

    folders = (
        Path(skimage.__file__).parent / "data",
        Path(sklearn.__file__).parent / "datasets/images",
    )
    paths = [next(it / name for it in folders if (it / name).exists()) for name in PHOTOS[group::2]]
    photos, rng, found = (
        [Image.open(it).convert("RGB") for it in paths],
        np.random.default_rng(0),
        [],
    )
    for i in range(count):
        photo = photos[i % len(photos)]
        side = min(photo.size) * rng.uniform(0.5, 1)
        left, top = rng.uniform(0, np.subtract(photo.size, side))
        pixels = np.asarray(photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side)))
        found.append((pixels[:, :: rng.choice((1, -1))] / 255 - MEAN) / SPREAD)
    return np.array(found, np.float32).transpose(0, 3, 1, 2).copy()
