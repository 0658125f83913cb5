"""Converts the layers of a whole model from dense to shared."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import chainer
import chainer.links as L

from ..calibration.calibration import Calibration
from ..calibration.comparison import Comparison
from ..calibration.goal import conclude, error_goal
from ..calibration.losses import LossSpec
from ..calibration.progress import Progress
from ..calibration.search import Scan
from ..checks import check_count, warn
from ..fitting.search import check_allowed
from ..layout import Layout
from ..link import SharedLinear
from ..model import eligibility
from ..model.copying import clone
from ..model.running import Forward
from ..model.ties import count_parameters
from ..model.walk import naming, paths_of
from . import stages, stand_ins
from .mentions import RUN, possible_reads
from .planning import Planner

type Shares = dict[chainer.Link, int]  # each link's n
TRIES = 5  # conversions, in the search for max_error


def share_weights[Model: chainer.Link](
    model: Model,
    x: Any,
    n_shares: Mapping[str | chainer.Link, int] | None = None,
    *,
    ratio: float | None = None,
    max_error: float | None = None,
    loss: LossSpec = None,
    forward: Forward = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Model:
    """Return a copy of ``model`` in which some ``L.Linear`` links are ``SharedLinear``.

    State the size, with ``n_shares`` or ``ratio``, or else the error. Each link is fitted to give
    the outputs that it had in ``model``, in test mode. A part of ``x`` is held out for validation.

    Args:
        model: A trained model. It is left alone.
        x: Typical inputs: an array or list for ``model(x)``, a tuple for ``model(*x)``, a dict
            for ``model(**x)``, a dataset, or any iterable of batches.
        n_shares: Links, or their paths in ``model.namedlinks()``, each with its ``n``. With 1,
            a link stays an ``L.Linear``.
        ratio: Convert other links too, until at most ``1 / ratio`` of the parameters are left.
        max_error: Find the smallest model with at most this error on new inputs like ``x``.
            If no size is stated, it is 0.003.
        loss: The error: ``"squared"``, ``"softmax"`` for logits, or ``loss(ours, model's)``.
            By default ``"softmax"`` for an ``L.Classifier``, and ``"squared"`` otherwise.
        forward: ``forward(model, batch)`` runs the model and returns its outputs. From a dataset
            or a Chainer iterator, ``batch`` is a list of examples.
        batch_size: Samples in one call. By default 100, or fewer if they take much memory.
        progress: Show a bar, and what became of each layer. By default, on a terminal or in a
            notebook.

    Example:
        >>> import numpy as np
        >>> model = chainer.Sequential(L.Linear(8, 60), chainer.functions.relu, L.Linear(60, 5))
        >>> x = np.random.rand(500, 8).astype(np.float32)
        >>> share_weights(model, x, {model[2]: 4})[2].W.shape
        (5, 15)
    """
    ns = _requested(model, {} if n_shares is None else n_shares)
    named = [link for link, n in ns.items() if n > 1]
    only_excludes = max_error is not None and not named
    max_error = error_goal(max_error, n_shares=None if only_excludes else n_shares, ratio=ratio)
    planner = None
    if ratio is not None or max_error is not None:
        planner = Planner(model, 1 if ratio is None else ratio, ns)
        planner.rule_out(possible_reads(model, planner.free, besides=RUN))

    with Progress(progress) as bar:
        for_bound, found = max_error is not None, None
        calibration = Calibration(model, x, loss, forward, batch_size, for_bound=for_bound)
        converter = _Converter(calibration, bar)
        converter.vet(named, planner)
        if planner and max_error is not None:
            small, found = converter.smallest_within(max_error, planner.measure(calibration, bar))
        elif planner and sum(link.W.size for link in planner.free) > planner.room:
            small = converter.convert(ns | planner.measure(calibration, bar)(0))
        else:
            small = converter.convert(ns)

        for link, reason in planner.obstacles.items() if planner else ():
            bar.say(f"{paths_of(model)[link]} stays as it is: {reason}")
        for link, path in paths_of(small).items():
            if isinstance(link, SharedLinear):
                bar.say(f"{path} shares each weight among {link.n_shares} inputs")
        conclude(calibration, small, found, bar)
    return small


class _Converter:
    def __init__(self, calibration: Calibration, bar: Progress) -> None:
        self.calibration, self.model, self.bar = calibration, calibration.model, bar
        self.called = calibration.called_links()
        self.batches = list(itertools.islice(calibration.training(), 2))  # for the stand-ins

    def vet(self, named: list[chainer.Link], planner: Planner | None) -> None:
        """Refuse a named link that the model does not just call. Rule a free one out."""
        paths = paths_of(self.model)
        unused = [paths[link] for link in named if link not in self.called]
        if unused:
            raise ValueError(f"the model did not call {unused} on x, so there is nothing to fit on")
        if planner:
            idle = paths.keys() - self.called
            planner.rule_out(dict.fromkeys(idle, "the model did not call it on x"))
        links = named + (planner.free if planner else [])
        found = stand_ins.find_obstacles(self.calibration.reference, links, self.batches)
        eligibility.refuse({link: found[link] for link in named if link in found}, self.model)
        for link, reason in possible_reads(self.model, named, besides=RUN).items():
            warn(f"{paths[link]} is shared as asked, but {reason}")
        if planner:
            planner.rule_out(found)

    def convert(self, ns: Shares) -> Any:
        ns = {link: ns[link] for link in self.called if ns.get(link, 1) > 1}
        converted = stages.convert(self.calibration, ns)
        shared = dict(self.bar.track(converted, "converting", len(ns), 0.6))
        small = clone(self.model, shared)
        # With other values in it, the model may take another path.
        runner, links = self.calibration.runner(small), list(shared.values())
        eligibility.refuse(stand_ins.find_obstacles(runner, links, self.batches), small)
        return small

    def smallest_within(
        self, max_error: float, shares_at: Callable[[float], Shares]
    ) -> tuple[Any, Comparison | None]:
        """The estimates only rank the choices. A conversion and a run show whether one will do."""
        best: tuple[Any, Comparison | None] = clone(self.model), None
        bounds: dict[tuple[int, ...], float] = {}
        scan = Scan(max_error, max_error, enough=0.8, tries=4 * TRIES)
        for ns in map(shares_at, scan):
            key = tuple(ns.values())
            if key in bounds:
                scan.report(bounds[key])
            elif len(bounds) < TRIES:
                small = self.convert(ns)
                found = self.calibration.compare(self.calibration.runner(small))
                bounds[key] = found.at_most
                if scan.report(found.at_most):
                    best = small, found
            else:
                break
        if count_parameters(best[0]) == count_parameters(self.model):
            warn(
                f"no layer could be shared within max_error={max_error:g}; allow more and then "
                "distill, or try cluster_weights"
            )
        return best


def _requested(model: chainer.Link, n_shares: Mapping[Any, int]) -> Shares:
    """Check the whole request before any slow work."""
    if not isinstance(n_shares, Mapping):
        raise TypeError(
            f"n_shares must map paths to integers, or links, as in {{model.l2: 10}}, "
            f"not {n_shares!r}; for a whole model, pass ratio="
        )
    links, paths = dict(model.namedlinks()), paths_of(model)
    chosen: dict[chainer.Link, tuple[str, int]] = {}
    for key, n in n_shares.items():
        path = key if isinstance(key, str) else paths.get(key)
        if path is None:
            raise ValueError(f"n_shares names a {type(key).__name__} that is not in the model")
        if not isinstance(links.get(path), (L.Linear, SharedLinear)):
            valid = [path for path, link in links.items() if isinstance(link, L.Linear)]
            raise ValueError(f"the model has no L.Linear at {path!r}; its paths to one are {valid}")
        with naming(path):
            other, other_n = chosen.setdefault(links[path], (path, check_count("n_shares", n)))
            if n != other_n:
                raise ValueError(f"it is the link at {other}, so it cannot have {n} and {other_n}")

    replaced = [it for it, (_, n) in chosen.items() if n > 1 or isinstance(it, SharedLinear)]
    eligibility.refuse(eligibility.obstacles(model, replaced, L.Linear), model)
    for link in replaced:
        (path, n), width = chosen[link], link.W.shape[1]
        with naming(path):
            Layout(0, n).at_width(width)
            check_allowed(width, n)
    return {link: n for link, (_, n) in chosen.items()}
