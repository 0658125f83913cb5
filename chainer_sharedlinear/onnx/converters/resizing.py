"""``resize_images``."""

from typing import Any

import numpy

from ..sizes import Value
from .context import Context, converts


@converts("ResizeImages")
def _resize(g: Context, f: Any, x: Value) -> str:
    """``Resize`` has Chainer's corners from opset 11."""
    if f.mode == "nearest":
        return _nearest(g, _nearest(g, x, x, 2), x, 3)
    if g.opset < 11:
        return _interpolated(g, f, _interpolated(g, f, x, x, 2), x, 3)
    corners = "align_corners" if f.align_corners else "half_pixel"
    unused = g.constant([], numpy.float32) if g.opset < 13 else ""
    options = {"mode": "linear", "coordinate_transformation_mode": corners}
    return g.op("Resize", x, unused, unused, g.shape(g.result.sizes), **options)


def _nearest(g: Context, values: str, x: Value, axis: int) -> str:
    """By Chainer's own arithmetic in float64. ``Resize`` would pick other pixels."""
    if not (x.varies(axis) or g.result.varies(axis)):
        old, new = x.shape[axis], g.result.shape[axis]
        return g.take(values, (numpy.arange(new) * (old / new)).astype(int), axis)
    step = g.op("Div", *(g.cast(g.shape([it.sizes[axis]]), "d") for it in (x, g.result)))
    places = g.op("Mul", g.cast(g.arange(g.result.sizes[axis]), "d"), step)
    return g.op("Gather", values, g.cast(places, numpy.int64), axis=axis)


def _interpolated(g: Context, f: Any, values: str, x: Value, axis: int) -> str:
    old, new = x.shape[axis], g.result.shape[axis]
    centres = ((numpy.arange(new) + 0.5) * (old / new) - 0.5).clip(0)
    share, low = numpy.modf(numpy.linspace(0, old - 1, new) if f.align_corners else centres)
    terms = (
        g.op("Mul", g.take(values, places, axis), g.along(g.constant(weights, x.dtype), 1, axis, 4))
        for places, weights in ((low, 1 - share), (numpy.minimum(low + 1, old - 1), share))
    )
    return g.op("Add", *terms)
