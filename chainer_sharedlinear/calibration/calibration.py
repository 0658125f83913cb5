"""The original model, its samples and the error, which every shrinking step loops over."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import chainer
import numpy

from ..model.gradients import Gradients, Seeds, backpropagate
from ..model.outputs import on_host
from ..model.recording import check_uses_model, watch
from ..model.running import UNREPEATABLE, Batch, Forward, Runner, is_repeatable
from .batching import batched
from .comparison import Comparison, compare
from .losses import Loss, LossSpec, Squared, as_loss
from .samples import Rows, count_samples

MOST_SAMPLES = 8192  # that are read, unless a step asks for another number
FEWEST_SAMPLES = 72  # that are read even if they exceed a step's limit on activations


class Calibration:
    """Runs ``model`` on ``x``, of which a tenth is held out for validation.

    Args:
        most: The number of samples to fit on, at most.
        activations: Fewer are read if their activations would add up to more bytes than this.
        least_steps: Batches are made smaller, if possible, until a pass has this many.
    """

    def __init__(
        self,
        model: chainer.Link,
        x: Any,
        loss: LossSpec = None,
        forward: Forward = None,
        batch_size: int | None = None,
        *,
        most: float = MOST_SAMPLES,
        activations: float = math.inf,
        least_steps: int = 1,
    ) -> None:
        self.model, self._loss = model, as_loss(loss, model)
        self.reference = Runner(model, forward)
        self._samples, each = batched(x, self.reference, batch_size)
        most = min(most, max(FEWEST_SAMPLES, activations / each))
        self.training, self.validation, self.steps = self._samples.split(most, least_steps)
        if forward is not None:
            check_uses_model(self.reference, self._samples.first())
        self.can_validate = next(self.validation(), None) is not None

    def runner(self, model: chainer.Link) -> Runner:
        """Runs another model the way that the original is run."""
        return Runner(model, self.reference.forward, self.reference.collate)

    @functools.cached_property
    def loss(self) -> Loss:
        if isinstance(self._loss, Squared):
            for batch in itertools.chain(self.validation(), _about(MOST_SAMPLES, self.training())):
                self._loss.observe(self.reference(batch))
        return self._loss

    def called_links(self) -> list[chainer.Link]:
        """The links with parameters that the model calls, in the order of their first calls."""
        calls = (call for batch in self.training() for call in watch(self.reference, batch)[1])
        return list(dict.fromkeys(call.link for call in calls))

    @property
    def error_name(self) -> str:
        """What ``compare`` measures by default."""
        where = "held-out samples" if self.can_validate else "the samples that were fitted"
        return f"on {where}, {self._loss.name}"

    def compare(self, runner: Runner, batches: Iterable[Batch] | None = None) -> Comparison:
        """By default on the held-out samples, or on all if none could be held out."""
        if batches is None:
            batches = self.validation() if self.can_validate else self.training()
        return compare(((runner(batch), self.reference(batch)) for batch in batches), self.loss)

    def probe(
        self, batch: Batch, rng: numpy.random.Generator, links: Container[chainer.Link] = ()
    ) -> Gradients:
        """Backpropagate random signs through the original, scaled by the loss's curvature.

        For a small change in a parameter, ``(gradient . change)²`` then estimates the error.
        """
        loss = self.loss

        def seeds_for(outputs: Any) -> Seeds:
            self.check_outputs(batch, outputs)
            with numpy.errstate(all="ignore"):
                return loss.probe(outputs, rng)

        return backpropagate(self.reference, batch, seeds_for, links)

    def require_validation(self) -> None:
        """Raise unless there are held-out samples, on which the model repeats its outputs."""
        uncut = "" if isinstance(self._samples, Rows) else self._samples.uncut
        try:
            repeats = is_repeatable(self.reference, next(self.training()))
        except ValueError as error:
            if uncut:
                raise ValueError(f"{error}\nx was passed whole, since {uncut}") from error
            raise
        if not repeats:
            raise ValueError(UNREPEATABLE)
        if uncut:
            raise ValueError(
                f"samples are held out along the first axis of x, but {uncut}; pass x with a "
                "sample in each row, or a dataset, and a forward= that arranges a batch for the "
                "model"
            )
        if not self.can_validate:
            what = "samples" if isinstance(self._samples, Rows) else "batches"
            raise ValueError(f"x must hold 2 or more {what}, to fit on and to check on, not 1")

    def check_outputs(self, batch: Batch, outputs: Any) -> None:
        if _hold_nan(outputs):
            self.blame(batch)

    def blame(self, batch: Batch) -> None:
        """Raise if the batch is at fault for a result that is not finite."""
        tests: dict[str, Callable[[Batch], bool]] = {
            "{} of x holds NaN or infinite values": lambda it: _hold_nan(it.data, or_infinity=True),
            "the original's outputs hold NaN on {} of x": lambda it: _hold_nan(self.reference(it)),
        }
        for message, is_bad in tests.items():
            if not is_bad(batch):
                continue
            if not isinstance(self._samples, Rows):
                raise ValueError(message.format(f"batch {batch.numbers[0]}"))
            for number in sorted(batch.numbers):
                if is_bad(self._samples.take([number], batch.seed)):
                    raise ValueError(message.format(f"sample {number}"))
            raise ValueError(message.format(f"the batch with sample {batch.numbers[0]}"))

    def everything(self) -> Iterator[Batch]:
        return itertools.chain(self.validation(), self.training())


def _hold_nan(values: Any, or_infinity: bool = False) -> bool:
    """Minus infinity is a mask."""
    return any((~(a < numpy.inf) if or_infinity else a != a).any() for a in on_host(values))


def _about(samples: int, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        samples -= count_samples(batch.data)
        if samples < 0:
            return
