"""Tunes a small model to give the outputs of the original."""

from __future__ import annotations

import itertools
import math
from typing import Any

import chainer
import numpy

from .. import internals
from ..checks import check_count, check_link
from .losses import LossSpec, as_loss
from .progress import Progress
from .runner import Forward, Runner
from .swap import Model, clone

RATE = 0.02  # Adam's largest step, as a part of each parameter's spread
WARM_UP = 0.05  # the part of the steps over which the rate rises; it then falls to 0


def distill(
    small: Model,
    model: chainer.Link,
    x: Any,
    *,
    epochs: int = 10,
    loss: LossSpec = None,
    forward: Forward = None,
    progress: bool | None = None,
) -> Model:
    """Return a copy of ``small`` that is tuned to match the outputs of ``model``.

    It needs no labels. A tenth of ``x`` is held out, and the result is the best there of the
    start and of each epoch's end. Both models run in test mode, and are left alone.

    Args:
        small: The model to tune, such as a result of :func:`share_weights`.
        model: The original.
        x: Typical inputs, as in :func:`share_weights`. Batches are drawn along the first axis.
        epochs: Passes over ``x``.
        loss: ``"squared"``, ``"softmax"`` for logits, or ``loss(small's outputs, model's)``.
            By default ``"softmax"`` for an ``L.Classifier``, and ``"squared"`` otherwise.
        forward: As in :func:`share_weights`.
        progress: As in :func:`share_weights`.
    """
    check_link("small", small)
    check_link("model", model)
    epochs, distance = check_count("epochs", epochs), as_loss(loss, model)
    runner, bar, result = Runner(x, forward), Progress(progress), clone(small, {})
    split, student, teacher = runner.samples.split(), runner.bind(result), runner.bind(model)

    def gap(batch: Any, backprop: bool = False, unit: float = 1) -> chainer.Variable:
        with chainer.using_config("enable_backprop", backprop):
            return distance(student(batch, backprop), teacher(batch)) / unit

    def held_out_gap() -> float:
        return float(numpy.mean([gap(batch).item() for batch in split.held_out()]))

    start = best = held_out_gap()
    if not math.isfinite(start):
        raise ValueError(f"the loss is {start} before any training; are x and both models finite?")
    tuner, steps = _Tuner(result), epochs * split.steps if start else 0
    batches = itertools.chain.from_iterable(split.train() for _ in range(epochs))
    for step, batch in enumerate(
        bar.track(itertools.islice(batches, steps), "distilling", "batch", steps)
    ):
        # Divided by its start, the loss has one scale for Adam's eps and for float16.
        tuner.step(gap(batch, backprop=True, unit=abs(start)), (step + 0.5) / steps)
        if (step + 1) % split.steps == 0:
            now = held_out_gap()
            if now < best:
                best = now
                tuner.keep()
    tuner.finish(small)
    bar.say(f"The loss on held-out samples went from {start:.3g} to {best:.3g}.")
    return result


class _Tuner:
    """Adam on the parameters that are not frozen, and the best values that they have had."""

    def __init__(self, model: chainer.Link) -> None:
        self.model = model
        params = {id(p): p for p in model.params(False) if p.requires_grad}.values()
        self.params = [p for p in params if p.update_rule is None or p.update_rule.enabled]
        if not self.params:
            raise ValueError("every parameter of the small model is frozen or uninitialised")
        spreads = [float(p.array.astype("d").std()) for p in self.params]
        typical = numpy.median([spread for spread in spreads if spread] or [1])
        self.rates = [RATE * float(spread or typical) for spread in spreads]  # a new bias has none
        for param in self.params:
            param.update_rule = chainer.optimizers.Adam().create_update_rule()
            param.update_rule.use_fp32_update()
        self.keep()

    def step(self, loss: chainer.Variable, done: float) -> None:
        self.model.cleargrads()
        loss.backward()
        if all(param.grad is None for param in self.params):
            raise ValueError("no gradient reaches the small model; its outputs must be Variables")
        for param, rate in zip(self.params, self.rates):
            if param.grad is not None:
                param.update_rule.hyperparam.alpha = rate * min(done / WARM_UP, 1 - done)
                param.update()

    def keep(self) -> None:
        self.best = [param.array.copy() for param in self.params]

    def finish(self, original: chainer.Link) -> None:
        for param, values in zip(self.params, self.best):
            param.array[...] = values
        for source, param in zip(original.params(), self.model.params()):
            internals.copy_settings(source, param)
        self.model.cleargrads()
