"""SharedLinear under Chainer's initializers, optimizers, hooks and graph modes."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import chainer
import chainer.functions as F
import chainer.links as L
import mnist_data
import numpy as np
import pytest
from chainer import initializers, link_hooks, optimizer_hooks, optimizers
from chainer.utils.type_check import InvalidType
from helpers import Static
from reference import (
    assert_acts_as_dense,
    assert_close,
    columns,
    dense_twin,
    host,
    make_link,
    randn,
    step,
    sum_copies,
)
from train_mnist import MLP

from chainer_sharedlinear import SharedLinear


@pytest.mark.parametrize("n", [2, 10, 50])
@pytest.mark.parametrize(
    "initialW",
    [None, initializers.HeNormal(), initializers.GlorotUniform(), initializers.Orthogonal()],
)
def test_a_deep_stack_keeps_the_dense_spread(initialW, n):
    x = randn(100, 500)

    def spread(layer):
        stack = chainer.Sequential(layer, F.relu).repeat(6).copy("init")
        return stack(x).array.std()

    shared = spread(SharedLinear(500, 500, initialW=initialW, n_shares=n))
    assert 0.5 < shared / spread(L.Linear(500, 500, initialW=initialW)) < 2


def test_constants_and_arrays_are_used_as_given():
    W = randn(5, 4)
    for given, expected in [(W, W), (initializers.Constant(W), W), (2, 2), (initializers.One(), 1)]:
        link = SharedLinear(12, 5, initialW=given, n_shares=3)
        assert (link.W.array == expected).all()
        assert (link.copy("init").W.array == expected).all()
    assert SharedLinear(12, 5, True, initializers.Normal(dtype="d"), n_shares=3).W.dtype == "d"


@pytest.mark.parametrize("n", [2, 10, 50])
@pytest.mark.parametrize("make", [optimizers.Adam, optimizers.MomentumSGD])
def test_the_mlp_trains_with_the_dense_settings(make, n):
    (x, t), test = mnist_data.load(mnist_data.SAMPLE)
    model = L.Classifier(MLP(n_shares=n))
    optimizer = make().setup(model)
    for _ in range(3):
        for batch in np.random.permutation(len(x)).reshape(-1, 100):
            optimizer.update(model, x[batch], t[batch])
    model(*test)
    assert model.accuracy.item() > 0.8


class Tiled(chainer.Link):
    """The layer from Chainer's own functions, with the same parameters."""

    def __init__(self, link):
        super().__init__()
        self.columns = columns(link.pattern, link.in_size, link.n_shares)
        with self.init_scope():
            self.W, self.b = (chainer.Parameter(host(p).copy()) for p in (link.W, link.b))
        self.to_device(link.device)

    def forward(self, x):
        return F.linear(x, self.W[:, self.columns], self.b)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", chainer.mixed16])
def test_updates_with_hooks_and_loss_scaling(device, kind, dtype):
    with chainer.using_config("dtype", dtype):
        link = make_link(kind).to_device(device)
        x = device.send(randn(4, 12, dtype=chainer.get_dtype()))
    tiled, start = Tiled(link), host(link.W).copy()
    for layer in (link, tiled):
        optimizer = optimizers.MomentumSGD(0.02).setup(layer)
        optimizer.use_fp32_update(dtype is chainer.mixed16)
        optimizer.loss_scaling(scale=8)
        optimizer.add_hook(optimizer_hooks.WeightDecay(0.1))
        optimizer.add_hook(optimizer_hooks.GradientHardClipping(-10, 10))
        for _ in range(3):
            optimizer.update(lambda layer=layer: F.mean(layer(x) ** 2))
    assert link.W.dtype == link.W.grad.dtype == x.dtype
    assert np.abs(host(link.W) - start).max() > 0.05
    assert_close(link.W, tiled.W)
    assert_close(link.b, tiled.b)


def test_a_penalty_on_the_input_gradient(device, order, kind):
    link = make_link(kind).to_device(device)
    dense, x = dense_twin(link), chainer.Variable(device.send(randn(4, 12)))
    for layer in (link, dense):
        (gx,) = chainer.grad([F.sum(F.tanh(layer(x)))], [x], enable_double_backprop=True)
        layer.cleargrads()
        F.sum(gx**2).backward()
    assert_close(link.W.grad, sum_copies(dense.W.grad, link))
    assert_close(link.b.grad, dense.b.grad)


@pytest.mark.parametrize("lazy", [False, True])
def test_spectral_normalization_matches_dense_with_its_factor(device, kind, lazy):
    link, x = make_link(kind, lazy=lazy).to_device(device), randn(4, 12)
    link.add_hook(link_hooks.SpectralNormalization(200, eps=0, factor=3**-0.5))
    y, gx = step(link, x)
    dense = dense_twin(link).add_hook(link_hooks.SpectralNormalization(200, eps=0))
    dense_y, dense_gx = step(dense, x)
    assert_close(y, dense_y)
    assert_close(gx, dense_gx)
    assert_close(link.W.grad, sum_copies(dense.W.grad, link))


@pytest.mark.parametrize("lazy", [False, True])
def test_weight_standardization(device, kind, lazy):
    link, x = make_link(kind, lazy=lazy).to_device(device), randn(4, 12)
    y, _ = step(link.add_hook(link_hooks.WeightStandardization()), x)
    dense = dense_twin(link).add_hook(link_hooks.WeightStandardization())
    assert_close(y, step(dense, x)[0])
    assert_close(link.W.grad, sum_copies(dense.W.grad, link))


@pytest.mark.parametrize("lazy", [False, True])
def test_bad_input_under_a_link_hook_changes_nothing(lazy):
    link = make_link("tile", lazy=lazy).add_hook(link_hooks.WeightStandardization())
    W, array = link.W, link.W.array
    with pytest.raises((InvalidType, ValueError), match=r"width 2|in_size, 2"):
        link(randn(4, 2))
    assert link.W is W and W.array is array


def test_function_hooks_see_every_call():
    link = make_link("tile")
    with chainer.function_hooks.TimerHook() as timer:
        step(link, randn(4, 12))
        with chainer.no_backprop_mode():
            link(randn(4, 12))
    assert [name for name, _ in timer.call_history] == ["SharedLinearFunction"] * 3


def test_debug_mode_finds_nan_in_inference():
    with chainer.using_config("debug", True), chainer.no_backprop_mode():  # noqa: SIM117
        with pytest.raises(RuntimeError, match="NaN is detected"):
            make_link("tile")(np.full((1, 12), np.nan, "f"))


@pytest.mark.parametrize("shape", [(4, 12), (2, 3, 12)])
def test_static_graph_over_several_iterations(device, order, kind, shape):
    link, axes = make_link(kind).to_device(device), len(shape) - 1
    static = Static(link, axes)
    for _ in range(4):
        assert_acts_as_dense(link, randn(*shape), axes, call=lambda x, _: static(x))
        link.W.array -= 0.1 * link.W.grad
    for _ in range(3):
        x = device.send(randn(*shape))
        with chainer.no_backprop_mode():
            assert_close(static(x), dense_twin(link)(x, axes))


def test_forget(device, kind):
    link = make_link(kind).to_device(device)
    assert_acts_as_dense(link, randn(4, 12), call=lambda x: F.forget(link, x))


def test_no_backprop_mode_keeps_no_graph(device, kind):
    link, x = make_link(kind).to_device(device), device.send(randn(4, 12))
    with chainer.no_backprop_mode():
        y = link(x)
    assert y.creator is None
    assert_close(y, dense_twin(link)(x))


def test_one_link_serves_many_threads(kind):
    link, inputs = make_link(kind, 600, 200), [randn(50, 600) for _ in range(8)] * 5
    dense = dense_twin(link)

    def weight_gradient(layer, x):
        return chainer.grad([F.sum(layer(x) ** 2)], [layer.W])[0]

    with ThreadPoolExecutor(4) as pool:
        for x, gW in zip(inputs, pool.map(weight_gradient, itertools.repeat(link), inputs)):
            assert_close(gW, sum_copies(weight_gradient(dense, x), link))
