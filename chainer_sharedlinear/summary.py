"""Reports a model's sizes, and how it compares with its original."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Any

import chainer

from .calibration.calibration import Calibration
from .calibration.losses import LossSpec
from .calibration.samples import Batch
from .checks import check_link
from .files.save import file_bytes
from .model.outputs import on_host
from .model.running import Forward, Runner
from .report import Report

TIMED_BATCHES, TIMED_ROUNDS = 3, 3


def summary(
    small: chainer.Link,
    model: chainer.Link | None = None,
    x: Any = None,
    *,
    loss: LossSpec = None,
    forward: Forward = None,
    batch_size: int | None = None,
) -> Report:
    """Return a :class:`Report` on ``small``, which prints as a table.

    Args:
        small: Any model.
        model: Its original. This adds the size of the original's file.
        x: Inputs, as in :func:`share_weights`, but ideally new ones. This adds the outputs' error
            and agreement, and each model's time.
        loss: As in :func:`share_weights`.
        forward: As in :func:`share_weights`.
        batch_size: As in :func:`share_weights`.

    Example:
        >>> from chainer_sharedlinear import SharedLinear
        >>> report = summary(SharedLinear(784, 100, n_shares=8))
        >>> report.layers
        [Layer(path='/', kind='SharedLinear', n=8, parameters=9900, bits=32)]
    """
    check_link("model", small)
    report = Report.of(small)
    if model is not None:
        check_link("model", model)
    if x is not None:
        if model is None:
            raise TypeError("x is for comparing two models, as in summary(small, model, x)")
        calibration = Calibration(model, x, loss, forward, batch_size)
        runners = calibration.runner(small), calibration.reference
        comparison = calibration.compare(runners[0], calibration.everything())
        report = report.measured(comparison, calibration.loss.name)
        batches = list(itertools.islice(calibration.training(), TIMED_BATCHES))
        rounds = [[_seconds(runner, batches) for runner in runners] for _ in range(TIMED_ROUNDS)]
        report.seconds, report.original_seconds = map(min, zip(*rounds))
    with contextlib.suppress(ValueError):  # save_shared refuses a model that saves Python objects
        report.file_bytes = file_bytes(small)
        report.original_file_bytes = None if model is None else file_bytes(model)
    return report


def _seconds(runner: Runner, batches: Sequence[Batch]) -> float:
    total = 0.0
    for batch in batches:
        with runner.prepared(batch) as run:
            start = time.perf_counter()
            on_host(run())  # which waits for a GPU
            total += time.perf_counter() - start
    return total / len(batches)
