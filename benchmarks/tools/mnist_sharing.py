"""Points of accuracy that shrinking loses on full MNIST, beside other ways to reach that size."""

import chainer
import chainer.links as L
import numpy as np

from chainer_sharedlinear import distill, load_shared, share_weights

from ..mnist_runs import MLP, SEEDS, Measurements, Runs, accuracy, conv_net, print_table, train
from .sharing_peers import pruned, truncated

RATIOS = (10, 20, 30)
SAMPLES = 20_000


def shrink_mlp(runs: Runs, seed: int) -> Measurements:
    model = load_shared(runs.example(seed) / "dense/model.npz", MLP())
    np.random.seed(seed)
    x, before = np.random.permutation(runs.train[0])[:SAMPLES], accuracy(model, runs.test)
    for ratio in RATIOS:
        column, size = f"ratio {ratio}", model.count_params() // ratio
        small = share_weights(model, x, ratio=ratio, loss="softmax", progress=False)
        tuned = distill(small, model, x, loss="softmax", progress=False)
        low_rank, narrow = truncated(model, x[:5000], size), pruned(model, x[:5000], size)
        rows = {
            "`share_weights`": small,
            "then `distill`": tuned,
            "truncated SVD": low_rank,
            "the SVD, distilled": distill(low_rank, model, x, loss="softmax", progress=False),
            "pruned and refitted": narrow,
            "pruned, refitted and distilled": distill(
                narrow, model, x, loss="softmax", progress=False
            ),
        }
        for row, result in rows.items():
            yield row, column, before - accuracy(result, runs.test)


class RowReader(chainer.Chain):
    """An LSTM that reads an image row by row."""

    def __init__(self) -> None:
        super().__init__(rnn=L.LSTM(28, 128), out=L.Linear(128, 10))

    def forward(self, x: np.ndarray) -> chainer.Variable:
        self.rnn.reset_state()
        return self.out([self.rnn(row) for row in np.split(x, 28, axis=1)][-1])


def shrink_others(runs: Runs) -> Measurements:
    np.random.seed(0)
    x = chainer.datasets.TupleDataset(runs.train[0][:SAMPLES])
    for name, model, ratio in (("conv net", conv_net(), 10), ("LSTM", RowReader(), 4)):
        before = accuracy(train(model, runs.train, epochs=3), runs.test)
        row = f"{name}, {model.count_params():,} parameters, ratio {ratio}"
        small = share_weights(model, x, ratio=ratio, loss="softmax", progress=False)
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
