"""The layer's operations on CuPy arrays: two small kernels, and cuBLAS for the products.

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
from .ops import Cast, Fold, Matmul, Sizes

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


def choose_fold(kind: type, rows: int, in_size: int, k: int) -> Fold:
    return fold


def choose_matmul(rows: int, inner: int, columns: int, b_transposed: bool) -> Matmul:
    return matmul


def fold(x: Array, layout: Layout, scale: float = 1.0) -> Array:
    rows, k, pattern = len(x), layout.k, layout.pattern
    n = pattern.depth if isinstance(pattern, Table) else layout.n
    if layout.in_size < n * k:
        x = _padded(x, n * k)
    order, _ = _indices(pattern)
    run = n if pattern is REPEAT else 1
    # Long runs of neighbours are a product with ones, if cuBLAS's int can count them.
    if order is NULL and n >= 16 and (run > 1 or k == 1) and rows * k < 2**31:
        return matmul(x.reshape(rows * k, n), _ones(n, x.dtype).T, scale).reshape(rows, k)
    out = cupy.ndarray((rows, k), x.dtype)
    count = _pack(x, k) if order is NULL and run == 1 else 1
    k //= count
    _launch(FOLDS[x.itemsize, count], rows, k, (x, order, out, rows, n, k, run, scale))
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


def _padded(x: Array, width: int) -> Array:
    out = cupy.ndarray((len(x), width), x.dtype)
    out[:, : x.shape[1]], out[:, x.shape[1] :] = x, 0
    return out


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
