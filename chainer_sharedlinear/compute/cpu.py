"""The layer's operations on NumPy arrays. ``gpu`` has the same names.

Operands are 2-D, C-contiguous and of one dtype; ``matmul`` also takes their transposes.
``benchmarks/special_cases.py`` shows what each branch for speed earns.
"""

from __future__ import annotations

import functools
from typing import Sequence

import numpy
from numpy import ndarray

from ..checks import check_unmasked
from ..pattern import REPEAT, TILE, Pattern, Table

HALF, SINGLE = numpy.dtype("float16"), numpy.dtype("float32")
LOOK_UP_HALVES = 2**19  # values, below which a table widens float16 faster than a cast does
FEW_COLUMNS = 10  # up to which one product with a 0/1 matrix folds all rows
FEW_SHARES = 4  # up to which einsum folds faster than a BLAS call for each row
GATHER_IN_PARTS = 2**23  # bytes of x, from which an array pattern folds it part by part
PART = 2**18  # bytes that stay in a core's cache
PADDED_OUTER = 200_000  # values in an outer product, from which it is padded
BIAS_COLUMN = 3  # how many times larger than its factors y must be, for the bias to join them


def folding_is_cheaper(
    pattern: Pattern, batch: int, width: int, out_size: int, n: int, itemsize: int, training: bool
) -> bool:
    """Whether to fold ``x`` rather than tile ``W``. Folding wins unless outputs are few.

    Costs are per element of ``x``, in multiply-adds of a matrix product.
    """
    if itemsize == 2 and training:
        return True  # gx is then rounded to float16 before it is tiled, not after
    read = 40 if isinstance(pattern, Table) else 1
    fold = read + 48 / n + 1024 / width  # read an input, write a sum, start a row
    if training:
        fold /= 3  # it then shrinks three products, not one
    tile = 128 * out_size / (batch or 1)  # write the tiled weights, once for the whole batch
    return fold + out_size / n < tile + out_size


def check_arrays(arrays: Sequence[ndarray]) -> None:
    """Refuse arrays that the other operations would misread."""
    for a in arrays:
        if type(a) is not ndarray:
            check_unmasked(a)


def working_dtype(x: ndarray, W: ndarray) -> numpy.dtype:
    """Never float16: NumPy has no fast product for it."""
    return SINGLE if x.itemsize <= 4 >= W.itemsize else numpy.result_type(x.dtype, W.dtype, SINGLE)


def cast(a: ndarray, dtype: numpy.dtype) -> ndarray:
    """``a``, of any shape, as a plain C-contiguous array of ``dtype``."""
    if a.dtype == HALF and dtype == SINGLE and a.size < LOOK_UP_HALVES:
        return _every_half().take(numpy.asarray(a).view("u2"), mode="wrap")
    return numpy.ascontiguousarray(a, dtype)


def headroom(dtype: numpy.dtype, n: int) -> float:
    """What to divide a sum of ``n`` values by, so that it cannot overflow ``dtype``."""
    return 1.0


def fold(x: ndarray, pattern: Pattern, n: int, scale: float = 1.0) -> ndarray:
    """Add up each group, from ``(rows, n * k)`` to ``(rows, k)``. ``scale`` is always 1 here."""
    rows, k = len(x), x.shape[1] // n
    # A product with ones runs in BLAS, and beats sum() by up to ten times.
    if pattern is REPEAT:
        return (x.reshape(rows * k, n) @ _ones(n, x.dtype)).reshape(rows, k)
    if k <= FEW_COLUMNS and rows >= 512:
        return x @ numpy.eye(k, dtype=x.dtype).take(pattern.columns(k, n), axis=0)
    if pattern is TILE:
        blocks = x.reshape(rows, n, k)
        return (
            numpy.einsum("rnk->rk", blocks)
            if n <= FEW_SHARES < rows
            else _ones(n, x.dtype) @ blocks
        )
    assert isinstance(pattern, Table)
    if x.nbytes < GATHER_IN_PARTS:
        return _gather_and_fold(x, pattern)
    # Scattered reads from main memory stall. A copy brings a few rows into the cache in one sweep.
    parts = numpy.array_split(x, min(rows, x.nbytes // PART))
    return numpy.vstack([_gather_and_fold(part.copy(), pattern) for part in parts])


def tile(a: ndarray, pattern: Pattern, n: int) -> ndarray:
    """Hand a group's value to each member, from ``(rows, k)`` to ``(rows, n * k)``."""
    rows, k = a.shape
    if pattern is TILE:
        return a.repeat(n, axis=0).reshape(rows, n * k)
    if pattern is REPEAT:
        return a.repeat(n).reshape(rows, n * k)
    return _take(a, pattern.columns(k, n))


def tile_weights(W: ndarray, pattern: Pattern, n: int) -> ndarray:
    """``tile``, for the order that tiles ``W``."""
    return numpy.tile(W, (1, n)) if pattern is TILE else tile(W, pattern, n)


def matmul(a: ndarray, b: ndarray, scale: float = 1.0, bias: ndarray | None = None) -> ndarray:
    """``scale * a @ b + bias``, as a new array. ``scale`` is always 1 here."""
    size = len(a) * b.shape[1]
    if bias is not None and size > BIAS_COLUMN * (a.size + b.size) + 30_000:
        # y dwarfs its factors, so one more column in each costs less than a pass over y.
        return numpy.hstack((a, _ones(len(a), a.dtype)[:, None])) @ numpy.vstack((b, bias))
    if len(b) != 1:
        y = a @ b
    elif size < PADDED_OUTER:
        y = a.dot(b)  # @ takes ten times as long on an outer product
    else:  # dot makes an extra pass to clear its output; padding with zeros avoids that too
        y = numpy.hstack((a, numpy.zeros_like(a))) @ numpy.vstack((b, numpy.zeros_like(b)))
    if bias is not None:
        y += bias
    return y


def column_sums(a: ndarray) -> ndarray:
    return _ones(len(a), a.dtype).dot(a)


def _gather_and_fold(x: ndarray, table: Table) -> ndarray:
    x = _take(x, table.order)
    return x if table.n == 1 else fold(x, TILE, table.n)


def _take(a: ndarray, columns: ndarray) -> ndarray:
    # The indices are in range, and "wrap" is NumPy's fastest way to check that.
    return a.take(columns, axis=1, mode="wrap")


def _ones(size: int, dtype: numpy.dtype) -> ndarray:
    return _stock_of_ones(dtype)[:size] if size <= 4096 else numpy.ones(size, dtype)


@functools.lru_cache(maxsize=None)
def _stock_of_ones(dtype: numpy.dtype) -> ndarray:
    return numpy.ones(4096, dtype)


@functools.lru_cache(maxsize=None)
def _every_half() -> ndarray:
    with numpy.errstate(invalid="ignore"):  # some are signalling NaNs
        return numpy.arange(2**16, dtype="u2").view(HALF).astype(SINGLE)
