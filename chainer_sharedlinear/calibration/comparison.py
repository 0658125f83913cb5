"""How a model's outputs compare with the original's, and how far off they may be on new samples."""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy

from ..model.outputs import is_prediction, on_host
from .losses import Errors, Loss

STANDARD_ERRORS = 2  # that the bound lies above the mean
SMALL_SAMPLE = 20  # over the number of samples, is added to those: a few hide their own spread


class Comparison(NamedTuple):
    """``None`` stands for what could not be measured."""

    samples: int
    error: float | None
    bound: float | None  # on the error for new samples from the same source
    agreement: float | None  # of the top class
    integer_agreement: float | None
    reshaped: bool  # whether batches were left out, since the outputs' shapes differ

    @property
    def at_most(self) -> float:
        """The bound, which is infinite where it is not known."""
        return math.inf if self.bound is None or self.reshaped else self.bound

    def __str__(self) -> str:
        if self.error is None:
            return "unknown"
        bound = "unknown" if self.bound is None else f"at most {self.bound:.3g}"
        return f"{self.error:.3g} on {self.samples:,} samples, and {bound} on others like them"


def compare(outputs: Iterable[tuple[int, Any, Any]], loss: Loss) -> Comparison:
    """``outputs`` has, for each batch, its number of samples, our outputs and the original's."""
    batches: list[tuple[int, list[Errors]]] = []
    classes, integers, samples, reshaped = _Hits(), _Hits(), 0, False
    for count, ours, theirs in outputs:
        actual, expected = on_host(ours), on_host(theirs)
        if [y.shape for y in actual] != [y.shape for y in expected]:
            reshaped = True
            continue
        samples += count
        with numpy.errstate(all="ignore"):
            if errors := loss.errors(ours, theirs):
                batches.append((count, errors))
        for a, b in zip(actual, expected):
            if b.dtype.kind != "f":
                integers.add(a == b)
            elif is_prediction(b) and b.size and b.ndim > 1 and b.shape[loss.class_axis(b)] > 1:
                classes.add(a.argmax(loss.class_axis(b)) == b.argmax(loss.class_axis(b)))
    error = bound = None
    if batches:
        with numpy.errstate(all="ignore"):
            error, plain = _mean_and_bound(batches, "readings")
            _, guarded = _mean_and_bound(batches, "guards")
        bound = None if plain is None or guarded is None else max(plain, guarded)
    return Comparison(samples, error, bound, classes.share, integers.share, reshaped)


def has_rows_for(count: int, errors: list[Errors]) -> bool:
    """Whether each of ``count`` samples has an error of its own. If not, only the batch has."""
    return all(it.rows == count for it in errors)


def _mean_and_bound(
    batches: list[tuple[int, list[Errors]]], kind: str
) -> tuple[float, float | None]:
    """Each output counts alike, under whichever of its readings or guards is worst in all."""
    totals: dict[int, collections.Counter] = collections.defaultdict(collections.Counter)
    sizes: collections.Counter = collections.Counter()
    for _, errors in batches:
        for number, it in enumerate(errors):
            totals[number].update({k: it.size * e.mean() for k, e in getattr(it, kind).items()})
            sizes[number] += it.size
    worst = {number: max(it, key=it.__getitem__) for number, it in totals.items()}
    mean = float(numpy.mean([totals[number][worst[number]] / sizes[number] for number in worst]))
    if not mean < math.inf or any(math.isnan(it.total()) for it in totals.values()):
        return math.inf, math.inf

    by_sample, by_batch = [], []  # each an error, and its weight
    for count, errors in batches:
        rows = [
            getattr(it, kind).get(worst[i], numpy.zeros(it.rows)) for i, it in enumerate(errors)
        ]
        size = sum(it.size for it in errors)
        by_batch.append((numpy.mean([it.mean() for it in rows]), size))
        if has_rows_for(count, errors):
            by_sample += [(error, size / count) for error in numpy.mean(rows, 0)]
        else:
            by_sample.append(by_batch[-1])
    if len(by_sample) < 2:
        return mean, None
    # The samples in a batch of the user's may be alike, as those of one class are.
    spread = max(_standard_error(by_sample), _standard_error(by_batch))
    return mean, mean + (STANDARD_ERRORS + SMALL_SAMPLE / len(by_sample)) * spread


def _standard_error(weighted: list[tuple[Any, Any]]) -> float:
    errors, weights = numpy.transpose(weighted)
    terms = (errors - numpy.average(errors, weights=weights)) * weights / weights.sum()
    return math.sqrt(terms @ terms * len(terms) / max(len(terms) - 1, 1))


class _Hits:
    hits = count = 0

    def add(self, hits: Any) -> None:
        self.hits, self.count = self.hits + int(numpy.sum(hits)), self.count + numpy.size(hits)

    @property
    def share(self) -> float | None:
        return self.hits / self.count if self.count else None
