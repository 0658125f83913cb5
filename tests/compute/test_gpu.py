"""compute/gpu.py and its kernels behind the real function, on host_gpu. Needs g++ 12 or later."""

import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import chainer
import host_gpu
import numpy as np
import pytest
from helpers import LAYOUTS, ODD, UNEVEN, check_against_formula
from reference import assert_close, make_pattern, randn

from chainer_sharedlinear import shared_linear
from chainer_sharedlinear.compute import plan
from chainer_sharedlinear.compute.ops import Product, Sizes
from chainer_sharedlinear.layout import Layout
from chainer_sharedlinear.pattern import Table, Tile, as_pattern

DEVICE = SimpleNamespace(send=host_gpu.send, xp=np)
has_compiler = "echo '_Float16 x;' | g++ -xc++ -fsyntax-only -"
pytestmark = pytest.mark.skipif(
    not os.environ.get("REQUIRE_COMPILER")
    and subprocess.run(has_compiler, shell=True, capture_output=True).returncode != 0,
    reason="needs g++ 12 or later",
)


def load():
    """A private copy of the module, so that a real GPU's tests never meet the stand-in."""
    spec = importlib.util.find_spec("chainer_sharedlinear.compute.gpu")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {"cupy": host_gpu.cupy, "cupy.cuda": host_gpu.cupy.cuda}):
        spec.loader.exec_module(module)
    return module


@pytest.fixture
def gpu(monkeypatch):
    module = load()
    monkeypatch.setattr(plan, "_gpu", lambda: module)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(plan, "cuda", SimpleNamespace(ndarray=host_gpu.Array))
    host_gpu.calls.clear()
    return module


@pytest.fixture(params=["fold x", "tile W"])
def order(request, gpu):
    gpu.folding_is_cheaper = lambda *args: request.param == "fold x"


def misaligned(a):
    return host_gpu.send(np.r_[a.dtype.type(0), a.ravel()])[1:].reshape(a.shape)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "batch, k, out_size, n",
    [(0, 4, 5, 3), (1, 1, 1, 1), (1, 8, 8, 2), (9, 16, 24, 4), (6, 1, 2, 33), (301, 24, 3, 17)],
)
def test_values_and_gradients(order, kind, dtype, batch, k, out_size, n):
    x, W, b = (randn(*shape, dtype=dtype) for shape in ((batch, k * n), (out_size, k), (out_size,)))
    pattern = make_pattern(kind, k * n, n)
    check_against_formula(DEVICE, x, W, b, pattern)
    check_against_formula(DEVICE, x, W, b, pattern, layout=misaligned)
    check_against_formula(DEVICE, x, W, None, pattern)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("batch, width, n", [*UNEVEN, (3, 30, 4), (3, 56, 5), (2, 50, 17)])
def test_widths_that_n_does_not_divide(order, kind, dtype, batch, width, n):
    x, W = randn(batch, width, dtype=dtype), randn(4, -(-width // n), dtype=dtype)
    check_against_formula(DEVICE, x, W, None, make_pattern(kind, width, n), n=n)
    check_against_formula(DEVICE, x, W, None, make_pattern(kind, width, n), layout=misaligned, n=n)


def test_an_uneven_width_is_folded_in_one_launch_without_a_copy(gpu, kind, monkeypatch):
    x, layout = host_gpu.send(randn(3, 50)), Layout(50, 17, as_pattern(make_pattern(kind, 50, 17)))
    gpu.fold(x, layout), host_gpu.calls.clear()
    monkeypatch.setattr(host_gpu.cupy, "ndarray", mock.Mock(wraps=host_gpu.Array))
    gpu.fold(x, layout)
    host_gpu.cupy.ndarray.assert_called_once_with((3, 3), x.dtype)
    assert host_gpu.calls == ["fold<float, float, 1>"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("batch, width, out_size, n", ODD)
def test_padded_products(gpu, order, kind, dtype, batch, width, out_size, n):
    gpu.LARGE, gpu.COPY_COST, gpu.TF32 = 0, 1e-9, True
    shapes = (batch, width), (out_size, -(-width // n)), (out_size,)
    x, W, b = (randn(*shape, dtype=dtype) for shape in shapes)
    for layout in (misaligned, LAYOUTS["transposed"]):
        check_against_formula(DEVICE, x, W, b, make_pattern(kind, width, n), layout=layout, n=n)
    assert gpu.PADS[x.itemsize] in host_gpu.calls


def test_all_three_products_get_rows_of_whole_packs(gpu, monkeypatch):
    gpu.LARGE, gpu.COPY_COST = 0, 1e-9
    monkeypatch.setattr(gpu.cublas, "gemmEx", gemm := mock.Mock(wraps=host_gpu.gemm))
    x, W = (chainer.Variable(host_gpu.send(randn(*it, dtype="e"))) for it in ((9, 33), (13, 11)))
    y = shared_linear(x, W)
    chainer.grad([y], [x, W], [chainer.Variable(y.array)])
    assert gemm.call_count == 3
    for call in gemm.call_args_list:
        addresses, pitches = zip(*(call.args[i : i + 3 : 2] for i in (7, 10, 14)))
        assert not any(it % 16 for it in addresses) and not any(it % 8 for it in pitches)


@pytest.mark.parametrize(
    "sizes, tf32, pads",
    [
        ((8192, 1366, 4096, 2), False, True),
        ((8192, 1366, 4096, 4), True, True),
        ((8192, 1366, 4096, 4), False, False),
        ((8192, 1366, 4096, 8), True, False),
        ((8192, 1024, 4096, 2), False, False),
        ((100, 101, 900, 2), False, False),  # launches would cost more than the product
        ((2**20, 1366, 8, 2), False, False),  # and here, the copy
    ],
)
def test_which_products_are_padded(gpu, sizes, tf32, pads):
    gpu.TF32 = tf32
    assert (gpu.choose_matmul(Product(*sizes, b_transposed=True)) is not gpu.matmul) == pads


def test_more_rows_than_cublas_can_count_are_refused(gpu):
    x = np.broadcast_to(host_gpu.send(randn(1, 2)), (2**31, 2), subok=True)
    with pytest.raises(ValueError, match="number of rows is 2,147,483,648"):
        shared_linear(x, host_gpu.send(randn(1, 1)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtypes", ["ff", "ef", "de"])
def test_layouts_and_mixed_dtypes(order, kind, layout, dtypes):
    x, W, b = randn(2, 3, 24, dtype=dtypes[0]), randn(5, 8, dtype=dtypes[1]), randn(5)
    pattern = make_pattern(kind, 24, 3)
    check_against_formula(DEVICE, x, W, b.astype(x.dtype), pattern, 2, LAYOUTS[layout])


def test_every_kernel_instance_is_reached(gpu):
    for dtype in "efd":
        for k in (3, 8):
            check_against_formula(
                DEVICE, randn(5, 2 * k, dtype=dtype), randn(4, k, dtype=dtype), None, "tile"
            )
    assert set(host_gpu.calls) >= {*gpu.FOLDS.values(), *gpu.TILES.values()}


@pytest.mark.parametrize("n", [3, 20])
def test_float16_sums_do_not_overflow(order, kind, n):
    x, W = np.full((2, 2 * n), 60000, "e"), np.full((3, 2), 1 / 1024, "e")
    y = shared_linear(host_gpu.send(x), host_gpu.send(W), pattern=make_pattern(kind, 2 * n, n))
    assert_close(y, np.full((2, 3), 2 * n * 60000 / 1024))


def test_a_step_is_seven_launches_with_no_upload_or_wait(gpu, kind):
    inputs = [chainer.Variable(host_gpu.send(a)) for a in (randn(4, 12), randn(5, 4), randn(5))]
    for _ in range(2):
        host_gpu.calls.clear()
        y = shared_linear(*inputs, pattern=make_pattern(kind, 12, 3))
        chainer.grad([y], inputs, [chainer.Variable(host_gpu.send(randn(4, 5)))])
    assert [call[:4] for call in host_gpu.calls] == [
        *("fold", "tile", "gemm"),
        *("gemm", "gemm", "tile", "gemm"),
    ]


def test_inference_skips_the_node_only_on_the_current_gpu(gpu, monkeypatch):
    x, W = host_gpu.send(randn(4, 12)), host_gpu.send(randn(5, 4))
    apply = mock.Mock(return_value=["from the node"])
    monkeypatch.setattr(chainer.FunctionNode, "apply", apply)
    with chainer.no_backprop_mode():
        assert_close(shared_linear(x, W), x @ np.tile(W, 3).T)
        x.gpu = W.gpu = 1
        assert shared_linear(x, W) == "from the node"


@pytest.mark.parametrize("backprop", [True, False])
@pytest.mark.parametrize("stray", range(3))
def test_arrays_on_two_gpus_reach_no_kernel(gpu, stray, backprop):
    arrays = [host_gpu.send(a) for a in (randn(4, 12), randn(5, 4), randn(5))]
    arrays[stray].gpu = 1
    with (
        chainer.using_config("enable_backprop", backprop),
        pytest.raises(TypeError, match=r"one GPU, but they are on GPUs \[.*1"),
    ):
        shared_linear(*arrays)
    assert not host_gpu.calls


def test_tiling_W_uses_cupy_tile(gpu):
    gpu.folding_is_cheaper = lambda *args: False
    shared_linear(host_gpu.send(randn(4, 12)), host_gpu.send(randn(5, 4)))
    assert host_gpu.calls == ["cupy.tile", "gemm 68"]


@pytest.mark.parametrize(
    "pattern, batch, out_size, n, itemsize, folds",
    [
        (Tile, 65536, 1, 2, 4, False),
        (Table, 65536, 8, 2, 2, False),
        (Tile, 65536, 8, 8, 4, True),
        (Tile, 100, 1, 2, 4, True),
        (Tile, 8192, 8192, 2, 2, True),
    ],
)
def test_the_order_rule(gpu, pattern, batch, out_size, n, itemsize, folds):
    sizes = Sizes(batch, 4096, 4096 // n, out_size, pattern)
    assert gpu.folding_is_cheaper(sizes, itemsize, True) == folds


@pytest.mark.parametrize("setting, call", [("0", "gemm 68"), ("1", "gemm 77")])
def test_tf32_follows_cupys_switch(monkeypatch, setting, call):
    monkeypatch.setenv("CUPY_TF32", setting)
    a = host_gpu.send(randn(2, 2))
    load().matmul(a, a)
    assert host_gpu.calls[-1] == call


def test_the_cpu_never_imports_the_gpu_module():
    code = """
import sys, numpy, chainer_sharedlinear
chainer_sharedlinear.SharedLinear(4, 2, n_shares=2)(numpy.ones((1, 4), "f"))
assert "chainer_sharedlinear.compute.gpu" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
