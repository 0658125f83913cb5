"""The layer's operations on NumPy arrays, as ``ops`` declares them. Every scale is 1 here.

The constants come from OpenBLAS's AVX-512 kernels; those of the folds, from its AVX2 ones.
``benchmarks/layer/special_cases.py`` shows what each earns.
"""

import functools
from collections.abc import Sequence

import numpy
from numpy import ndarray

from ..checks import check_unmasked
from ..layout import Layout
from ..pattern import Repeat, Table
from .cpu_folds import by_product, ones
from .cpu_folds import choose_fold as choose_fold
from .cpu_folds import tile as tile
from .cpu_products import choose_matmul as choose_matmul
from .ops import Cast, Sizes, Tiling

HALF, SINGLE = numpy.dtype("float16"), numpy.dtype("float32")
LOOK_UP_HALVES = 2**19  # values, below which a table widens float16 faster than a cast does
WHOLE_COLUMNS = 4  # outputs, at whose multiples a gather of whole columns beats one of values


def folding_is_cheaper(sizes: Sizes, itemsize: int, training: bool) -> bool:
    """Folding wins unless outputs are few.

    Costs are per element of ``x``, in multiply-adds of a matrix product.
    """
    rows, width, k, out_size, kind = sizes
    n = width / k
    if itemsize == 2 and training:
        return True  # gx is then rounded to float16 before it is tiled, not after
    # Folding reads an input, writes a sum and starts a row. Tiling W serves the whole batch.
    if kind is Table:
        read, write = k if by_product(kind, rows, width, k) else 44, 48
    else:
        read, write = 1, 130
    fold = read + 64 / n + (0 if kind is Repeat else 2500 / width)
    tile = write * out_size / (rows or 1)
    if training:  # one fold then shrinks three products, and W is tiled twice
        fold, tile = fold / 2.5, tile * 2.3
    return fold + out_size / n < tile + out_size + 1


def check_arrays(arrays: Sequence[ndarray]) -> None:
    for a in arrays:
        if type(a) is not ndarray:
            check_unmasked(a)


def check_sizes(sizes: Sizes) -> None:
    pass


def working_dtype(x: numpy.dtype, W: numpy.dtype) -> numpy.dtype:
    """Never float16: NumPy has no fast product for it."""
    return SINGLE if x.itemsize <= 4 >= W.itemsize else numpy.result_type(x, W, SINGLE)


def headroom(dtype: numpy.dtype, n: int) -> float:
    return 1.0


def choose_cast(x: numpy.dtype, W: numpy.dtype) -> Cast:
    return _cast_halves if x.itemsize == 2 or W.itemsize == 2 else numpy.ascontiguousarray


def choose_tiling(sizes: Sizes, training: bool) -> Tiling:
    """A gather of each weight costs more than a small batch's product with it.

    Whole columns give a transposed matrix, which slows the backward product by as much.
    """
    _, width, k, out_size, kind = sizes
    by_columns = kind is Table and not training and out_size % WHOLE_COLUMNS == 0 and width >= 4 * k
    return _gather_columns if by_columns else tile


def column_sums(a: ndarray) -> ndarray:
    return ones(len(a), a.dtype).dot(a)


def _gather_columns(W: ndarray, layout: Layout) -> ndarray:
    return W.T.take(layout.columns, axis=0, mode="wrap").T


def _cast_halves(a: ndarray, dtype: numpy.dtype) -> ndarray:
    if a.dtype == HALF and dtype == SINGLE and a.size < LOOK_UP_HALVES:
        return _every_half().take(numpy.asarray(a).view("u2"), mode="wrap")
    return numpy.ascontiguousarray(a, dtype)


@functools.cache
def _every_half() -> ndarray:
    with numpy.errstate(invalid="ignore"):  # some are signalling NaNs
        return numpy.arange(2**16, dtype="u2").view(HALF).astype(SINGLE)
