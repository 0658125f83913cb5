"""What is known about a small model, as data that prints as a table."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import chainer
import numpy
from chainer.functions.connection.embed_id import EmbedIDFunction

from .calibration.calibration import Calibration
from .calibration.comparison import Comparison
from .calibration.losses import LossSpec
from .checks import check_link
from .clustering import attached_grids
from .files.save import file_bytes
from .link import SharedLinear
from .model.outputs import on_host
from .model.running import Batch, Forward, Runner
from .model.ties import count_parameters, tied_groups
from .model.walk import own_params, paths_of

TIMED_ROUNDS = 3


class Layer(NamedTuple):
    """A link that has a matrix or a kernel of its own."""

    path: str
    kind: str  # the name of its class
    n: int  # inputs that share each weight
    parameters: int
    bits: float | None  # for a weight in its largest parameter, as stored; None while it is lazy


@dataclasses.dataclass(repr=False)
class Report:
    """What :func:`summary` returns. A field is ``None`` where it was not measured."""

    layers: list[Layer]
    parameters: int  # a tied array counts once
    dense_parameters: int  # what there would be with no SharedLinear
    file_bytes: int | None = None
    original_file_bytes: int | None = None  # of its parameters as they are, with no compression
    seconds: float | None = None  # for a batch
    original_seconds: float | None = None
    loss: str | None = None  # what the error is
    samples: int | None = None  # that were checked
    error: float | None = None
    bound: float | None = None  # on the error for new samples like those
    agreement: float | None = None  # the share of top classes that equal the original's
    integer_agreement: float | None = None
    reshaped: bool = False  # whether batches were left out, since the outputs' shapes differ
    unseen_rows: dict[str, float] | None = None  # the share of each table that no sample looked up

    @classmethod
    def of(cls, model: chainer.Link) -> Report:
        total = count_parameters(model)
        shared = {id(it.W.array): it for it in paths_of(model) if isinstance(it, SharedLinear)}
        saved = sum(it.out_size * it.in_size - it.W.size for it in shared.values() if it.in_size)
        return cls(list(_layers(model)), total, total + saved)

    def __repr__(self) -> str:
        return "\n".join([*self._table(), "", *self._figures()]).rstrip()

    def _table(self) -> Iterator[str]:
        rows = [("layer", "class", "n", "parameters", "bits")]
        for path, kind, n, parameters, bits in self.layers:
            rows.append((path, kind, str(n), f"{parameters:,}", f"{bits:.1f}" if bits else "lazy"))
        rows.append(("total", "", "", f"{self.parameters:,}", ""))
        widths = [max(map(len, column)) for column in zip(*rows)]
        for row in rows:
            cells = [*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])]
            yield "  ".join(cells).rstrip()

    def _figures(self) -> Iterator[str]:
        if self.dense_parameters > self.parameters:
            gain = self.dense_parameters / self.parameters
            yield f"parameters: {gain:.1f}x fewer than the dense model's {self.dense_parameters:,}"
        if self.file_bytes and self.original_file_bytes:
            size, whole = self.file_bytes, self.original_file_bytes
            yield f"file: {size:,} bytes, {whole / size:.1f}x smaller than the original's {whole:,}"
        elif self.file_bytes:
            yield f"file: {self.file_bytes:,} bytes"
        if self.seconds and self.original_seconds:
            ms, original = 1000 * self.seconds, 1000 * self.original_seconds
            yield f"time: {ms:.3g} ms a batch, {original / ms:.1f}x as fast as the original"
        if self.loss:
            yield f"{self.loss}: {Comparison(*(getattr(self, it) for it in Comparison._fields))}"
        if self.agreement is not None:
            yield f"agreement of the top class: {self.agreement:.2%}"
        if self.integer_agreement is not None:
            yield f"agreement of integer outputs: {self.integer_agreement:.2%}"
        if self.reshaped:
            yield "left out: batches on which the outputs' shapes differ"
        for path, share in (self.unseen_rows or {}).items():
            yield f"rows of {path} that no sample reached: {share:.1%}"


def _layers(model: chainer.Link) -> Iterator[Layer]:
    bits: dict[int, float] = {}
    for group in tied_groups(model):
        _, grid = attached_grids.find(group) or (None, None)
        for place in group:
            exact = 8 * place.param.dtype.itemsize
            bits[id(place.param)] = exact if grid is None else 8 * grid.nbytes / grid.size
    for link, path in paths_of(model).items():
        params, ready = list(own_params(link)), list(own_params(link, include_uninit=False))
        if any(it.array is None or it.ndim > 1 for it in params):
            n = link.n_shares if isinstance(link, SharedLinear) else 1
            largest = max(ready, key=lambda it: it.size) if len(ready) == len(params) else None
            count = sum(param.size for param in ready)
            yield Layer(path, type(link).__name__, n, count, bits.get(id(largest)))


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
        x: Inputs, as in :func:`share_weights`, but ideally new ones. This adds the outputs' error,
            its bound and their agreement, and each model's time if their work differs.
        loss: As in :func:`share_weights`.
        forward: As in :func:`share_weights`.
        batch_size: As in :func:`share_weights`.

    Example:
        >>> from chainer_sharedlinear import SharedLinear
        >>> report = summary(SharedLinear(784, 100, n_shares=8))
        >>> report.layers
        [Layer(path='/', kind='SharedLinear', n=8, parameters=9900, bits=32)]
    """
    check_link("small", small)
    report = Report.of(small)
    if model is not None:
        check_link("model", model)
    if x is not None:
        if model is None:
            raise TypeError("x is for comparing two models, as in summary(small, model, x)")
        _compare(report, small, Calibration(model, x, loss, forward, batch_size))
    if model is not None:
        arrays = (group[0].param.array for group in tied_groups(model))
        report.original_file_bytes = sum(array.nbytes for array in arrays)
    with contextlib.suppress(ValueError):  # save_shared refuses a model that saves Python objects
        report.file_bytes = file_bytes(small)
    return report


def _compare(report: Report, small: chainer.Link, calibration: Calibration) -> None:
    runner, report.loss = calibration.runner(small), calibration.loss.name
    with _Lookups(runner.model) as lookups:
        vars(report).update(calibration.compare(runner, calibration.everything())._asdict())
    report.unseen_rows = {path: 1 - float(seen.mean()) for path, seen in lookups.seen.items()}
    ours, theirs = (
        [it.shape for it in model.params(False)] for model in (small, calibration.model)
    )
    if ours != theirs:
        batch, runners = next(calibration.training()), (runner, calibration.reference)
        rounds = [[_seconds(it, batch) for it in runners] for _ in range(TIMED_ROUNDS)]
        report.seconds, report.original_seconds = map(min, zip(*rounds))


def _seconds(runner: Runner, batch: Batch) -> float:
    with runner.prepared(batch) as run:
        start = time.perf_counter()
        on_host(run())  # which waits for a GPU
        return time.perf_counter() - start


class _Lookups(chainer.FunctionHook):
    """Notes which rows of each of a model's tables ``F.embed_id`` reads."""

    name = "chainer_sharedlinear.lookups"

    def __init__(self, model: chainer.Link) -> None:
        self.paths = {id(group[0].param.array): group[0].path for group in tied_groups(model)}
        self.seen: dict[str, numpy.ndarray] = {}

    def forward_postprocess(self, function: object, arrays: tuple[Any, ...]) -> None:
        if isinstance(function, EmbedIDFunction) and id(arrays[1]) in self.paths:
            (ids,), path = on_host(arrays[0]), self.paths[id(arrays[1])]
            seen = self.seen.setdefault(path, numpy.zeros(len(arrays[1]), bool))
            seen[ids[ids != function.ignore_label]] = True
