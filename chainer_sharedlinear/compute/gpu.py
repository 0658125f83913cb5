"""The layer's operations on CuPy arrays: three small kernels, and cuBLAS for the products.

``ops`` declares and documents them. Below a millisecond a step is bound by the host,
so each operation is one launch. All of them run on the current device and stream.
"""

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cupy
import numpy
from cupy.cuda import cublas, runtime

from ..checks import Array, ceil_div
from ..layout import Layout, check_countable
from ..pattern import REPEAT, TILE, Pattern, Table
from .ops import Cast, Fold, Matmul, Product, Sizes, Tiling

SOURCE = Path(__file__).with_name("kernels.cu").read_text(encoding="utf-8")
ROWS, BLOCK = 4, 256  # rows to a thread, as in kernels.cu; threads to a block
PACK = 16  # bytes in the widest access
NULL = 0  # as a pointer argument

# Kernel instances, by the bytes of a value and the number of values in one access.
FOLDS = {
    (size, count): f"fold<{types}, {count}>"
    for size, types in ((2, "__half, float"), (4, "float, float"), (8, "double, double"))
    for count in (1, PACK // size)
}
TILES = {2: "tile<short>", 4: "tile<int>", 8: "tile<int64>", 16: "tile<uint4>"}  # by bytes
PADS = {2: "pad<short, 8>", 4: "pad<int, 4>"}

# Estimates, from one slow product on an H200: the multiply-adds from which padding can repay its
# launches, and those that repay the copy of one value.
LARGE, COPY_COST = 2**30, 200

TF32 = int(os.getenv("CUPY_TF32", "0")) > 0  # CuPy's own switch, which it also reads once
SINGLE = cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if TF32 else cublas.CUBLAS_COMPUTE_32F
GEMM_TYPES = {  # of the matrices, of the sums, and of the two scalars
    2: (runtime.CUDA_R_16F, cublas.CUBLAS_COMPUTE_32F, "f"),
    4: (runtime.CUDA_R_32F, SINGLE, "f"),
    8: (runtime.CUDA_R_64F, cublas.CUBLAS_COMPUTE_64F, "d"),
}
FLOATS = {size: numpy.dtype(f"f{size}") for size in GEMM_TYPES}

_uploaded: weakref.WeakKeyDictionary[Table, dict[int, tuple]] = weakref.WeakKeyDictionary()


def folding_is_cheaper(sizes: Sizes, itemsize: int, training: bool) -> bool:
    """Costs are passes over ``x``, at an H200's rates. Only few outputs make tiling pay."""
    batch, width, k, out_size, kind = sizes
    if batch * width < 2**24:  # launches dominate, and folding needs no more of them
        return True
    n, products = width / k, 3 if training else 1
    arithmetic = products * out_size / (145 if itemsize == 2 else 24)
    read = 5 if kind is Table else 1
    fold = read + (1 + 5 / n if training else 2 / n) + arithmetic / n
    tile = products * (1 + 5 * out_size / batch) + arithmetic
    return fold < tile


def are_current(arrays: Sequence[Array]) -> bool:
    """Whether work on ``arrays`` needs no change of device."""
    return {a.data.device_id for a in arrays} == {runtime.getDevice()}


def check_arrays(arrays: Sequence[Array]) -> None:
    ids = [a.data.device_id for a in arrays]
    if len(set(ids)) > 1:
        raise TypeError(f"the layer's arrays must be on one GPU, but they are on GPUs {ids}")


def check_sizes(sizes: Sizes) -> None:
    check_countable("the number of rows", sizes.rows)
    check_countable("out_size", sizes.out_size)


def working_dtype(x: numpy.dtype, W: numpy.dtype) -> numpy.dtype:
    """float16 stays float16, for the tensor cores."""
    return FLOATS[max(x.itemsize, W.itemsize, 2)]


def cast(a: Array, dtype: numpy.dtype) -> Array:
    return a if a.dtype == dtype and a.flags.c_contiguous else cupy.ascontiguousarray(a, dtype)


def headroom(dtype: numpy.dtype, n: int) -> float:
    """A power of two, so that scaling by it is exact."""
    return float(1 << (n - 1).bit_length()) if dtype.itemsize == 2 else 1.0


def choose_cast(x: numpy.dtype, W: numpy.dtype) -> Cast:
    return cast


def choose_fold(kind: type, rows: int, in_size: int, n: int) -> Fold:
    return fold


def choose_tiling(sizes: Sizes, training: bool) -> Tiling:
    return tile_weights


def choose_matmul(product: Product) -> Matmul:
    """The tensor cores' fast kernels need every row in memory to be a multiple of 16 bytes."""
    rows, inner, columns, itemsize, a_transposed, b_transposed = product
    work = rows * inner * columns
    if work < LARGE or not (itemsize == 2 or (itemsize == 4 and TF32)):
        return matmul
    count = PACK // itemsize
    m = _round_up(rows, count) if a_transposed else rows
    k = _round_up(inner, count) if b_transposed or not a_transposed else inner
    n = _round_up(columns, count)
    matrices = (rows * inner, m * k), (inner * columns, k * n), (rows * columns, m * n)
    copied = sum(padded for size, padded in matrices if padded > size)
    if not 0 < COPY_COST * copied < work:
        return matmul
    return functools.partial(_padded_matmul, product._replace(rows=m, inner=k, columns=n))


def fold(x: Array, layout: Layout, scale: float = 1.0) -> Array:
    (rows, width), k, pattern = x.shape, layout.k, layout.pattern
    n = pattern.depth if isinstance(pattern, Table) else layout.n
    order, _ = _indices(pattern)
    run = n if pattern is REPEAT else 1
    # Long runs of neighbours are a product with ones, if cuBLAS's int can count them.
    if order is NULL and n >= 16 and (run > 1 or k == 1) and rows * k < 2**31 and width == n * k:
        return matmul(x.reshape(rows * k, n), _ones(n, x.dtype).T, scale).reshape(rows, k)
    out = cupy.ndarray((rows, k), x.dtype)
    count = _pack(x, k | width) if order is NULL and run == 1 else 1  # a pack must divide both
    k, width = k // count, width // count
    _launch(FOLDS[x.itemsize, count], rows, k, (x, order, out, rows, width, n, k, run, scale))
    return out


def tile(a: Array, layout: Layout) -> Array:
    (rows, k), (width, n, pattern) = a.shape, layout
    _, columns = _indices(pattern)
    run = n if pattern is REPEAT else 1
    out = cupy.ndarray((rows, width), a.dtype)
    count = _pack(a, math.gcd(k, width)) if columns is NULL and run == 1 else 1
    k, width = k // count, width // count
    _launch(TILES[a.itemsize * count], rows, width, (a, columns, out, rows, width, k, run, k))
    return out


def tile_weights(W: Array, layout: Layout) -> Array:
    whole_tiles = layout.pattern is TILE and layout.is_even
    return cupy.tile(W, (1, layout.n)) if whole_tiles else tile(W, layout)


def matmul(a: Array, b: Array, scale: float = 1.0, bias: Array | None = None) -> Array:
    (rows, inner), width = a.shape, b.shape[1]
    out = cupy.ndarray((rows, width), a.dtype)
    if bias is not None:  # fill the output with it, and let cuBLAS add to that
        count = _pack(bias, width)
        packs = width // count
        _launch(TILES[a.itemsize * count], rows, packs, (bias, NULL, out, rows, packs, packs, 1, 0))
    elif not inner:
        out.fill(0)
    if rows and inner and width:
        data, sums, char = GEMM_TYPES[a.itemsize]
        flip_a, flip_b = not a.flags.c_contiguous, not b.flags.c_contiguous
        # cuBLAS is column-major, so ask it for b.T @ a.T.
        cublas.gemmEx(
            cupy.cuda.get_cublas_handle(), flip_b, flip_a, width, rows, inner,
            _scalar(scale, char)[0],
            b.data.ptr, data, inner if flip_b else width,
            a.data.ptr, data, rows if flip_a else inner,
            _scalar(bias is not None, char)[0],
            out.data.ptr, data, width, sums, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
    return out


def column_sums(a: Array) -> Array:
    return matmul(_ones(len(a), a.dtype), a).reshape(a.shape[1])


def _padded_matmul(padded: Product, a: Array, b: Array, scale: float, bias: Array | None) -> Array:
    """The product of the factors, ``padded`` with zeros, and then cut back to its size."""
    (m, k, n, _, a_transposed, b_transposed), rows, width = padded, len(a), b.shape[1]
    bias = None if bias is None else _padded(bias[None], 1, n)[0]
    y = matmul(_padded(a, m, k, a_transposed), _padded(b, k, n, b_transposed), scale, bias)
    if n == width:
        return y[:rows]
    out = cupy.ndarray((rows, width), y.dtype)
    _launch(TILES[y.itemsize], rows, width, (y, NULL, out, rows, width, width, 1, n))
    return out


def _padded(a: Array, rows: int, width: int, transposed: bool = False) -> Array:
    """With zeros below it and to its right, and laid out in memory as the plan expects."""
    if transposed:
        return _padded(a.T, width, rows).T
    a = cast(a, a.dtype)  # which copies only a W that the user keeps transposed
    if a.shape == (rows, width) and not a.data.ptr % PACK:
        return a
    out, packs = cupy.ndarray((rows, width), a.dtype), width * a.itemsize // PACK
    _launch(PADS[a.itemsize], rows, packs, (a, out, *a.shape, rows, packs))
    return out


def _round_up(size: int, count: int) -> int:
    return ceil_div(size, count) * count


def _pack(a: Array, k: int) -> int:
    """How many values one access can move, given that every row of ``k`` must be aligned."""
    return 1 if (a.data.ptr | k * a.itemsize) % PACK else PACK // a.itemsize


def _launch(name: str, rows: int, columns: int, arguments: tuple[Any, ...]) -> None:
    threads = ceil_div(rows, ROWS) * columns
    if threads:
        _kernel(name)((ceil_div(threads, BLOCK),), (BLOCK,), arguments)


@cupy.memoize(for_each_device=True)
def _kernel(name: str) -> Callable[..., None]:
    return cupy.RawModule(code=SOURCE, name_expressions=[name]).get_function(name)


def _indices(pattern: Pattern) -> tuple[Array, ...]:
    """A table's order and columns on the current device, where they stay while it lives."""
    if not isinstance(pattern, Table):
        return NULL, NULL
    copies, device = _uploaded.setdefault(pattern, {}), runtime.getDevice()
    if device not in copies:
        copies[device] = _upload(pattern.order.astype("i")), _upload(pattern.spec)
    return copies[device]


def _ones(size: int, dtype: numpy.dtype) -> Array:
    return _stock_of_ones(1 << size.bit_length(), dtype)[:, :size]


@cupy.memoize(for_each_device=True)
def _stock_of_ones(size: int, dtype: numpy.dtype) -> Array:
    return _upload(numpy.ones((1, size), dtype))


def _upload(constant: numpy.ndarray) -> Array:
    array = cupy.asarray(constant)
    cupy.cuda.get_current_stream().synchronize()  # once, since other streams will read it
    return array


@functools.cache
def _scalar(value: float, char: str) -> tuple[int, numpy.ndarray]:
    """The address of a host scalar, and the array that keeps it alive."""
    array = numpy.array(value, char)
    return array.ctypes.data, array
