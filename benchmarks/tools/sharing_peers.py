"""Other ways to cut the example's MLP to ``size`` parameters, from the samples ``x`` alone."""

from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np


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


def pruned(model: Any, x: np.ndarray, size: int) -> Any:
    """The hidden units that best explain the next layer, which is refitted by least squares.

    Of several ways to divide ``size`` between the two hidden layers, the best on ``x`` wins.
    """
    h1 = F.relu(model.l1(x)).array
    z2, y = model.l2(h1).array, model(x).array
    first = by_importance(h1, z2, size // (x.shape[1] + 1))

    def build(share: float) -> Any:
        kept = first[: int(share * len(first))]
        l1 = L.Linear.from_params(model.l1.W.array[kept], model.l1.b.array[kept])
        W2, b2 = regress(h1[:, kept], z2)
        h2 = np.maximum(h1[:, kept] @ W2.T + b2, 0)
        room = (size - l1.count_params() - y.shape[1]) // (len(kept) + 1 + y.shape[1])
        second = by_importance(h2, y, room)
        l2 = L.Linear.from_params(W2[second], b2[second])
        l3 = L.Linear.from_params(*regress(h2[:, second], y))
        return chainer.Sequential(l1, F.relu, l2, F.relu, l3)

    nets = map(build, np.arange(0.6, 0.96, 0.05))
    return min(nets, key=lambda net: F.mean_squared_error(net(x), y).item())


def by_importance(h: np.ndarray, targets: np.ndarray, count: int) -> list[int]:
    """Columns of ``h``, each the one that explains most of what the earlier ones leave."""
    h = h - h.mean(0, np.float64)
    C, T = h.T @ h, h.T @ targets
    order: list[int] = []
    floor = 1e-6 * C.diagonal().mean()
    for _ in range(min(count, h.shape[1])):
        gain = np.square(T).sum(1) / (C.diagonal() + floor)
        gain[order] = -1
        best = int(gain.argmax())
        step = C[:, best] / (C[best, best] + floor)
        C, T = C - np.outer(step, C[best]), T - np.outer(step, T[best])
        order.append(best)
    return order


def regress(h: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centred = h - h.mean(0, np.float64)
    C = centred.T @ centred
    W = np.linalg.solve(C + 1e-4 * C.diagonal().mean() * np.eye(len(C)), centred.T @ targets).T
    return W.astype("f", order="C"), (targets.mean(0) - W @ h.mean(0)).astype("f")
