"""Accuracy of nets that are trained with a shared layer, beside others of their size."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from chainer_sharedlinear import SharedLinear

from ..mnist_runs import MLP, SEEDS, Measurements, Runs, accuracy, mnist_data, print_table, train

type Layers = Callable[[], list[Any]]  # those before the last ReLU and the output layer
BLOCKS = np.arange(98).reshape(14, 7).repeat(2, 0).repeat(4, 1).ravel()  # of 2 by 4 pixels

ON_PIXELS: dict[str, Layers] = {
    'shared, `"repeat"`': lambda: [SharedLinear(784, 113, n_shares=8, pattern="repeat")],
    "shared, blocks of 2 by 4": lambda: [SharedLinear(784, 113, n_shares=8, pattern=BLOCKS)],
    "shared, a random array": lambda: [
        SharedLinear(784, 113, n_shares=8, pattern=np.random.permutation(784) // 8)
    ],
    'shared, `"tile"`': lambda: [SharedLinear(784, 113, n_shares=8)],
    "rank 12": lambda: [L.Linear(784, 12, nobias=True), L.Linear(12, 113)],
    "narrower, 15 units": lambda: [L.Linear(784, 15)],
}


def features() -> list[Any]:
    """32 maps of 14 by 14, so 6,272 values, of which neighbours are alike."""
    return [
        lambda x: x.reshape(-1, 1, 28, 28),
        L.Convolution2D(1, 32, 5, stride=2, pad=2),
        F.relu,
    ]


ON_FEATURES: dict[str, Layers] = {
    "dense, 128 units": lambda: [*features(), L.Linear(6272, 128)],
    'shared, `"repeat"`': lambda: [
        *features(),
        SharedLinear(6272, 128, n_shares=28, pattern="repeat"),
    ],
    'shared, `"tile"`': lambda: [*features(), SharedLinear(6272, 128, n_shares=28)],
    "shared, a random array": lambda: [
        *features(),
        SharedLinear(6272, 128, n_shares=28, pattern=np.random.permutation(6272) // 28),
    ],
    "rank 5": lambda: [*features(), L.Linear(6272, 5, nobias=True), L.Linear(5, 128)],
    "narrower, 5 units": lambda: [*features(), L.Linear(6272, 5)],
}


def with_head(layers: Layers) -> chainer.Sequential:
    *rest, last = layers()
    return chainer.Sequential(*rest, last, F.relu, L.Linear(last.out_size, 10))


def example(runs: Runs, seed: int) -> Measurements:
    """The example's own runs, and two nets of its size that train as it does."""
    out, column = runs.example(seed), "test accuracy, %"
    for name, log, n in (("shared", out / "log", 10), ("dense", out / "dense/log", None)):
        last = json.loads(log.read_text())[-1]
        row = f"{name}, {MLP(n_shares=n).count_params():,} parameters"
        yield row, column, 100 * last["validation/main/accuracy"]
    np.random.seed(seed)
    controls: dict[str, Layers] = {
        "rank 47": lambda: [
            *(L.Linear(784, 1000), F.relu),
            *(L.Linear(1000, 47, nobias=True), L.Linear(47, 900)),
        ],
        "narrower, 784-642-578-10": lambda: [L.Linear(784, 642), F.relu, L.Linear(642, 578)],
    }
    for name, layers in controls.items():
        model = train(with_head(layers), runs.train, epochs=20, rate=lambda done: 0.001)
        yield f"{name}, {model.count_params():,} parameters", column, accuracy(model, runs.test)


def from_scratch(
    nets: Mapping[str, Layers], datasets: Mapping[str, tuple], epochs: int, seed: int
) -> Measurements:
    for column, (training, test) in datasets.items():
        np.random.seed(seed)
        for name, layers in nets.items():
            model = train(with_head(layers), training, epochs)
            yield f"{name}, {model.count_params():,} parameters", column, accuracy(model, test)


def main() -> None:
    runs = Runs(__doc__)
    fashion = {"Fashion-MNIST, %": mnist_data.load(runs.fashion)}
    both = {"MNIST, %": (runs.train, runs.test), **fashion}
    print_table("The example", (example(runs, seed) for seed in SEEDS))
    print_table("On pixels", (from_scratch(ON_PIXELS, both, 30, seed) for seed in SEEDS))
    print_table("On features", (from_scratch(ON_FEATURES, fashion, 5, seed) for seed in SEEDS))


if __name__ == "__main__":
    main()
