"""Which inputs share a weight: a pattern sorts ``n * k`` inputs into ``k`` groups of ``n``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Sequence, Union

import numpy
from chainer.backends import cuda

PatternSpec = Union[str, Sequence[int], numpy.ndarray, "Pattern"]


class Pattern(ABC):
    """An immutable grouping of inputs."""

    spec: str | numpy.ndarray  # what users pass as ``pattern=``

    @abstractmethod
    def columns(self, k: int, n: int) -> numpy.ndarray:
        """The column of ``W`` that each input uses."""

    def check(self, k: int, n: int) -> None:  # noqa: B027 (a named pattern fits any size)
        """Raise ``ValueError`` unless this pattern makes ``k`` groups of ``n``."""

    def agrees_with(self, other: Pattern, k: int, n: int) -> bool:
        return self is other or numpy.array_equal(self.columns(k, n), other.columns(k, n))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_pattern, (self.spec,)

    def __deepcopy__(self, memo: dict) -> Pattern:
        return self

    def __str__(self) -> str:
        return repr(self.spec)


class Tile(Pattern):
    """Input ``j`` uses column ``j % k``."""

    spec = "tile"

    def columns(self, k: int, n: int) -> numpy.ndarray:
        return numpy.arange(n * k) % k


class Repeat(Pattern):
    """Input ``j`` uses column ``j // n``."""

    spec = "repeat"

    def columns(self, k: int, n: int) -> numpy.ndarray:
        return numpy.arange(n * k) // n


class Table(Pattern):
    """Input ``j`` uses column ``spec[j]``."""

    spec: numpy.ndarray

    def __init__(self, columns: numpy.ndarray) -> None:
        self.k = _count_groups(columns)
        self.n = len(columns) // self.k
        # Backed by bytes, the array can never be made writable.
        self.spec = numpy.frombuffer(columns.astype(numpy.int32).tobytes(), numpy.int32)
        self._columns = columns.astype(numpy.intp)  # the type that NumPy indexes with
        # Taken in this order, the inputs follow the tile pattern.
        self.order = columns.argsort(kind="stable").reshape(self.k, self.n).T.ravel()

    def columns(self, k: int, n: int) -> numpy.ndarray:
        return self._columns

    def check(self, k: int, n: int) -> None:
        if k * n != self.k * self.n:
            raise ValueError(f"pattern has {len(self.spec)} entries, but there are {k * n} inputs")
        if n != self.n:
            raise ValueError(
                f"pattern must use each of {k} columns {n} times, "
                f"but it uses each of {self.k} columns {self.n} times"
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


def simplest(columns: numpy.ndarray, n: int) -> Pattern:
    """The pattern for ``columns``: a named one if possible, since those are faster."""
    for pattern in NAMED.values():
        if numpy.array_equal(columns, pattern.columns(len(columns) // n, n)):
            return pattern
    return Table(columns)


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


def _count_groups(columns: numpy.ndarray) -> int:
    """Return ``k``, if ``columns`` uses each of ``0 .. k - 1`` equally often."""
    low, high = columns.min(), columns.max()
    if low < 0 or high >= len(columns):
        raise ValueError(
            f"pattern must hold column numbers from 0 to in_size / n_shares - 1, "
            f"but its {len(columns)} entries range from {low} to {high}"
        )
    uses = numpy.bincount(columns.astype(numpy.intp))
    rarest, commonest = uses.argmin(), uses.argmax()
    if uses[rarest] != uses[commonest]:
        raise ValueError(
            f"pattern must use every column equally often, but it uses column {rarest} "
            f"{uses[rarest]} times and column {commonest} {uses[commonest]} times"
        )
    return len(uses)
