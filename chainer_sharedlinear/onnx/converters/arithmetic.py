"""Functions of one value at a time."""

import functools
import math
from typing import Any

import numpy

from ..sizes import Value
from .context import CONVERTERS, Context, converts

# Chainer's names, and ONNX's.
OPERATORS = {
    **{name: name for name in ["Add", "Sub", "Mul", "Div", "Neg", "Exp", "Log", "Sqrt", "Erf"]},
    **{name: name for name in ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Sigmoid"]},
    **{name: name for name in ["Sign", "Floor", "Ceil"]},
    "Absolute": "Abs",
    "Arccos": "Acos",
    "Arcsin": "Asin",
    "Arctan": "Atan",
    "Arctanh": "Atanh",
    "Maximum": "Max",
    "Minimum": "Min",
    "MultiAdd": "Sum",
    "PowVarVar": "Pow",
    "ReLU": "Relu",
}
CONSTANT_LAST = {"AddConstant": "Add", "MulConstant": "Mul", "PowVarConst": "Pow"}
CONSTANT_FIRST = {"SubFromConstant": "Sub", "DivFromConstant": "Div", "PowConstVar": "Pow"}


def _operator(kind: str, g: Context, f: Any, *inputs: Value) -> str:
    return g.op(kind, *inputs)


def _constant_last(kind: str, g: Context, f: Any, x: Value) -> str:
    return g.op(kind, x, g.array(f.value, x.dtype))


def _constant_first(kind: str, g: Context, f: Any, x: Value) -> str:
    return g.op(kind, g.array(f.value, x.dtype), x)


CONVERTERS.update({k: functools.partial(_operator, it) for k, it in OPERATORS.items()})
CONVERTERS.update({k: functools.partial(_constant_last, it) for k, it in CONSTANT_LAST.items()})
CONVERTERS.update({k: functools.partial(_constant_first, it) for k, it in CONSTANT_FIRST.items()})
CONVERTERS.update(
    Identity=lambda g, f, *xs: xs,
    Copy=lambda g, f, x: x,
    Cast=lambda g, f, x: g.cast(x, g.result.dtype, x.dtype),
    Where=lambda g, f, x, y: g.op("Where", g.array(f.condition), x, y),
    Square=lambda g, f, x: g.op("Mul", x, x),
    RsqrtGPU=lambda g, f, x: g.op("Reciprocal", g.op("Sqrt", x)),
    Fmod=lambda g, f, x, y: g.op("Mod", x, y, fmod=1),
    Fix=lambda g, f, x: g.op("Mul", g.op("Sign", x), g.op("Floor", g.op("Abs", x))),
    Log2=lambda g, f, x: g.with_number("Div", g.op("Log", x), math.log(2)),
    Log10=lambda g, f, x: g.with_number("Div", g.op("Log", x), math.log(10)),
    ELU=lambda g, f, x: g.op("Elu", x, alpha=float(f.alpha)),
    LeakyReLU=lambda g, f, x: g.op("LeakyRelu", x, alpha=float(f.slope)),
    HardSigmoid=lambda g, f, x: g.op("HardSigmoid", x, alpha=0.2, beta=0.5),
    ClippedReLU=lambda g, f, x: g.clip(x, 0, f.cap, x.dtype),
    Clip=lambda g, f, x: g.clip(x, f.x_min, f.x_max, x.dtype),
    CReLU=lambda g, f, x: g.op("Relu", g.op("Concat", x, g.op("Neg", x), axis=f.axis % x.ndim)),
    PReLUFunction=lambda g, f, x, W: g.op("PRelu", x, g.along(W, W.ndim, 1, x.ndim)),
)


@converts("Softplus")
def _softplus(g: Context, f: Any, x: Value) -> str:
    if f.beta == 1:
        return g.op("Softplus", x)
    return g.with_number("Div", g.op("Softplus", g.with_number("Mul", x, f.beta)), f.beta)


@converts("Swish")
def _swish(g: Context, f: Any, x: Value, beta: Value) -> str:
    return g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, g.along(beta, beta.ndim, 1, x.ndim))))


@converts("RReLU")
def _randomized_relu(g: Context, f: Any, x: Value) -> str:
    """In test mode, the slopes are all alike."""
    low, high = float(f.r.min()), float(f.r.max())
    if low == high:
        return g.op("LeakyRelu", x, alpha=low)
    return g.op("PRelu", x, g.array(f.r, x.dtype))


@converts("LinearInterpolate")
def _interpolate(g: Context, f: Any, p: Value, x: Value, y: Value) -> str:
    rest = g.op("Sub", g.constant(1, p.dtype), p)
    return g.op("Add", g.op("Mul", p, x), g.op("Mul", rest, y))


@converts("Dropout")
def _dropout(g: Context, f: Any, x: Value) -> str:
    if g.opset < 12:
        return g.op("Dropout", x, ratio=float(f.dropout_ratio))
    return g.op("Dropout", x, g.constant(f.dropout_ratio, numpy.float32), g.constant(True, bool))
