"""What is known about a small model, as data that prints as a table."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import chainer

from .calibration.comparison import Comparison
from .clustering import attached_grids
from .link import SharedLinear
from .model.ties import count_parameters, tied_groups
from .model.walk import own_params, paths_of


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
