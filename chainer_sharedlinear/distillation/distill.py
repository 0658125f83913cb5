"""Tunes a small model, the student, to give the outputs of the original, its teacher."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import chainer
import numpy

from ..calibration.calibration import Calibration
from ..calibration.losses import LossSpec
from ..calibration.progress import Progress
from ..checks import check_count, check_link, warn
from ..clustering import attached_grids
from ..model.copying import clone
from ..model.gradients import Gradients, Seeds, backpropagate
from ..model.running import Batch, Forward, Runner
from ..model.ties import count_parameters
from .tuning import Tuner

RATES = [0.02 / 4**i for i in range(6)]  # Adam's largest step, as a part of a parameter's spread
TRIAL_STEPS = 20


def distill[Model: chainer.Link](
    small: Model,
    model: chainer.Link,
    x: Any,
    *,
    epochs: int = 10,
    loss: LossSpec = None,
    forward: Forward = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Model:
    """Return a copy of ``small`` that is tuned to match the outputs of ``model``.

    It needs no labels, and finds its own learning rate. A tenth of ``x`` is held out, and the
    result is the best there of the start and of each epoch's end, also after Ctrl-C. Both models
    run in test mode, draw the same noise, and are left alone. Clustered weights stay clustered.

    Args:
        small: The model to tune, such as a result of :func:`share_weights`.
        model: The original.
        x: Typical inputs, as in :func:`share_weights`. Batches are drawn along the first axis.
        epochs: Passes over ``x``.
        loss: As in :func:`share_weights`.
        forward: As in :func:`share_weights`.
        batch_size: As in :func:`share_weights`.
        progress: As in :func:`share_weights`.
    """
    check_link("small", small)
    check_link("model", model)
    _check_order(small, model)
    epochs = check_count("epochs", epochs)
    calibration = Calibration(model, x, loss, forward, batch_size, most=math.inf)
    calibration.require_repeatable_samples()
    if not calibration.can_validate:
        raise ValueError(f"x must hold 2 or more {calibration.unit}, to fit on and to check on")
    student = calibration.runner(clone(small))
    with Progress(progress) as bar, chainer.using_config("train", False), student.on_device():
        distiller = _Distiller(calibration, student)
        try:
            if distiller.start:
                distiller.run(epochs, bar)
        except KeyboardInterrupt:
            done = f"{distiller.epochs_done} of {epochs} epochs"
            warn(f"interrupted after {done}; this is the best model so far")
        else:
            if distiller.start and distiller.best == distiller.start:
                warn(
                    f"distilling did not lower the error of {distiller.start:.3g} at any learning "
                    "rate, so the result equals small; more samples or epochs may help"
                )
        distiller.tuner.restart(distiller.best_values)
        bar.say(f"{calibration.error_name}: from {distiller.start:.3g} to {distiller.best:.3g}")
    if distiller.skipped:
        warn(f"{distiller.skipped} steps were skipped, as not finite")
    return student.original


def _check_order(small: chainer.Link, model: chainer.Link) -> None:
    ours, theirs = count_parameters(small), count_parameters(model)
    cause = f"{ours:,} parameters against {theirs:,}" if ours > theirs else None
    if ours == theirs and attached_grids.find_all(model) and not attached_grids.find_all(small):
        cause = "exact weights against clustered ones"
    if cause:
        raise ValueError(
            f"small is the larger model, with {cause}; the order is distill(small, model, x)"
        )


class _Distiller:
    def __init__(self, calibration: Calibration, student: Runner) -> None:
        self.calibration, self.student, self.loss = calibration, student, calibration.loss
        self.epochs_done = self.skipped = 0
        # Divided by its start, the loss has one scale for Adam's eps and for float16.
        self.unit = self._validation_loss()
        self.start = self.best = self._error()
        if not math.isfinite(self.unit + self.start):
            raise ValueError(f"the loss is {self.unit} before any training; is small finite?")
        self.tuner = Tuner(
            student.original, self._gradients(next(calibration.training())).unmeasured
        )
        self.first_values = self.best_values = self.tuner.values()

    def run(self, epochs: int, bar: Progress) -> None:
        steps = epochs * self.calibration.steps
        rate = self._find_rate(steps)
        batches = bar.track(self._batches(), "distilling", steps, 0.99)
        for step in self._train(batches, steps, rate):
            if step % self.calibration.steps == 0:
                self._keep_if_best()
                self.epochs_done += 1

    def _find_rate(self, steps: int) -> float:
        """From short trials. A longer run has more steps to settle, so it bears a higher rate."""
        length, losses = min(steps, TRIAL_STEPS), {}
        for rate in RATES:
            for _ in self._train(self._batches(), length, rate):
                pass
            self._keep_if_best()
            losses[rate] = numpy.nan_to_num(self._validation_loss(), nan=math.inf)
            best = min(losses, key=losses.__getitem__)
            if best != rate and losses[best] < self.unit:
                break
        return min(RATES[0], best * (steps / length) ** 0.5)

    def _train(self, batches: Iterable[Batch], steps: int, rate: float) -> Iterator[int]:
        """From the start. Yields the number of steps that are done."""
        self.tuner.restart(self.first_values)
        for step, batch in enumerate(itertools.islice(batches, steps)):
            if not self.tuner.step(self._gradients(batch).of_params, rate, (step + 0.5) / steps):
                self.calibration.blame(batch)
                self.skipped += 1
            yield step + 1

    def _batches(self) -> Iterator[Batch]:
        return itertools.chain.from_iterable(map(self.calibration.training, itertools.count()))

    def _keep_if_best(self) -> None:
        error = self._error()
        if error < self.best:
            self.best, self.best_values = error, self.tuner.values()

    def _error(self) -> float:
        found = self.calibration.compare(self.student)
        return math.inf if found.error is None or found.reshaped else found.error

    def _gradients(self, batch: Batch) -> Gradients:
        def seeds_for(ours: Any) -> Seeds:
            loss = self._loss(batch, ours, theirs) / (abs(self.unit) or 1)
            return [(loss, numpy.ones(loss.shape))]

        theirs = self.calibration.reference(batch)
        return backpropagate(self.student, batch, seeds_for)

    def _loss(self, batch: Batch, ours: Any, theirs: Any) -> chainer.Variable:
        self.calibration.check_outputs(batch, theirs)
        with numpy.errstate(invalid="ignore"):
            loss = self.loss.for_training(ours, theirs)
        if not math.isfinite(loss.item()):
            self.calibration.blame(batch)
        return loss

    def _validation_loss(self) -> float:
        batches, teacher = self.calibration.validation(), self.calibration.expected
        with chainer.no_backprop_mode():
            losses = [self._loss(it, self.student(it), teacher(it)).item() for it in batches]
        return float(numpy.mean(losses))
