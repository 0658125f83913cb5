"""Finds the pattern under which ``fit.fit_weights`` loses least. Host arrays only.

First, inputs with similar weights are grouped. Then pairs of inputs trade groups wherever that
lowers the error left after fitting. The notation is that of ``fit``, with ``X`` transposed.
"""

from __future__ import annotations

import numpy

from .fit import Inputs, row_slices
from .trades import Grouping

MOST_PAIRS = 2**32
RANK = 256  # directions of the output that the search looks at
SAMPLES = 4096  # samples that it looks at
CANDIDATES = 512  # inputs whose trades are weighed in one round
ROUNDS = 400  # at most
PATIENCE = 5  # rounds in a row without a good trade, after which the search ends
WORK = 5e11  # multiply-adds after which a large layer stops early


def check_searchable(width: int, n: int) -> None:
    """Grouping compares every group's first member with every input."""
    if n > 1 and width * width // n > MOST_PAIRS:
        raise ValueError(
            f"in_size {width} is too wide for a pattern search at n_shares {n}: in_size squared "
            f"over n_shares is {width * width // n:,}, and the limit is {MOST_PAIRS:,}"
        )


def find_pattern(W: numpy.ndarray, inputs: Inputs, n: int) -> numpy.ndarray:
    """Return each input's column. The same arguments always give the same result."""
    rng = numpy.random.default_rng(0)
    rows = rng.permutation(len(inputs.x))[:SAMPLES]
    X = numpy.subtract(inputs.x[rows].T, inputs.mean[:, None], order="C")  # a row per input
    X /= len(rows) ** 0.5
    weights = _main_outputs(W, X, inputs.ridge, rng)
    groups = _group_similar(weights, inputs.variance + inputs.ridge, n)
    groups = _improve(groups, X, inputs.ridge, weights, rng)
    # Numbered by first member, a layer that was tiled or repeated gets its own pattern back.
    columns = numpy.empty(W.shape[1], numpy.intp)
    columns[groups[groups.min(axis=1).argsort()]] = numpy.arange(len(groups))[:, None]
    return columns


def _covariance_times(a: numpy.ndarray, X: numpy.ndarray, ridge: numpy.ndarray) -> numpy.ndarray:
    """``C @ a``, without forming ``C``."""
    return X @ (X.T @ a) + ridge[:, None] * a


def _main_outputs(
    W: numpy.ndarray, X: numpy.ndarray, ridge: numpy.ndarray, rng: numpy.random.Generator
) -> numpy.ndarray:
    """``W.T``, projected on the ``RANK`` directions in which the output varies most."""
    if len(W) <= RANK:
        return W.T.astype(numpy.float64, order="C")
    slices = row_slices(W)
    weights = rng.standard_normal((W.shape[1], RANK))
    for _ in range(2):  # power iteration on W C W'
        spread = _covariance_times(weights, X, ridge)
        basis, _ = numpy.linalg.qr(numpy.concatenate([W[rows] @ spread for rows in slices]))
        weights = numpy.zeros_like(weights)
        for rows in slices:
            weights += W[rows].T @ basis[rows]
    return weights


def _group_similar(weights: numpy.ndarray, variance: numpy.ndarray, n: int) -> numpy.ndarray:
    """Let each input in turn, the most influential first, pick its nearest free neighbours."""
    squares = numpy.einsum("ij,ij->i", weights, weights)
    free = numpy.argsort(-variance * squares, kind="stable")
    groups = []
    while len(free):
        leaders = free[:256]  # one matrix product serves them all
        distances = squares[free] - 2 * weights[leaders] @ weights[free].T
        taken = numpy.zeros(len(free), bool)
        for leader, distance in enumerate(distances):
            if not taken[leader]:
                distance[taken], distance[leader] = numpy.inf, -numpy.inf
                members = distance.argpartition(n - 1)[:n]
                taken[members] = True
                groups.append(free[members])
        free = free[~taken]
    return numpy.array(groups)


def _improve(
    groups: numpy.ndarray,
    X: numpy.ndarray,
    ridge: numpy.ndarray,
    weights: numpy.ndarray,
    rng: numpy.random.Generator,
) -> numpy.ndarray:
    """In each round, weigh all trades among some inputs, and make the best ones."""
    (k, n), (width, samples) = groups.shape, X.shape
    T = _covariance_times(weights, X, ridge)
    noise = 1e-9 * float(numpy.vdot(T, weights))
    best = Grouping(groups, X, ridge, T, Z=numpy.array([X[members].sum(0) for members in groups]))
    round_cost = (k + CANDIDATES) ** 2 * (samples + k + RANK)
    idle = 0
    for _ in range(min(ROUNDS, int(WORK / round_cost))):
        places = rng.permutation(width)[:CANDIDATES]
        pairs = _disjoint_pairs(best.gains(places), places // n, noise)
        idle = 0 if pairs else idle + 1
        if idle == PATIENCE:
            break
        while pairs:
            trial = best.traded(*places[numpy.transpose(pairs)])
            if trial.explained > best.explained:
                best = trial
                break
            pairs = pairs[: len(pairs) // 2]  # each is good alone, but together they clash
    return best.groups


def _disjoint_pairs(
    gains: numpy.ndarray, group: numpy.ndarray, noise: float
) -> list[tuple[int, int]]:
    """The best trades, in order, that touch no group twice."""
    partner, gain = gains.argmax(axis=1), gains.max(axis=1)
    pairs = []
    touched: set[int] = set()
    for i in numpy.argsort(-gain, kind="stable")[: numpy.count_nonzero(gain > noise)]:
        both = group[i], group[partner[i]]
        if touched.isdisjoint(both):
            touched.update(both)
            pairs.append((i, partner[i]))
    return pairs
