"""Calls a model on batches, without a trace on the model, the batch or the program around them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import chainer

from ..checks import Attempt, one_line
from .arguments import call, copied, sent, with_dicts
from .closeness import agree
from .copying import Replacements
from .noise import Noise
from .outputs import on_host
from .state import WorkingCopy
from .walk import device_of

type Forward = Callable[[Any, Any], Any] | None
UNREPEATABLE = (
    "the model's outputs differ from run to run, even with the random generators seeded "
    "(let it draw from numpy.random, or from a generator that it holds)"
)


class Batch(NamedTuple):
    data: Any  # what forward= gets
    seed: int = 0  # for the model's own noise
    numbers: Sequence[int] = ()  # of its samples in x, or its own among the user's batches


class Runner:
    """A model as a function from a batch to outputs. What runs is ``model``, a copy.

    Every call starts from the ``original``'s state, gets its own copy of the batch, and draws the
    noise that the batch's seed gives. Without a ``forward``, ``collate`` turns a batch into the
    model's arguments.
    """

    def __init__(
        self,
        model: chainer.Link,
        forward: Forward,
        collate: Callable[[Any], Any] = lambda data: data,
        replacements: Replacements | None = None,
        train: bool = False,
    ) -> None:
        if forward is not None and not callable(forward):
            raise TypeError(f"forward must be a function of a model and a batch, not {forward!r}")
        self.original, self.forward, self.collate, self.train = model, forward, collate, train
        self._copy = WorkingCopy(model, replacements)
        self.model = self._copy.model
        self.originals = dict(zip(self.model.links(), model.links()))
        self.device = device_of(self.model)
        self._lazy = {path: p for path, p in self.model.namedparams() if p.array is None}
        self._noise = Noise([self.model, forward], [p.device for p in self.model.params(False)])

    def variant(self, replacements: Replacements, train: bool = False) -> Runner:
        return Runner(self.original, self.forward, self.collate, replacements, train)

    def __call__(self, batch: Batch) -> Any:
        with self.prepared(batch) as run:
            return run()

    def on_device(self) -> Any:
        return chainer.using_device(self.device or self.model.device)

    @contextlib.contextmanager
    def prepared(self, batch: Batch, backprop: bool = False) -> Iterator[Callable[[], Any]]:
        """The call itself, apart from what it takes to set up and to clear away."""
        data = copied(batch.data)
        self._copy.reset()
        with (
            chainer.using_config("train", self.train),
            chainer.using_config("enable_backprop", backprop),
            chainer.using_config("use_static_graph", False),  # a replay calls no links
            _Unreported(),
            self.on_device(),
            self._noise.seeded(batch.seed),
        ):
            yield lambda: (self.forward or self._call)(self.model, data)
        untrained = [path for path, param in self._lazy.items() if param.array is not None]
        if untrained:
            raise ValueError(f"the model is not trained: {untrained} are uninitialised")

    def _call(self, model: chainer.Link, data: Any) -> Any:
        with Attempt() as attempt:
            return call(model, sent(self.collate(with_dicts(data)), self.device))
        error = attempt.error
        raise ValueError(
            f"the model does not run on x ({type(error).__name__}: {one_line(error)}); "
            "to call it another way, pass forward=lambda model, batch: ..."
        ) from error


def is_repeatable(runner: Runner, batch: Batch) -> bool:
    return agree(on_host(runner(batch)), on_host(runner(batch)))


class _Unreported(chainer.Reporter):
    """Keeps a trial out of the log, when it is made from inside a ``Trainer``."""

    def report(self, values: object, observer: object = None) -> None:
        pass
