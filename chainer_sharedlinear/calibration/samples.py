"""Calibration data as batches: from rows that we pick, or from batches that the user makes."""

import collections.abc
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import chainer
import numpy
from chainer import iterators

from ..model.arguments import TENSORS, copied, parts_with_rows, take_rows
from ..model.noise import Noise
from ..model.running import Batch

MOST_BATCHES = 1000  # in a pass over batches that show no sign of ending
HELD_OUT = 10  # one sample in this many is held out
MOST_HELD_OUT = 2000

STANDARD = (iterators.SerialIterator, iterators.MultithreadIterator, iterators.MultiprocessIterator)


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

    def split(self, most: float, least_steps: int = 1) -> Split:
        """A tenth is held out, if there are two or more. About ``most`` are left to fit on."""
        size = int(min(self.count, most * HELD_OUT / (HELD_OUT - 1)))
        drawn = numpy.random.default_rng(0).choice(self.count, size, replace=False)
        held = min(max(1, size // HELD_OUT), size - 1, MOST_HELD_OUT)
        steps = min(size - held, max(least_steps, math.ceil((size - held) / self.batch_size)))
        return Split(
            lambda epoch=0: self._batches(drawn[held:], steps, epoch + 1),
            lambda: self._batches(drawn[:held], math.ceil(held / self.batch_size), 0),
            steps,
        )

    def _batches(self, numbers: numpy.ndarray, count: int, seed: int) -> Iterator[Batch]:
        rng = numpy.random.default_rng(seed)
        for part in numpy.array_split(rng.permutation(numbers), count) if count else ():
            yield self.take(part.tolist(), int(rng.integers(2**31)))


class Batches:
    """Each call of ``read`` gives the same batches. ``uncut`` says why x is a single one."""

    def __init__(self, read: Callable[[], Iterable[Any]], uncut: str = "") -> None:
        self.read, self.uncut = read, uncut

    def first(self) -> Batch:
        for data in self.read():
            return Batch(data, 0, [0])
        raise ValueError("x gives no batches; a generator can be read only once, so make it anew")

    def split(self, most: float, least_steps: int = 1) -> Split:
        count = samples = 0
        for data in self.read():
            count, samples = count + 1, samples + count_samples(data)
            if samples >= most and count > 1:
                break
        held = range(1, count, HELD_OUT)

        def batches(epoch: int, held_out: bool) -> Iterator[Batch]:
            for i, data in zip(range(count), self.read()):
                if (i in held) == held_out:
                    yield Batch(data, epoch * count + i, [i])

        return Split(
            lambda epoch=0: batches(epoch, False), lambda: batches(0, True), count - len(held)
        )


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
        return Batches(functools.partial(_epoch, x))
    if hasattr(x, "__len__") and hasattr(x, "__getitem__"):
        return _dataset(x)
    if isinstance(x, collections.abc.Iterable):
        return Batches(functools.partial(_replay, map(copied, x), []))
    return uncut(x, f"x is a {type(x).__name__}, which has no axes")  # such as a batch of graphs


def are_arguments(x: Any) -> bool:
    """Whether ``x`` is what the model takes in one call."""
    return isinstance(x, (*TENSORS, list, tuple, collections.abc.Mapping))


def uncut(x: Any, reason: str) -> Batches:
    return Batches(lambda: [x], reason)


def count_samples(data: Any) -> int:
    return next((len(part) for part in parts_with_rows(data)), 1) or 1


def _dataset(dataset: Sequence[Any], batch_size: int = 0) -> Rows:
    return Rows(len(dataset), lambda numbers: [dataset[i] for i in numbers], batch_size)


def _replay(source: Iterator[Any], kept: list[Any]) -> Iterator[Any]:
    """What can be read only once is kept in memory."""
    for number in range(MOST_BATCHES):
        if number == len(kept):
            kept.extend(itertools.islice(source, 1))
        if number == len(kept):
            return
        yield kept[number]


def _epoch(iterator: chainer.dataset.Iterator) -> Iterator[Any]:
    """From a copy. Every pass shuffles alike, or held-out samples would be trained on."""
    dataset = getattr(iterator, "dataset", None)
    try:
        own = copy.deepcopy(iterator, {id(dataset): dataset})
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise TypeError(
            f"x is a {type(iterator).__name__} that cannot be copied ({error}), and "
            "reading it would move it on; pass a dataset"
        ) from None
    noise = Noise([own], besides=[dataset])
    with noise.seeded(2**31):
        getattr(own, "reset", lambda: None)()
    start = getattr(own, "epoch_detail", None) or 0
    for count in itertools.count(1):
        with noise.seeded(2**31 + count):
            data = next(own, None)
        if data is None:
            return
        yield data
        under_way = 0 < (getattr(own, "epoch_detail", None) or 0) - start < 1
        if getattr(own, "is_new_epoch", False) or (count >= MOST_BATCHES and not under_way):
            return
