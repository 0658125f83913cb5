"""What is known about a small model, as data that prints as a table."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import chainer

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

TIMED_BATCHES, TIMED_ROUNDS = 3, 3


class Layer(NamedTuple):
    """A link that has parameters of its own."""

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
    original_file_bytes: int | None = None
    seconds: float | None = None  # for a batch
    original_seconds: float | None = None
    loss: str | None = None  # what the error is
    error: float | None = None
    agreement: float | None = None  # how often the top class is the original's
    integer_agreement: float | None = None
    reshaped: bool = False  # whether batches were left out, since the outputs' shapes differ

    @classmethod
    def of(cls, model: chainer.Link) -> Report:
        total = count_parameters(model)
        shared = {id(it.W.array): it for it in paths_of(model) if isinstance(it, SharedLinear)}
        saved = sum(it.out_size * it.in_size - it.W.size for it in shared.values() if it.in_size)
        return cls(list(_layers(model)), total, total + saved)

    def measured(self, comparison: Comparison, loss: str) -> Report:
        return dataclasses.replace(self, loss=loss, **comparison._asdict())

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
        if self.file_bytes:
            against = _against(self.file_bytes, self.original_file_bytes, ",")
            yield f"file: {self.file_bytes:,} bytes{against}"
        if self.seconds and self.original_seconds:
            against = _against(1000 * self.seconds, 1000 * self.original_seconds, ".3g")
            yield f"time: {1000 * self.seconds:.3g} ms a batch{against}"
        if self.loss:
            yield f"{self.loss}: " + ("unknown" if self.error is None else f"{self.error:.3g}")
        if self.agreement is not None:
            yield f"agreement of the top class: {self.agreement:.2%}"
        if self.integer_agreement is not None:
            yield f"agreement of integer outputs: {self.integer_agreement:.2%}"
        if self.reshaped:
            yield "left out: batches on which the outputs' shapes differ"


def _against(ours: float, theirs: float | None, form: str) -> str:
    return f" against the original's {theirs:{form}} ({theirs / ours:.1f}x)" if theirs else ""


def _layers(model: chainer.Link) -> Iterator[Layer]:
    bits: dict[int, float] = {}
    for group in tied_groups(model):
        _, grid = attached_grids.find(group) or (None, None)
        for place in group:
            exact = 8 * place.param.dtype.itemsize
            bits[id(place.param)] = exact if grid is None else 8 * grid.nbytes / grid.size
    for link, path in paths_of(model).items():
        params, ready = list(own_params(link)), list(own_params(link, include_uninit=False))
        if params:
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
    check_link("small", small)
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
