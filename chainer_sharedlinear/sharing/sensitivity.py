"""One pass over the samples, which shows how much each linear link's outputs matter."""

from collections.abc import Sequence
from typing import Any

import chainer
import numpy

from ..calibration.calibration import Calibration
from ..calibration.coverage import RARE, Coverage
from ..conversion import as_rows
from ..fitting.least_squares import most_rows
from ..model.eligibility import Obstacles
from ..model.gradients import NO_GRADIENT, NOT_FINITE, UNMEASURED
from ..model.outputs import on_host
from ..model.recording import Call
from .reservoir import Reservoir, affordable_rows

VECTORS = 2  # sent back from the outputs
MOST_PROBES = 1536  # rows on which a trial fit is judged
FITTED = 3  # rows that a trial is fitted on, for each of those


class Sensitivity:
    """Rows of one link's inputs, and other rows with the gradients at their outputs."""

    def __init__(self, link: chainer.Link, probes: int) -> None:
        self.out_size, self.width = link.W.shape
        self.inputs = Reservoir(min(FITTED * probes, most_rows(self.width)))
        self._probes, self._seen = Reservoir(probes), 0

    def add(self, call: Call, gradients: Sequence[Any]) -> None:
        x = as_rows(self.width, *call.args, **call.kwargs)
        probed = (self._seen + numpy.arange(len(x))) % (FITTED + 1) == 0
        self._seen += len(x)
        self.inputs.add(x[~probed] if self._seen > 1 else x)
        zeros = numpy.zeros((len(x), self.out_size), numpy.float32)
        g = [zeros if g is None else on_host(g)[0].reshape(zeros.shape) for g in gradients]
        rows = numpy.hstack([part[probed] for part in (x, *g)])
        self._probes.add(rows.astype(numpy.promote_types(x.dtype, numpy.float32), copy=False))

    def probes(self) -> tuple[numpy.ndarray, numpy.ndarray]:
        """Inputs, and gradients scaled so that a mean over these rows is a sum over all."""
        x, g = numpy.hsplit(self._probes.rows, [self.width])
        return x, g.reshape(len(g), VECTORS, self.out_size) * self._seen**0.5


def measure(
    calibration: Calibration, links: Sequence[chainer.Link]
) -> tuple[dict[chainer.Link, Sensitivity], Obstacles]:
    row = sum((FITTED + 1) * it.W.shape[1] + VECTORS * len(it.W) for it in links)
    probes = min(MOST_PROBES, affordable_rows(row * max(4, *(it.W.dtype.itemsize for it in links))))
    found, rng = {link: Sensitivity(link, probes) for link in links}, numpy.random.default_rng(0)
    obstacles: Obstacles = {}
    coverage = Coverage()
    for batch in calibration.training():
        passes = [calibration.probe(batch, rng, found) for _ in range(VECTORS)]
        coverage.add(batch, passes[0])
        for same_calls in zip(*(it.of_calls for it in passes)):
            (call, *_), gradients = zip(*same_calls)
            found[call.link].add(call, gradients)
        obstacles.update({it: UNMEASURED for it in links if id(it.W) in passes[0].unmeasured})
    for link, sensitivity in found.items():
        g = sensitivity.probes()[1] if sensitivity.inputs.seen else numpy.zeros(1)
        if not g.any():
            obstacles.setdefault(link, NO_GRADIENT)
        elif not numpy.isfinite(g).all() and numpy.isfinite(sensitivity.inputs.rows).all():
            obstacles.setdefault(link, NOT_FINITE)
        elif coverage.is_rare(id(link.W)):
            obstacles.setdefault(link, RARE)
    return {link: it for link, it in found.items() if link not in obstacles}, obstacles
