"""File size and accuracy of clustered MNIST models, beside the usual peers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from chainer_sharedlinear import cluster_weights, distill, load_shared, share_weights

from ..mnist_runs import MLP, SEEDS, Measurements, Runs, accuracy, conv_net, print_table, train
from . import file_peers

SAMPLES = 20_000


def ways(small: Any, model: Any, x: np.ndarray) -> Iterator[tuple[str, file_peers.Stored]]:
    options: dict[str, Any] = {"loss": "softmax", "progress": False}
    yield "the default error", file_peers.ours(cluster_weights(small, x, **options), model)
    tiny = cluster_weights(small, x, bits=2.3, **options)
    yield "2.3 bits", file_peers.ours(tiny, model)
    yield "2.3 bits, distilled", file_peers.ours(distill(tiny, model, x, **options), model)
    yield "int8", file_peers.int8(small)


def measure(runs: Runs, seed: int) -> Measurements:
    np.random.seed(seed)
    x = np.random.permutation(runs.train[0])[:SAMPLES]
    mlp = load_shared(runs.example(seed) / "dense/model.npz", MLP())
    shared = share_weights(mlp, x, ratio=10, loss="softmax", progress=False)
    shared = distill(shared, mlp, x, loss="softmax", progress=False)
    models = [("MLP", shared, mlp)]
    if seed == SEEDS[0]:
        conv = train(conv_net(), runs.train, epochs=3)
        models.append(("conv net", conv, conv))
    for name, small, model in models:
        before = accuracy(model, runs.test)
        for row, stored in ways(small, model, x):
            yield row, f"{name}: times smaller", 4 * model.count_params() / stored.size
            yield row, f"{name}: points lost", before - accuracy(stored.run, runs.test)


def main() -> None:
    runs = Runs(__doc__)
    print_table("Against 4 bytes a dense parameter", (measure(runs, seed) for seed in SEEDS))


if __name__ == "__main__":
    main()
