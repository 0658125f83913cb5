"""The inputs on which a graph is checked: like the example, but for their values or sizes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy

from .draws import cut_or_repeated, from_each_column, in_each_columns_range, in_its_range
from .example import Arrays, Shape, free_axes

MOST_SENTINELS = 24  # for one input
LOUDNESS = (-1, 10, 100)  # of the noise for a constant example, which shows no scale
LONGER = 10  # times the example's size

VALUES, SIZES = "other values", "other sizes"
type Resize = Callable[[int, _Axis], int]


class _Axis(NamedTuple):
    name: str
    number: int  # among the batch sizes, or among the other free sizes
    is_batch: bool


class Trial(NamedTuple):
    kind: str | None  # if the model refuses every trial of a kind, the user is told
    choices: Iterator[Arrays]  # of which the first that the model accepts is used


class Trials:
    """For a graph whose inputs have ``shapes``. Axes of one name change together."""

    def __init__(self, example: Arrays, shapes: Sequence[Shape]) -> None:
        self.example, self.rng = example, numpy.random.default_rng(0)
        axes = [(i, axis) for i, shape in enumerate(shapes) for axis in free_axes(shape)]
        names = [str(shapes[i][axis] or (i, axis)) for i, axis in axes]
        others = dict.fromkeys(name for (_, axis), name in zip(axes, names) if axis)
        batches = dict.fromkeys(name for name in names if name not in others)
        kinds = {
            name: _Axis(name, number, group is batches)
            for group in (batches, others)
            for number, name in enumerate(group)
        }
        self.free = {it: kinds[name] for it, name in zip(axes, names)}
        self.base = example  # what is traced

    def bases(self) -> Iterator[Arrays]:
        """Choices to trace. Two rows are enough, and Chainer skips steps on an axis of size 1."""
        shapes = self._shapes(lambda size, axis: 2 if axis.is_batch else max(size, 2))
        yield [cut_or_repeated(a, shape) for a, shape in zip(self.example, shapes)]
        yield self.example

    def twin(self, strict: bool = False) -> Trial:
        """Each free size differs from the traced one in its own way, also once it is pooled."""
        resizes = [
            lambda size, number: size * (number + 2) + 2 * number + 5,
            lambda size, number: size * (number + 2),  # for a U-Net, which takes only multiples
            lambda size, number: max(size - 2 * number - 2, 2),  # if the example is the longest
            lambda size, number: size + 2 * number + 2,
        ]
        return self._resized(SIZES, *map(_with_more_rows, resizes[: 1 if strict else None]))

    def values(self, sentinels: list[list[float]]) -> Iterator[Trial]:
        """At the traced sizes. ``sentinels`` has the numbers that each input is compared with."""
        shapes = [a.shape for a in self.base]
        yield Trial(None, iter([self.base]))
        for first in (0, 0, 1):
            yield Trial(VALUES, self._drawn(shapes, first))
        for i, (a, found) in enumerate(zip(self.example, sentinels)):
            usual = [0, -1] if a.dtype.kind == "f" else [0, 1, -1]
            held = dict.fromkeys(value for value in usual + found if _holds(a.dtype, value))
            for sentinel in list(held)[:MOST_SENTINELS]:
                yield Trial(None, self._with_sentinel(shapes, i, sentinel))
            if a.dtype.kind == "f" and len(numpy.unique(a)) < 2:
                for scale in LOUDNESS:
                    yield Trial(None, self._with_noise(shapes, i, scale))

    def sizes(self, most_times: int) -> Iterator[Trial]:
        """Odd and even ones near the traced sizes, and each up to ``most_times`` as large."""
        if not self.free:
            return
        yield Trial(None, iter([self.example]))
        yield self._resized(SIZES, lambda size, _: size + 1, lambda size, _: 2 * size)
        yield self._resized(SIZES, lambda size, _: size + 2)
        yield self._resized(None, lambda size, it: 1 if it.is_batch else max(size - 1, 1))
        for axis, (i, place) in {kind: it for it, kind in self.free.items()}.items():
            given, traced = self.example[i].shape[place], self.base[i].shape[place]
            longest = min(LONGER * max(given, traced), max(most_times, 2) * traced)
            sizes = dict.fromkeys((longest, max(longest // 2, 2 * traced), 2 * traced))
            kind = f"far larger sizes of {axis.name!r}"
            yield self._resized(kind, *(_setting(axis, size) for size in sizes))

    def _resized(self, kind: str | None, *resizes: Resize) -> Trial:
        every = map(self._shapes, resizes)
        return Trial(kind, (inputs for shapes in every for inputs in self._drawn(shapes)))

    def _shapes(self, resize: Resize) -> list[tuple[int, ...]]:
        shapes = [list(a.shape) for a in self.base]
        for (i, axis), kind in self.free.items():
            shapes[i][axis] = resize(shapes[i][axis], kind)
        return list(map(tuple, shapes))

    def _drawn(self, shapes: list[tuple[int, ...]], first: int = 0) -> Iterator[Arrays]:
        """Further from the example is better, but the model may take only ids that it knows."""
        for draw in (in_its_range, in_each_columns_range, from_each_column)[first:]:
            yield [
                numpy.asarray(draw(a, shape, self.rng), a.dtype)
                for a, shape in zip(self.example, shapes)
            ]

    def _with_sentinel(
        self, shapes: list[tuple[int, ...]], i: int, sentinel: float
    ) -> Iterator[Arrays]:
        """In the last step of every sequence, and in each other place of some row."""
        for inputs in self._drawn(shapes):
            places = numpy.asarray(self.rng.random(shapes[i]) < 0.5)
            if places.size and places.ndim:
                places[1:2] = ~places[:1]
                places.swapaxes(0, min(1, places.ndim - 1))[-1] = True
            inputs[i][places] = sentinel
            yield inputs

    def _with_noise(self, shapes: list[tuple[int, ...]], i: int, scale: float) -> Iterator[Arrays]:
        for inputs in self._drawn(shapes):
            inputs[i][...] = scale * self.rng.random(shapes[i])
            yield inputs


def _with_more_rows(resize: Callable[[int, int], int]) -> Resize:
    """``resize`` is for the other axes, and takes a size and its number."""
    return lambda size, it: size + 2 * it.number + 1 if it.is_batch else resize(size, it.number)


def _setting(wanted: _Axis, size: int) -> Resize:
    return lambda traced, axis: size if axis == wanted else traced


def _holds(dtype: numpy.dtype, value: float) -> bool:
    if dtype.kind == "f":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (numpy.iinfo(dtype).min, numpy.iinfo(dtype).max)
    return low <= value <= high
