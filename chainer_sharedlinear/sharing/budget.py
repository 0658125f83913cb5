"""Chooses each layer's ``n``, so that the model fits a budget of weights at the least cost.

A choice's cost is the estimated increase in the loss.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy

from ..checks import ceil_div
from ..compute.cpu_folds import fold
from ..fitting.layer import Fitter
from ..fitting.search import allows

STRIDE = 2.5  # the ratio between two sizes that are measured
NEGLIGIBLE = 0.02  # the part of the budget below which a layer is not measured smaller
RESOLUTION = 4000  # sizes of the whole that are told apart


class Options(NamedTuple):
    """A layer's choices, from the dense one down: each ``n``, its weights, and its cost."""

    ns: numpy.ndarray
    sizes: numpy.ndarray
    costs: numpy.ndarray


def useful_ns(width: int) -> list[int]:
    """For each number of columns that a search can reach, the least ``n`` that gives it."""
    ns = numpy.unique(ceil_div(width, numpy.arange(1, width + 1)))
    return [n for n in ns.tolist() if allows(width, n)]


def size_at(shape: tuple[int, int], n: int) -> int:
    return shape[0] * ceil_div(shape[1], n)


def cost_meter(
    fitter: Fitter, x: numpy.ndarray, gradients: numpy.ndarray, effort: float
) -> Callable[[int], float]:
    """For an ``n``, the mean of ``(g . (shared outputs - dense outputs))²`` over the rows of ``x``.

    ``gradients`` has shape ``(rows, vectors, outputs)``.
    """
    x = x.astype(fitter.inputs.X.dtype)

    def outputs(z: numpy.ndarray, W: numpy.ndarray, b: numpy.ndarray | None) -> numpy.ndarray:
        return z @ W.T.astype(z.dtype, copy=False) + (0 if b is None else b)

    dense = outputs(x, fitter.W, fitter.b)

    def measure(n: int) -> float:
        layout = fitter.search(n, effort)
        change = outputs(fold(x, layout), *fitter.fit(layout)) - dense
        return float(numpy.square(numpy.einsum("rvo,ro->rv", gradients, change, dtype="d")).mean())

    return measure


def estimate(shape: tuple[int, int], budget: int, measure: Callable[[int], float]) -> Options:
    """The cost for each ``n`` that is in the budget: a few measured, the rest interpolated."""
    sizes = {n: size_at(shape, n) for n in useful_ns(shape[1])}
    shared = [n for n in sizes if n > 1 and sizes[n] <= budget]
    tried = shared[:1]
    for n in shared[1:]:
        last = sizes[tried[-1]]
        if n == shared[-1] or (last > NEGLIGIBLE * budget and last >= STRIDE * sizes[n]):
            tried.append(n)
    costs = numpy.nan_to_num([measure(n) for n in tried], nan=numpy.inf).clip(1e-300, 1e200)
    # Fewer weights never cost less, whatever the noise of a measurement says.
    costs = numpy.maximum.accumulate(costs) * 1.001 ** numpy.arange(len(costs))
    at, known = (-numpy.log([sizes[n] for n in ns]) for ns in (shared, tried))
    curve = numpy.exp(numpy.interp(at, known, numpy.log(costs))) if tried else []
    ns = [1, *shared]
    return Options(numpy.array(ns), numpy.array([sizes[n] for n in ns]), numpy.array([0, *curve]))


def choose(layers: Sequence[Options], budget: int, acceptable: float = 0) -> list[int]:
    """The ``n`` for each layer that gives the least sum of costs within ``budget`` weights.

    If that sum can be ``acceptable``, the fewest weights for which it is.
    """
    sizes, costs, steps = numpy.zeros(1, numpy.int64), numpy.zeros(1), []
    for layer in layers:
        sizes, costs = (
            (sizes[:, None] + layer.sizes).ravel(),
            (costs[:, None] + layer.costs).ravel(),
        )
        kept = _worth_keeping(sizes, costs, budget)
        sizes, costs = sizes[kept], costs[kept]
        steps.append(kept)
    ns, plan = [], next(iter(numpy.flatnonzero(costs <= acceptable)), -1)
    for layer, kept in zip(reversed(layers), reversed(steps)):
        plan, option = divmod(int(kept[plan]), len(layer.ns))
        ns.append(int(layer.ns[option]))
    return ns[::-1]


def _worth_keeping(sizes: numpy.ndarray, costs: numpy.ndarray, budget: int) -> numpy.ndarray:
    """By size: the smallest plan, and the best of about each size that beats every smaller one."""
    order = numpy.lexsort((costs, sizes))[: numpy.count_nonzero(sizes <= budget)]
    record = numpy.minimum.accumulate(costs[order])
    order = order[numpy.diff(record, prepend=numpy.inf) < 0]
    best_of_size = numpy.diff(sizes[order] * RESOLUTION // budget, append=RESOLUTION + 1) > 0
    best_of_size[0] = True
    return order[best_of_size]
