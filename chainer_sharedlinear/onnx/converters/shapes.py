"""Functions that rearrange, join or repeat whole axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy

from ...model.outputs import on_host
from ..builder import END, Unsupported
from ..sizes import Value
from .context import CONVERTERS, Context, converts
from .reductions import flat_or_axis


def _moved(g: Context, x: Value, move: Callable[[numpy.ndarray], numpy.ndarray]) -> str:
    """NumPy shows the order, on an empty array whose sizes are its axes' numbers."""
    return g.transpose(x, move(numpy.empty(range(x.ndim))).shape)


CONVERTERS.update(
    Transpose=lambda g, f, x: _moved(g, x, lambda a: a.transpose(f.axes)),
    Swapaxes=lambda g, f, x: _moved(g, x, lambda a: a.swapaxes(f.axis1, f.axis2)),
    Moveaxis=lambda g, f, x: _moved(g, x, lambda a: numpy.moveaxis(a, f.source, f.destination)),
    Rollaxis=lambda g, f, x: _moved(g, x, lambda a: numpy.rollaxis(a, f.axis, f.start)),
    ExpandDims=lambda g, f, x: g.unsqueeze(x, f.axis % (x.ndim + 1)),
    Shape=lambda g, f, x: g.op("Shape", x),
    Depth2Space=lambda g, f, x: g.op("DepthToSpace", x, blocksize=f.r),
    Space2Depth=lambda g, f, x: g.op("SpaceToDepth", x, blocksize=f.r),
    Concat=lambda g, f, *xs: g.op("Concat", *xs, axis=f.axis % xs[0].ndim),
    Stack=lambda g, f, *xs: g.stack(xs, f.axis % (xs[0].ndim + 1)),
    Hstack=lambda g, f, *xs: _join(g, xs, int(xs[0].ndim > 1), [[0]]),
    Vstack=lambda g, f, *xs: _join(g, xs, 0, [[0, 1], [0]]),
    Dstack=lambda g, f, *xs: _join(g, xs, 2, [[0, 1, 2], [0, 2], [2]]),
    Separate=lambda g, f, x: _separate(g, x, f.axis % x.ndim, len(g.results)),
    BroadcastTo=lambda g, f, x: _broadcast(g, x, g.result),
    Broadcast=lambda g, f, *xs: [
        x if y is None else _broadcast(g, x, y) for x, y in zip(xs, g.results)
    ],
)


@converts("Reshape")
def _reshape(g: Context, f: Any, x: Value, *shape: Value) -> str:
    return g.op("Reshape", x, *shape) if shape else g.reshape_to(x, g.result.sizes, x.sizes)


@converts("Squeeze")
def _squeeze(g: Context, f: Any, x: Value) -> str:
    return g.squeeze(x, *(axis for axis in x.axes(f.axis) if x.shape[axis] == 1))


def _join(g: Context, xs: Sequence[Value], axis: int, new_axes: list[list[int]]) -> str:
    """``new_axes`` has those that an array of 0, 1, ... axes gets first."""
    parts = (g.unsqueeze(x, *new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in xs)
    return g.op("Concat", *parts, axis=axis)


def _separate(g: Context, x: str, axis: int, count: int) -> list[str]:
    """A split, unlike a gather, fails on a longer axis."""
    return [g.squeeze(part, axis) for part in _split_evenly(g, x, axis, count)]


def _split_evenly(g: Context, x: str, axis: int, count: int) -> list[str]:
    options = {"num_outputs": count} if g.opset >= 18 else {}
    return g.op_with_outputs(count, "Split", x, axis=axis, **options)


@converts("SplitAxis")
def _split_axis(g: Context, f: Any, x: Value) -> list[str]:
    axis = f.axis % x.ndim
    if f.indices is None:
        return _split_evenly(g, x, axis, int(f.sections))
    ours, theirs = ([0, *map(int, it.indices)] for it in (f, g.twin))
    if ours == theirs:
        return [g.slice(x, axis, *ours[i : i + 2]) for i in range(len(ours))]
    parts: list[str] = [x]  # each part's length may be an input's, where their sum is not
    for length in zip(numpy.diff(ours).tolist(), numpy.diff(theirs).tolist()):
        ends = ((0, 0), length), (length, (END, END))
        parts[-1:] = [g.slice_between(parts[-1], axis, *it) for it in ends]
    return parts


@converts("TransposeSequence")
def _transpose_sequence(g: Context, f: Any, *xs: Value) -> list[str]:
    lengths = sorted({x.shape[0] for x in xs})
    if len(lengths) > 1:
        raise Unsupported(f"the sequences must have one length, not {lengths}")
    return _separate(g, g.stack(xs, 1), 0, lengths[0])


@converts("PadSequence")
def _pad_sequence(g: Context, f: Any, *xs: Value) -> str:
    pads = ([(0, g.result.shape[1] - x.shape[0])] + [(0, 0)] * (x.ndim - 1) for x in xs)
    return g.stack([g.pad(x, it, x.dtype, f.padding) for x, it in zip(xs, pads)], 0)


def _broadcast(g: Context, x: Value, like: Value) -> str:
    own = [None] * (like.ndim - x.ndim) + list(x.sizes)
    return g.op("Expand", x, g.shape([(1, 1) if a == b else b for a, b in zip(own, like.sizes)]))


@converts("Tile")
def _tile(g: Context, f: Any, x: Value) -> str:
    reps = [(1, 1)] * (x.ndim - len(f.reps)) + list(zip(f.reps, g.twin.reps))
    return g.op("Tile", g.unsqueeze(x, *range(len(reps) - x.ndim)), g.shape(reps))


@converts("Repeat")
def _repeat(g: Context, f: Any, x: Value) -> str:
    values, axis = flat_or_axis(g, x, f.axis)
    if len(f.repeats) > 1:
        return g.take(values, numpy.arange(len(f.repeats)).repeat(f.repeats), axis)
    reps = [(1, 1)] * (g.result.ndim + 1)
    reps[axis + 1] = f.repeats[0], g.twin.repeats[0]
    return g.reshape_to(g.op("Tile", g.unsqueeze(values, axis + 1), g.shape(reps)), g.result.sizes)


@converts("Pad")
def _pad(g: Context, f: Any, x: Value) -> str:
    pads = numpy.broadcast_to(f.pad_bw, (x.ndim, 2))
    if f.mode == "constant":
        values = numpy.unique(
            numpy.concatenate(on_host(f.keywords.get("constant_values", 0)), axis=None)
        )
        if len(values) > 1:
            raise Unsupported(f"it takes one constant value, not {values.tolist()}")
        return g.pad(x, pads.tolist(), x.dtype, values[0])
    if f.mode not in ("edge", "reflect", "symmetric", "wrap") or "odd" in f.keywords.values():
        raise Unsupported(f"ONNX cannot pad in the mode {f.mode!r} {f.keywords or ''}".strip())
    if f.mode == "edge" or (f.mode == "reflect" and (pads.max(1) < x.shape).all()):
        return g.pad(x, pads.tolist(), x.dtype, mode=f.mode)
    y: str = x
    for axis in numpy.flatnonzero(pads.any(1)).tolist():
        y = g.take(y, numpy.pad(numpy.arange(x.shape[axis]), pads[axis], f.mode), axis)
    return y
