"""Records which links a model calls, and what they are given."""

from collections.abc import Container
from typing import Any, NamedTuple

import chainer
import numpy

from ..checks import Attempt
from ..internals import parameter_names
from .closeness import agree
from .outputs import on_host
from .running import Batch, Runner


class Call(NamedTuple):
    link: chainer.Link  # in the runner's original
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any


class Watcher(chainer.LinkHook):
    """Notes the calls of ``links``, or of all that have parameters."""

    name = "chainer_sharedlinear"

    def __init__(self, runner: Runner, links: Container | None = None) -> None:
        if links is None:
            links = {link for link in runner.originals.values() if parameter_names(link)}
        self.originals, self.links = runner.originals, links
        self.calls: list[Call] = []

    def forward_postprocess(self, call: Any) -> None:
        link = self.originals.get(call.link)
        if link in self.links:
            self.calls.append(Call(link, call.args, call.kwargs, call.out))


def watch(runner: Runner, batch: Batch, links: Container | None = None) -> tuple[Any, list[Call]]:
    """The model's outputs, and its calls in order."""
    with Watcher(runner, links) as watcher:
        return runner(batch), watcher.calls


def check_uses_model(runner: Runner, batch: Batch) -> None:
    """Refuse a ``forward`` that calls none of its model's links, and reads none of its weights."""
    outputs, calls = watch(runner, batch, set(runner.originals.values()))
    params = list(runner.model.params(False))
    if calls or not params:
        return
    expected = [y.copy() for y in on_host(outputs)]
    with Attempt() as attempt, runner.prepared(batch) as run, numpy.errstate(all="ignore"):
        for param in params:
            with chainer.using_device(param.device):
                param.array.fill(numpy.nan)
        is_unused = agree(on_host(run()), expected)
    if not attempt.failed and is_unused:
        raise ValueError(
            "forward never runs the model that it is given, which is a copy; call its first "
            "argument, as in forward=lambda model, batch: model(batch)"
        )
