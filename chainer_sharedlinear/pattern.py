"""Which inputs share a weight: a pattern sorts them into groups of at most ``n``."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy
from chainer.backends import cuda

from .checks import ceil_div

type PatternSpec = str | Sequence[int] | numpy.ndarray | "Pattern"


class Pattern:
    """An immutable grouping of inputs. There are ``k = ceil(in_size / n)`` groups."""

    spec: str | numpy.ndarray  # what users pass as ``pattern=``

    def columns(self, in_size: int, n: int) -> numpy.ndarray:
        """The column of ``W`` that each input uses."""
        raise NotImplementedError

    def check(self, in_size: int, n: int) -> None:
        """Raise ``ValueError`` unless this pattern suits those sizes. A named one suits all."""

    def __reduce__(self) -> tuple[Any, ...]:
        return as_pattern, (self.spec,)

    def __deepcopy__(self, memo: dict) -> Pattern:
        return self

    def __str__(self) -> str:
        return repr(self.spec)


class Tile(Pattern):
    """Input ``j`` uses column ``j % k``."""

    spec = "tile"

    def columns(self, in_size: int, n: int) -> numpy.ndarray:
        return numpy.arange(in_size) % ceil_div(in_size, n)


class Repeat(Pattern):
    """Input ``j`` uses column ``j // n``."""

    spec = "repeat"

    def columns(self, in_size: int, n: int) -> numpy.ndarray:
        return numpy.arange(in_size) // n


class Table(Pattern):
    """Input ``j`` uses column ``spec[j]``."""

    spec: numpy.ndarray

    def __init__(self, columns: numpy.ndarray) -> None:
        self._uses = _count_uses(columns)
        self.k, self.depth = len(self._uses), int(self._uses.max())  # groups; the largest's size
        # Backed by bytes, the array can never be made writable.
        self.spec = numpy.frombuffer(columns.astype(numpy.int32).tobytes(), numpy.int32)
        self._columns = columns.astype(numpy.intp)  # the type that NumPy indexes with

    @functools.cached_property
    def order(self) -> numpy.ndarray:
        """Padded with zeros to ``depth * k`` and taken in this order, inputs follow ``Tile``."""
        padding = numpy.arange(self.k).repeat(self.depth - self._uses)
        padded = numpy.concatenate((self._columns, padding))
        return padded.argsort(kind="stable").reshape(self.k, self.depth).T.ravel()

    @functools.cached_property
    def holes(self) -> numpy.ndarray:
        """The places in ``order`` that stand for padding."""
        return numpy.flatnonzero(self.order >= len(self.spec))

    def columns(self, in_size: int, n: int) -> numpy.ndarray:
        return self._columns

    def check(self, in_size: int, n: int) -> None:
        if in_size != len(self.spec):
            raise ValueError(
                f"pattern has {len(self.spec)} entries, but there are {in_size} inputs"
            )
        k = ceil_div(in_size, n)
        if k != self.k or n < self.depth:
            raise ValueError(
                f"pattern must use each of {k} columns 1 to {n} times, but it has {self.k} "
                f"columns and uses column {self._uses.argmax()} {self.depth} times"
            )

    def __str__(self) -> str:
        return numpy.array2string(self.spec, separator=", ", threshold=8, edgeitems=3)


TILE, REPEAT = Tile(), Repeat()
NAMED = {"tile": TILE, "repeat": REPEAT}

# shared_linear gets its array anew in every call, and must not check, sort and upload it each time.
_recent: dict[tuple[bytes, numpy.dtype], Table] = {}
RECENT_TABLES, RECENT_INPUTS = 64, 2**21  # at most; that many inputs take about 60 MB


def as_pattern(spec: PatternSpec) -> Pattern:
    """Check a user's ``pattern=`` argument, and return its ``Pattern``."""
    if isinstance(spec, Pattern):
        return spec
    if isinstance(spec, str) and spec in NAMED:
        return NAMED[spec]
    if isinstance(spec, cuda.ndarray):
        raise TypeError("pattern must be a host array, but it is on a GPU; pass pattern.get()")
    if numpy.ndim(spec) == 0:
        raise ValueError(f"pattern must be 'tile', 'repeat' or an integer array, not {spec!r}")
    columns = numpy.asarray(spec)
    if columns.ndim != 1 or columns.size == 0:
        raise ValueError(f"pattern must have one entry per input, not shape {columns.shape}")
    if columns.dtype.kind not in "iu":
        raise ValueError(f"pattern must hold integers, not {columns.dtype}")
    return _table(columns)


def _table(columns: numpy.ndarray) -> Table:
    key = columns.tobytes(), columns.dtype
    table = _recent.get(key)
    if table is None:
        table = Table(columns)
        sizes = [len(other.spec) for other in list(_recent.values())]
        if len(sizes) >= RECENT_TABLES or sum(sizes) + len(columns) > RECENT_INPUTS:
            _recent.clear()
        _recent[key] = table
    return table


def _count_uses(columns: numpy.ndarray) -> numpy.ndarray:
    """How many inputs use each column, if none is left out."""
    low, high = columns.min(), columns.max()
    if low < 0 or high >= len(columns):
        raise ValueError(
            f"pattern must hold column numbers of W, counted from 0, "
            f"but its {len(columns)} entries range from {low} to {high}"
        )
    uses = numpy.bincount(columns.astype(numpy.intp))
    if not uses.all():
        raise ValueError(f"pattern must use every column, but it skips column {uses.argmin()}")
    return uses
