"""``roi_pooling_2d``."""

from typing import Any

import numpy

from ..sizes import Value
from .context import Context, converts


@converts("ROIPooling2D")
def _roi_pooling(g: Context, f: Any, x: Value, rois: Value) -> str:
    """``MaxRoiPool`` rounds corners and bins otherwise, so each bin is a region of its own."""
    image, *corners = (g.take(g.reshape(g.cast(rois, "d"), -1, 1, 1, 1, 5), i, 4) for i in range(5))
    count = g.take(g.op("Shape", x), 0, 0)  # from which a negative number counts back
    image = g.cast(g.op("Mod", g.cast(image, numpy.int64), count), "d")
    scale = g.constant(f.spatial_scale, "d")
    left, top, right, bottom = (g.op("Round", g.op("Mul", it, scale)) for it in corners)
    left, right = _bins(g, left, right, numpy.arange(f.outw).reshape(-1, 1))
    top, bottom = _bins(g, top, bottom, numpy.arange(f.outh).reshape(-1, 1, 1))
    every_bin = g.constant([1, f.outh, f.outw, 1])
    columns = (g.op("Expand", it, every_bin) for it in (image, left, top, right, bottom))
    bins = g.cast(g.reshape(g.op("Concat", *columns, axis=3), -1, 5), numpy.float32)
    values = g.cast(x, numpy.float32, x.dtype)
    y = g.op("MaxRoiPool", values, bins, pooled_shape=[1, 1], spatial_scale=1.0)
    y = g.transpose(g.reshape(y, -1, f.outh, f.outw, x.shape[1]), (0, 3, 1, 2))
    return g.cast(y, x.dtype, numpy.float32)


def _bins(g: Context, first: str, last: str, numbers: numpy.ndarray) -> tuple[str, str]:
    """The first and the last pixel of each, as Chainer works them out on a CPU."""
    one = g.constant(1, "d")
    length = g.op("Max", g.op("Add", g.op("Sub", last, first), one), one)
    stride = g.op("Div", length, g.constant(numbers.size, "d"))
    start, stop = (g.op("Mul", g.constant(it, "d"), stride) for it in (numbers, numbers + 1))
    end = g.op("Sub", g.op("Ceil", stop), one)
    return g.op("Add", first, g.op("Floor", start)), g.op("Add", first, end)
