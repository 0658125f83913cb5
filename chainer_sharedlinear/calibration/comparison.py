"""How one model's outputs compare with the original's, over many batches."""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy

from ..model.outputs import is_prediction, on_host
from .losses import Loss


class Comparison(NamedTuple):
    """``None`` stands for what could not be measured."""

    error: float | None
    agreement: float | None  # of the top class
    integer_agreement: float | None
    reshaped: bool  # whether batches were left out, since the outputs' shapes differ

    @property
    def bound(self) -> float:
        """An error that cannot be measured counts as infinite."""
        return math.inf if self.error is None or self.reshaped else self.error

    def __str__(self) -> str:
        return "unknown" if self.error is None else f"{self.error:.3g}"


def compare(outputs: Iterable[tuple[Any, Any]], loss: Loss) -> Comparison:
    """``outputs`` has ours and the original's for each batch."""
    errors: dict[int, _Mean] = collections.defaultdict(_Mean)
    classes, integers, reshaped = _Mean(), _Mean(), False
    for ours, theirs in outputs:
        actual, expected = on_host(ours), on_host(theirs)
        if [y.shape for y in actual] != [y.shape for y in expected]:
            reshaped = True
            continue
        with numpy.errstate(all="ignore"):
            for number, (error, count) in enumerate(loss.errors(ours, theirs)):
                errors[number].add(numpy.inf if numpy.isnan(error) else error, count)
        for a, b in zip(actual, expected):
            if b.dtype.kind != "f":
                integers.add_hits(a == b)
            elif is_prediction(b) and b.size and b.ndim > 1 and b.shape[loss.class_axis(b)] > 1:
                classes.add_hits(a.argmax(loss.class_axis(b)) == b.argmax(loss.class_axis(b)))
    mean = sum(it.total / it.count for it in errors.values()) / len(errors) if errors else None
    return Comparison(mean, classes.value, integers.value, reshaped)


class _Mean:
    total, count = 0.0, 0

    def add(self, mean: float, count: int) -> None:
        self.total, self.count = self.total + mean * count, self.count + count

    def add_hits(self, hits: Any) -> None:
        self.total, self.count = self.total + int(numpy.sum(hits)), self.count + numpy.size(hits)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None
