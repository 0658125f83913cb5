#!/usr/bin/env python
"""Shrink a dense MNIST model to a small file, and load that back into the dense class."""

import argparse
import sys
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import mnist_data
import numpy as np
from train_mnist import MLP, positive

from chainer_sharedlinear import (
    cluster_weights,
    distill,
    load_shared,
    save_shared,
    share_weights,
    summary,
)


def main() -> None:
    args = parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    (x, t), test = mnist_data.load(args.data)

    def report(name: str, mlp: MLP) -> None:
        with chainer.no_backprop_mode():
            accuracy = F.accuracy(mlp(test[0]), test[1]).item()
        print(f"{name:10} {accuracy:.2%} right, {mlp.count_params():,} parameters", flush=True)

    model = load_shared(args.model, MLP(args.unit)) if args.model else train(MLP(args.unit), x, t)
    report("dense", model)

    x = x[:20_000]  # no labels from here on
    small = share_weights(model, x, ratio=args.ratio, loss="softmax")
    report("converted", small)
    small = distill(small, model, x, loss="softmax")
    report("distilled", small)
    small = cluster_weights(small, x, bits=args.bits, loss="softmax")
    report("clustered", small)

    path = args.out / "small.npz"
    save_shared(path, small)
    loaded = load_shared(path, MLP(args.unit))
    report("reloaded", loaded)
    print(f"\n{summary(loaded, model, test[0], loss='softmax')}\n\nThe small model is in {path}")


def train(mlp: MLP, x: np.ndarray, t: np.ndarray) -> MLP:
    """A quick stand-in for the model that you already have."""
    classifier = L.Classifier(mlp)
    optimizer = chainer.optimizers.Adam().setup(classifier)
    for _ in range(5):
        for batch in np.array_split(np.random.permutation(len(x)), max(1, len(x) // 100)):
            optimizer.update(classifier, x[batch], t[batch])
    return mlp


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ratio", type=float, default=10, help="times fewer parameters (default 10)")
    add("--bits", type=float, help="for each weight, in place of an error of 0.003 nats")
    add("--model", type=Path, help="dense/model.npz from train_mnist.py --compare, not a new one")
    add("--unit", "-u", type=positive, help="first hidden width (default 400; 1000 with --model)")
    add("--data", type=Path, default=mnist_data.SAMPLE, metavar="DIR", help="the four IDX files")
    add("--out", "-o", type=Path, default="result", help="output folder (default result)")
    args = parser.parse_args()
    args.unit = args.unit or (1000 if args.model else 400)
    return args


if __name__ == "__main__":
    try:
        main()
    except (mnist_data.DataError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
