"""The shared weights that best reproduce a dense layer on sample inputs. Host arrays only.

We minimise the mean squared difference between the two layers' outputs. With ``C`` for the
inputs' covariance and ``S`` for the 0/1 matrix that folds (``fold(x) = x @ S``), the best
weights are ``W C S (S' C S)^-1``. ``C`` can be huge, so it is never formed.
"""

from __future__ import annotations

from typing import Iterator

import numpy

from ..compute.cpu import fold, tile
from ..pattern import Pattern

PRIOR_SAMPLES = 50
BLOCK = 2**23  # elements of a float64 temporary


class Inputs:
    """What the samples ``x`` tell us about a layer's inputs: ``C = X' X + diag(ridge)``.

    The ridge stands for ``PRIOR_SAMPLES`` more samples in which every input varies on its own.
    So where the real samples are silent (few of them, or dead inputs), the fit stays close to
    the dense weights.
    """

    def __init__(self, x: numpy.ndarray, centered: bool) -> None:
        self.x = x
        self.mean = x.mean(0, dtype=numpy.float64) if centered else numpy.zeros(x.shape[1])
        self.variance = numpy.sum([numpy.square(X).sum(0) for X in self.blocks()], axis=0)
        # A constant input's variance is not zero, but the square of its mean's rounding error.
        live = self.variance[self.variance > 1e-24 * self.mean**2]
        # The median, so that one input on a huge scale does not drown out the rest.
        typical = numpy.median(live) if len(live) else 1.0
        self.ridge = PRIOR_SAMPLES / len(x) * (self.variance + typical) / 2

    def blocks(self) -> Iterator[numpy.ndarray]:
        """``X``, a few rows at a time."""
        for rows in row_slices(self.x):
            yield (self.x[rows] - self.mean) / len(self.x) ** 0.5


def fit_weights(
    W: numpy.ndarray, inputs: Inputs, pattern: Pattern, n: int
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return the best shared weights, and what to add to the bias, in float64."""
    width = W.shape[1]
    columns = pattern.columns(width // n, n)
    SC = numpy.zeros((width // n, width))
    SC[columns, numpy.arange(width)] = inputs.ridge
    for X in inputs.blocks():
        SC += fold(X, pattern, n).T @ X
    projection = numpy.linalg.solve(fold(SC, pattern, n), SC)

    # Start from one member of each group, and fit only what that misses. The result is the
    # same, except that weights which are shared already come back bit for bit.
    shared = W.take(numpy.unique(columns, return_index=True)[1], axis=1).astype(numpy.float64)
    for rows in row_slices(W):
        shared[rows] += (W[rows] - tile(shared[rows], pattern, n)) @ projection.T
    shift = [(W[r] - tile(shared[r], pattern, n)) @ inputs.mean for r in row_slices(W)]
    return shared.astype(W.dtype), numpy.concatenate(shift)


def row_slices(a: numpy.ndarray) -> list[slice]:
    step = max(1, BLOCK // a.shape[1])
    return [slice(start, start + step) for start in range(0, len(a), step)]
