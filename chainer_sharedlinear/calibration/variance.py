"""The variance of each column of one output, which is the unit of its error."""

from typing import Any

import numpy

from ..model import masks
from ..model.outputs import as_columns, channel_axis

CHUNK = 2**23  # values that are searched for masks at one time


class Variance:
    """A masked value is judged against the whole column, and a real one against the real ones."""

    def __init__(self, y: numpy.ndarray | None = None) -> None:
        self._pending: list[numpy.ndarray] = []
        self._rows, self._all, self._real = 0, _Moments(), _Moments()
        self._low: Any = -numpy.inf
        self._high: Any = numpy.inf
        if y is not None:
            self.add(y)

    def add(self, y: numpy.ndarray) -> None:
        self._pending.append(as_columns(y).copy())
        if sum(part.size for part in self._pending) >= CHUNK:
            self._take_in()

    def weights(self, y: numpy.ndarray) -> numpy.ndarray:
        """What the square of each value's error is multiplied by. It broadcasts against ``y``."""
        self._take_in()
        shape = -1, *[1] * (y.ndim - 1 - channel_axis(y))
        real, whole = (it.reshape(shape) for it in self._weights)
        inside = (self._low.reshape(shape) < y) & (y < self._high.reshape(shape))
        return real if inside.all() else numpy.where(inside, real, whole * numpy.isfinite(y))

    def _take_in(self) -> None:
        if self._pending:
            columns, self._pending = numpy.concatenate(self._pending), []
            low, high = masks.bounds(columns)
            self._low, self._high = numpy.maximum(self._low, low), numpy.minimum(self._high, high)
            self._rows += len(columns)
            finite, real = numpy.isfinite(columns), (self._low < columns) & (columns < self._high)
            moments = _moments(columns, finite)
            self._all.merge(*moments)
            self._real.merge(*moments if (real == finite).all() else _moments(columns, real))
            self._weights = [1 / it.variance(self._rows) for it in (self._real, self._all)]


class _Moments:
    """Each column's count, mean and sum of squares about it, merged by Chan's formula."""

    count: Any = 0
    mean: Any = 0
    squares: Any = 0

    def merge(self, count: numpy.ndarray, mean: numpy.ndarray, squares: numpy.ndarray) -> None:
        step, share = mean - self.mean, count / (self.count + count).clip(1)
        self.squares = self.squares + squares + step**2 * self.count * share
        self.count, self.mean = self.count + count, self.mean + step * share

    def variance(self, rows: int) -> numpy.ndarray:
        """A column that is constant, or was hardly seen, takes the median of the others."""
        variance = self.squares / rows
        varies = (variance > 1e-12 * self.mean**2) & (self.count >= masks.FEWEST)
        typical = numpy.median(variance[varies]) if varies.any() else numpy.mean(self.mean**2) or 1
        return numpy.where(varies, variance, typical)


def _moments(columns: numpy.ndarray, kept: numpy.ndarray) -> tuple[numpy.ndarray, ...]:
    count = kept.sum(0)
    mean = numpy.where(kept, columns, 0).sum(0, "d") / count.clip(1)
    deviations = numpy.where(kept, columns - mean, 0)
    return count, mean, numpy.einsum("ij,ij->j", deviations, deviations)
