"""Functions that slide a window over an image: convolution, pooling, and their reverses."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from ...model.ties import view_key
from ..builder import Unsupported
from ..sizes import Value, varies
from .context import Context, converts

NEAREST = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}


class _Window(NamedTuple):
    size: list[int]
    stride: list[int]
    pad: list[int]
    dilation: list[int]

    @classmethod
    def of(cls, f: Any, W: Value | None = None) -> _Window:
        """Chainer's 2-D functions have their own names for these."""
        parts: tuple[Any, ...]
        if hasattr(f, "sy"):
            size = W.shape[2:] if W else (f.kh, f.kw)
            parts = size, (f.sy, f.sx), (f.ph, f.pw), (getattr(f, "dy", 1), getattr(f, "dx", 1))
        else:
            size = W.shape[2:] if W else f.ksize
            parts = size, f.stride, f.pad, getattr(f, "dilate", [1] * len(size))
        return cls(*(list(map(int, part)) for part in parts))

    @property
    def is_trivial(self) -> bool:
        return set(self.size + self.stride) == {1} and not any(self.pad)

    def overhang(self, few: Value, many: Value) -> list[int]:
        """How far the last of ``few`` windows reaches beyond the end of ``many`` values."""
        axes = zip(few.shape[2:], many.shape[2:], *self)
        return [(a - 1) * s + (k - 1) * d + 1 - p - b for a, b, k, s, p, d in axes]

    def end_pads(self, f: Any, x: Value, y: Value) -> list[int]:
        """With ``cover_all``, as much as any size of ``x`` may need."""
        if not f.cover_all:
            return self.pad
        axes = enumerate(zip(self.pad, self.stride, self.overhang(y, x)), 2)
        return [p + s - 1 if x.varies(axis) else max(p, over) for axis, (p, s, over) in axes]


@converts("Convolution2DFunction", "ConvolutionND")
def _convolution(g: Context, f: Any, x: Value, W: Value, *b: Value) -> str:
    window = _Window.of(f, W)
    return g.op(
        "Conv",
        x,
        g.cast(W, x.dtype, W.dtype),
        *b,
        kernel_shape=window.size,
        strides=window.stride,
        pads=window.pad + window.end_pads(f, x, g.result),
        dilations=window.dilation,
        group=f.groups,
    )


@converts("Deconvolution2DFunction", "DeconvolutionND")
def _deconvolution(g: Context, f: Any, x: Value, W: Value, *b: Value) -> str:
    operands = x, g.cast(W, x.dtype, W.dtype), *b
    return _spread(g, _Window.of(f, W), x, operands, f.groups)


def _spread(g: Context, window: _Window, x: Value, operands: Any, groups: int = 1) -> str:
    """The output's size is given by what is cut off it, so that it follows the size of ``x``."""
    overhang = window.overhang(x, g.result)
    return g.op(
        "ConvTranspose",
        *operands,
        kernel_shape=window.size,
        strides=window.stride,
        pads=window.pad + [max(it, 0) for it in overhang],
        output_padding=[max(-it, 0) for it in overhang],
        dilations=window.dilation,
        group=groups,
    )


@converts("MaxPoolingND", "MaxPooling2D")
def _max_pooling(g: Context, f: Any, x: Value) -> str:
    window, x = (_Window.of(f), x) if f.return_indices else _reduce_whole_axes(g, f, x, "ReduceMax")
    padded, options = _pooled(g, window, window.end_pads(f, x, g.result), x, -math.inf)
    if f.return_indices:
        g.poolings.append((f.indexes, functools.partial(_indices, g, padded, options, g.result)))
    return x if window.is_trivial else g.op("MaxPool", padded, **options)


@converts("AveragePoolingND", "AveragePooling2D")
def _average_pooling(g: Context, f: Any, x: Value) -> str:
    window, x = _reduce_whole_axes(g, f, x, "ReduceMean")
    padded, options = _pooled(g, window, window.end_pads(f, x, g.result), x, 0)
    options["count_include_pad"] = int(getattr(f, "pad_value", 0) is not None)
    return x if window.is_trivial else g.op("AveragePool", padded, **options)


def _reduce_whole_axes(g: Context, f: Any, x: Value, kind: str) -> tuple[_Window, Value]:
    """The free axes that the window spans at any size are reduced. Returns what is left to do."""
    window, twin = _Window.of(f), _Window.of(g.twin)
    spans = zip(zip(window.size, twin.size), x.sizes[2:], window.pad)
    whole = [
        i for i, (size, own, pad) in enumerate(spans) if size == own and varies(own) and not pad
    ]
    reduced = Value(g.reduce(kind, x, [i + 2 for i in whole], keepdims=True))
    reduced.sizes, reduced.dtype = list(x.sizes), x.dtype
    for i in whole:
        window.size[i], window.stride[i], reduced.sizes[i + 2] = 1, 1, (1, 1)
    return window, reduced


def _pooled(
    g: Context, window: _Window, ends: list[int], x: Value, fill: float
) -> tuple[str, dict]:
    """The input and the options. onnxruntime's pooling takes only pads smaller than the window."""
    options = {"kernel_shape": window.size, "strides": window.stride, "pads": window.pad + ends}
    if all(end < size for end, size in zip(ends, window.size)):
        return x, options
    pads = [(0, 0), (0, 0), *zip(window.pad, ends)]
    return g.pad(x, pads, x.dtype, fill), {**options, "pads": [0] * 2 * len(ends)}


def _indices(g: Context, x: str, options: dict, y: Value) -> str:
    """Chainer counts a maximum's place within its window, and ONNX within the whole input."""
    if g.opset < 8:
        raise Unsupported("it needs opset 8 or later")
    rest, shape = g.op_with_outputs(2, "MaxPool", x, **options)[1], g.op("Shape", x)
    places = []
    for axis in (3, 2):
        length, stride, pad = (
            g.take(shape, axis, 0),
            *(options[it][axis - 2] for it in ("strides", "pads")),
        )
        starts = g.op(
            "Sub", g.op("Mul", g.arange(y.sizes[axis]), g.constant(stride)), g.constant(pad)
        )
        rest, whole = g.op("Div", rest, length), rest
        position = g.op("Sub", whole, g.op("Mul", rest, length))
        places.append(g.op("Sub", position, g.along(starts, 1, axis, 4)))
    return g.op("Add", places[0], g.op("Mul", places[1], g.constant(options["kernel_shape"][1])))


@converts("Upsampling2D")
def _upsampling(g: Context, f: Any, x: Value) -> str:
    """A channel for each place in the window, of which a transposed convolution makes the image."""
    window, (address, shape, strides, _) = _Window.of(f), view_key(f.indexes)
    for indices, build in g.poolings:
        their_address, _, their_strides, _ = view_key(indices)
        if (their_address, their_strides) == (address, strides):  # the same, or its top left corner
            places = build()
            for axis in (axis for axis in range(4) if shape[axis] != indices.shape[axis]):
                places = g.slice(places, axis, 0, shape[axis])
            break
    else:
        places = g.array(f.indexes)
    count = math.prod(window.size)
    hits = g.equals(_as_planes(g, places, x), numpy.arange(count)[:, None, None], x.dtype)
    kernel = numpy.eye(count).reshape(count, 1, *window.size)
    return _spread_planes(g, window, x, g.op("Mul", _as_planes(g, x, x), hits), kernel)


@converts("Unpooling2D", "UnpoolingND")
def _unpooling(g: Context, f: Any, x: Value) -> str:
    window = _Window.of(f)
    only_repeats = window.size == window.stride and not any(
        window.pad + window.overhang(x, g.result)
    )
    if only_repeats and g.opset >= 11:
        scales = g.constant([1, 1, *window.size], numpy.float32)
        return g.op("Resize", x, g.constant([], numpy.float32), scales, **NEAREST)
    return _spread_planes(g, window, x, _as_planes(g, x, x), numpy.ones((1, 1, *window.size)))


def _as_planes(g: Context, values: str, like: Value) -> str:
    """Each channel of each sample as an image of its own."""
    return g.op("Reshape", values, g.shape([(-1, -1), (1, 1), *like.sizes[2:]]))


def _spread_planes(g: Context, window: _Window, x: Value, planes: str, kernel: Any) -> str:
    y = _spread(g, window, x, (planes, g.constant(kernel, x.dtype)))
    sizes = g.slice(g.op("Shape", x), 0, 0, 2), g.slice(g.op("Shape", y), 0, 2)
    return g.op("Reshape", y, g.op("Concat", *sizes, axis=0))
