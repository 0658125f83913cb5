"""Inputs that are like the example, but for their values or their sizes."""

from collections.abc import Iterator, Sequence

import numpy

from .example import Example, Inputs, Shape, free_axes
from .sentinels import compared_with

MOST_SENTINELS = 24  # for one input


def other_values(example: Example) -> Iterator[Inputs]:
    """Ordinary values, and then those that the model may treat apart, such as padding."""
    rng, arrays = numpy.random.default_rng(0), example.arrays
    for _ in range(2):
        yield [_like(a, a.shape, rng) for a in arrays]
    for i, (a, found) in enumerate(zip(arrays, compared_with(example))):
        usual = [0, -1] if a.dtype.kind == "f" else [0, 1, -1]
        held = dict.fromkeys(value for value in usual + found if _holds(a.dtype, value))
        for sentinel in list(held)[:MOST_SENTINELS]:
            inputs = [_like(other, other.shape, rng) for other in arrays]
            inputs[i][_some_places(a.shape, rng)] = sentinel
            yield inputs


def other_sizes(
    example: Inputs, shapes: Sequence[Shape], multiples: bool = False
) -> Iterator[Inputs]:
    """Axes of one name change together, and by another step than the rest.

    ``multiples`` of the example's sizes suit a model that takes only some sizes, as a U-Net does.
    """
    free = {(i, axis): s[axis] or (i, axis) for i, s in enumerate(shapes) for axis in free_axes(s)}
    steps = {name: step for step, name in enumerate(dict.fromkeys(free.values()), 1)}
    rng = numpy.random.default_rng(0)
    changes = ((2, 0), (1, 1)) if multiples else ((0, 1), (1, 1), (2, 3))
    for factor, stride in changes if free else ():
        sizes = [list(a.shape) for a in example]
        for (i, axis), name in free.items():
            unit = sizes[i][axis] if multiples else 1
            sizes[i][axis] = factor * sizes[i][axis] + stride * steps[name] * unit
        yield [_like(a, tuple(size), rng) for a, size in zip(example, sizes)]


def _like(a: numpy.ndarray, shape: tuple[int, ...], rng: numpy.random.Generator) -> numpy.ndarray:
    """Values in the range of ``a`` that differ from row to row, even if ``a`` is all zeros."""
    low, high = a.min(initial=0).item(), a.max(initial=0).item()
    if a.dtype.kind == "f":
        low, high = (low, high) if 0 < high - low < numpy.inf else (0, 1)
        return numpy.asarray(rng.uniform(low, high, shape), a.dtype)
    return numpy.asarray(rng.integers(low, high + 1, shape), a.dtype)


def _some_places(shape: tuple[int, ...], rng: numpy.random.Generator) -> numpy.ndarray:
    """A few anywhere, and the last step of every sequence."""
    places = numpy.asarray(rng.random(shape) < 0.2)
    if places.size and shape:
        places.swapaxes(0, min(1, len(shape) - 1))[-1] = True
    return places


def _holds(dtype: numpy.dtype, value: float) -> bool:
    if dtype.kind == "f":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (numpy.iinfo(dtype).min, numpy.iinfo(dtype).max)
    return low <= value <= high
