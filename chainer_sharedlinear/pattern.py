"""Which inputs share a weight, and the two array operations that follow from that.

A pattern sorts ``n * k`` inputs into ``k`` groups of ``n``. ``fold`` adds up each group, and
``tile`` hands a group's value to each of its members. Each is the other's gradient.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, Sequence, Union

import numpy
from chainer.backends import cuda

Array = Any  # a numpy.ndarray or a cupy.ndarray; CuPy is optional, so it cannot be named
PatternSpec = Union[str, Sequence[int], numpy.ndarray, "Pattern"]


class Pattern(ABC):
    """An immutable grouping of inputs. Its operations take 2-D arrays."""

    spec: str | numpy.ndarray  # what users pass as ``pattern=``
    fold_cost = 1  # per input, in multiply-adds; see ``product.folding_is_cheaper``

    @abstractmethod
    def columns(self, k: int, n: int) -> numpy.ndarray:
        """The column of ``W`` that each input uses."""

    @abstractmethod
    def fold(self, xp: ModuleType, x: Array, n: int) -> Array:
        """``(rows, n * k)`` to ``(rows, k)``."""

    @abstractmethod
    def tile(self, xp: ModuleType, a: Array, n: int) -> Array:
        """``(rows, k)`` to ``(rows, n * k)``."""

    def check(self, k: int, n: int) -> None:  # noqa: B027 (a named pattern fits any size)
        """Raise ``ValueError`` unless this pattern makes ``k`` groups of ``n``."""

    def __str__(self) -> str:
        return repr(self.spec)


class Tile(Pattern):
    """Input ``j`` uses column ``j % k``."""

    spec = "tile"

    def columns(self, k: int, n: int) -> numpy.ndarray:
        return numpy.arange(n * k) % k

    def fold(self, xp: ModuleType, x: Array, n: int) -> Array:
        if n == 1:
            return x
        blocks = x.reshape(len(x), n, x.shape[1] // n)
        # Both beat .sum(1), by up to 10 times. The product with ones runs in BLAS.
        return xp.einsum("bnk->bk", blocks) if n <= 4 else xp.ones(n, x.dtype) @ blocks

    def tile(self, xp: ModuleType, a: Array, n: int) -> Array:
        return a if n == 1 else xp.tile(a, (1, n))


class Repeat(Pattern):
    """Input ``j`` uses column ``j // n``."""

    spec = "repeat"

    def columns(self, k: int, n: int) -> numpy.ndarray:
        return numpy.arange(n * k) // n

    def fold(self, xp: ModuleType, x: Array, n: int) -> Array:
        if n == 1:
            return x
        sums = x.reshape(x.size // n, n) @ xp.ones(n, x.dtype)
        return sums.reshape(len(x), x.shape[1] // n)

    def tile(self, xp: ModuleType, a: Array, n: int) -> Array:
        # Not repeat(n, axis=1), for which CuPy 13 launches a kernel per column.
        return a if n == 1 else a.repeat(n).reshape(len(a), a.shape[1] * n)


class Table(Pattern):
    """Input ``j`` uses column ``spec[j]``."""

    spec: numpy.ndarray
    fold_cost = 40

    def __init__(self, columns: numpy.ndarray) -> None:
        self.k = _count_groups(columns)
        self.n = len(columns) // self.k
        # Backed by bytes, the array can never be made writable.
        self.spec = numpy.frombuffer(columns.astype(numpy.int32).tobytes(), numpy.int32)
        # Taken in this order, the inputs follow the tile pattern.
        self.order = columns.argsort(kind="stable").reshape(self.k, self.n).T.ravel()
        self._indices = {"columns": columns.astype(numpy.intp), "order": self.order}
        self._gpu_indices: dict[tuple[str, int], Array] = {}

    def columns(self, k: int, n: int) -> numpy.ndarray:
        return self.spec

    def fold(self, xp: ModuleType, x: Array, n: int) -> Array:
        if xp is not numpy or x.nbytes < 2**23:
            return TILE.fold(xp, self._take(x, "order"), n)
        # Scattered reads from main memory stall. Copying a few rows first brings them into
        # the cache in one sweep, which is up to four times faster overall.
        parts = numpy.array_split(x, min(len(x), x.nbytes // 2**18))
        return numpy.vstack([TILE.fold(xp, self._take(part.copy(), "order"), n) for part in parts])

    def tile(self, xp: ModuleType, a: Array, n: int) -> Array:
        return self._take(a, "columns")

    def _take(self, a: Array, name: str) -> Array:
        if isinstance(a, numpy.ndarray):
            # The indices are in range, and "wrap" is NumPy's fastest way to check that.
            return a.take(self._indices[name], axis=1, mode="wrap")
        key = name, a.device.id
        if key not in self._gpu_indices:
            self._gpu_indices[key] = cuda.to_gpu(self._indices[name], a.device)
        return a.take(self._gpu_indices[key], axis=1)

    def check(self, k: int, n: int) -> None:
        if k * n != self.k * self.n:
            raise ValueError(f"pattern has {len(self.spec)} entries, but there are {k * n} inputs")
        if n != self.n:
            raise ValueError(
                f"pattern must use each of {k} columns {n} times, "
                f"but it uses each of {self.k} columns {self.n} times"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return as_pattern, (self.spec,)

    def __str__(self) -> str:
        return numpy.array2string(self.spec, separator=", ", threshold=8, edgeitems=3)


TILE = Tile()
NAMED = {"tile": TILE, "repeat": Repeat()}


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
    return _table(columns.tobytes(), columns.dtype)


def simplest(columns: numpy.ndarray, n: int) -> Pattern:
    """The pattern for ``columns``: a named one if possible, since those are faster."""
    for pattern in NAMED.values():
        if numpy.array_equal(columns, pattern.columns(len(columns) // n, n)):
            return pattern
    return as_pattern(columns)


@functools.lru_cache(maxsize=64)
def _table(data: bytes, dtype: numpy.dtype) -> Table:
    """Keyed by content, so ``shared_linear`` does not check, sort and upload on every call."""
    return Table(numpy.frombuffer(data, dtype))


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
