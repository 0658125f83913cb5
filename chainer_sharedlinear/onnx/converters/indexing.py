"""Functions that pick values by their positions."""

import math
from typing import Any

import numpy

from ...model.outputs import on_host
from ..builder import END
from ..sizes import Value
from .context import CONVERTERS, Context, converts

BACKWARDS = slice(None, None, -1)

CONVERTERS.update(
    Flip=lambda g, f, x: _sliced(g, x, f.axis % x.ndim, x.shape[f.axis], BACKWARDS, BACKWARDS),
    FlipUD=lambda g, f, x: _sliced(g, x, 0, x.shape[0], BACKWARDS, BACKWARDS),
    FlipLR=lambda g, f, x: _sliced(g, x, 1, x.shape[1], BACKWARDS, BACKWARDS),
)


@converts("GetItem")
def _get_item(g: Context, f: Any, x: Value) -> str:
    items = tuple(map(_on_host, f.slices))
    picks = {i: it for i, it in enumerate(items) if isinstance(it, numpy.ndarray)}
    arrays = sum(a.ndim > 0 for a in picks.values())
    are_apart = bool(picks) and max(picks) - min(picks) >= len(picks)
    if arrays > 1 or (arrays and are_apart) or any(a.dtype.kind == "b" for a in picks.values()):
        # NumPy's rules for masks and for several arrays, worked out for this shape.
        return g.take(g.reshape(x, -1), numpy.arange(math.prod(x.shape)).reshape(x.shape)[items], 0)

    y: str = x
    axis = source = 0  # in the result so far, and in x
    for item, given, twin in zip(items, f.slices, g.twin.slices):
        if item is None:
            y, axis = g.unsqueeze(y, axis), axis + 1
        elif item is Ellipsis:
            count = x.ndim - sum(it is not None for it in items) + 1
            axis, source = axis + count, source + count
        elif isinstance(item, slice):
            y, axis, source = _sliced(g, y, axis, x.shape[source], item, twin), axis + 1, source + 1
        else:
            places = None
            if id(given) not in g.inputs:
                places = g.following(item, _on_host(twin))
                given = item if g.opset >= 11 else item % x.shape[source]
            y = g.op("Gather", y, places or g.array(given, numpy.int64), axis=axis)
            axis, source = axis + item.ndim, source + 1
    return y


def _on_host(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    return numpy.array(item) if isinstance(item, (list, tuple, range)) else on_host(item)[0]


def _sliced(g: Context, x: str, axis: int, length: int, item: slice, twin: slice) -> str:
    step = int(item.step or 1)
    first, last = (0, END) if step > 0 else (END, -END)
    starts = [first if it.start is None else int(it.start) for it in (item, twin)]
    stops = [last if it.stop is None else int(it.stop) for it in (item, twin)]
    if (starts, stops, step) == ([0, 0], [END, END], 1):
        return x
    if g.opset < 10 and step != 1:
        return g.take(x, numpy.arange(length)[item], axis)
    return g.slice_between(x, axis, (starts[0], starts[1]), (stops[0], stops[1]), step)


@converts("Permutate")
def _permutate(g: Context, f: Any, x: Value) -> str:
    indices, axis = g.array(f.indices), f.axis % x.ndim
    if f.inv and id(f.indices) in g.inputs:
        places = g.cast(g.arange(x.sizes[axis]), f.indices.dtype)
        indices = g.op("ScatterElements" if g.opset >= 11 else "Scatter", places, indices, places)
    elif f.inv:
        indices = g.constant(on_host(f.indices)[0].argsort())
    return g.op("Gather", x, indices, axis=axis)


@converts("SelectItem")
def _select_item(g: Context, f: Any, x: Value, t: Value) -> str:
    return g.picked(x, x, t, x.dtype)


@converts("EmbedIDFunction")
def _embed(g: Context, f: Any, x: Value, W: Value) -> str:
    ids = g.cast(x, numpy.promote_types(x.dtype, numpy.int32), x.dtype)
    if f.ignore_label is None:
        return _rows(g, W, ids)
    ids, kept = g.without_ignored(ids, f.ignore_label, W.dtype)
    return g.op("Mul", _rows(g, W, ids), g.unsqueeze(kept, x.ndim))


def _rows(g: Context, W: Value, ids: str) -> str:
    """A clustered table stays in memory as its codes."""
    if W not in g.factors:
        return g.op("Gather", W, ids)
    codes, _, rows, columns = g.factors[W]
    steps = g.op("Gather", g.constant(rows[:, None], rows.dtype), ids)
    y = g.op("Mul", g.cast(g.op("Gather", codes, ids), rows.dtype), steps)
    return g.cast(g.op("Mul", y, g.constant(columns, rows.dtype)), W.dtype, rows.dtype)
