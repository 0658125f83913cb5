"""Records a model's run: which links it calls, what they are given, and where their results go."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import chainer
import numpy

from ..calibration.samples import Batch
from ..internals import parameter_names
from .outputs import flatten, is_prediction, leaves
from .running import Runner

MEMORY = 2**30  # bytes of rows that are kept at one time, for all links together
FEWEST_ROWS = 256  # that a link gets even so


class Call(NamedTuple):
    link: chainer.Link  # in the runner's original
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any


def watch(
    runner: Runner, batch: Batch, links: Container | None = None, backprop: bool = False
) -> tuple[Any, list[Call]]:
    """The model's outputs, and in order its calls of ``links``, or of all that have parameters."""
    if links is None:
        links = {link for link in runner.originals.values() if parameter_names(link)}
    with _Watcher(runner.originals, links) as watcher:
        return runner(batch, backprop), watcher.calls


class _Watcher(chainer.LinkHook):
    name = "chainer_sharedlinear"

    def __init__(self, originals: dict[chainer.Link, chainer.Link], links: Container) -> None:
        self.originals, self.links = originals, links
        self.calls: list[Call] = []

    def forward_postprocess(self, call: Any) -> None:
        link = self.originals.get(call.link)
        if link in self.links:
            self.calls.append(Call(link, call.args, call.kwargs, call.out))


def unmeasured(outputs: Any, calls: list[Call], measured: Iterable[Any]) -> set[Any]:
    """The graph's nodes that feed an output which nobody measures, such as an ``argmax``.

    Such an output has no graph that we can trust. So it is taken to come from the links that
    lead to none of the ``measured`` variables, and from everything before those.
    """
    if all(isinstance(leaf, chainer.Variable) and is_prediction(leaf) for leaf in leaves(outputs)):
        return set()
    seen = _ancestors(measured)
    leading = {call.link for call in calls if not seen.isdisjoint(_nodes(call.out))}
    return _ancestors([call.out for call in calls if call.link not in leading])


def _nodes(outputs: Any) -> list[Any]:
    return [y.node for y in flatten(outputs) if isinstance(y, chainer.Variable)]


def _ancestors(outputs: Iterable[Any]) -> set[Any]:
    found, queue = set(), _nodes(list(outputs))
    for node in queue:
        if node not in found:
            found.add(node)
            queue += node.creator_node.inputs if node.creator_node else ()
    return found


def affordable_rows(bytes_per_row: int) -> int:
    """How many rows each link may keep, if one row for each of them takes this much."""
    return max(FEWEST_ROWS, MEMORY // max(bytes_per_row, 1))


class Reservoir:
    """Holds up to ``capacity`` rows, each of those seen with the same chance."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.seen = capacity, 0
        self._rows, self._rng = numpy.empty((0, 0)), numpy.random.default_rng(0)

    @property
    def rows(self) -> numpy.ndarray:
        return self._rows[: self.seen]

    def add(self, new: numpy.ndarray) -> None:
        if not self.seen:
            self._rows = numpy.empty((self.capacity, new.shape[1]), new.dtype)
        numbers = self.seen + numpy.arange(len(new))
        places = numpy.where(numbers < self.capacity, numbers, self._rng.integers(numbers + 1))
        kept = places < self.capacity
        self._rows[places[kept]] = new[kept]
        self.seen += len(new)
