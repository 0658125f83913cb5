"""Chooses an ``n`` for each layer, from the layers' effect on the outputs."""

import math
from collections.abc import Callable

import chainer
import chainer.links as L

from ..calibration.calibration import Calibration
from ..calibration.goal import check_number
from ..calibration.progress import Progress
from ..conversion import host_params
from ..fitting.layer import Fitter
from ..link import SharedLinear
from ..model import eligibility
from ..model.ties import count_parameters
from ..model.walk import naming, own_params, paths_of
from . import budget, sensitivity

EFFORT = 0.03  # of a pattern search, for a layer that is only being tried


class Planner:
    """Which dense links are free to be shared, and why the others are not.

    ``ratio`` is the least that the parameters must shrink by. ``fixed`` links have their ``n``.
    """

    def __init__(self, model: chainer.Link, ratio: float, fixed: dict[chainer.Link, int]) -> None:
        if not 1 <= check_number("ratio", ratio) < math.inf:
            raise ValueError(f"ratio must be at least 1, as in 10 for a tenth, not {ratio}")
        self.model, self.ratio, self.fixed, self.paths = model, ratio, fixed, paths_of(model)
        linear = (link for link in self.paths if isinstance(link, (L.Linear, SharedLinear)))
        self.free = [link for link in linear if link not in fixed]
        self.obstacles: eligibility.Obstacles = {}
        self.rule_out(eligibility.obstacles(model, self.free, L.Linear))

    def rule_out(self, obstacles: eligibility.Obstacles) -> None:
        """Raises as soon as the ratio is out of reach."""
        self.obstacles.update({link: obstacles[link] for link in self.free if link in obstacles})
        self.free = [link for link in self.free if link not in obstacles]
        self.room = self._room()

    def measure(self, calibration: Calibration, bar: Progress) -> Callable[[float], dict]:
        """Returns a function from an acceptable error to the ``n`` for each free link."""
        found, obstacles = sensitivity.measure(calibration, self.free) if self.free else ({}, {})
        self.rule_out(obstacles)
        links = bar.track(self.free, "trying", len(self.free), 0.4)
        options = [self._options(link, found.pop(link)) for link in links]
        # A cost is a sum over the batches, and an error is a mean.
        return lambda error: dict(
            zip(self.free, budget.choose(options, self.room, error * calibration.steps))
        )

    def _options(self, link: chainer.Link, found: sensitivity.Sensitivity) -> budget.Options:
        with naming(self.paths[link]):
            fitter = Fitter(*host_params(link), found.inputs.rows)
        measure = budget.cost_meter(fitter, *found.probes(), EFFORT)
        return budget.estimate(link.W.shape, self.room, measure)

    def _room(self) -> int:
        """The weights left for the links that are free to choose."""
        total = count_parameters(self.model)
        smallest = {link: n for link, n in self.fixed.items() if n > 1}
        smallest.update({link: link.W.shape[1] for link in self.free})
        saved = {it: it.W.size - budget.size_at(it.W.shape, n) for it, n in smallest.items()}
        least, allowed = total - sum(saved.values()), int(total / self.ratio)
        if least > allowed:
            raise ValueError(
                f"ratio {self.ratio:g} is out of reach; the best possible is "
                f"{math.floor(100 * total / least) / 100:g}, with {least:,} of {total:,} "
                f"parameters left. The most are in {self._largest(saved)}. "
                "cluster_weights shrinks the file of any model"
            )
        return allowed - least + sum(link.W.size - saved[link] for link in self.free)

    def _largest(self, saved: dict[chainer.Link, int]) -> str:
        left = {
            link: sum(p.size for p in own_params(link, False)) - saved.get(link, 0)
            for link in self.paths
        }
        why = {
            **dict.fromkeys(self.free, "with one weight for each output"),
            **{link: f"which n_shares holds at {n}" for link, n in self.fixed.items()},
            **{link: f"which stays as it is: {why}" for link, why in self.obstacles.items()},
        }
        return "; ".join(
            f"{self.paths[link]} ({type(link).__name__}, {left[link]:,}), "
            + why.get(link, "which is not an L.Linear")
            for link in sorted(left, key=left.__getitem__, reverse=True)[:3]
            if left[link]
        )
