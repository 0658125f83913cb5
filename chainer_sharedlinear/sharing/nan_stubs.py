"""Checks, by running a model, that it uses some links only by calling them.

A NaN stub is a shared link that passes its calls on to the real link, and whose own ``W`` is NaN.
With stubs in their place, the outputs must be the same to the last bit.
"""

from collections.abc import Sequence

import chainer
import numpy

from ..calibration.samples import Batch
from ..checks import ceil_div
from ..link import SharedLinear
from ..model.eligibility import Obstacles
from ..model.outputs import on_host
from ..model.running import UNREPEATABLE, Runner


def find_obstacles(
    runner: Runner, links: Sequence[chainer.Link], batches: Sequence[Batch]
) -> Obstacles:
    obstacles: Obstacles = {}
    for train in (False, True) if links else ():
        try:
            expected = _outputs(runner.variant({}, train), batches)
        except Exception:
            if train:
                break  # training needs more than x, such as labels
            raise
        if not expected:
            raise ValueError("the model returns no arrays to check by; pass a forward= that does")
        trial = _Trial(runner, batches, train, expected)
        obstacles.update(trial.culprits([link for link in links if link not in obstacles]))
    return obstacles


class _Trial:
    def __init__(
        self, runner: Runner, batches: Sequence[Batch], train: bool, expected: list[numpy.ndarray]
    ) -> None:
        self.runner, self.batches, self.train, self.expected = runner, batches, train, expected

    def culprits(self, links: list[chainer.Link]) -> Obstacles:
        reason = self._change(links)
        if reason and self._change([]):
            return dict.fromkeys(links, UNREPEATABLE)
        return self._bisect(links, reason)

    def _bisect(self, links: list[chainer.Link], reason: str | None) -> Obstacles:
        if reason is None:
            return {}
        found: Obstacles = {}
        for half in (links[: len(links) // 2], links[len(links) // 2 :]) if len(links) > 1 else ():
            found.update(self._bisect(half, self._change(half)))
        return found or dict.fromkeys(links, reason)

    def _change(self, links: list[chainer.Link]) -> str | None:
        runner = self.runner.variant({link: _stub(link) for link in links}, self.train)
        try:
            with numpy.errstate(all="ignore"):
                actual = _outputs(runner, self.batches)
        except MemoryError:
            raise
        except Exception as error:
            cause = error.__cause__ or error
            return f"the model does more than call it, and fails once it is shared: {cause!r}"
        same = (numpy.array_equal(*pair, equal_nan=True) for pair in zip(actual, self.expected))
        if len(actual) == len(self.expected) and all(same):
            return None
        return "the model reads its W other than by calling it, or asks for its class"


def _stub(link: chainer.Link) -> SharedLinear:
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


def _outputs(runner: Runner, batches: Sequence[Batch]) -> list[numpy.ndarray]:
    return on_host([runner(batch) for batch in batches])
