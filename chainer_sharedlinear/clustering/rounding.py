"""Rounds a matrix so that each weight adds the same to the model's error. Host arrays only.

To second order, a change ``D`` in the matrix adds ``sum(rows[i] * D[i] @ H @ D[i])`` to the error.
docs/contributing.md has the derivation, and docs/shrinking-costs.md the credit.
"""

import math
from typing import NamedTuple

import numpy

from .grid import LARGEST_CODE, Grid, coarse, same_bits

SPAN = 1536  # columns among which errors are made up for
SPAN_PER_ROW = 32  # but no more than this, so that H grows as the matrix does
DRAWN_ROWS = 384  # of a gradient, that go into H
# Less damping is better on the samples and worse on other inputs.
DAMPING, OWN_DAMPING = 0.12, 0.05  # of the mean curvature, and of a column's own
FLOOR = 0.25  # of the rows' mean, that is added to each
UNSEEN = 0.6  # is added too, times the part of the rows that no sample reached, such as rare words
STEP_BITS = 4
BLOCK = 64  # columns whose errors are passed on together
ROWS = 4096  # that are rounded at a time, so that they stay in the cache
FEW_VALUES = 16


class Curvature:
    """Sums over gradients ``g`` under random probes: ``diag(g g')``, and blocks of ``g' g``."""

    def __init__(self, shape: tuple[int, int], transposed: bool = False) -> None:
        """Errors can be made up for only along the inputs, so those must be the columns."""
        self.transposed, self.probes = transposed, 0
        height, width = shape[::-1] if transposed else shape
        count = math.ceil(width / min(SPAN, SPAN_PER_ROW * height))
        self.spans = [slice(width * i // count, width * (i + 1) // count) for i in range(count)]
        self.rows = numpy.zeros(height)
        self.blocks: list[numpy.ndarray] = []

    def add(self, g: numpy.ndarray, rng: numpy.random.Generator) -> None:
        g = (g.T if self.transposed else g).astype(numpy.promote_types(g.dtype, "f"), copy=False)
        squares = numpy.einsum("ij,ij->i", g, g)
        self.rows += squares
        self.probes += bool(squares.any())
        if len(g) > DRAWN_ROWS:  # each with a chance that follows its size, which adds no bias
            chances = numpy.minimum(squares * (DRAWN_ROWS / (squares.sum() or 1)), 1)
            drawn = rng.random(len(g)) < chances
            g = g[drawn] / numpy.sqrt(chances[drawn, None])
        for number, span in enumerate(self.spans):
            product = g[:, span].T @ g[:, span]
            if number < len(self.blocks):
                self.blocks[number] += product
            else:
                self.blocks.append(product)


class _Span(NamedTuple):
    order: numpy.ndarray  # of its columns, the most sensitive first
    feedback: numpy.ndarray  # [i, j]: how much of column i's error column j makes up for


class Rounder:
    """Consumes the ``curvature``."""

    def __init__(self, W: numpy.ndarray, curvature: Curvature) -> None:
        self.transposed = curvature.transposed
        W = W.T if self.transposed else W
        self.W, self.dtype = W, numpy.promote_types(W.dtype, "f")
        total = curvature.rows.sum()
        self.unseen = numpy.mean(curvature.rows == 0)
        floor = FLOOR + UNSEEN * self.unseen
        rows = (curvature.rows / curvature.rows.mean() + floor) * total / W.size / curvature.probes
        self.row_units, self.column_units = rows**-0.5, numpy.empty(W.shape[1])
        self.spans = []
        for span in curvature.spans:
            H = curvature.blocks.pop(0)
            order = numpy.argsort(-H.diagonal(), kind="stable")
            H = H[numpy.ix_(order, order)].astype("d") / (total / W.shape[1])
            H[numpy.diag_indices_from(H)] += DAMPING + OWN_DAMPING * H.diagonal()
            R = numpy.linalg.cholesky(H[::-1, ::-1])[::-1, ::-1]  # H = R R', R upper triangular
            self.column_units[span][order] = 1 / R.diagonal()
            self.spans.append(_Span(span.start + order, (R / R.diagonal()).astype(self.dtype)))

    def round(self, error: float) -> Grid | None:
        """Each weight adds about ``error``. ``None`` if the weights span too many such steps."""
        with numpy.errstate(all="ignore"):
            rows = coarse((self.row_units * (12 * error) ** 0.5).astype(self.dtype), STEP_BITS)
            columns = coarse(self.column_units.astype(self.dtype), STEP_BITS)
            codes = numpy.empty(self.W.shape, numpy.int32)
            for part in (slice(start, start + ROWS) for start in range(0, len(rows), ROWS)):
                scaled = numpy.ascontiguousarray((self.W[part] / rows[part, None]).T)
                for order, feedback in self.spans:
                    scaled[order] = _round_in_turn(scaled[order], columns[order], feedback)
                largest = (abs(scaled).max(1) * columns).max() * rows[part].max()
                if not (
                    abs(scaled).max() < LARGEST_CODE and largest < numpy.finfo(self.W.dtype).max
                ):
                    return None
                codes[part] = scaled.T
        if self.transposed:
            return Grid.of(codes.T, columns, rows, self.W.dtype)
        return Grid.of(codes, rows, columns, self.W.dtype)


def _round_in_turn(
    A: numpy.ndarray, steps: numpy.ndarray, feedback: numpy.ndarray
) -> numpy.ndarray:
    """The codes for ``A``, which has a column of weights in each row. A zero stays zero."""
    codes, errors = numpy.empty_like(A), numpy.empty_like(A)
    inverse = (A != 0) / steps[:, None]
    for start in range(0, len(A), BLOCK):
        block = slice(start, start + BLOCK)
        targets = A[block] + feedback[:start, block].T @ errors[:start]
        for j, target in enumerate(targets, start):
            target += feedback[start:j, j] @ errors[start:j]
            numpy.rint(target * inverse[j], out=codes[j])
            numpy.subtract(A[j], codes[j] * steps[j], out=errors[j])
    return codes


def has_few_values(W: numpy.ndarray) -> bool:
    sample = W.ravel()[:: W.size // 1000 + 1]
    return all(len(numpy.unique(values)) <= FEW_VALUES for values in (sample, W))


def lossless_grid(W: numpy.ndarray) -> Grid | None:
    """One that gives ``W`` to the last bit, if its values are multiples of the smallest."""
    dtype, sizes = numpy.promote_types(W.dtype, "f"), abs(W[W != 0])
    step = sizes.min().astype(dtype) if sizes.size else dtype.type(1)
    with numpy.errstate(over="ignore"):
        codes = numpy.rint(W / step).clip(-LARGEST_CODE, LARGEST_CODE).astype(numpy.int32)
    grid = Grid.of(codes, numpy.full(len(W), step), numpy.ones(W.shape[1], dtype), W.dtype)
    return grid if same_bits(grid.decode(), W) else None
