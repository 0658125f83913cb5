"""Calibration data as batches: from rows that we pick, or from batches that the user makes."""

import collections.abc
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import chainer
import numpy
from chainer import iterators

from ..model.arguments import TENSORS, copied, count_samples, parts_with_rows, take_rows
from ..model.noise import Noise
from ..model.running import Batch
from .streams import drawn_evenly, limited, one_epoch

MOST_HELD_OUT = 2000
ENOUGH_SAMPLES, ENOUGH_BATCHES = 100, 25  # held out, for a bound on the error

STANDARD = (iterators.SerialIterator, iterators.MultithreadIterator, iterators.MultiprocessIterator)


class Demand(NamedTuple):
    """What a step asks of the samples."""

    most: float  # that are read
    most_fitted: float = math.inf
    least_steps: int = 1  # batches are made smaller, if possible, until a pass has this many
    for_bound: bool = False

    def held_out(self, count: int, enough: int) -> int:
        """A tenth, if there are two or more. For a bound, a quarter until that is ``enough``."""
        wanted = max(1, count // 10, min(count // 4, enough) if self.for_bound else 0)
        return min(wanted, count - 1, MOST_HELD_OUT)


class Split(NamedTuple):
    """Batches to fit on, and held-out ones to check on. Each call starts a new pass."""

    training: Callable[..., Iterator[Batch]]  # takes an epoch's number, or none for the first
    validation: Callable[[], Iterator[Batch]]
    steps: int  # in one pass over ``training``


class Rows:
    """``count`` samples, of which ``pick`` makes a batch, given their numbers."""

    def __init__(self, count: int, pick: Callable[[list[int]], Any], batch_size: int = 0) -> None:
        if not count:
            raise ValueError("x holds no samples")
        self.count, self.pick, self.batch_size = count, pick, batch_size
        self.noise = Noise([])  # a dataset may augment at random

    def take(self, numbers: list[int], seed: int = 0) -> Batch:
        with self.noise.seeded(seed + 1):
            return Batch(self.pick(numbers), seed, numbers)

    def first(self) -> Batch:
        return self.take([0, self.count // 2][: self.count])

    def split(self, demand: Demand) -> Split:
        size = int(min(self.count, demand.most))
        drawn = numpy.random.default_rng(0).choice(self.count, size, replace=False)
        held, rest = numpy.split(drawn, [demand.held_out(size, ENOUGH_SAMPLES)])
        fitted = rest[: int(min(len(rest), demand.most_fitted))]
        steps = self._steps(len(fitted), demand.least_steps)
        # Where a sample has no error of its own, its batch stands in for it.
        checks = self._steps(len(held), ENOUGH_BATCHES if demand.for_bound else 1)
        return Split(
            lambda epoch=0: self._batches(fitted, steps, epoch + 1),
            lambda: self._batches(held, checks, 0),
            steps,
        )

    def _steps(self, count: int, least: int) -> int:
        return min(count, max(least, math.ceil(count / self.batch_size)))

    def _batches(self, numbers: numpy.ndarray, count: int, seed: int) -> Iterator[Batch]:
        rng = numpy.random.default_rng(seed)
        for part in numpy.array_split(rng.permutation(numbers), count) if count else ():
            yield self.take(part.tolist(), int(rng.integers(2**31)))


class Batches:
    """The user's own. ``uncut`` says why x is a single one.

    Each call of ``read`` gives the same batches. If it ``is_stream``, only one call is allowed.
    """

    def __init__(
        self, read: Callable[[], Iterable[Any]], uncut: str = "", is_stream: bool = False
    ) -> None:
        self.read, self.uncut, self.is_stream = read, uncut, is_stream
        batches = iter(read())
        self._first = [copied(data) for data in itertools.islice(batches, 1)]
        if not self._first:
            raise ValueError(
                "x gives no batches; a generator can be read only once, so make it anew"
            )
        if is_stream:
            self.read = lambda: itertools.chain(self._first, batches)

    def first(self) -> Batch:
        return Batch(self._first[0], 0, [0])

    def split(self, demand: Demand) -> Split:
        read: Callable[[], Iterable[tuple[int, Any]]]
        if self.is_stream or demand.most < math.inf:
            kept = drawn_evenly(
                self.read(), min(demand.most, demand.most_fitted + demand.most / 10)
            )
            read = kept.copy
        else:
            read = lambda: enumerate(self.read())  # noqa: E731 (so that none is kept in memory)
        sizes = {number: count_samples(data) for number, data in read()}
        count, numbers = demand.held_out(len(sizes), ENOUGH_BATCHES), sorted(sizes)
        held = {numbers[(2 * i + 1) * len(numbers) // (2 * count)] for i in range(count)}
        fitted, room = set(), demand.most_fitted
        for number in (number for number in sizes if number not in held and room > 0):
            fitted.add(number)
            room -= sizes[number]

        def batches(wanted: set[int], epoch: int = 0) -> Iterator[Batch]:
            first_seed = epoch * (numbers[-1] + 1)
            return (Batch(data, first_seed + i, [i]) for i, data in read() if i in wanted)

        return Split(functools.partial(batches, fitted), lambda: batches(held), len(fitted))


type Samples = Rows | Batches


def as_samples(x: Any) -> Samples:
    if are_arguments(x):
        lengths = [len(part) for part in parts_with_rows(x)]
        if (isinstance(x, TENSORS) and not x.size) or set(lengths) == {0}:
            raise ValueError(f"x of shape {getattr(x, 'shape', (0,))} holds no samples")
        if len(set(lengths)) == 1:
            return Rows(lengths[0], functools.partial(take_rows, x))
        return uncut(x, f"the parts of x have lengths {lengths}")
    if type(x) in STANDARD:
        return _dataset(x.dataset, x.batch_size)
    if isinstance(x, chainer.dataset.Iterator):
        return Batches(functools.partial(one_epoch, x))
    if hasattr(x, "__len__") and hasattr(x, "__getitem__"):
        return _dataset(x)
    if isinstance(x, collections.abc.Iterable):
        return Batches(functools.partial(limited, x), is_stream=True)
    return uncut(x, f"x is a {type(x).__name__}, which has no axes")  # such as a batch of graphs


def are_arguments(x: Any) -> bool:
    """Whether ``x`` is what the model takes in one call."""
    return isinstance(x, (*TENSORS, list, tuple, collections.abc.Mapping))


def uncut(x: Any, reason: str) -> Batches:
    return Batches(lambda: [x], reason)


def _dataset(dataset: Sequence[Any], batch_size: int = 0) -> Rows:
    return Rows(len(dataset), lambda numbers: [dataset[i] for i in numbers], batch_size)
