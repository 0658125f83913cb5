"""Watches a model run, to learn which links it calls and what they are given."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import chainer
import numpy

from .fit import most_rows
from .layer import as_rows
from .runner import Runner
from .swap import Swaps


def call_order(runner: Runner, model: chainer.Link) -> list[chainer.Link]:
    """The links that the model calls, in the order of their first calls."""
    called: dict[chainer.Link, None] = {}
    _watch(runner, model, {}, lambda link, call: called.setdefault(link))
    return list(called)


def inputs_of(
    link: chainer.Link, runner: Runner, model: chainer.Link, swaps: Swaps
) -> numpy.ndarray:
    """What ``link`` is given over all its calls, or an even draw from that."""
    reservoir = _Reservoir(link.W.shape[1])

    def record(called: chainer.Link, call: Any) -> None:
        if called is link:
            reservoir.add(*call.args, **call.kwargs)

    _watch(runner, model, swaps, record)
    if not reservoir.seen:
        raise ValueError("it got no samples from x")
    return reservoir.rows[: reservoir.seen]


def _watch(
    runner: Runner, model: chainer.Link, swaps: Swaps, see: Callable[[chainer.Link, Any], object]
) -> None:
    bound = runner.bind(model, swaps)
    with _Watcher(zip(bound.model.links(), model.links()), see):
        for batch in runner.samples.batches():
            bound(batch)


class _Watcher(chainer.LinkHook):
    name = "chainer_sharedlinear"

    def __init__(self, originals: Iterable[tuple], see: Callable[[Any, Any], object]) -> None:
        self.originals, self.see = dict(originals), see

    def forward_preprocess(self, call: Any) -> None:
        if call.link in self.originals:
            self.see(self.originals[call.link], call)


class _Reservoir:
    """Holds a fixed number of rows, each of those seen with the same chance."""

    def __init__(self, width: int) -> None:
        self.width, self.seen = width, 0
        self.rng = numpy.random.default_rng(0)

    def add(self, x: Any, n_batch_axes: int = 1) -> None:
        new = as_rows(self.width, x, n_batch_axes)
        if not self.seen:
            self.rows = numpy.empty((most_rows(self.width), self.width), new.dtype)
        numbers = self.seen + numpy.arange(len(new))
        places = numpy.where(numbers < len(self.rows), numbers, self.rng.integers(numbers + 1))
        kept = places < len(self.rows)
        self.rows[places[kept]] = new[kept]
        self.seen += len(new)
