"""The product and its gradients, for any device, checked and chosen once for each shape.

It has two orders: ``x @ tile(W).T`` equals ``fold(x) @ W.T``. Either is an ordinary linear
layer, ``left @ right.T``, with the pattern applied to one side.
"""

import functools
import math
from collections.abc import Container
from typing import Any

import numpy
from chainer import config
from chainer.backends import cuda
from chainer.utils.type_check import InvalidType

from ..checks import Array, ceil_div, check_shapes, dtype_fault, split_shape, wrong_width
from ..layout import Layout, check_countable
from ..pattern import Table
from . import cpu
from .ops import Ops, Product, Sizes

MOST_PLANS = 1024
type Shape = tuple[int, ...]


class Plan:
    """How to compute the layer for some shapes and dtypes. It holds no array, nor a pattern."""

    def __init__(
        self,
        array_type: type,
        kind: type,
        in_size: int,
        n: int,
        n_batch_axes: int | None,
        training: bool,
        x_shape: Shape,
        x_dtype: numpy.dtype,
        W_shape: Shape,
        W_dtype: numpy.dtype,
        b_shape: Shape | None,
        b_dtype: numpy.dtype | None,
    ) -> None:
        batch_shape, width = split_shape(x_shape, n_batch_axes)
        if width != in_size:
            raise wrong_width(x_shape, width, f"in_size, {in_size}")
        check_shapes(W_shape, b_shape)
        (out_size, k), rows = W_shape, math.prod(batch_shape)
        if k != ceil_div(width, n):
            raise InvalidType(f"W has {ceil_div(width, n)} columns", f"W has shape {W_shape}")
        check_countable("the width", k * n)
        self.ops = ops = _gpu() if issubclass(array_type, cuda.ndarray) else _CPU
        sizes = Sizes(rows, width, k, out_size, kind)
        ops.check_sizes(sizes)
        self.dtype_fault = dtype_fault(x_dtype, W_dtype, b_dtype)

        self.W_shape, self.y_shape = W_shape, (*batch_shape, out_size)
        self.x_as_rows, self.y_as_rows = (rows, width), (rows, out_size)
        self.dtype = ops.working_dtype(x_dtype, W_dtype)
        self.y_is_ready = len(batch_shape) == 1 and self.dtype == x_dtype
        self.cast = ops.choose_cast(x_dtype, W_dtype)
        shares = n > 1 or kind is Table  # otherwise this is a dense layer
        self.folds = shares and ops.folding_is_cheaper(sizes, x_dtype.itemsize, training)
        self.tiles = shares and not self.folds
        self.scale = ops.headroom(self.dtype, n) if self.folds else 1.0
        self.fold = ops.choose_fold(kind, rows if self.folds else out_size, width, n)
        self.tiling = ops.choose_tiling(sizes, training)
        inner, itemsize, choose = k if self.folds else width, self.dtype.itemsize, ops.choose_matmul
        self.y_product = choose(Product(rows, inner, out_size, itemsize, b_transposed=True))
        if training:
            self.gx_product = choose(Product(rows, out_size, inner, itemsize))
            self.gW_product = choose(Product(out_size, rows, inner, itemsize, a_transposed=True))

    def forward(
        self, layout: Layout, x: Array, W: Array, b: Array | None = None
    ) -> tuple[Array, list[Array]]:
        """Return ``y``, and what ``backward`` can reuse."""
        left, bias = self._left(layout, x), None if b is None else self.cast(b, self.dtype)
        y = self.y_product(left, self._right(layout, W).T, self.scale, bias)
        if not self.y_is_ready:
            y = self.cast(y, x.dtype).reshape(self.y_shape)
        return y, [left] if self.folds else []

    def backward(
        self,
        layout: Layout,
        x: Array,
        W: Array,
        gy: Array,
        wanted: Container[int],
        kept: list[Array],
    ) -> list[Array]:
        """Return the gradients of inputs ``wanted``, new and C-contiguous. Empties ``kept``."""
        ops, cast = self.ops, self.cast
        ops.check_arrays((x, W, gy))
        if W.shape != self.W_shape:
            raise InvalidType(f"W still has shape {self.W_shape}", f"W has shape {W.shape}")
        gy = cast(gy, self.dtype).reshape(self.y_as_rows)
        grads = []
        if 1 in wanted:  # first, so that gx can take the folded input's memory
            gW = self.gW_product(gy.T, kept[0] if kept else self._left(layout, x), self.scale, None)
            grads.append(cast(self.fold(gW, layout, 1.0) if self.tiles else gW, W.dtype))
        kept.clear()
        if 0 in wanted:
            gx = cast(self.gx_product(gy, self._right(layout, W), 1.0, None), x.dtype)
            grads.insert(0, (ops.tile(gx, layout) if self.folds else gx).reshape(x.shape))
        if 2 in wanted:
            grads.append(cast(ops.column_sums(gy), x.dtype))
        return grads

    def _left(self, layout: Layout, x: Array) -> Array:
        x = self.cast(x, self.dtype).reshape(self.x_as_rows)
        return self.fold(x, layout, 1 / self.scale) if self.folds else x

    def _right(self, layout: Layout, W: Array) -> Array:
        if self.tiles:
            return self.tiling(self.cast(W, self.dtype), layout)
        if W.flags.c_contiguous:
            return self.cast(W, self.dtype)
        return self.cast(W.T, self.dtype).T  # so a transposed W is not copied


remembered: Any = functools.lru_cache(MOST_PLANS)(Plan)


def plan_for(
    layout: Layout, axes: int | None, training: bool, x: Array, W: Array, b: Array | None = None
) -> Plan:
    """The plan for these operands, if they are fit for the layer."""
    in_size, n, pattern = layout
    b_shape, b_dtype = (None, None) if b is None else (b.shape, b.dtype)
    plan = remembered(
        type(x), type(pattern), in_size, n, axes, training,
        x.shape, x.dtype, W.shape, W.dtype, b_shape, b_dtype,
    )  # fmt: skip
    if plan.dtype_fault and config.type_check:
        raise InvalidType(*plan.dtype_fault)
    return plan


def can_run_now(x: Any, W: Any, b: Any = None) -> bool:
    """Whether these are plain arrays of one kind, and on a GPU, all on the current one."""
    kind = type(x)
    if type(W) is not kind or (b is not None and type(b) is not kind):
        return False
    if kind is not cuda.ndarray:
        return kind is numpy.ndarray
    from .gpu import are_current

    return are_current((x, W) if b is None else (x, W, b))


_CPU: Ops = cpu


def _gpu() -> Ops:
    from . import gpu  # on first use, since it needs CuPy

    return gpu
