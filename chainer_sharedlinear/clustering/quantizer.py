"""Rounds a model's arrays at any precision, and knows why some stay exact."""

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import chainer
import numpy

from ..calibration.calibration import Calibration
from ..calibration.coverage import RARE, Coverage
from ..calibration.progress import Progress
from ..model.copying import clone
from ..model.gradients import NO_GRADIENT, NOT_FINITE, UNMEASURED, Gradients
from ..model.outputs import on_host
from ..model.ties import Place, tied_groups, total_gradient
from . import attached_grids
from .grid import ENTRY_BYTES, Grid, matrix_shape
from .rounding import Curvature, Rounder, has_few_values, lossless_grid

PROBES, MOST_PROBES = 48, 200  # batches that are backpropagated
MOST_EPOCHS = 4  # if x has fewer batches than PROBES
NOT_SMALLER = "it would not get smaller on disk"


@dataclasses.dataclass(eq=False)
class Weights:
    """One array. Until it has a ``reason`` to stay exact or a final ``grid``, it is open."""

    theirs: list[Place]  # the parameters that hold it in the original
    ours: list[Place]  # and in the copy
    matrix: numpy.ndarray
    reason: str | None = None
    grid: Grid | None = None
    curvature: Curvature | None = None
    rounder: Rounder | None = None

    @property
    def path(self) -> str:
        return self.ours[0].path

    @functools.cached_property
    def exact_bytes(self) -> float:
        """About what it takes in a file as it is, judged from some of its rows."""
        sample = self.matrix[:: self.matrix.nbytes // 2**18 + 1]
        return len(zlib.compress(sample.tobytes())) * len(self.matrix) / len(sample)


type Grids = dict[Weights, Grid]


class Quantizer:
    """Works on ``small``, a copy of the model."""

    def __init__(self, model: Any, skip: Iterable[Any], bar: Progress) -> None:
        skipped, self.bar = _skipped(model, skip), bar
        self.small, self.arrays = clone(model), []
        for theirs, ours in zip(tied_groups(model), tied_groups(self.small)):
            (array,) = on_host(theirs[0].param)
            self.arrays.append(Weights(theirs, ours, array.reshape(matrix_shape(array.shape))))
            self._consider(self.arrays[-1], any(id(it.param) in skipped for it in theirs))

    @property
    def open(self) -> list[Weights]:
        return [it for it in self.arrays if it.reason is None and it.grid is None]

    def _consider(self, weights: Weights, is_skipped: bool) -> None:
        W, earlier = weights.matrix, attached_grids.find(weights.theirs)
        if earlier:
            weights.grid = earlier[1]
        elif min(W.shape) < 2:  # each value of a vector would need its own step
            weights.reason = NOT_SMALLER
        elif is_skipped:
            self.leave(weights, "skip= names it")
        elif W.dtype.kind != "f" or W.nbytes < ENTRY_BYTES:
            self.leave(weights, NOT_SMALLER)
        elif not numpy.isfinite(W).all():
            self.leave(weights, "it is not finite")
        elif has_few_values(W):
            self.leave(weights, "it has only a few distinct values")
            grid = lossless_grid(W)
            weights.grid = grid if grid and grid.nbytes < weights.exact_bytes else None

    def leave(self, weights: Weights, reason: str) -> None:
        weights.reason, weights.curvature, weights.rounder = reason, None, None
        weights.ours[0].param.copydata(weights.theirs[0].param)
        self.bar.say(f"{weights.path} stays exact: {reason}")

    def measure(self, calibration: Calibration) -> None:
        """Learn from the gradients how much each weight matters."""
        epochs = min(math.ceil(PROBES / calibration.steps), MOST_EPOCHS) if self.open else 0
        count = min(epochs * calibration.steps, MOST_PROBES)
        batches = itertools.chain.from_iterable(map(calibration.training, range(epochs)))
        rng, coverage = numpy.random.default_rng(0), Coverage()
        for batch in self.bar.track(itertools.islice(batches, count), "measuring", count, 0.4):
            coverage.add(batch, gradients := calibration.probe(batch, rng))
            if not self._add(gradients, rng):
                calibration.blame(batch)
        for it in self.open:
            if it.curvature is None or not it.curvature.rows.any():
                self.leave(it, NO_GRADIENT)
            elif all(coverage.is_rare(id(place.param)) for place in it.theirs):
                self.leave(it, RARE)
            else:
                it.rounder, it.curvature = Rounder(it.matrix, it.curvature), None

    def _add(self, gradients: Gradients, rng: numpy.random.Generator) -> bool:
        """Returns whether they were finite."""
        are_finite = True
        for it in self.open:
            g = total_gradient(it.theirs, gradients.of_params)
            if any(id(place.param) in gradients.unmeasured for place in it.theirs):
                self.leave(it, UNMEASURED)
            elif g is not None:
                transposed = all(id(place.param) in gradients.transposed for place in it.theirs)
                it.curvature = it.curvature or Curvature(it.matrix.shape, transposed)
                with numpy.errstate(all="ignore"):
                    it.curvature.add(on_host(g)[0].reshape(it.matrix.shape), rng)
                if not numpy.isfinite(it.curvature.rows.sum()):
                    self.leave(it, NOT_FINITE)
                    are_finite = False
        return are_finite

    def round(self, error: float) -> Grids:
        """The grids that are estimated to add ``error`` in all, where they save bytes."""
        each = error / sum(it.matrix.size for it in self.open)
        arrays = self.bar.track(self.open, "rounding", len(self.open), 0.35)
        grids = ((it, it.rounder.round(each)) for it in arrays if it.rounder)
        return {it: grid for it, grid in grids if grid and grid.nbytes < it.exact_bytes}

    def put(self, grids: Grids) -> None:
        """Give ``small`` these grids' values, and the original's elsewhere."""
        for it in self.open:
            if it in grids:
                attached_grids.assign(it.ours[0], grids[it])
            else:
                it.ours[0].param.copydata(it.theirs[0].param)

    def finish(self, grids: Grids, goal: str) -> None:
        """Make ``grids`` final. Raises if nothing is clustered then."""
        self.put(grids)
        for it in self.open:
            it.grid = grids.get(it)
            if it.grid is None:
                self.leave(it, f"at {goal}, {NOT_SMALLER}")
        for it in self.arrays:
            for place in it.ours if it.reason else ():
                attached_grids.detach(place)
            if it.reason and it.grid:
                attached_grids.attach(it.ours[0], it.grid)
            if it.grid:
                bits, unseen = 8 * it.grid.nbytes / it.grid.size, it.rounder and it.rounder.unseen
                rows = f", and no sample reached {unseen:.0%} of its rows" if unseen else ""
                self.bar.say(f"{it.path} takes {bits:.1f} bits a weight{rows}")
        if not any(it.grid for it in self.arrays):
            largest = sorted(self.arrays, key=lambda it: -it.matrix.size)[:3]
            reasons = "; ".join(f"{it.path} stays exact: {it.reason}" for it in largest)
            raise ValueError(
                f"there is nothing to cluster. {reasons or 'The model has no weights'}"
            )


def _skipped(model: chainer.Link, skip: Any) -> set[int]:
    """The ids of the parameters that ``skip`` names, directly or through a link above them."""
    keys = [skip] if isinstance(skip, (str, chainer.Link, chainer.Variable)) else skip
    if not isinstance(keys, Iterable):
        raise TypeError(f"skip must list links, parameters or their paths, not {skip!r}")
    named = {**dict(model.namedlinks()), **dict(model.namedparams())}
    found: set[int] = set()
    for key in keys:
        item = named.get(key) if isinstance(key, str) else key
        if item is None:
            raise ValueError(f"skip names {key!r}, but the model's paths are {list(named)}")
        if not any(item is it for it in named.values()):
            raise ValueError(f"skip names a {type(key).__name__} that is not in the model")
        found.update(map(id, item.params() if isinstance(item, chainer.Link) else [item]))
    return found
