"""Functions that scale values by their own statistics, or by stored ones."""

from collections.abc import Iterable
from typing import Any

import numpy

from ..sizes import Value
from .context import Context, converts


@converts("FixedBatchNormalization")
def _fixed_batch_normalization(g: Context, f: Any, x: Value, *statistics: Value) -> str:
    values = [g.cast(it, x.dtype, it.dtype) for it in statistics]
    if tuple(f.key_axis) == (1,):
        return g.op("BatchNormalization", x, *values, epsilon=float(f.eps))
    gamma, beta, mean, variance = (g.unsqueeze(it, *x.axes(f.axis)) for it in values)
    spread = g.op("Sqrt", g.with_number("Add", variance, f.eps))
    return _scaled(g, g.op("Div", g.op("Sub", x, mean), spread), gamma, beta)


@converts("BatchNormalization")
def _batch_normalization(g: Context, f: Any, x: Value, *scales: Value) -> str:
    axes = x.axes(f.axis)
    gamma, beta = (g.unsqueeze(g.cast(it, x.dtype, it.dtype), *axes) for it in scales)
    return _scaled(g, _standardised(g, x, axes, f.eps, x.dtype), gamma, beta)


@converts("LayerNormalization")
def _layer_normalization(g: Context, f: Any, x: Value, gamma: Value, beta: Value) -> str:
    if g.has("LayerNormalization") and x.dtype != numpy.float64:  # it works in float32
        return g.op("LayerNormalization", x, gamma, beta, axis=1, epsilon=float(f.eps))
    dtype = numpy.promote_types(x.dtype, numpy.float32)
    wide, *scales = (g.cast(it, dtype, it.dtype) for it in (x, gamma, beta))
    return g.cast(_scaled(g, _standardised(g, wide, [1], f.eps, dtype), *scales), x.dtype, dtype)


@converts("GroupNormalization")
def _group_normalization(g: Context, f: Any, x: Value, *scales: Value) -> str:
    groups = _standardised(g, g.reshape(x, 0, f.groups, -1), [2], f.eps, x.dtype)
    gamma, beta = (g.along(it, 1, 1, x.ndim) for it in scales)
    return _scaled(g, g.op("Reshape", groups, g.op("Shape", x)), gamma, beta)


@converts("NormalizeL2")
def _normalize(g: Context, f: Any, x: Value) -> str:
    """Chainer adds ``eps`` to the norm, which ``LpNormalization`` does not."""
    norm = g.reduce("ReduceL2", x, x.axes(f.axis), keepdims=True)
    return g.op("Div", x, g.with_number("Add", norm, f.eps))


@converts("LocalResponseNormalization")
def _local_response_normalization(g: Context, f: Any, x: Value) -> str:
    """Chainer's window is always centred, and its ``alpha`` is for the sum, not the mean."""
    size = f.n // 2 * 2 + 1
    image = x if x.ndim == 4 else g.reshape(x, 0, 0, -1, 1)
    y = g.op(
        "LRN", image, alpha=float(f.alpha * size), beta=float(f.beta), bias=float(f.k), size=size
    )
    return y if x.ndim == 4 else g.op("Reshape", y, g.op("Shape", x))


def _standardised(g: Context, x: str, axes: Iterable[int], eps: float, dtype: Any) -> str:
    centred = g.op("Sub", x, g.reduce("ReduceMean", x, axes, keepdims=True))
    if dtype == numpy.float64:  # onnxruntime loses eps when it fuses the other form
        squares = g.op("Mul", centred, centred)
    else:
        squares = g.op("Pow", centred, g.constant(2, dtype))
    variance = g.reduce("ReduceMean", squares, axes, keepdims=True)
    return g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, g.constant(eps, dtype))))


def _scaled(g: Context, x: str, gamma: str, beta: str) -> str:
    return g.op("Add", g.op("Mul", x, gamma), beta)
