"""Accuracy on full MNIST: trained shared, converted, and the alternatives at equal size.

Prints the tables of docs/patterns.md. Each cell is the mean over three seeds, and the range.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterator

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from markdown_table import print_header, print_row

from chainer_sharedlinear import SharedLinear, share_weights

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import mnist_data
import train_mnist

SEEDS = (0, 1, 2)
SAMPLES = 2000
Measurements = Iterator[tuple]  # of row, column and value


def accuracy(model: Any, split: tuple) -> float:
    with chainer.no_backprop_mode():
        return 100 * float(F.accuracy(model(split[0]), split[1]).array)


def train(model: Any, split: tuple, epochs: int, decay: bool) -> Any:
    """Adam on batches of 100. With ``decay``, its rate falls from 0.003 to 0 in a line."""
    classifier = L.Classifier(model)
    optimizer = chainer.optimizers.Adam().setup(classifier)
    for epoch in range(epochs):
        if decay:
            optimizer.alpha = 0.003 * (1 - epoch / epochs)
        for batch in np.random.permutation(len(split[0])).reshape(-1, 100):
            optimizer.update(classifier, split[0][batch], split[1][batch])
    return model


def run_example(folder: Path, out: Path, seed: int) -> Measurements:
    options = ["--data", str(folder), "--out", str(out), "--seed", str(seed), "--compare"]
    command = [sys.executable, train_mnist.__file__, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    for name, log, n in (("shared", out / "log", 10), ("dense", out / "dense/log", None)):
        last = json.loads(log.read_text())[-1]
        row = f"{name}, {train_mnist.MLP(n_shares=n).count_params():,} parameters"
        yield row, "test accuracy, %", 100 * last["validation/main/accuracy"]
        yield row, "seconds per epoch", last["elapsed_time"] / last["epoch"]


def convert(saved: Path, data: tuple, seed: int) -> Measurements:
    model = train_mnist.MLP()
    chainer.serializers.load_npz(saved, model)
    x = np.random.default_rng(seed).permutation(data[0][0])[:SAMPLES]
    before = accuracy(model, data[1])
    for name, n in (("l2", 10), ("l2", 50), ("l1", 8)):
        column = f"{'first' if name == 'l1' else 'middle'} layer, n = {n}"
        small = share_weights(model, x, n_shares={f"/{name}": n})
        yield "shared, found pattern", column, before - accuracy(small, data[1])
        size = small.count_params()
        inputs = x if name == "l1" else F.relu(model.l1(x)).array
        for row, layer in alternatives(model[name], inputs, n):
            setattr(small, name, layer)
            yield row, column, before - accuracy(small, data[1])

        np.random.seed(seed)
        narrow = train(narrow_mlp(name, size), data[0], epochs=20, decay=False)
        yield "narrower dense net, trained anew", column, before - accuracy(narrow, data[1])


def alternatives(dense: Any, x: np.ndarray, n: int) -> Iterator[tuple[str, Any]]:
    """Other layers with n times fewer weights than ``dense``."""
    W, b = dense.W.array, dense.b
    for pattern in ("tile", "repeat"):
        link = SharedLinear.from_linear(dense, x, n_shares=n, pattern=pattern)
        yield f'shared, `"{pattern}"`', link
    mean = W.reshape(len(W), n, -1).mean(1)
    yield "mean of the tiled blocks", SharedLinear.from_params(mean, b, b is None, n_shares=n)
    rank = W.size // n // sum(W.shape)
    for row, matrix in (("of the weights", W), ("of the samples' outputs", W @ x.T)):
        U = np.linalg.svd(matrix, full_matrices=False)[0][:, :rank]
        yield f"truncated SVD {row}", L.Linear.from_params(U @ (U.T @ W), b, b is None)


def narrow_mlp(name: str, size: int) -> Any:
    """The dense MLP, with the output of layer ``name`` cut until it has ``size`` parameters."""
    first, second = (
        ((size - 9010) // 1685, 900) if name == "l1" else (1000, (size - 785_010) // 1010)
    )
    hidden = L.Linear(784, first), F.relu, L.Linear(first, second, nobias=True), F.relu
    return chainer.Sequential(*hidden, L.Linear(second, 10))


def from_scratch(data: tuple, seed: int) -> Measurements:
    np.random.seed(seed)
    hashed = np.random.permutation(784) // 8
    first_layers = {
        'shared, `"repeat"`': [SharedLinear(784, 113, n_shares=8, pattern="repeat")],
        'shared, `"tile"`': [SharedLinear(784, 113, n_shares=8)],
        "shared, a random array": [SharedLinear(784, 113, n_shares=8, pattern=hashed)],
        "rank 12 (784-12-113-10)": [L.Linear(784, 12, nobias=True), L.Linear(12, 113)],
        "narrower dense net (784-15-10)": [L.Linear(784, 15)],
    }
    for name, layers in first_layers.items():
        model = chainer.Sequential(*layers, F.relu, L.Linear(layers[-1].out_size, 10))
        error = 100 - accuracy(train(model, data[0], epochs=30, decay=True), data[1])
        yield f"{name}, {model.count_params():,} parameters", "test error, %", error


def print_table(title: str, runs: list[Measurements]) -> None:
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for row, column, value in run:
            table[row][column].append(value)
    print_header(title, "", *next(iter(table.values())))
    for row, cells in table.items():
        print_row(
            row, *(f"{np.mean(v):.2f} ({min(v):.2f} to {max(v):.2f})" for v in cells.values())
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder with full MNIST (default: download it)")
    folder = parser.parse_args().data or mnist_data.download()
    data = mnist_data.load(folder)
    with tempfile.TemporaryDirectory() as scratch:
        outs = {seed: Path(scratch, str(seed)) for seed in SEEDS}
        print_table("The example", [run_example(folder, out, seed) for seed, out in outs.items()])
        runs = [convert(out / "dense/model.npz", data, seed) for seed, out in outs.items()]
        print_table("Points of accuracy lost by converting its dense MLP", runs)
    print_table("784-113-10 from scratch, n = 8", [from_scratch(data, seed) for seed in SEEDS])


if __name__ == "__main__":
    main()
