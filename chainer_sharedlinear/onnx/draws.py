"""Arrays of any shape whose values are like those of an example."""

import numpy
from numpy.random import Generator

type Lengths = tuple[int, ...]


def cut_or_repeated(a: numpy.ndarray, shape: Lengths) -> numpy.ndarray:
    if not a.size:
        return numpy.zeros(shape, a.dtype)
    return numpy.asarray(
        a[numpy.ix_(*(numpy.arange(new) % old for old, new in zip(a.shape, shape)))]
    )


def _between(ends: tuple[numpy.ndarray, ...], shape: Lengths, rng: Generator) -> numpy.ndarray:
    low, high = numpy.minimum(*ends), numpy.maximum(*ends)
    if low.dtype.kind == "f":
        return low + (high.astype("d") - low) * rng.random(shape)
    return rng.integers(low.astype(int), high.astype(int), shape, endpoint=True)


def in_its_range(a: numpy.ndarray, shape: Lengths, rng: Generator) -> numpy.ndarray:
    """Which includes 0. Floats that are all 0 get noise up to 1."""
    finite = numpy.isfinite(a)
    low, high = a.min(initial=0, where=finite), a.max(initial=0, where=finite)
    return _between((low, high + (a.dtype.kind == "f" and low == high)), shape, rng)


def in_each_columns_range(a: numpy.ndarray, shape: Lengths, rng: Generator) -> numpy.ndarray:
    """Between 0 and a value that the column holds."""
    own = from_each_column(a, shape, rng)
    with numpy.errstate(invalid="ignore"):
        return numpy.where(
            numpy.isfinite(own), _between((numpy.zeros_like(own), own), shape, rng), own
        )


def from_each_column(a: numpy.ndarray, shape: Lengths, rng: Generator) -> numpy.ndarray:
    """Each value is from the same place in some row. Along a resized axis, the places repeat."""
    if not a.ndim or not a.size:
        return cut_or_repeated(a, shape).copy()
    rows = cut_or_repeated(a, (len(a), *shape[1:]))
    return numpy.take_along_axis(rows, rng.integers(len(a), size=shape), 0)
