"""What the accuracy benchmarks share: full MNIST, the example's runs, and tables over seeds."""

import argparse
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from .markdown_table import print_header, print_row

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import mnist_data
import train_mnist

MLP = train_mnist.MLP
FASHION = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist
SEEDS = (0, 1, 2)
Measurements = Iterator[tuple]  # of row, column and value


class Runs:
    """Reads the command line, and loads the data."""

    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--data", type=Path, help="full MNIST's folder (default: download it)")
        parser.add_argument("--out", type=Path, default="result", help="keeps runs for reuse")
        parser.add_argument("--fashion", type=Path, default=FASHION, help="Fashion-MNIST's folder")
        args = parser.parse_args()
        self.fashion = args.fashion
        self.folder, self.out = args.data or mnist_data.download(), args.out
        self.train, self.test = mnist_data.load(self.folder)

    def example(self, seed: int) -> Path:
        """The output folder of ``train_mnist.py --compare``, which is run unless it exists."""
        out = self.out / f"seed{seed}"
        if not (out / "dense/model.npz").exists():
            options = ["--data", self.folder, "--out", out, "--seed", str(seed), "--compare"]
            command = [sys.executable, train_mnist.__file__, *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return out


def conv_net() -> Any:
    net = chainer.Sequential(lambda x: x.reshape(-1, 1, 28, 28))
    for channels in (8, 16):
        net.extend([L.Convolution2D(channels, 5), F.relu, lambda h: F.max_pooling_2d(h, 2)])
    return net + chainer.Sequential(L.Linear(256, 512), F.relu, L.Linear(512, 10))


def accuracy(model: Any, split: tuple) -> float:
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        y = F.concat([model(part) for part in np.array_split(split[0], 20)], 0)
        return 100 * float(F.accuracy(y, split[1]).array)


def train(
    model: Any,
    split: tuple,
    epochs: int,
    rate: Callable[[float], float] = lambda done: 0.003 * (1 - done),
) -> Any:
    """Adam on batches of 100. Its rate depends on the share of the epochs that is done."""
    classifier = L.Classifier(model)
    optimizer = chainer.optimizers.Adam().setup(classifier)
    for epoch in range(epochs):
        optimizer.alpha = rate(epoch / epochs)
        for batch in np.random.permutation(len(split[0])).reshape(-1, 100):
            optimizer.update(classifier, split[0][batch], split[1][batch])
    return model


def describe(values: list[float]) -> str:
    spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{np.mean(values):.2f}{spread}" if values else ""


def print_table(title: str, runs: Iterable[Measurements]) -> None:
    """Each cell is the mean over the runs, and their range."""
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for row, column, value in run:
            table[row][column].append(value)
    columns = list({column: None for cells in table.values() for column in cells})
    print_header(title, "", *columns)
    for row, cells in table.items():
        print_row(row, *(describe(cells[column]) for column in columns))
