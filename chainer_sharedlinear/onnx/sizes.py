"""Sizes that follow the inputs' sizes.

To a trace, ``x.shape[1]`` is a constant. So the model is traced twice, at different sizes. A size
that differs between the two is read, as the graph runs, from a value whose axis differs alike.
"""

from collections.abc import Sequence
from typing import Any

import numpy

from .builder import Builder

type Size = tuple[int, int]  # in the example's trace, and in the other one


class Value(str):
    """The name of a value that the model computed."""

    shape: tuple[int, ...]
    sizes: list[Size]
    dtype: numpy.dtype

    @classmethod
    def of(cls, name: str, traced: Any, other: Any) -> Value:
        value = cls(name)
        value.shape, value.dtype = traced.shape, traced.dtype
        value.sizes = list(zip(traced.shape, other.shape))
        return value

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def varies(self, axis: int) -> bool:
        return varies(self.sizes[axis])

    def axes(self, axis: Any) -> list[int]:
        """From a Chainer function's ``axis`` argument."""
        if axis is None:
            return list(range(self.ndim))
        return [int(it) % self.ndim for it in numpy.atleast_1d(axis)]


def varies(size: Size) -> bool:
    return size[0] != size[1]


class SizedBuilder(Builder):
    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self._sources: dict[Size, tuple[str, int]] = {}

    def note_sizes(self, value: Value) -> None:
        for axis, size in enumerate(value.sizes):
            if varies(size) and all(size):
                self._sources.setdefault(size, (value, axis))

    def can_follow(self, size: Size) -> bool:
        return not varies(size) or self._source(size) is not None

    def shape(self, sizes: Sequence[Size]) -> str:
        """A vector of these. One that nothing else has stays as in the example."""
        sources = [self._source(size) for size in sizes]
        if not any(sources):
            return self.constant([size[0] for size in sizes])
        parts = []
        for size, source in zip(sizes, sources):
            if source is None:
                parts.append(self.constant(size[:1]))
                continue
            (value, axis), times = self._sources[source], size[0] // source[0]
            part = self.take(self.op("Shape", value), [axis], 0)
            parts.append(part if times == 1 else self.op("Mul", part, self.constant([times])))
        return self.op("Concat", *parts, axis=0)

    def reshape_to(self, x: str, sizes: Sequence[Size], source: Sequence[Size] = ()) -> str:
        """With a constant shape if possible. ``source`` has the sizes of ``x``."""
        sizes = [
            (0, 0) if varies(size) and list(source[axis : axis + 1]) == [size] else size
            for axis, size in enumerate(sizes)
        ]
        varying = [axis for axis, size in enumerate(sizes) if varies(size)]
        if varying:
            sizes[min(varying, key=lambda axis: self.can_follow(sizes[axis]))] = -1, -1
        return self.op("Reshape", x, self.shape(sizes))

    def arange(self, size: Size) -> str:
        if not (self._source(size) and self.has("Range")):
            return self.constant(numpy.arange(size[0]))
        stop = self.squeeze(self.shape([size]), 0)
        return self.op("Range", self.constant(0), stop, self.constant(1))

    def _source(self, size: Size) -> Size | None:
        """A known size that this is, or is a multiple of."""
        if size in self._sources:
            return size
        a, b = size
        return next(
            (it for it in self._sources if a and a % it[0] == 0 and a * it[1] == b * it[0]), None
        )
