"""The forms that users' samples come in, read as batches."""

from __future__ import annotations

import collections.abc
import copy
import itertools
from abc import ABC, abstractmethod
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import chainer
import numpy
from chainer import iterators
from chainer.backends import cuda

BATCH = 100
MOST_EXAMPLES = 8192  # that conversion reads from a dataset
HELD_OUT = 10  # one sample in this many is held out
MOST_HELD_OUT = 2000

ARRAYS = (chainer.Variable, numpy.ndarray, cuda.ndarray)
STANDARD = (iterators.SerialIterator, iterators.MultithreadIterator, iterators.MultiprocessIterator)


class Split(NamedTuple):
    """Batches to train on and batches to check on. Each call starts a new pass."""

    train: Callable[[], Iterable[Any]]
    held_out: Callable[[], Iterable[Any]]
    steps: int  # in one pass of training


class Samples(ABC):
    advice = "examples are stacked and passed whole, so to drop their labels"

    @abstractmethod
    def batches(self) -> Iterable[Any]:
        """What conversion runs the model on; the same each time."""

    @abstractmethod
    def split(self) -> Split:
        """What distilling runs the model on."""

    def collate(self, batch: Any) -> Any:
        """The model's argument, or a tuple or dict of them."""
        return chainer.dataset.concat_examples(batch)


class Indexed(Samples):
    batch_size = BATCH

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: numpy.ndarray) -> Any: ...

    def split(self) -> Split:
        _check_enough(len(self), "samples")
        rng = numpy.random.default_rng(0)
        count = min(max(1, len(self) // HELD_OUT), MOST_HELD_OUT)
        held_out, train = numpy.split(rng.permutation(len(self)), [count])
        return Split(
            lambda: map(self.take, self.cut(rng.permutation(train))),
            lambda: map(self.take, self.cut(held_out)),
            len(self.cut(train)),
        )

    def cut(self, indices: numpy.ndarray) -> list[numpy.ndarray]:
        return numpy.array_split(indices, -(-len(indices) // self.batch_size))


class Arguments(Indexed):
    """What the model takes in one call. Only distilling assumes that it has a batch axis."""

    def __init__(self, x: Any) -> None:
        self.x, self.advice = x, "to call it another way"
        if isinstance(x, list):
            self.advice = "a list is one argument, so give examples as a SubDataset; otherwise"

    def batches(self) -> Iterable[Any]:
        return [self.x]

    def collate(self, batch: Any) -> Any:
        return batch

    def __len__(self) -> int:
        x = self.x
        parts = x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else [x]
        lengths = [len(part) for part in parts if _has_rows(part)]
        if len(set(lengths)) != 1:
            raise ValueError(
                f"batches are drawn along the first axis of x, but its lengths there are {lengths}"
            )
        return lengths[0]

    def take(self, indices: numpy.ndarray) -> Any:
        def rows(part: Any) -> Any:
            if isinstance(part, list):
                return [part[i] for i in indices]
            return chainer.as_array(part)[indices] if _has_rows(part) else part

        return map_arguments(rows, self.x)


class Dataset(Indexed):
    def __init__(self, dataset: Sequence[Any], batch_size: int) -> None:
        if not len(dataset):
            raise ValueError("x is an empty dataset")
        self.dataset, self.batch_size = dataset, batch_size

    def batches(self) -> Iterable[Any]:
        drawn = numpy.random.default_rng(0).choice(len(self), min(len(self), MOST_EXAMPLES), False)
        return map(self.take, self.cut(drawn))

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: numpy.ndarray) -> Any:
        return [self.dataset[i] for i in indices.tolist()]


class Stream(Samples):
    """An iterator of the user's own, which alone knows how its batches are made."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def batches(self) -> Iterator[Any]:
        dataset = getattr(self.iterator, "dataset", None)
        try:
            own = copy.deepcopy(self.iterator, {id(dataset): dataset})
        except (TypeError, RuntimeError, NotImplementedError) as error:
            raise TypeError(
                f"x is a {type(self.iterator).__name__} that cannot be copied ({error}), and "
                "reading it would move it on; pass a dataset"
            ) from None
        state = numpy.random.RandomState(0).get_state()
        for step in itertools.count():
            # Every pass must shuffle alike, or held-out samples would be trained on.
            outside = numpy.random.get_state()
            numpy.random.set_state(state)
            try:
                if step == 0 and hasattr(own, "reset"):
                    own.reset()
                batch = next(own, None)
                state = numpy.random.get_state()
            finally:
                numpy.random.set_state(outside)
            if batch is None:
                return
            yield batch
            if getattr(own, "is_new_epoch", False):
                return

    def split(self) -> Split:
        count = sum(1 for _ in self.batches())
        _check_enough(count, "batches")
        held_out = range(0, count, HELD_OUT)
        return Split(
            lambda: (batch for i, batch in enumerate(self.batches()) if i not in held_out),
            lambda: (batch for i, batch in enumerate(self.batches()) if i in held_out),
            count - len(held_out),
        )


def as_samples(x: Any) -> Samples:
    if isinstance(x, ARRAYS) and not x.size:
        raise ValueError(f"x of shape {x.shape} holds no samples")
    if isinstance(x, (*ARRAYS, list, tuple, dict)):
        return Arguments(x)
    if type(x) in STANDARD:
        return Dataset(x.dataset, x.batch_size)
    if isinstance(x, chainer.dataset.Iterator):
        return Stream(x)
    if isinstance(x, collections.abc.Iterator):
        raise TypeError(f"x is a {type(x).__name__}, which can be read only once; pass a dataset")
    if hasattr(x, "__len__") and hasattr(x, "__getitem__"):
        return Dataset(x, BATCH)
    return Arguments(x)  # an object that only the model understands, such as a batch of graphs


def map_arguments(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, dict):
        return {name: function(part) for name, part in x.items()}
    return tuple(map(function, x)) if isinstance(x, tuple) else function(x)


def _has_rows(part: Any) -> bool:
    return isinstance(part, list) or (isinstance(part, ARRAYS) and part.ndim > 0)


def _check_enough(count: int, what: str) -> None:
    if count < 2:
        raise ValueError(f"x must hold 2 or more {what}, to train on and to check on, not {count}")
