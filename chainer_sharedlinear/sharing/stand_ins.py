"""Checks, by running a model, that it uses some links only by calling them.

Each link gives way to a stand-in that computes the same, but holds another ``W``. The model's
outputs must then be the same too, in test mode and in training mode.
"""

import dataclasses
from collections.abc import Callable, Sequence

import chainer
import numpy

from ..calibration.search import worst
from ..checks import Attempt, ceil_div
from ..link import SharedLinear
from ..model.closeness import EXACT, OTHER_CODE, agree
from ..model.eligibility import Obstacles
from ..model.outputs import on_host
from ..model.running import UNREPEATABLE, Batch, Runner

type StandIn = Callable[[chainer.Link], chainer.Link]


def nan_stub(link: chainer.Link) -> SharedLinear:
    """A shared link that passes its calls on to ``link``, and whose own ``W`` is NaN."""
    rows, width = link.W.shape
    stub = SharedLinear(None, rows, nobias=link.b is None, n_shares=2).to_device(link.device)
    stub.cleargrads()
    with chainer.using_device(link.device):
        nan = link.xp.full((), numpy.nan, link.W.dtype)
        stub.W.array = link.xp.broadcast_to(nan, (rows, ceil_div(width, 2)))
        if link.b is not None:
            stub.b.array = link.b.array.copy()
    stub.forward = link.forward
    return stub


def find_obstacles(
    runner: Runner,
    links: Sequence[chainer.Link],
    batches: Sequence[Batch],
    stand_in: StandIn = nan_stub,
) -> Obstacles:
    if not links:
        return {}
    expected = _outputs(runner, batches)
    if not expected:
        raise ValueError("the model returns no arrays to check by; pass a forward= that does")
    found = _Trial(runner, batches, stand_in, False, expected).culprits(list(links))
    with Attempt() as attempt:  # training may need more than x, such as labels
        expected = _outputs(runner.variant({}, train=True), batches)
    if not attempt.failed:
        others = [link for link in links if link not in found]
        found |= _Trial(runner, batches, stand_in, True, expected).culprits(others)
    return found


@dataclasses.dataclass
class _Trial:
    runner: Runner
    batches: Sequence[Batch]
    stand_in: StandIn
    train: bool
    expected: list[numpy.ndarray]

    def culprits(self, links: list[chainer.Link]) -> Obstacles:
        found: Obstacles = {}
        while links and (reason := self._change(links)):
            if not found and self._change([]):
                return dict.fromkeys(links, UNREPEATABLE)
            culprit = worst(links, lambda some: self._change(some) is not None)
            found[culprit] = self._change([culprit]) or reason
            links.remove(culprit)
        return found

    def _change(self, links: list[chainer.Link]) -> str | None:
        runner = self.runner.variant({link: self.stand_in(link) for link in links}, self.train)
        with Attempt() as attempt, numpy.errstate(all="ignore"):
            actual = _outputs(runner, self.batches)
        if attempt.failed:
            cause = attempt.error.__cause__ or attempt.error
            return f"the model does more than call it, and fails once it is converted: {cause!r}"
        if agree(actual, self.expected, EXACT if self.stand_in is nan_stub else OTHER_CODE):
            return None
        return "the model reads its W other than by calling it, or asks for its class"


def _outputs(runner: Runner, batches: Sequence[Batch]) -> list[numpy.ndarray]:
    return [y.copy() for batch in batches for y in on_host(runner(batch))]
