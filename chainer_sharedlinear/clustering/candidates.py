"""The parameters that clustering may round, and why the others stay exact."""

import itertools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import chainer
import numpy

from ..calibration.calibration import Calibration
from ..calibration.progress import Progress, log
from ..calibration.samples import Batch
from ..model.copying import clone
from ..model.outputs import on_host
from ..model.recording import unmeasured, watch
from ..model.ties import Place, tied_groups, total_gradient
from ..sharing.sensitivity import NO_GRADIENT, NOT_FINITE, UNMEASURED
from . import attached_grids
from .grid import ENTRY_BYTES, Grid, matrix_shape
from .rounding import Curvature, Rounder, has_few_values, lossless_grid

type Grids = dict[str, Grid]  # by the parameters' paths
PROBES, MOST_PROBES = 48, 200  # batches that are backpropagated
MOST_EPOCHS = 4  # if x has fewer batches than PROBES
NOT_SMALLER = "it would not get smaller on disk"


class Candidates:
    """Works on ``small``, a copy of the model. A tied array goes by its first holder's path."""

    def __init__(self, model: Any, skip: Iterable[Any], bar: Progress) -> None:
        skipped, self.bar = _skipped(model, skip), bar
        self.small = clone(model)
        self.earlier: Grids = {}  # of weights that are on a grid as they come
        self.lossless: Grids = {}
        self.rounders: dict[str, Rounder] = {}
        self._reasons: dict[str, str] = {}
        self._groups = {group[0].path: group for group in tied_groups(self.small)}
        self._originals = {group[0].path: group[0].param for group in tied_groups(model)}
        self._exact_bytes: dict[str, float] = {}
        self._matrices: dict[str, numpy.ndarray] = {}
        for group in tied_groups(model):
            self._consider(group, any(id(place.param) in skipped for place in group))

    def _consider(self, group: list[Place], is_skipped: bool) -> None:
        path, (array,) = group[0].path, on_host(group[0].param)
        W, found = array.reshape(matrix_shape(array.shape)), attached_grids.find(group)
        if found:
            self.earlier[path] = found[1]
        elif is_skipped:
            self.leave(path, "skip= names it")
        elif W.dtype.kind != "f" or min(W.shape) < 2 or W.nbytes < ENTRY_BYTES:
            self._reasons[path] = NOT_SMALLER  # each value of a vector would need its own step
            log.info("%s stays exact: %s", path, NOT_SMALLER)
        elif not numpy.isfinite(W).all():
            self.leave(path, "it is not finite")
        elif has_few_values(W):
            self.leave(path, "it has only a few distinct values")
            grid = lossless_grid(W)
            if grid is not None and grid.nbytes < _deflated_bytes(W):
                self.lossless[path] = grid
        else:
            self._matrices[path] = W

    def leave(self, path: str, reason: str) -> None:
        self._reasons[path] = reason
        self.rounders.pop(path, None)
        self.bar.say(f"{path} stays exact: {reason}")

    def measure(self, calibration: Calibration) -> None:
        """Learn from the gradients how much each weight matters."""
        groups = {it[0].path: it for it in tied_groups(calibration.reference.model)}
        found = {path: Curvature(W.shape) for path, W in self._matrices.items()}
        epochs = min(math.ceil(PROBES / calibration.steps), MOST_EPOCHS) if found else 0
        count = min(epochs * calibration.steps, MOST_PROBES)
        batches = itertools.chain.from_iterable(map(calibration.training, range(epochs)))
        rng = numpy.random.default_rng(0)
        for batch in self.bar.track(itertools.islice(batches, count), "measuring", "batch", count):
            self._add_batch(calibration, batch, {path: groups[path] for path in found}, found, rng)
        for path in list(found):
            curvature = found.pop(path)
            if not numpy.isfinite(curvature.rows.sum()):
                self.leave(path, NOT_FINITE)
            elif not curvature.rows.any():
                self.leave(path, NO_GRADIENT)
            else:
                self.rounders[path] = Rounder(self._matrices[path], curvature, count)
        self._exact_bytes = {path: _deflated_bytes(it.W) for path, it in self.rounders.items()}

    def _add_batch(
        self,
        calibration: Calibration,
        batch: Batch,
        groups: dict[str, list[Place]],
        found: dict[str, Curvature],
        rng: numpy.random.Generator,
    ) -> None:
        outputs, calls = watch(calibration.reference, batch, backprop=True)
        calibration.check_outputs(batch, outputs)
        params = {id(it.param): it.param for group in groups.values() for it in group}
        gradients, probe = calibration.gradients(outputs, list(params.values()), rng)
        by_id, hidden = (
            dict(zip(params, gradients)),
            unmeasured(outputs, calls, [y for y, _ in probe]),
        )
        for path, group in groups.items():
            g = total_gradient(group, by_id)
            if any(place.param.node in hidden for place in group):
                self.leave(path, UNMEASURED)
                del found[path]
            elif g is not None:
                with numpy.errstate(all="ignore"):
                    found[path].add(on_host(g)[0].reshape(self._matrices[path].shape), rng)
                if not numpy.isfinite(found[path].rows.sum()):
                    calibration.blame(batch)

    def round(self, error: float) -> Grids:
        """The grids that are estimated to add ``error`` in all, where they save bytes."""
        each = error / sum(rounder.W.size for rounder in self.rounders.values())
        items = self.bar.track(self.rounders.items(), "rounding", "array", len(self.rounders))
        grids = ((path, rounder.round(each)) for path, rounder in items)
        return {path: it for path, it in grids if it and it.nbytes < self._exact_bytes[path]}

    def put(self, grids: Grids) -> None:
        """Give ``small`` these grids' values, and the original's elsewhere."""
        for path in self._matrices:
            place = self._groups[path][0]
            if path in grids:
                attached_grids.assign(place, grids[path])
            else:
                place.param.copydata(self._originals[path])

    def finish(self, grids: Grids) -> None:
        """Make ``grids`` final. Raises if nothing is clustered then."""
        for path in [path for path in self.rounders if path not in grids]:
            self.leave(path, NOT_SMALLER)
        if not (grids or self.earlier or self.lossless):
            largest = sorted(self._reasons, key=lambda path: -self._originals[path].size)[:3]
            reasons = "; ".join(f"{path} stays exact: {self._reasons[path]}" for path in largest)
            raise ValueError(
                f"there is nothing to cluster. {reasons or 'The model has no weights'}"
            )
        self.put(grids)
        for path in self._reasons:
            for place in self._groups[path]:
                attached_grids.detach(place)
        for path, grid in self.lossless.items():
            attached_grids.attach(self._groups[path][0], grid)


def _skipped(model: chainer.Link, skip: Any) -> set[int]:
    """The ids of the parameters that ``skip`` names, directly or through a link above them."""
    named = {**dict(model.namedlinks()), **dict(model.namedparams())}
    found: set[int] = set()
    for key in [skip] if isinstance(skip, (str, chainer.Link, chainer.Variable)) else skip:
        item = named.get(key) if isinstance(key, str) else key
        if item is None:
            raise ValueError(f"skip names {key!r}, but the model's paths are {list(named)}")
        if not any(item is it for it in named.values()):
            raise ValueError(f"skip names a {type(key).__name__} that is not in the model")
        found.update(map(id, item.params() if isinstance(item, chainer.Link) else [item]))
    return found


def _deflated_bytes(W: numpy.ndarray) -> float:
    """About what ``W`` takes in a file as it is, judged from some of its rows."""
    sample = W[:: W.nbytes // 2**18 + 1]
    return len(zlib.compress(sample.tobytes())) * len(W) / len(sample)
