"""Tries a model on a few samples, to learn how it takes a batch, and how large one may be."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import chainer
import numpy
from chainer.dataset import concat_examples

from ..checks import Attempt, check_count, one_line
from ..model.arguments import TENSORS, count_samples, parts_with_rows
from ..model.closeness import differences
from ..model.outputs import on_host, predictions
from ..model.running import UNREPEATABLE, Batch, Runner, is_repeatable
from .progress import log
from .samples import Batches, Rows, Samples, are_arguments, as_samples, uncut

LARGEST = 100  # samples in a batch, unless the user says otherwise
MEMORY = 2**29  # bytes that a batch's activations may take


def batched(x: Any, runner: Runner, batch_size: int | None) -> tuple[Samples, float]:
    """The samples, and the bytes of one sample's activations. This sets ``runner.collate``."""
    size = None if batch_size is None else check_count("batch_size", batch_size)
    samples = as_samples(x)
    if isinstance(samples, Batches) and samples.uncut:
        return samples, 1
    if isinstance(samples, Batches) and size:
        raise ValueError(f"x is a {type(x).__name__}, whose batches batch_size cannot change")
    first = samples.first()
    if runner.forward is None and (isinstance(x, list) or not are_arguments(x)):
        runner.collate = _choose_collate(
            runner, first, isinstance(x, list) or _is_plain(x, samples)
        )
    if isinstance(samples, Rows) and are_arguments(x):
        reason = _why_not_samples(x, samples, runner, size or 2)
        if reason:
            return uncut(x, reason), 1
    each = _bytes_for_each(first, runner)
    if isinstance(samples, Rows):
        affordable = max(1, min(LARGEST, int(MEMORY / each)))
        samples.batch_size = size or samples.batch_size or affordable
    return samples, each


def _is_plain(x: Any, samples: Samples) -> bool:
    """Whether batches come from an iterable that is not Chainer's, and so may be ready to use."""
    return isinstance(samples, Batches) and not isinstance(x, chainer.dataset.Iterator)


def _choose_collate(runner: Runner, batch: Batch, may_be_ready: bool) -> Callable[[Any], Any]:
    """The first way to pass a batch that gives predictions, or else the likeliest."""
    is_list = isinstance(batch.data, list)
    ways: list[Callable[[Any], Any]] = [lambda data: data] if may_be_ready or not is_list else []
    if is_list:
        ways.append(concat_examples)
    whole, example = len(ways), batch.data[0] if is_list and batch.data else batch.data
    if isinstance(example, tuple) and len(example) == 2:  # perhaps an input and its label
        if is_list:
            ways += [lambda data: concat_examples(data)[0], lambda data: [x for x, _ in data]]
        else:
            ways.append(lambda data: data[0])
    for number, way in enumerate(ways):
        runner.collate = way
        with contextlib.suppress(ValueError):
            if predictions(runner(batch)):
                if number >= whole:
                    log.info("the model takes the first of each pair in x; the second is dropped")
                return way
    return ways[0]


def _why_not_samples(x: Any, samples: Rows, runner: Runner, size: int) -> str | None:
    """Rows are samples if the model takes a few of them, and no output depends on two."""
    a, b = _unlike_rows(parts_with_rows(x))
    size = min(max(size, 2), samples.count)
    mixed = [a] * (size // 2) + [b] * (size - size // 2)
    with Attempt() as attempt:
        both, *alone = (on_host(runner(samples.take(i))) for i in (mixed, [a] * size, [b] * size))
    if attempt.failed:  # if all of x fails too, the user sees that error instead
        cause = one_line(attempt.error.__cause__ or attempt.error)
        return f"the model does not run on x cut to {size} rows ({cause})"
    for y, only_a, only_b in zip(both, *alone):
        comparable = y.ndim and y.shape == only_a.shape == only_b.shape
        if comparable and (differences(only_a, y) & differences(only_b, y)).any():
            steady = is_repeatable(runner, samples.take(mixed))
            return "the model mixes those rows, as it would time steps" if steady else UNREPEATABLE
    return None


def _unlike_rows(parts: list[Any]) -> tuple[int, int]:
    """Two rows of one shape, with different values if there are such."""
    earlier: dict[tuple, tuple[int, list[numpy.ndarray]]] = {}
    for number in range(min(len(parts[0]), 1000)):
        rows = [chainer.as_array(part)[number] for part in parts]
        if not all(isinstance(row, TENSORS) or numpy.isscalar(row) for row in rows):
            break  # a list of the user's own objects
        values = on_host(rows)
        first, others = earlier.setdefault(tuple(v.shape for v in values), (number, values))
        if not all(map(numpy.array_equal, values, others)) and first != number:
            return first, number
    return 0, 0


def _bytes_for_each(batch: Batch, runner: Runner) -> float:
    with _Meter(runner.model) as meter:
        outputs = sum(y.size * y.dtype.itemsize for y in predictions(runner(batch)))
    return max((meter.activations + meter.patches + outputs) / count_samples(batch.data), 1)


class _Meter(chainer.FunctionHook):
    """Adds up the bytes that functions are given, as a graph for backprop may keep them all."""

    name = "chainer_sharedlinear.meter"

    def __init__(self, model: chainer.Link) -> None:
        self.weights = {id(param.array) for param in model.params()}
        self.activations = self.patches = 0

    def forward_preprocess(self, function: object, arrays: tuple[Any, ...]) -> None:
        given = sum(a.nbytes for a in arrays if a is not None and id(a) not in self.weights)
        self.activations += given
        if len(arrays) > 1 and id(arrays[1]) in self.weights:  # a convolution unfolds its input
            self.patches = max(self.patches, given * math.prod(arrays[1].shape[2:]))
