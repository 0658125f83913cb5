"""Whether max_error holds: the error on new samples over the limit, for small trained models."""

import argparse
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Sequential

from chainer_sharedlinear import cluster_weights, share_weights, summary

from ..markdown_table import print_header, print_row
from ..mnist_runs import conv_net, mnist_data, train
from .mnist_sharing import RowReader

TRAINED_ON, FRESH = 2000, 3000  # so few that a classifier learns them by heart
COUNTS = (30, 100, 1000)
STEPS: dict[str, tuple[Callable, float]] = {
    "cluster": (cluster_weights, 0.003),
    "share": (share_weights, 0.05),
}


class Kind(NamedTuple):
    model: Any
    loss: Any = None


def fitted(model: Any, x: np.ndarray, lossfun: Callable, target: np.ndarray) -> Any:
    optimizer = chainer.optimizers.Adam(0.003).setup(model)
    for batch in np.random.randint(len(x), size=(600, 100)):
        optimizer.update(lambda i: lossfun(model(x[i]), target[i]), batch)
    return model


def divergence(ours: chainer.Variable, theirs: chainer.Variable) -> chainer.Variable:
    return F.mean(F.sum(F.softmax(theirs) * (F.log_softmax(theirs) - F.log_softmax(ours)), 1))


def kinds(x: np.ndarray, t: np.ndarray) -> Iterator[tuple[str, Kind]]:
    mlp = train(Sequential(L.Linear(784, 100), F.relu, L.Linear(100, 10)), (x, t), 30)
    yield 'MLP, `loss="softmax"`', Kind(mlp, "softmax")
    yield "its logits, by the default loss", Kind(mlp)
    yield "its probabilities, by the default loss", Kind(mlp + Sequential(F.softmax))
    yield "its logits, by a divergence of the user's", Kind(mlp, divergence)
    yield "conv net", Kind(train(conv_net(), (x, t), 15), "softmax")
    yield "LSTM", Kind(train(RowReader(), (x, t), 15), "softmax")
    coder = Sequential(L.Linear(784, 64), F.tanh, L.Linear(64, 784))
    yield "autoencoder", Kind(fitted(coder, x, F.mean_squared_error, x))
    rows = Sequential(lambda x: x.reshape(-1, 28, 28)[:, :14], L.Convolution1D(14, 48, 3, pad=1))
    rows += Sequential(F.relu, L.Convolution1D(48, 48, 3, pad=1), F.relu, L.Convolution1D(48, 4, 1))
    lower = x.reshape(-1, 28, 28)[:, 14:18]
    yield "1-D conv regression", Kind(fitted(rows, x, F.mean_squared_error, lower))


def over_the_limit(kind: Kind, step: str, x: np.ndarray, fresh: np.ndarray) -> float:
    shrink, limit = STEPS[step]
    with warnings.catch_warnings(action="ignore"):  # of a model that stays dense
        small = shrink(kind.model, x, max_error=limit, loss=kind.loss, progress=False)
    return (summary(small, kind.model, fresh, loss=kind.loss).error or 0) / limit


def print_ratios(name: str, ratios: Any) -> None:
    over = f"{np.sum(np.greater(ratios, 1))} of {np.size(ratios)}"
    print_row(name, over, f"{np.median(ratios):.2f}", f"{np.max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an MNIST folder (default: download it)")
    parser.add_argument("--seed", type=int, default=0, help="for the models and the samples")
    parser.add_argument("--draws", type=int, default=3, help="of x, for each setting")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    args = parser.parse_args()
    np.random.seed(args.seed)
    (x, t), (test, _) = mnist_data.load(args.data or mnist_data.download())
    order, fresh = np.random.permutation(len(x)), np.random.permutation(test)
    x, t, fresh, unseen = x[order[:TRAINED_ON]], t[order[:TRAINED_ON]], fresh[:FRESH], fresh[FRESH:]
    models, sources = dict(kinds(x, t)), {"new samples": unseen, "training samples": x}
    for step in args.steps:
        # A model needs an L.Linear to be shared.
        names = [it for it in models if step != "share" or "1-D" not in it]
        found = {}
        print_header(step, "", "over the limit", "median", "worst")
        for name in names:
            for count, source in itertools.product(COUNTS, sources):
                draws = (np.random.permutation(sources[source])[:count] for _ in range(args.draws))
                runs = [over_the_limit(models[name], step, it, fresh) for it in draws]
                found[name, f"{count:,} samples", source] = runs
            print_ratios(name, [runs for key, runs in found.items() if name in key])
        for part in (*(f"{count:,} samples" for count in COUNTS), *sources):
            print_ratios(part, [runs for key, runs in found.items() if part in key])
        print_ratios("all", list(found.values()))


if __name__ == "__main__":
    main()
