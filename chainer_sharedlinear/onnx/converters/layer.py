"""The linear layers, in the form that onnxruntime runs fastest.

A shared layer folds ``x`` by a ``"sum"``, or it makes ``W`` ``"dense"``. A runtime builds that
matrix once, as it loads the file, so the file stays small. Folding by a product with a 0/1 matrix
would often be faster, but onnxruntime's ``quantize_static`` ruins such a graph.
"""

from typing import Any

import numpy

from ...checks import split_shape
from ...layout import Layout
from ...pattern import Repeat, Table
from ..sizes import Value
from .context import Context, converts

# What a fold costs for each input, and for each call, in the time of a product's multiply-adds.
SUM, GATHER, OLD_GATHER = (20, 25_000), (250, 50_000), (600, 50_000)
LANES = 16  # columns that a product computes at a time


@converts("LinearFunction")
def _linear(g: Context, f: Any, x: Value, W: Value, *b: Value) -> str:
    dtype = numpy.promote_types(x.dtype, numpy.float32) if W in g.factors else x.dtype
    left, *bias = (g.cast(it, dtype, it.dtype) for it in (x, *b))
    return g.cast(_affine(g, left, W, bias, dtype), x.dtype, dtype)


@converts("SharedLinearFunction")
def _shared_linear(g: Context, f: Any, x: Value, W: Value, *bias: Value) -> str:
    """Arithmetic is in float32 or better, since float16 sums overflow."""
    layout, axes = f.layout, len(split_shape(x.shape, f.n_batch_axes)[0])
    dtype = numpy.result_type(x.dtype, W.dtype, numpy.float32)
    left, *b = (g.cast(it, dtype, it.dtype) for it in (x, *bias))
    columns = None
    if x.ndim != axes + 1:
        left = g.reshape(left, *[0] * axes, layout.in_size)
    if choose_form(layout, W.shape[0], g.opset) == "sum":
        left = _fold(g, left, axes, layout, dtype)
    elif not numpy.array_equal(layout.columns, numpy.arange(layout.in_size)):
        columns = layout.columns
    return g.cast(_affine(g, left, W, b, dtype, columns), x.dtype, dtype)


def choose_form(layout: Layout, out_size: int, opset: int) -> str:
    """The batch size is unknown, so a fold must pay both for one row and for thousands."""
    width, gather = layout.in_size, GATHER if opset >= 11 else OLD_GATHER
    each, start = gather if isinstance(layout.pattern, Table) else SUM
    saved = (width - layout.k) * (out_size // LANES * LANES)
    return "sum" if each * width + start < saved else "dense"


def _affine(g: Context, x: str, W: Value, b: list[str], dtype: Any, columns: Any = None) -> str:
    """``x @ W[:, columns].T + b``. A clustered ``W`` has its steps multiply ``x`` and ``y``."""

    def spread(right: str) -> str:
        return right if columns is None else g.take(right, columns, 0)

    if W in g.factors:
        _, codes, after, before = g.factors[W]
        x = g.op("Mul", x, spread(g.constant(before, dtype)))
        y = g.op("Mul", g.op("MatMul", x, g.cast(spread(codes), dtype)), g.constant(after, dtype))
    else:
        y = g.op("MatMul", x, spread(g.cast(g.transpose(W, (1, 0)), dtype, W.dtype)))
    return g.op("Add", y, *b) if b else y


def _fold(g: Context, x: str, axes: int, layout: Layout, dtype: numpy.dtype) -> str:
    (width, n, pattern), k, kept = layout, layout.k, [0] * axes
    if isinstance(pattern, Table):
        n = pattern.depth
    x = g.pad(x, [(0, 0)] * axes + [(0, n * k - width)], dtype)
    if isinstance(pattern, Repeat):
        return g.reduce("ReduceSum", g.reshape(x, *kept, k, n), [axes + 1])
    if isinstance(pattern, Table):
        x = _reorder(g, x, axes, pattern.order)
    return g.reduce("ReduceSum", g.reshape(x, *kept, n, k), [axes])


def _reorder(g: Context, x: str, axes: int, order: numpy.ndarray) -> str:
    if not g.has("GatherElements"):
        return g.take(x, order, axes)
    indices = g.op("Expand", g.constant(order, numpy.int32), g.op("Shape", x))
    return g.op("GatherElements", x, indices, axis=axes)
