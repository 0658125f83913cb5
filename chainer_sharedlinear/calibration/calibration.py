"""The original model, its samples and the error, which every shrinking step loops over."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import chainer
import numpy

from ..model.arguments import copied, count_samples
from ..model.gradients import Gradients, Seeds, backpropagate
from ..model.outputs import ARRAYS, on_host, predictions
from ..model.reach import is_a, reachable
from ..model.recording import check_uses_model, watch
from ..model.running import UNREPEATABLE, Batch, Forward, Runner, is_repeatable
from .batching import batched
from .comparison import Comparison, compare, has_rows_for
from .losses import Loss, LossSpec, Squared, as_loss
from .samples import Demand, Rows

MOST_SAMPLES = 9102  # that are read, unless a step asks for another number; 8,192 are then fitted
FEWEST_FITTED = 72  # even if they exceed a step's limit on activations
FEWEST_HELD_OUT = 5  # that can bound the error
OBSERVED = 2**26  # values of the outputs that show their variance, unless they are of few samples
REMEMBERED = 2**29  # bytes of the original's outputs


class Calibration:
    """Runs ``model`` on ``x``, of which a part is held out for validation.

    Args:
        most: The number of samples to read, at most.
        activations: Fewer are fitted if their activations would add up to more bytes than this.
        least_steps: Batches are made smaller, if possible, until a pass has this many.
        for_bound: Hold out enough to bound the error, or raise.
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
        for_bound: bool = False,
    ) -> None:
        self.model, self._loss = model, as_loss(loss, model)
        self.reference = Runner(model, forward)
        self._samples, each = batched(x, self.reference, batch_size)
        self._uncut = "" if isinstance(self._samples, Rows) else self._samples.uncut
        self._remembered: dict[tuple, Any] = {}
        self._room = REMEMBERED
        if forward is not None:
            check_uses_model(self.reference, self._samples.first())
        fitted = max(FEWEST_FITTED, activations / each)
        most = most if for_bound else min(most, fitted * 10 / 9)
        demand = Demand(most, fitted, least_steps, for_bound)
        self.training, self.validation, self.steps = self._samples.split(demand)
        self.can_validate = next(self.validation(), None) is not None
        if for_bound:
            self.require_repeatable_samples()
            self._require_a_bound()

    def runner(self, model: chainer.Link) -> Runner:
        """Runs another model the way that the original is run."""
        return Runner(model, self.reference.forward, self.reference.collate)

    @functools.cached_property
    def loss(self) -> Loss:
        samples = values = 0
        for batch in self.everything() if isinstance(self._loss, Squared) else ():
            self._loss.observe(outputs := self.expected(batch))
            samples += count_samples(batch.data)
            values += sum(y.size for y in predictions(outputs))
            if samples >= MOST_SAMPLES or (values >= OBSERVED and samples >= FEWEST_FITTED):
                break
        return self._loss

    def expected(self, batch: Batch) -> Any:
        """The original's outputs. They are computed once, as far as there is room for them."""
        key = batch.seed, *batch.numbers
        if key in self._remembered:
            return self._remembered[key]
        outputs = self.reference(batch)
        self._room -= sum(a.nbytes for a in reachable([outputs], type) if is_a(a, ARRAYS))
        if self._room >= 0:
            self._remembered[key] = copied(outputs)
        return outputs

    def called_links(self) -> list[chainer.Link]:
        """The links with parameters that the model calls, in the order of their first calls."""
        calls = (call for batch in self.training() for call in watch(self.reference, batch)[1])
        return list(dict.fromkeys(call.link for call in calls))

    @property
    def error_name(self) -> str:
        """What ``compare`` measures by default."""
        where = "held out" if self.can_validate else "also fitted"
        return f"{self._loss.name}, {where}"

    def compare(self, runner: Runner, batches: Iterable[Batch] | None = None) -> Comparison:
        """By default on the held-out samples, or on all if none could be held out."""
        if batches is None:
            batches = self.validation() if self.can_validate else self.training()
        runs = ((count_samples(it.data), runner(it), self.expected(it)) for it in batches)
        found = compare(runs, self.loss)
        return found._replace(bound=None) if self._uncut else found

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

    def require_repeatable_samples(self) -> None:
        """Raise unless x is cut into samples, on which the model repeats its outputs."""
        uncut = self._uncut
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

    @property
    def unit(self) -> str:
        """What is held out."""
        return "samples" if isinstance(self._samples, Rows) else "batches"

    def _require_a_bound(self) -> None:
        batch = next(self.everything())
        outputs = self.expected(batch)
        self.check_outputs(batch, outputs)
        with numpy.errstate(all="ignore"):
            errors = self.loss.errors(outputs, outputs)
        sizes = [count_samples(it.data) for it in self.validation()]
        held = sum(sizes) if has_rows_for(count_samples(batch.data), errors) else len(sizes)
        if held < FEWEST_HELD_OUT:
            raise ValueError(
                f"x is too small to bound the error: a bound takes {FEWEST_HELD_OUT} held-out "
                f"measurements, and it gives {held}; pass {4 * FEWEST_HELD_OUT} or more "
                f"{self.unit} (hundreds of samples are better), or state a size instead of "
                "max_error"
            )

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
