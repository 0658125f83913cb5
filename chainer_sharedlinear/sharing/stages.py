"""Converts links in the order of their calls, each making up for the error of those before it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import chainer
import numpy

from ..calibration.calibration import Calibration
from ..conversion import as_rows, host_params, shared_replacement
from ..fitting.layer import Fitter
from ..fitting.least_squares import most_rows
from ..link import SharedLinear
from ..model.recording import watch
from ..model.running import Batch, Runner
from ..model.walk import naming, paths_of
from .reservoir import Reservoir, affordable_rows

STAGES = 10  # at most; each runs two models over the samples
FULL_SEARCHES = 8  # the effort that all the links share
LEAST_EFFORT = 0.1


def convert(
    calibration: Calibration, ns: Mapping[chainer.Link, int]
) -> Iterator[tuple[chainer.Link, SharedLinear]]:
    """Each link in ``ns``, with its replacement."""
    runner, links, paths = calibration.reference, list(ns), paths_of(calibration.model)
    converted: dict[chainer.Link, SharedLinear] = {}
    for number in range(STAGES):
        stage = links[len(links) * number // STAGES : len(links) * (number + 1) // STAGES]
        runners = [runner.variant(converted), runner] if converted and stage else [runner]
        inputs = _inputs(runners, calibration.training(), stage) if stage else {}
        for link in stage:
            with naming(paths[link]):
                if not inputs[link].seen:
                    raise ValueError("it got no samples from x")
                rows = numpy.hsplit(inputs.pop(link).rows, len(runners))
                fitter = Fitter(*host_params(link), *rows)
            del rows
            layout = fitter.search(ns[link], min(1, max(FULL_SEARCHES / len(ns), LEAST_EFFORT)))
            converted[link] = shared_replacement(SharedLinear, link, fitter, layout)
            del fitter
            yield link, converted[link]


def _inputs(
    runners: list[Runner], batches: Iterable[Batch], links: Sequence[chainer.Link]
) -> dict[chainer.Link, Reservoir]:
    """Each link's inputs in the first model, and beside them those in the second, if any."""
    rows = affordable_rows(len(runners) * sum(link.W.array[0].nbytes for link in links))
    kept = {link: Reservoir(min(rows, most_rows(link.W.shape[1]))) for link in links}
    for batch in batches:
        given = [_given(runner, batch, links) for runner in runners]
        for link in links:
            calls = [by_link[link] for by_link in given]
            if [x.shape for x in calls[0]] != [x.shape for x in calls[-1]]:
                calls = [calls[0]] * len(calls)  # the two models took different paths
            for parts in zip(*calls):
                kept[link].add(numpy.hstack(parts))
    return kept


def _given(
    runner: Runner, batch: Batch, links: Sequence[chainer.Link]
) -> dict[chainer.Link, list[numpy.ndarray]]:
    given: dict[chainer.Link, list[numpy.ndarray]] = {link: [] for link in links}
    for call in watch(runner, batch, given)[1]:
        given[call.link].append(as_rows(call.link.W.shape[1], *call.args, **call.kwargs))
    return given
