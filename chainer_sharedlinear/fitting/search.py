"""Finds the pattern under which ``least_squares.fit_weights`` loses least. Host arrays only.

First, inputs with similar weights are grouped. Then pairs of inputs swap groups wherever that
lowers the error left after fitting. The notation is that of ``least_squares``, with ``X``
transposed.

Where ``n`` does not divide the width, inputs that are always 0 fill the groups up. They are
numbered after the real ones, and being fewer than ``n``, never make a whole group.
"""

import numpy

from ..checks import ceil_div
from .least_squares import Inputs, row_slices
from .swaps import Grouping

MOST_PAIRS = 2**32  # of a group and an input, all of which the first grouping compares
RANK = 256  # directions of the output that the search looks at
CANDIDATES = 500  # inputs weighed in one round; not 512, whose transposes thrash the cache
ROUNDS = 400  # at most
PATIENCE = 5  # rounds in a row without a good swap, after which the search ends
WORK = 5e11  # multiply-adds after which a large layer stops early


def allows(width: int, n: int) -> bool:
    return n == 1 or width * ceil_div(width, n) <= MOST_PAIRS


def check_allowed(width: int, n: int) -> None:
    if not allows(width, n):
        raise ValueError(
            f"in_size {width} is too wide for a pattern search at n_shares {n}: in_size squared "
            f"over n_shares is {width * ceil_div(width, n):,}, and the limit is {MOST_PAIRS:,}"
        )


def find_pattern(weights: numpy.ndarray, inputs: Inputs, n: int, effort: float) -> numpy.ndarray:
    """Return each input's column, given ``main_outputs``. It is the same every time.

    ``effort`` is the part of ``ROUNDS`` and ``WORK`` that may be spent.
    """
    samples, width = inputs.X.shape
    k = ceil_div(width, n)
    groups = _group_similar(weights, inputs.variance + inputs.ridge, n)
    affordable = int(effort * WORK / ((k + CANDIDATES) ** 2 * (min(samples, width) + k + RANK)))
    if k > 1 and affordable * CANDIDATES >= width:  # fewer rounds would not reach most inputs
        groups = _improve(groups, inputs, weights, min(int(effort * ROUNDS), affordable))
    # Numbered by first member, a layer that was tiled or repeated gets its own pattern back.
    columns = numpy.empty(groups.size, numpy.intp)
    columns[groups[groups.min(axis=1).argsort()]] = numpy.arange(len(groups))[:, None]
    return columns[:width]


def _covariance_times(a: numpy.ndarray, X: numpy.ndarray, ridge: numpy.ndarray) -> numpy.ndarray:
    """``C @ a``, without forming ``C``."""
    return X @ (X.T @ a) + ridge[:, None] * a


def main_outputs(W: numpy.ndarray, inputs: Inputs) -> numpy.ndarray:
    """``W.T``, projected on the ``RANK`` directions in which the output varies most."""
    if len(W) <= RANK:
        return W.T.astype(numpy.float64, order="C")
    slices, X = row_slices(W), inputs.X.T
    weights = numpy.random.default_rng(0).standard_normal((W.shape[1], RANK))
    for _ in range(2):  # power iteration on W C W'
        spread = _covariance_times(weights.astype(X.dtype), X, inputs.ridge)
        basis, _ = numpy.linalg.qr(numpy.concatenate([W[rows] @ spread for rows in slices]))
        weights = numpy.zeros_like(weights)
        for rows in slices:
            weights += W[rows].T @ basis[rows]
    return weights


def _group_similar(weights: numpy.ndarray, variance: numpy.ndarray, n: int) -> numpy.ndarray:
    """Let each input in turn, the most influential first, pick its nearest free neighbours."""
    squares = numpy.einsum("ij,ij->i", weights, weights)
    free = numpy.argsort(-variance * squares, kind="stable")
    groups, fillers = [], list(range(len(free), len(free) + -len(free) % n))
    while len(free):
        leaders = free[:256]  # one matrix product serves them all
        distances = squares[free] - 2 * weights[leaders] @ weights[free].T
        taken = numpy.zeros(len(free), bool)
        for leader, distance in enumerate(distances):
            if not taken[leader]:
                distance[taken], own = numpy.inf, distance[leader]
                size = n
                if fillers:  # they are better company than any input but an equal one
                    equals = int((distance <= own + 1e-12 * abs(own)).sum())
                    size = min(n, max(equals, n - len(fillers)))
                distance[leader] = -numpy.inf
                members = distance.argpartition(size - 1)[:size]
                taken[members] = True
                groups.append([*free[members], *(fillers.pop() for _ in range(n - size))])
        free = free[~taken]
    return numpy.array(groups)


def _improve(
    groups: numpy.ndarray,
    inputs: Inputs,
    weights: numpy.ndarray,
    rounds: int,
) -> numpy.ndarray:
    """In each round, weigh all swaps among some inputs, and make the best ones."""
    (X, ridge), n, width = inputs.compact, groups.shape[1], groups.size
    T = _covariance_times(weights, X, ridge)
    noise = 1e-9 * float(numpy.vdot(T, weights))
    X, ridge, T = (_with_fillers(a, width) for a in (X, ridge, T))
    best = Grouping(groups, X, ridge, T, Z=numpy.array([X[members].sum(0) for members in groups]))
    rng, idle = numpy.random.default_rng(0), 0
    for _ in range(rounds):
        places = rng.permutation(width)[:CANDIDATES]
        pairs = _disjoint_pairs(best.gains(places), places // n, noise)
        idle = 0 if pairs else idle + 1
        if idle == PATIENCE:
            break
        while pairs:
            trial = best.swapped(*places[numpy.transpose(pairs)])
            if trial.explained > best.explained:
                best = trial
                break
            pairs = pairs[: len(pairs) // 2]  # each is good alone, but together they clash
    return best.groups


def _with_fillers(a: numpy.ndarray, width: int) -> numpy.ndarray:
    zeros = numpy.zeros((width - len(a), *a.shape[1:]))
    return numpy.concatenate((a, zeros)) if len(zeros) else a


def _disjoint_pairs(
    gains: numpy.ndarray, group: numpy.ndarray, noise: float
) -> list[tuple[int, int]]:
    """The best swaps, in order, that touch no group twice."""
    partner, gain = gains.argmax(axis=1), gains.max(axis=1)
    pairs = []
    touched: set[int] = set()
    for i in numpy.argsort(-gain, kind="stable")[: numpy.count_nonzero(gain > noise)]:
        both = group[i], group[partner[i]]
        if touched.isdisjoint(both):
            touched.update(both)
            pairs.append((i, partner[i]))
    return pairs
