"""Rounds the weights of any model to a grid, so that its file is small."""

import math
from collections.abc import Iterable
from typing import Any

import chainer

from ..calibration.calibration import Calibration
from ..calibration.comparison import Comparison
from ..calibration.goal import DEFAULT_ERROR, check_number, conclude, error_goal
from ..calibration.losses import LossSpec
from ..calibration.progress import Progress
from ..calibration.search import Scan, worst
from ..checks import check_link
from ..model.running import Forward
from .quantizer import PROBES, Grids, Quantizer

ACTIVATIONS = 2**31  # bytes, over all the samples that are fitted
TRIES = 10


def cluster_weights[Model: chainer.Link](
    model: Model,
    x: Any = None,
    *,
    max_error: float | None = None,
    bits: float | None = None,
    skip: Iterable[str | chainer.Link | chainer.Parameter] = (),
    loss: LossSpec = None,
    forward: Forward = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Model:
    """Return a copy of ``model`` whose weights :func:`save_shared` stores in a few bits each.

    This is post-training quantization. Gradients set each weight's step, and a search on held-out
    samples sets the size. The copy has the same links and ordinary parameters, so its memory and
    speed are the same.

    Args:
        model: A trained model. It is left alone. Weights that are clustered already stay so.
        x: Typical inputs, as in :func:`share_weights`. They are required.
        max_error: The most error on new inputs like ``x``. Without ``bits``, it is 0.003.
        bits: Instead, the most that the clustered weights may average in the file, from 1 to 16.
        skip: Parameters and links that stay exact, or their paths.
        loss: As in :func:`share_weights`.
        forward: As in :func:`share_weights`.
        batch_size: As in :func:`share_weights`.
        progress: As in :func:`share_weights`.

    Example:
        >>> import numpy as np
        >>> from chainer_sharedlinear import summary
        >>> model, x = chainer.links.Linear(200, 300), np.random.randn(500, 200).astype("f")
        >>> small = cluster_weights(model, x, max_error=0.01)
        >>> summary(small).layers[0].bits < 5
        True
    """
    check_link("model", model)
    if x is None:
        raise TypeError(
            "cluster_weights needs samples, since without them even 8 bits can ruin a model "
            "unnoticed; pass a hundred or more typical inputs, as in cluster_weights(model, x)"
        )
    max_error = error_goal(max_error, bits=bits)
    if bits is not None and not 1 <= check_number("bits", bits) <= 16:
        raise ValueError(f"bits must be from 1 to 16, not {bits!r}")
    with Progress(progress) as bar:
        quantizer, found = Quantizer(model, skip, bar), None
        calibration = Calibration(
            model,
            x,
            loss,
            forward,
            batch_size,
            activations=ACTIVATIONS,
            least_steps=PROBES,
            for_bound=max_error is not None,
        )
        quantizer.measure(calibration)
        if max_error is not None:
            grids, found = _coarsest_within(max_error, quantizer, calibration)
            quantizer.finish(grids, f"max_error={max_error:g}")
        elif bits is not None:
            quantizer.finish(_finest_within(bits, quantizer), f"bits={bits:g}")
        conclude(calibration, quantizer.small, found, bar)
    return quantizer.small


def _coarsest_within(
    max_error: float, quantizer: Quantizer, calibration: Calibration
) -> tuple[Grids, Comparison]:
    runner = calibration.runner(quantizer.small)

    def measure(grids: Grids) -> Comparison:
        quantizer.put(grids)
        return calibration.compare(runner)

    unrounded = measure({})
    if not unrounded.at_most <= max_error:
        raise ValueError(
            f"the error is {unrounded.at_most:.3g} before any weight is rounded, so "
            f"max_error={max_error:g} is out of reach; a loss must be 0 for equal outputs"
        )
    while quantizer.open:
        best, scan = None, Scan(max_error, max_error, enough=0.9, tries=TRIES)
        for estimate in scan:
            found = measure(grids := quantizer.round(estimate))
            if scan.report(found.at_most):
                best = grids, found
            elif scan.is_stuck:
                break
        if best is not None:
            return best
        # A gradient is local, and may have missed a cliff.
        culprit, _ = worst(list(grids.items()), lambda some: measure(dict(some)).at_most)
        quantizer.leave(culprit, "rounding it costs far more than its gradient shows")
    return {}, unrounded


def _finest_within(bits: float, quantizer: Quantizer) -> Grids:
    if not quantizer.open:
        earlier = {it: it.grid for it in quantizer.arrays if it.grid and not it.reason}
        if earlier and _average_bits(earlier) > bits:
            raise ValueError(
                f"the model is clustered already, at {_average_bits(earlier):.2f} bits; "
                f"for {bits:g}, start from the original"
            )
        return {}
    # Each further bit halves the steps, and quarters the error.
    best, least = None, math.inf
    scan = Scan(4 ** (bits - 4) / DEFAULT_ERROR, 2**bits, enough=0.97, tries=2 * TRIES, slope=0.5)
    for precision in scan:
        grids = quantizer.round(1 / precision)
        least = min(least, _average_bits(grids))
        if scan.report(2 ** _average_bits(grids)):
            best = grids
    if best is None and least < math.inf:
        raise ValueError(f"bits={bits:g} is out of reach; so few weights take at least {least:.2f}")
    return best or {}


def _average_bits(grids: Grids) -> float:
    count = sum(grid.size for grid in grids.values())
    return 8 * sum(grid.nbytes for grid in grids.values()) / count if count else math.inf
