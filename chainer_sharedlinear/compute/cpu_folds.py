"""Applies a pattern to NumPy arrays: ``fold`` adds up each group, and ``tile`` hands values back.

Sums are products with ones, which run in BLAS and beat ``sum()`` by up to ten times.
"""

import functools
from typing import Any

import numpy
from numpy import ndarray

from ..checks import ceil_div
from ..layout import Layout
from ..pattern import REPEAT, TILE, Repeat, Tile
from .ops import Fold

FEW_GATHERED = 24  # columns, up to which a product with a 0/1 matrix beats a gather
NARROW, FEW_COLUMNS = 160, 12  # inputs and columns, up to which it beats a sum for each row too
GATHER_IN_PARTS = 2**20  # values of x, from which an array pattern folds it part by part
PART = 2**18  # bytes that stay in a core's cache


def fold(x: ndarray, layout: Layout) -> ndarray:
    return choose_fold(type(layout.pattern), len(x), layout.in_size, layout.n)(x, layout, 1.0)


def choose_fold(kind: type, rows: int, in_size: int, n: int) -> Fold:
    k = ceil_div(in_size, n)
    if kind is Repeat or k == 1:
        # An even width is one product with ones, but an uneven one takes a product for each row.
        has_short_rows = in_size % n and k <= FEW_COLUMNS and rows >= 200
        return _fold_by_product if has_short_rows else _fold_neighbours
    if by_product(kind, rows, in_size, k):
        return _fold_by_product
    if kind is Tile:
        return _fold_blocks
    return _gather if rows * in_size < GATHER_IN_PARTS else _gather_in_parts


def by_product(kind: type, rows: int, in_size: int, k: int) -> bool:
    if kind is Tile:
        return in_size <= NARROW and k <= FEW_COLUMNS and rows >= 200
    return k <= FEW_GATHERED and rows >= 64 + 4 * k


def tile(a: ndarray, layout: Layout) -> ndarray:
    (in_size, n, pattern), (rows, k) = layout, a.shape
    if pattern is REPEAT:
        return a.repeat(n if n * k == in_size else _group_sizes(layout), axis=1)
    if pattern is not TILE:
        return _take(a, layout.columns)
    depth, rest = divmod(in_size, k)
    if not rest:
        return a.repeat(depth, axis=0).reshape(rows, in_size)
    out = numpy.empty((rows, in_size), a.dtype)
    out[:, :-rest].reshape(rows, depth, k)[...], out[:, -rest:] = a[:, None], a[:, :rest]
    return out


def ones(size: int, dtype: numpy.dtype) -> ndarray:
    return _kept_ones(size, dtype) if size <= 1024 else numpy.ones(size, dtype)


@functools.lru_cache(64)
def _group_sizes(layout: Layout) -> ndarray:
    return numpy.bincount(layout.columns)


def _fold_neighbours(x: ndarray, layout: Layout, scale: float) -> ndarray:
    (rows, in_size), n = x.shape, layout.n
    whole, rest = divmod(in_size, n)
    if not rest:
        return x.reshape(rows * whole, n).dot(ones(n, x.dtype)).reshape(rows, whole)
    out = numpy.empty((rows, whole + 1), x.dtype)
    numpy.matmul(x[:, :-rest].reshape(rows, whole, n), ones(n, x.dtype), out[:, :-1])
    out[:, -1] = x[:, -rest:] @ ones(rest, x.dtype)
    return out


def _fold_blocks(x: ndarray, layout: Layout, scale: float) -> ndarray:
    """``x`` follows the tile pattern, so it is blocks of ``k`` and perhaps a part of one."""
    (rows, width), k = x.shape, layout.k
    depth, rest = divmod(width, k)
    if rows == 1 and not rest:
        return ones(depth, x.dtype).dot(x.reshape(depth, k))[None]
    blocks = (x[:, :-rest] if rest else x).reshape(rows, depth, k)
    out = ones(depth, x.dtype) @ blocks if depth > 1 else blocks[:, 0].copy()
    if rest:
        out[:, :rest] += x[:, -rest:]
    return out


def _fold_by_product(x: ndarray, layout: Layout, scale: float) -> ndarray:
    with numpy.errstate(invalid="ignore"):
        out = x @ (_kept_membership if layout.in_size <= 4096 else _membership)(layout, x.dtype)
    if not numpy.isfinite(out).all():  # an infinity times 0 has spoilt its row's other groups
        spoilt = ~numpy.isfinite(out).all(axis=1)
        plain = {TILE: _fold_blocks, REPEAT: _fold_neighbours}.get(layout.pattern, _gather)
        out[spoilt] = plain(x[spoilt], layout, scale)
    return out


def _membership(layout: Layout, dtype: numpy.dtype) -> ndarray:
    return numpy.eye(layout.k, dtype=dtype).take(layout.columns, axis=0)


def _gather(x: ndarray, layout: Layout, scale: float) -> ndarray:
    table: Any = layout.pattern
    x = _take(x, table.order)
    if x.shape[1] > layout.in_size:
        x[:, table.holes] = 0
    return x if table.depth == 1 else _fold_blocks(x, layout, scale)


def _gather_in_parts(x: ndarray, layout: Layout, scale: float) -> ndarray:
    """Scattered reads from main memory stall. A copy brings a few rows into the cache at once."""
    out, step = numpy.empty((len(x), layout.k), x.dtype), max(1, PART // x[0].nbytes)
    for start in range(0, len(x), step):
        out[start : start + step] = _gather(x[start : start + step].copy(), layout, scale)
    return out


def _take(a: ndarray, columns: ndarray) -> ndarray:
    # "wrap" is NumPy's fastest way to check indices, and it lets those of padding pass.
    return a.take(columns, axis=1, mode="wrap")


_kept_ones = functools.lru_cache(4096)(numpy.ones)
_kept_membership = functools.lru_cache(32)(_membership)
