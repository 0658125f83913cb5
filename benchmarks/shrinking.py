"""Points of accuracy that shrinking loses on full MNIST, beside other ways to reach that size."""

from __future__ import annotations

import time
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from mnist_runs import MLP, SEEDS, Measurements, Runs, accuracy, print_table, train

from chainer_sharedlinear import distill, load_shared, share_weights

RATIOS = (10, 20, 30)
SAMPLES = 20_000


def shrink_mlp(runs: Runs, seed: int) -> Measurements:
    model = load_shared(runs.example(seed) / "dense/model.npz", MLP())
    np.random.seed(seed)
    x, before = np.random.permutation(runs.train[0])[:SAMPLES], accuracy(model, runs.test)
    for ratio in RATIOS:
        column, size = f"ratio {ratio}", model.count_params() // ratio
        start = time.perf_counter()
        small = share_weights(model, x, ratio=ratio, progress=False)
        tuned = distill(small, model, x, loss="softmax", progress=False)
        seconds = time.perf_counter() - start
        low_rank = truncated(model, x[:5000], size)
        rows = {
            "`share_weights`": small,
            "then `distill`": tuned,
            "truncated SVD": low_rank,
            "the SVD, distilled": distill(low_rank, model, x, loss="softmax", progress=False),
            "narrower net, distilled": distill(
                narrow(size), model, x, loss="softmax", progress=False
            ),
        }
        for row, result in rows.items():
            yield row, column, before - accuracy(result, runs.test)
        yield "seconds for our two steps", column, seconds


def truncated(model: Any, x: np.ndarray, size: int) -> Any:
    """The first two layers at low rank: the ranks and the kind of SVD that best match on ``x``."""
    layers, inputs = (model.l1, model.l2), (x, F.relu(model.l1(x)).array)
    of_weights = [np.linalg.svd(link.W.array, False)[0] for link in layers]
    of_outputs = [np.linalg.svd(link.W.array @ a.T, False)[0] for link, a in zip(layers, inputs)]
    room = size - model.l1.b.size - model.l3.count_params()

    def build(bases: list[np.ndarray], share: float) -> Any:
        net = chainer.Sequential()
        for link, U, part in zip(layers, bases, (share, 1 - share)):
            U = U[:, : int(room * part) // sum(link.W.shape)]
            net.append(L.Linear.from_params(U.T @ link.W.array, nobias=True))
            net.extend([L.Linear.from_params(U, link.b, link.b is None), F.relu])
        return net + chainer.Sequential(model.l3.copy("copy"))

    y = model(x)
    nets = (build(U, s) for U in (of_weights, of_outputs) for s in np.arange(0.3, 0.85, 0.1))
    return min(nets, key=lambda net: F.mean_squared_error(net(x), y).item())


def narrow(size: int) -> Any:
    """The widest MLP of the example's build within ``size``, with random weights."""
    return next(net for net in map(MLP, range(250, 0, -1)) if net.count_params() <= size)


class RowReader(chainer.Chain):
    """An LSTM that reads an image row by row."""

    def __init__(self) -> None:
        super().__init__(rnn=L.LSTM(28, 128), out=L.Linear(128, 10))

    def forward(self, x: np.ndarray) -> chainer.Variable:
        self.rnn.reset_state()
        return self.out([self.rnn(row) for row in np.split(x, 28, axis=1)][-1])


def conv_net() -> Any:
    net = chainer.Sequential(lambda x: x.reshape(-1, 1, 28, 28))
    for channels in (8, 16):
        net.extend([L.Convolution2D(channels, 5), F.relu, lambda h: F.max_pooling_2d(h, 2)])
    return net + chainer.Sequential(L.Linear(256, 512), F.relu, L.Linear(512, 10))


def shrink_others(runs: Runs) -> Measurements:
    np.random.seed(0)
    x = chainer.datasets.TupleDataset(runs.train[0][:SAMPLES])
    for name, model, ratio in (("conv net", conv_net(), 10), ("LSTM", RowReader(), 4)):
        before = accuracy(train(model, runs.train, epochs=3), runs.test)
        row = f"{name}, {model.count_params():,} parameters, ratio {ratio}"
        small = share_weights(model, x, ratio=ratio, progress=False)
        tuned = distill(small, model, x, loss="softmax", progress=False)
        yield row, "dense, %", before
        yield row, "`share_weights`", before - accuracy(small, runs.test)
        yield row, "then `distill`", before - accuracy(tuned, runs.test)


def main() -> None:
    runs = Runs(__doc__)
    print_table("Points lost by the example's MLP", (shrink_mlp(runs, seed) for seed in SEEDS))
    print_table("Points lost by other models", [shrink_others(runs)])


if __name__ == "__main__":
    main()
