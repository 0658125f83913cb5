"""Ways to compute ``a @ b + bias`` with NumPy, and which is fastest for a shape."""

import numpy
from numpy import ndarray

from .ops import Matmul, Product

UNPACKED = 10**6  # multiply-adds, up to which OpenBLAS has kernels that do not pack the factors
UNPACKED_OUTPUTS = 1200  # and their limit on the result's size, if b is transposed
ROW_BY_ROW = 3  # rows, up to which reading b once for each beats packing it
PADDED_OUTER = 200_000  # values in an outer product, from which it is padded
BIAS_COLUMN = 3  # how many times larger than its factors y must be, for the bias to join them
SMALL = 4000  # values in a result, up to which dot's quick start beats its pass to clear them


def choose_matmul(product: Product) -> Matmul:
    rows, inner, columns, _, _, b_transposed = product
    size = rows * columns
    packs = size * inner > UNPACKED or (b_transposed and size > UNPACKED_OUTPUTS)
    if packs and 1 < rows <= ROW_BY_ROW and inner >= 64 and columns >= 64:
        return _row_by_row
    if b_transposed and size > BIAS_COLUMN * inner * (rows + columns) + 30_000:
        return _with_bias_column
    if inner == 1:  # @ takes ten times as long on an outer product
        return _dot if size < PADDED_OUTER else _padded_outer
    return _dot if size <= SMALL else _plain


def _plain(a: ndarray, b: ndarray, scale: float, bias: ndarray | None) -> ndarray:
    return _plus(a @ b, bias)


def _dot(a: ndarray, b: ndarray, scale: float, bias: ndarray | None) -> ndarray:
    return _plus(a.dot(b), bias)


def _row_by_row(a: ndarray, b: ndarray, scale: float, bias: ndarray | None) -> ndarray:
    return _plus((a[:, None] @ b)[:, 0], bias)


def _padded_outer(a: ndarray, b: ndarray, scale: float, bias: ndarray | None) -> ndarray:
    a, b = numpy.hstack((a, numpy.zeros_like(a))), numpy.vstack((b, numpy.zeros_like(b)))
    return _plus(a @ b, bias)


def _with_bias_column(a: ndarray, b: ndarray, scale: float, bias: ndarray | None) -> ndarray:
    """``y`` dwarfs its factors, so one more column in each costs less than a pass over ``y``."""
    if bias is None:
        return (_plain if len(b) > 1 else _padded_outer)(a, b, scale, None)
    left = numpy.empty((len(a), len(b) + 1), a.dtype)
    right = numpy.empty((len(b) + 1, len(bias)), a.dtype)
    left[:, :-1], left[:, -1], right[:-1], right[-1] = a, 1, b, bias
    return left @ right


def _plus(y: ndarray, bias: ndarray | None) -> ndarray:
    if bias is not None:
        y += bias
    return y
