"""Functions that sum along axes: reductions, products of tensors, and the softmax."""

import functools
import string
from typing import Any

import numpy

from ..builder import Unsupported
from ..sizes import Value
from .context import CONVERTERS, Context, converts


def _reduce(kind: str, g: Context, f: Any, x: Value) -> str:
    return g.reduce(f"Reduce{kind}", x, x.axes(f.axis), getattr(f, "keepdims", False))


def _index_of(kind: str, g: Context, f: Any, x: Value) -> str:
    values, axis = flat_or_axis(g, x, f.axis)
    return g.cast(g.op(kind, values, axis=axis, keepdims=0), numpy.int32)


def softmax(kind: str, g: Context, x: str, ndim: int, axis: int) -> str:
    """Before opset 13, the operator takes all the axes from the given one on."""
    axis, last = axis % ndim, ndim - 1
    if g.opset >= 13:
        return g.op(kind, x, axis=axis)
    order = [{axis: last, last: axis}.get(it, it) for it in range(ndim)]
    return g.transpose(g.op(kind, g.transpose(x, order), axis=last), order)


for _kind in ("Sum", "Mean", "Max", "Min", "Prod", "LogSumExp"):
    CONVERTERS[_kind] = functools.partial(_reduce, _kind)
CONVERTERS.update(
    ArgMax=functools.partial(_index_of, "ArgMax"),
    ArgMin=functools.partial(_index_of, "ArgMin"),
    Softmax=lambda g, f, x: softmax("Softmax", g, x, x.ndim, f.axis),
    LogSoftmax=lambda g, f, x: softmax("LogSoftmax", g, x, x.ndim, f.axis),
    BatchL2NormSquared=lambda g, f, x: g.reduce("ReduceSumSquare", x, range(1, x.ndim)),
    EinSum=lambda g, f, *xs: _einsum(g, f"{f.in_subs}->{f.out_sub}".replace("@", "..."), *xs),
)


def flat_or_axis(g: Context, x: Value, axis: int | None) -> tuple[str, int]:
    """With no axis, NumPy works on the flattened array."""
    return (g.reshape(x, -1), 0) if axis is None else (x, axis % x.ndim)


@converts("Cumsum")
def _cumsum(g: Context, f: Any, x: Value) -> str:
    values, axis = flat_or_axis(g, x, f.axis)
    return g.op("CumSum", values, g.constant(axis))


@converts("MatMul")
def _matmul(g: Context, f: Any, a: Value, b: Value) -> str:
    left, right = (g.cast(it, g.result.dtype, it.dtype) for it in (a, b))
    return g.op("MatMul", _turn(g, left, a.ndim, f.transa), _turn(g, right, b.ndim, f.transb))


@converts("BatchMatMul")
def _batch_matmul(g: Context, f: Any, a: Value, b: Value) -> str:
    left, right = (g.reshape(it, 0, 0, -1) for it in (a, b))
    return g.op("MatMul", _turn(g, left, 3, f.transa), _turn(g, right, 3, f.transb))


def _turn(g: Context, x: str, ndim: int, wanted: bool) -> str:
    return g.transpose(x, [*range(ndim - 2), ndim - 1, ndim - 2]) if wanted and ndim > 1 else x


@converts("TensorDot")
def _tensordot(g: Context, f: Any, a: Value, b: Value) -> str:
    letters = string.ascii_lowercase
    left, right = letters[: a.ndim], list(letters[a.ndim : a.ndim + b.ndim])
    for i, j in zip(f.a_axes[1], f.b_axes[0]):
        right[j] = left[i]
    kept = [it for it in (*left, *right) if (it in left) != (it in right)]
    return _einsum(g, f"{left},{''.join(right)}->{''.join(kept)}", a, b)


@converts("BilinearFunction")
def _bilinear(g: Context, f: Any, e1: Value, e2: Value, W: Value, *linear: Value) -> str:
    a, b = (g.reshape(it, 0, -1) for it in (e1, e2))
    y = _einsum(g, "ij,ik,jkl->il", a, b, W)
    if linear:
        V1, V2, bias = linear
        y = g.op("Add", g.op("Sum", y, g.op("MatMul", a, V1), g.op("MatMul", b, V2)), bias)
    return y


def _einsum(g: Context, equation: str, *operands: str) -> str:
    return g.op("Einsum", *operands, equation=equation)


@converts("SoftmaxCrossEntropy")
def _cross_entropy(g: Context, f: Any, x: Value, t: Value) -> str:
    if t.dtype.kind == "f":
        raise Unsupported("its targets are distributions, not labels")
    dtype = numpy.promote_types(x.dtype, numpy.float32)  # a float16 sum would overflow
    log_p = softmax("LogSoftmax", g, g.cast(x, dtype, x.dtype), x.ndim, 1)
    if f.class_weight is not None:
        log_p = g.op("Mul", log_p, g.along(g.array(f.class_weight, dtype), 1, 1, x.ndim))
    labels, kept = g.without_ignored(t, f.ignore_label, dtype)
    loss = g.op("Mul", g.op("Neg", g.picked(log_p, x, labels, dtype)), kept)
    if f.reduce == "mean" and f.normalize:
        total, count = (g.reduce("ReduceSum", it, range(t.ndim)) for it in (loss, kept))
        loss = g.op("Div", total, g.op("Max", count, g.constant(1, dtype)))
    elif f.reduce == "mean":
        loss = g.reduce("ReduceMean", g.reduce("ReduceSum", loss, range(1, t.ndim)), [0])
    return g.cast(loss, x.dtype, dtype)
