"""Stands in for the CuPy calls of compute/gpu.py, so that it runs without a GPU.

The real kernel text is compiled with g++ and run one thread after another, and gemmEx follows
cuBLAS's column-major contract. That finds wrong indices, misaligned packs, unwritten outputs and
wrong arguments. It says nothing about speed, or about races between threads.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

PRELUDE = """
#include <algorithm>
#include <utility>
using std::min;
#define __global__
typedef _Float16 __half;
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct { unsigned x; } blockIdx, blockDim, threadIdx;

template <class... Args, size_t... I>
int launch(void (*kernel)(Args...), std::index_sequence<I...>, unsigned blocks, void** args) {
  static_assert(((sizeof(Args) == 8) && ...), "CuPy passes Python numbers as 8 bytes");
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) kernel(*(Args*)args[I]...);
  return 0;
}
template <class... Args>
int launch(void (*kernel)(Args...), unsigned blocks, void** args, unsigned count) {
  if (count != sizeof...(Args)) return 1;
  return launch(kernel, std::index_sequence_for<Args...>(), blocks, args);
}
"""
ENTRY = """
extern "C" int run(unsigned blocks, unsigned threads, void** args, unsigned count) {
  blockDim.x = threads;
  return launch(%s, blocks, args, count);
}
"""
COMPILE = "g++ -std=c++17 -O1 -shared -fPIC -fsanitize=alignment -fno-sanitize-recover -xc++ -"
FENCE = 256  # bytes on each side of an array; also its alignment
# CUDA's own numbers. test_kernels.py checks them against CuPy's.
RUNTIME = {"CUDA_R_32F": 0, "CUDA_R_64F": 1, "CUDA_R_16F": 2}
CUBLAS = {
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_GEMM_DEFAULT": -1,
}
calls = []  # every launch, product, upload and wait, in order


class Array(np.ndarray):
    """New memory holds NaN, as does a fence around it."""

    gpu = 0

    def __new__(cls, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.full(size + 3 * FENCE, 255, "u1")
        start = FENCE + -memory.ctypes.data % FENCE
        array = memory[start : start + size].view(dtype).reshape(shape).view(cls)
        array.fences = memory[:start], memory[start + size :]
        return array

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data, device_id=self.gpu)


def send(a, dtype=None):
    out = Array(a.shape, dtype or a.dtype)
    out[...] = a
    return out


@functools.cache
def build(source, name):
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "kernel.so"))
        text = PRELUDE + source.replace("#include <cuda_fp16.h>", "") + ENTRY % name
        subprocess.run([*COMPILE.split(), "-o", library], input=text, text=True, check=True)
        return ctypes.CDLL(library).run


def launch(source, name, grid, block, arguments):
    calls.append(name)
    (blocks,), (threads,) = grid, block
    assert 0 < blocks < 2**31 and 0 < threads <= 1024
    cells = [as_cell(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
    assert not build(source, name)(blocks, threads, pointers, len(cells)), "argument count"
    for argument in arguments:
        assert all((fence == 255).all() for fence in getattr(argument, "fences", ()))


def as_cell(argument):
    if isinstance(argument, Array):
        assert argument.flags.c_contiguous, "a kernel sees only an address"
        assert argument.dtype.kind == "f" or argument.dtype == "int32"
        return ctypes.c_void_p(argument.data.ptr)
    types = {int: ctypes.c_longlong, float: ctypes.c_double}
    return types[type(argument)](argument)


def raw_module(*, code, name_expressions):
    kernels = {name: functools.partial(launch, code, name) for name in name_expressions}
    return SimpleNamespace(get_function=kernels.__getitem__)


def matrix(address, dtype, shape, leading, transposed=False):
    rows, columns = shape[::-1] if transposed else shape
    assert leading >= rows > 0
    size = np.dtype(dtype).itemsize
    memory = (ctypes.c_char * (size * (leading * (columns - 1) + rows))).from_address(address)
    stored = np.ndarray((rows, columns), dtype, memory, strides=(size, size * leading))
    return stored.T if transposed else stored


def gemm(handle, op_a, op_b, m, n, k, alpha, A, At, lda, B, Bt, ldb, beta, C, Ct, ldc, sums, algo):
    calls.append(f"gemm {sums}")
    dtype, wide = {(2, 68): "ef", (0, 68): "ff", (0, 77): "ff", (1, 70): "dd"}[Ct, sums]
    assert At == Bt == Ct and algo == -1
    alpha, beta = (matrix(address, wide, (1, 1), 1).item() for address in (alpha, beta))
    a, b = matrix(A, dtype, (m, k), lda, op_a), matrix(B, dtype, (k, n), ldb, op_b)
    c = matrix(C, dtype, (m, n), ldc)
    c[...] = alpha * (a.astype(wide) @ b.astype(wide)) + (beta * c.astype(wide) if beta else 0)


cupy = SimpleNamespace(
    ndarray=Array,
    RawModule=raw_module,
    asarray=lambda a: calls.append("upload") or send(a),
    ascontiguousarray=send,
    tile=lambda a, reps: calls.append("cupy.tile") or send(np.tile(a, reps)),
    memoize=lambda for_each_device: functools.lru_cache(maxsize=None),
    cuda=SimpleNamespace(
        cublas=SimpleNamespace(gemmEx=gemm, **CUBLAS),
        runtime=SimpleNamespace(getDevice=lambda: 0, **RUNTIME),
        get_cublas_handle=lambda: 1,
        get_current_stream=lambda: SimpleNamespace(synchronize=lambda: calls.append("wait")),
    ),
)
