"""Calls a model on batches, without a trace on the model, the batch or the program around them."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import chainer

from ..calibration.samples import Batch
from ..checks import one_line
from .arguments import call, copied, sent
from .copying import Replacements, clone
from .noise import Noise
from .outputs import differences, on_host
from .walk import device_of

type Forward = Callable[[Any, Any], Any] | None
UNREPEATABLE = (
    "the model's outputs differ from run to run, even with the random generators seeded "
    "(let it draw from numpy.random, or from a generator that it holds)"
)


class Runner:
    """A working copy of a model, as a function from a batch to outputs.

    Every call starts from the same state, gets its own copy of the batch, and draws the noise that
    the batch's seed gives. In test mode, the copy uses the memory of the original's parameters.
    Without a ``forward``, ``collate`` turns a batch into the model's arguments.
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
        self.model = clone(model, replacements, share_arrays=not train)
        self.originals = dict(zip(self.model.links(), model.links()))
        self.device = device_of(self.model)
        self._lazy = {path: p for path, p in self.model.namedparams() if p.array is None}
        self._noise = Noise([self.model, forward], [p.device for p in self.model.params(False)])

    def variant(self, replacements: Replacements, train: bool = False) -> Runner:
        return Runner(self.original, self.forward, self.collate, replacements, train)

    def __call__(self, batch: Batch, backprop: bool = False) -> Any:
        with self.prepared(batch, backprop) as run:
            return run()

    def on_device(self) -> Any:
        return chainer.using_device(self.device or self.model.device)

    @contextlib.contextmanager
    def prepared(self, batch: Batch, backprop: bool = False) -> Iterator[Callable[[], Any]]:
        """The call itself, apart from what it takes to set up and to clear away."""
        data, mode = copied(batch.data), chainer.using_config("enable_backprop", backprop)
        with (
            trial_run(self.model, self.train),
            self.on_device(),
            mode,
            self._noise.seeded(batch.seed),
        ):
            yield lambda: (self.forward or self._call)(self.model, data)
        untrained = [path for path, param in self._lazy.items() if param.array is not None]
        if untrained:
            raise ValueError(f"the model is not trained: {untrained} are uninitialised")

    def _call(self, model: chainer.Link, data: Any) -> Any:
        try:
            return call(model, sent(self.collate(data), self.device))
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"the model does not run on x ({type(error).__name__}: {one_line(error)}); "
                "to call it another way, pass forward=lambda model, batch: ..."
            ) from error


def is_repeatable(runner: Runner, batch: Batch) -> bool:
    pairs = zip(on_host(runner(batch)), on_host(runner(batch)))
    return all(a.shape == b.shape and not differences(a, b).any() for a, b in pairs)


@contextlib.contextmanager
def trial_run(model: chainer.Link, train: bool = False) -> Iterator[None]:
    """Afterwards, each link has the attributes that it had, such as an LSTM's state."""
    states = [(vars(link), _snapshot(vars(link))) for link in model.links()]
    try:
        dynamic = chainer.using_config("use_static_graph", False)  # a replay calls no links
        with chainer.using_config("train", train), dynamic, _Unreported():
            yield
    finally:
        for attributes, (values, contents) in states:
            attributes.clear()
            attributes.update(values)
            for name, content in contents.items():
                values[name].clear()
                (values[name].extend if isinstance(content, list) else values[name].update)(content)


def _snapshot(attributes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    containers = {name: a for name, a in attributes.items() if type(a) in (list, dict, set)}
    return dict(attributes), {name: copy.copy(a) for name, a in containers.items()}


class _Unreported(chainer.Reporter):
    """Keeps a trial out of the log, when it is made from inside a ``Trainer``."""

    def report(self, values: object, observer: object = None) -> None:
        pass
