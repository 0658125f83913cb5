"""The layer's arithmetic, on plain NumPy or CuPy arrays.

The product has two orders: ``x @ tile(W).T`` equals ``fold(x) @ W.T``. Either is an ordinary
linear layer, ``left @ right.T``, with the pattern applied to one side.
"""

from __future__ import annotations

import math
from typing import Container

import numpy
from chainer.backends import cuda

from .checks import split_shape, wrong_width
from .pattern import Array, Pattern


def folding_is_cheaper(
    pattern: Pattern, batch: int, width: int, out_size: int, n: int, training: bool
) -> bool:
    """Whether to fold ``x`` rather than tile ``W``. Folding wins unless outputs are few.

    Costs are per element of ``x``, in multiply-adds of a matrix product, as timed on a CPU.
    """
    fold = pattern.fold_cost + 48 / n + 1024 / width  # read an input, write a sum, start a row
    if training:
        fold /= 3  # it then shrinks three products, not one
    tile = 128 * out_size / (batch or 1)  # write the tiled weights, once for the whole batch
    return fold + out_size / n < tile + out_size


class Product:
    """One call of the layer: its sizes, its order, and the folded input that backward reuses."""

    def __init__(
        self, x: Array, W: Array, pattern: Pattern, n_batch_axes: int | None, training: bool
    ) -> None:
        batch_shape, width = split_shape(x.shape, n_batch_axes)
        out_size, k = W.shape
        # Checked here and not with the types, since users can turn that check off.
        if not (width and k and width % k == 0):
            raise wrong_width(x.shape, width, f"a positive multiple of W.shape[1], {k}")
        batch, n = math.prod(batch_shape), width // k
        pattern.check(k, n)
        self.pattern, self.n, self.batch, self.width = pattern, n, batch, width
        self.y_shape = (*batch_shape, out_size)
        self.xp = cuda.cupy if isinstance(x, cuda.ndarray) else numpy
        if self.xp is not numpy and x.device != W.device:
            raise TypeError(f"x is on GPU {x.device.id}, but W is on GPU {W.device.id}")
        # Never float16: its sums overflow, and NumPy has no fast product for it.
        self.dtype = numpy.float64 if x.itemsize > 4 or W.itemsize > 4 else numpy.float32
        self.folds = folding_is_cheaper(pattern, batch, width, out_size, n, training)
        self.folded: Array | None = None

    def forward(self, x: Array, W: Array, b: Array | None = None) -> Array:
        xp, left, right = self.xp, self._left(x), self._right(W)
        if self.folds:
            self.folded = left
        if b is None:
            y = self._matmul(left, right.T)
        elif self.batch * len(W) > 3 * (left.size + right.size) + 30_000:
            # y dwarfs its factors, so one more column in each costs less than a pass over y.
            left = xp.concatenate((left, xp.ones((self.batch, 1), self.dtype)), axis=1)
            y = left @ xp.concatenate((right, b[:, None]), axis=1).T
        else:
            y = self._matmul(left, right.T)
            y += b.astype(self.dtype, copy=False)
        return y.astype(x.dtype, copy=False).reshape(self.y_shape)

    def backward(self, x: Array, W: Array, gy: Array, wanted: Container[int]) -> list[Array]:
        """Return the gradients of inputs ``wanted``, as new C-contiguous arrays."""
        xp, pattern, n = self.xp, self.pattern, self.n
        gy = xp.ascontiguousarray(gy, self.dtype).reshape(self.batch, len(W))
        grads = []
        if 1 in wanted:  # first, so that gx can take the folded input's memory
            gW = self._matmul(gy.T, self._left(x) if self.folded is None else self.folded)
            grads.append(
                (gW if self.folds else pattern.fold(xp, gW, n)).astype(W.dtype, copy=False)
            )
        self.folded = None
        if 0 in wanted:
            gx = self._matmul(gy, self._right(W)).astype(x.dtype, copy=False)
            grads.insert(0, (pattern.tile(xp, gx, n) if self.folds else gx).reshape(x.shape))
        if 2 in wanted:
            grads.append(xp.ones(self.batch, self.dtype).dot(gy).astype(x.dtype, copy=False))
        return grads

    def _left(self, x: Array) -> Array:
        x = self.xp.ascontiguousarray(x, self.dtype).reshape(self.batch, self.width)
        return self.pattern.fold(self.xp, x, self.n) if self.folds else x

    def _right(self, W: Array) -> Array:
        W = W.astype(self.dtype, copy=False)
        return W if self.folds else self.pattern.tile(self.xp, W, self.n)

    def _matmul(self, a: Array, b: Array) -> Array:
        """``a @ b``, except that NumPy's ``@`` takes ten times as long on an outer product."""
        if len(b) != 1:
            return a @ b
        if a.size * b.size < 200_000:
            return a.dot(b)
        # dot makes an extra pass to clear its output. Padding with zeros avoids that too.
        xp = self.xp
        return xp.hstack((a, xp.zeros_like(a))) @ xp.vstack((b, xp.zeros_like(b)))
