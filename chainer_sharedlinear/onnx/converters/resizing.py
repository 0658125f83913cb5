"""``resize_images``."""

from typing import Any

import numpy

from ..sizes import Value
from .context import Context, converts

NEAREST = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}


@converts("ResizeImages")
def _resize(g: Context, f: Any, x: Value) -> str:
    """``Resize`` has Chainer's corners from opset 11, and may pick another nearest pixel."""
    y, is_nearest = g.result, f.mode == "nearest"
    is_fixed = not any(it.varies(axis) for it in (x, y) for axis in (2, 3))
    if g.opset < 11 or (is_nearest and is_fixed):
        return _interpolated(g, f, _interpolated(g, f, x, x, 2), x, 3)
    corners = "align_corners" if f.align_corners else "half_pixel"
    options = (
        NEAREST if is_nearest else {"mode": "linear", "coordinate_transformation_mode": corners}
    )
    unused = g.constant([], numpy.float32) if g.opset < 13 else ""
    return g.op("Resize", x, unused, unused, g.shape(y.sizes), **options)


def _interpolated(g: Context, f: Any, values: str, x: Value, axis: int) -> str:
    old, new = x.shape[axis], g.result.shape[axis]
    if f.mode == "nearest":
        return g.take(
            values, numpy.minimum(numpy.arange(new) * (old / new), old - 1).astype(int), axis
        )
    centres = ((numpy.arange(new) + 0.5) * (old / new) - 0.5).clip(0)
    share, low = numpy.modf(numpy.linspace(0, old - 1, new) if f.align_corners else centres)
    terms = (
        g.op("Mul", g.take(values, places, axis), g.along(g.constant(weights, x.dtype), 1, axis, 4))
        for places, weights in ((low, 1 - share), (numpy.minimum(low + 1, old - 1), share))
    )
    return g.op("Add", *terms)
