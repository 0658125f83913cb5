"""Sizes that follow the inputs' sizes.

To a trace, ``x.shape[1]`` is a constant. So the model is traced twice, at different sizes. A size
that differs between the two is read, as the graph runs, from a value whose axis differs alike: it
is that axis's size, a multiple of it, or that size plus a constant.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from .builder import Builder

type Size = tuple[int, int]  # in the example's trace, and in the other one


class Value(str):
    """The name of a value that the model computed."""

    sizes: list[Size]
    dtype: numpy.dtype

    @classmethod
    def of(cls, name: str, traced: Any, other: Any) -> Value:
        value = cls(name)
        value.sizes, value.dtype = list(zip(traced.shape, other.shape)), traced.dtype
        return value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size[0] for size in self.sizes)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def varies(self, axis: int) -> bool:
        return varies(self.sizes[axis])

    def axes(self, axis: Any) -> list[int]:
        """From a Chainer function's ``axis`` argument."""
        if axis is None:
            return list(range(self.ndim))
        return [int(it) % self.ndim for it in numpy.atleast_1d(axis)]


def varies(size: Size) -> bool:
    return size[0] != size[1]


class _Rule(NamedTuple):
    """A size is ``times`` that of a ``value``'s ``axis``, ``plus`` a constant."""

    value: str
    axis: int
    times: int = 1
    plus: int = 0


class SizedBuilder(Builder):
    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self._known_sizes: dict[Size, _Rule] = {}

    def note_sizes(self, value: Value) -> None:
        for axis, size in enumerate(value.sizes):
            if varies(size) and all(size):
                self._known_sizes.setdefault(size, _Rule(value, axis))

    def can_follow(self, size: Size) -> bool:
        return not varies(size) or self._rule(size) is not None

    def shape(self, sizes: Sequence[Size]) -> str:
        """A vector of these. One that nothing else has stays as in the example."""
        rules = [self._rule(size) for size in sizes]
        if not any(rules):
            return self.constant([size[0] for size in sizes])
        parts = (
            self._applied(it) if it else self.constant(size[:1]) for size, it in zip(sizes, rules)
        )
        return self.op("Concat", *parts, axis=0)

    def reshape_to(self, x: str, sizes: Sequence[Size], source: Sequence[Size] = ()) -> str:
        """With a constant shape if possible. ``source`` has the sizes of ``x``."""

        def doubt(axis: int) -> int:
            rule = self._rule(sizes[axis])
            return 2 if rule is None else rule.plus != 0

        sizes = [
            (0, 0) if varies(size) and list(source[axis : axis + 1]) == [size] else size
            for axis, size in enumerate(sizes)
        ]
        if varying := [axis for axis, size in enumerate(sizes) if varies(size)]:
            sizes[max(varying, key=doubt)] = -1, -1
        return self.op("Reshape", x, self.shape(sizes))

    def arange(self, size: Size) -> str:
        if not (self._rule(size) and self.has("Range")):
            return self.constant(numpy.arange(size[0]))
        stop = self.squeeze(self.shape([size]), 0)
        return self.op("Range", self.constant(0), stop, self.constant(1))

    def following(self, ours: numpy.ndarray, theirs: numpy.ndarray) -> str | None:
        """An array that differs between the traces, if it is one value or an ``arange``."""
        both, sizes = (ours, theirs), list(zip(ours.shape, theirs.shape))
        if ours.ndim != theirs.ndim or not (ours.size and theirs.size) or numpy.array_equal(*both):
            return None
        if not (all(map(self.can_follow, sizes)) and self.has("Expand")):
            return None
        first, other = (a.flat[0].item() for a in both)
        if first == other:
            start = self.constant(first, ours.dtype)
        elif first % 1 == other % 1 == 0 and self.can_follow(size := (int(first), int(other))):
            start = self.cast(self.squeeze(self.shape([size]), 0), ours.dtype)
        else:
            return None
        if all((a == a.flat[0]).all() for a in both):
            return self.op("Expand", start, self.shape(sizes))
        if all(a.size in a.shape and (numpy.diff(a.ravel()) == 1).all() for a in both):
            steps = self.cast(self.arange((ours.size, theirs.size)), ours.dtype)
            return self.reshape_to(self.op("Add", steps, start), sizes)
        return None

    def slice_between(self, x: str, axis: int, start: Size, stop: Size, step: int = 1) -> str:
        """As in ``positions[past : past + length]``."""
        if self.opset < 10 or not (varies(start) or varies(stop)):
            return self.slice(x, axis, start[0], stop[0], step)
        starts, ends = self.shape([start]), self.shape([stop])
        length = stop[0] - start[0], stop[1] - start[1]
        if varies(start) and varies(stop) and self.can_follow(start) and self.can_follow(length):
            ends = self.op("Add", starts, self.shape([length]))
        return self.op("Slice", x, starts, ends, self.constant([axis]), self.constant([step]))

    def _rule(self, size: Size) -> _Rule | None:
        (a, b), known = size, self._known_sizes
        if size in known:
            return known[size]
        for (c, d), rule in known.items():
            if a and a % c == 0 and a * d == b * c:
                return rule._replace(times=a // c)
        return next(
            (it._replace(plus=a - c) for (c, d), it in known.items() if a - c == b - d), None
        )

    def _applied(self, rule: _Rule) -> str:
        size = self.take(self.op("Shape", rule.value), [rule.axis], 0)
        size = size if rule.times == 1 else self.op("Mul", size, self.constant([rule.times]))
        return self.op("Add", size, self.constant([rule.plus])) if rule.plus else size
