"""Accuracy on full MNIST of nets that are trained with a shared layer, for docs/patterns.md."""

import json
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from chainer_sharedlinear import SharedLinear

from ..mnist_runs import MLP, SEEDS, Measurements, Runs, accuracy, print_table, train


def example(out: Path) -> Measurements:
    for name, log, n in (("shared", out / "log", 10), ("dense", out / "dense/log", None)):
        last = json.loads(log.read_text())[-1]
        row = f"{name}, {MLP(n_shares=n).count_params():,} parameters"
        yield row, "test accuracy, %", 100 * last["validation/main/accuracy"]


def from_scratch(runs: Runs, seed: int) -> Measurements:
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
        error = 100 - accuracy(train(model, runs.train, epochs=30), runs.test)
        yield f"{name}, {model.count_params():,} parameters", "test error, %", error


def main() -> None:
    runs = Runs(__doc__)
    print_table("The example", (example(runs.example(seed)) for seed in SEEDS))
    print_table("784-113-10 from scratch, n = 8", (from_scratch(runs, seed) for seed in SEEDS))


if __name__ == "__main__":
    main()
