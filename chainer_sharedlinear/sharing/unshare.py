"""Converts the layers of a whole model, from shared back to dense."""

import itertools
from typing import Any

import chainer

from ..calibration.calibration import Calibration
from ..checks import warn
from ..link import SharedLinear
from ..model import eligibility
from ..model.copying import clone
from ..model.running import Forward
from ..model.walk import paths_of
from . import stand_ins
from .mentions import RUN, possible_reads

BATCHES = 10  # that the outputs are compared on


def unshare_weights[Model: chainer.Link](
    model: Model, x: Any = None, *, forward: Forward = None, batch_size: int | None = None
) -> Model:
    """Return a copy of ``model`` with the same outputs, and ``L.Linear`` for each shared link.

    A dense link has a wider ``W``, so a model that reads a shared link's ``W`` is refused.

    Args:
        model: Any model. It is left alone.
        x: Typical inputs, as in :func:`share_weights`, to check the outputs on. Without them, a
            model is refused if one of its methods names both a shared link and ``W``.
        forward: As in :func:`share_weights`.
        batch_size: As in :func:`share_weights`.
    """
    paths = paths_of(model)
    shared = [link for link in paths if isinstance(link, SharedLinear)]
    eligibility.refuse(eligibility.obstacles(model, shared, SharedLinear), model)
    dense = {link: link.to_linear() for link in shared}
    if x is None:
        advice = "; to check that by a run, pass samples, as in unshare_weights(model, x)"
        found = {link: it + advice for link, it in possible_reads(model, shared).items()}
        eligibility.refuse(found, model)
    else:
        calibration = Calibration(model, x, None, forward, batch_size)
        batches = list(itertools.islice(calibration.everything(), BATCHES))
        found = stand_ins.find_obstacles(
            calibration.reference, shared, batches, lambda link: clone(dense[link])
        )
        eligibility.refuse(found, model)
        for link, reason in possible_reads(model, shared, besides=RUN).items():
            warn(f"{paths[link]} gets a wider W, and the outputs on x stay the same, but {reason}")
    return clone(model, dense)
