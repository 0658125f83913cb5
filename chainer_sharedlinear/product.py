"""The layer's arithmetic, on plain 2-D NumPy or CuPy arrays.

The product has two orders: ``x @ tile(W).T`` equals ``fold(x) @ W.T``. Either is an ordinary
linear layer, ``left @ right.T``, with the pattern applied to one side.
"""

from __future__ import annotations

from types import ModuleType
from typing import Container

import numpy

from .pattern import Array, Pattern


def folds(pattern: Pattern, batch: int, width: int, out_size: int, n: int) -> bool:
    """Whether folding ``x`` is cheaper than tiling ``W``. It is, unless outputs are few.

    Costs are per element of ``x``, in multiply-adds of a matrix product, as timed on a CPU.
    """
    # Read each input, write and multiply 1/n as many sums, and start a loop for each row.
    fold = pattern.fold_cost + (48 + out_size) / n + 256 / width
    # Multiply at full width, and write the tiled weights once for the whole batch.
    tile = out_size + 128 * out_size / (batch or 1)
    return fold < tile


def forward(
    xp: ModuleType, pattern: Pattern, x: Array, W: Array, b: Array | None = None
) -> tuple[Array, Array | None]:
    """Return ``y``, and ``fold(x)`` if that order was taken, for ``backward`` to reuse."""
    batch, width = x.shape
    out_size, k = W.shape
    n = width // k
    dtype = _working_dtype(x, W)
    left, right = xp.ascontiguousarray(x, dtype), W.astype(dtype, copy=False)
    folded = None
    if folds(pattern, batch, width, out_size, n):
        left = folded = pattern.fold(xp, left, n)
    else:
        right = pattern.tile(xp, right, n)

    if b is None:
        y = _matmul(left, right.T)
    elif batch * out_size > 3 * (left.size + right.size) + 30_000:
        # y dwarfs its factors, so a pass over it costs more than one more column in each.
        left = xp.concatenate((left, xp.ones((batch, 1), dtype)), axis=1)
        y = left @ xp.concatenate((right, b[:, None]), axis=1).T
    else:
        y = _matmul(left, right.T)
        y += b.astype(dtype, copy=False)
    return y.astype(x.dtype, copy=False), folded


def backward(
    xp: ModuleType,
    pattern: Pattern,
    x: Array,
    W: Array,
    gy: Array,
    indexes: Container[int],
    folded: Array | None = None,
) -> list[Array]:
    """Return those of ``(gx, gW, gb)`` that ``indexes`` names, as new C-contiguous arrays."""
    batch, width = x.shape
    out_size, k = W.shape
    n = width // k
    dtype = _working_dtype(x, W)
    gy = xp.ascontiguousarray(gy, dtype)
    fold_x = folds(pattern, batch, width, out_size, n)
    grads = []
    if 0 in indexes:
        right = W.astype(dtype, copy=False)
        if fold_x:
            gx = pattern.tile(xp, _matmul(gy, right).astype(x.dtype, copy=False), n)
        else:
            gx = _matmul(gy, pattern.tile(xp, right, n)).astype(x.dtype, copy=False)
        grads.append(gx)
    if 1 in indexes:
        if not fold_x:
            gW = pattern.fold(xp, _matmul(gy.T, xp.ascontiguousarray(x, dtype)), n)
        else:
            if folded is None:
                folded = pattern.fold(xp, xp.ascontiguousarray(x, dtype), n)
            gW = _matmul(gy.T, folded)
        grads.append(gW.astype(W.dtype, copy=False))
    if 2 in indexes:
        grads.append(xp.ones(batch, dtype).dot(gy).astype(x.dtype, copy=False))
    return grads


def _working_dtype(x: Array, W: Array) -> type:
    """Never float16: its sums overflow, and NumPy has no fast product for it."""
    return numpy.float64 if x.itemsize > 4 or W.itemsize > 4 else numpy.float32


def _matmul(a: Array, b: Array) -> Array:
    """``dot`` clears its output first, but ``@`` does not use BLAS for an outer product."""
    return a.dot(b) if len(b) == 1 else a @ b
