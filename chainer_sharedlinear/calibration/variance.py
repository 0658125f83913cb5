"""The variance of each column of one output, which is the unit of its squared error."""

from typing import Any, NamedTuple

import numpy

from ..model import masks
from ..model.closeness import ROUNDINGS
from ..model.outputs import as_columns

CHUNK = 2**23  # values that are searched for masks at one time


class Reading(NamedTuple):
    """A linear map of the change in an output, whose mean square is that reading's error.

    The arrays broadcast against the output.
    """

    axis: int  # along which the columns lie
    scale: Any
    shares: Any = None  # of each value in its row's mean, if that is removed first

    def __call__(self, change: Any) -> Any:
        if self.shares is not None:
            change = change - (change * self.shares).sum(self.axis, keepdims=True)
        return change * self.scale

    def adjoint(self, g: numpy.ndarray) -> numpy.ndarray:
        g = g * self.scale
        return g if self.shares is None else g - self.shares * g.sum(self.axis, keepdims=True)


class Variance:
    """A masked value is judged against the whole column, and a real one against the real ones."""

    def __init__(self, axis: int, y: numpy.ndarray | None = None) -> None:
        self.axis, self.rows = axis, 0
        self._pending: list[numpy.ndarray] = []
        self._all, self._real, self._centred = _Moments(), _Moments(), _Moments()
        self._low: Any = -numpy.inf
        self._high: Any = numpy.inf
        if y is not None:
            self.add(y)

    def add(self, y: numpy.ndarray) -> None:
        self._pending.append(as_columns(y, self.axis).copy())
        self.rows += len(self._pending[-1])
        if sum(part.size for part in self._pending) >= CHUNK:
            self._take_in()

    def readings(self, y: numpy.ndarray) -> list[Reading]:
        """Of ``y`` as it is, and then without each row's mean, which a softmax would ignore."""
        self._take_in()
        shape, dtype = (-1, *[1] * (y.ndim - 1 - self.axis)), numpy.promote_types(y.dtype, "f")
        real, whole, centred = (it.reshape(shape).astype(dtype) for it in self._scales)
        inside = (self._low.reshape(shape) < y) & (y < self._high.reshape(shape))
        shares = numpy.array(1 / len(real), dtype)
        if not inside.all():
            real, centred = numpy.where(inside, real, whole * numpy.isfinite(y)), inside * centred
            shares = inside / inside.sum(self.axis, keepdims=True, dtype=dtype).clip(1)
        both = [Reading(self.axis, real), Reading(self.axis, centred, shares)]
        return both if self._columns_differ else both[:1]

    def _take_in(self) -> None:
        if not self._pending:
            return
        columns, self._pending = numpy.concatenate(self._pending), []
        low, high = masks.bounds(columns)
        self._low, self._high = numpy.maximum(self._low, low), numpy.minimum(self._high, high)
        finite, real = numpy.isfinite(columns), (self._low < columns) & (columns < self._high)
        moments = _moments(columns, finite)
        self._all.merge(*moments)
        self._real.merge(*moments if (real == finite).all() else _moments(columns, real))
        means = numpy.where(real, columns, 0).sum(1, "d") / real.sum(1).clip(1)
        self._centred.merge(*_moments(columns - means[:, None], real))
        # Of equal columns, as in a grey image, centring leaves only rounding.
        noise = (ROUNDINGS * float(numpy.finfo(columns.dtype).eps)) ** 2 * numpy.mean(means**2)
        self._columns_differ = (self._centred.squares / self.rows > noise).any()
        every = (self._real, 0), (self._all, 0), (self._centred, noise)
        self._scales = [it.variance(self.rows, least) ** -0.5 for it, least in every]


class _Moments:
    """Each column's count, mean and sum of squares about it, merged by Chan's formula."""

    count: Any = 0
    mean: Any = 0
    squares: Any = 0

    def merge(self, count: numpy.ndarray, mean: numpy.ndarray, squares: numpy.ndarray) -> None:
        step, share = mean - self.mean, count / (self.count + count).clip(1)
        self.squares = self.squares + squares + step**2 * self.count * share
        self.count, self.mean = self.count + count, self.mean + step * share

    def variance(self, rows: int, least: float) -> numpy.ndarray:
        """A column that is constant, or was hardly seen, takes the median of the others."""
        variance = self.squares / rows
        varies = (variance > 1e-12 * self.mean**2 + least) & (self.count >= masks.FEWEST)
        typical = numpy.median(variance[varies]) if varies.any() else numpy.mean(self.mean**2) or 1
        return numpy.where(varies, variance, typical)


def _moments(columns: numpy.ndarray, kept: numpy.ndarray) -> tuple[numpy.ndarray, ...]:
    count = kept.sum(0)
    mean = numpy.where(kept, columns, 0).sum(0, "d") / count.clip(1)
    deviations = numpy.where(kept, columns - mean, 0)
    return count, mean, numpy.einsum("ij,ij->j", deviations, deviations)
