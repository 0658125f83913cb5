"""Functions that exist to be accurate where their plain formulas would cancel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy
from numpy.polynomial import Chebyshev, chebyshev

from ..sizes import Value
from .context import CONVERTERS, Context

DEGREES = {4: 9, 8: 22}  # of the polynomial in erfc, by the bytes of a float
FURTHEST = 26  # beyond which erfc is too small for float64


def _log1p(g: Context, x: str, dtype: numpy.dtype) -> str:
    """``log(1 + x)``, less the rounding of that sum, which matters only near 0."""
    one, near = g.constant(1, dtype), g.clip(x, -0.5, 1, dtype)
    total = g.op("Add", near, one)
    rounding = g.op("Sub", g.op("Sub", total, one), near)
    return g.op("Sub", g.op("Log", g.op("Add", x, one)), g.op("Div", rounding, total))


def _expm1(g: Context, x: str, dtype: numpy.dtype) -> str:
    """``tanh(x / 2) * (exp(x) + 1)``."""
    half = g.op("Mul", x, g.constant(0.5, dtype))
    return g.op("Mul", g.op("Tanh", half), g.op("Add", g.op("Exp", x), g.constant(1, dtype)))


def _erfc(g: Context, x: str, dtype: numpy.dtype) -> str:
    """``t * exp(P(t) - x²)``, with ``t = 2 / (2 + |x|)``. The form is from Numerical Recipes."""
    zero, two = g.constant(0, dtype), g.constant(2, dtype)
    t = g.op("Div", two, g.op("Add", g.op("Abs", x), two))
    centred = g.op("Sub", g.op("Add", t, t), g.constant(1, dtype))
    total, *lower = (g.constant(it, dtype) for it in _erfc_polynomial(DEGREES[dtype.itemsize]))
    for coefficient in lower:
        total = g.op("Add", g.op("Mul", total, centred), coefficient)
    tail = g.op("Mul", t, g.op("Exp", g.op("Sub", total, g.op("Mul", x, x))))
    return g.op("Where", g.op("Less", x, zero), g.op("Sub", two, tail), tail)


@functools.cache
def _erfc_polynomial(degree: int) -> numpy.ndarray:
    """The coefficients of ``P`` in ``2 t - 1``, the highest first."""
    x = 2 / (t := numpy.linspace(2 / (2 + FURTHEST), 1, 500)) - 2
    exact = numpy.log([math.erfc(it) for it in x]) + x * x - numpy.log(t)
    return chebyshev.cheb2poly(Chebyshev.fit(t, exact, degree, domain=(0, 1)).coef)[::-1]


def _ndtr(g: Context, x: str, dtype: numpy.dtype) -> str:
    tail = _erfc(g, g.op("Mul", x, g.constant(-(0.5**0.5), dtype)), dtype)
    return g.op("Mul", tail, g.constant(0.5, dtype))


def _in_float32_or_better(formula: Callable[..., str], g: Context, f: Any, x: Value) -> str:
    dtype = numpy.promote_types(x.dtype, numpy.float32)
    return g.cast(formula(g, g.cast(x, dtype, x.dtype), dtype), x.dtype, dtype)


for _kind, _formula in {"Log1p": _log1p, "Expm1": _expm1, "Erfc": _erfc, "Ndtr": _ndtr}.items():
    CONVERTERS[_kind] = functools.partial(_in_float32_or_better, _formula)
