"""Values that NumPy 2's promotion rules changed, and that patches/ restores."""

from types import SimpleNamespace

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import optimizer_hooks, optimizers
from chainer.link_hooks import SpectralNormalization
from chainer.training import extensions
from reference import assert_close, host, randn

MANY = 70_000  # more than float16 can count


@pytest.mark.parametrize(
    "value, weight, count",
    [(np.float16(0.9), 1, 5000), (np.float32(0.9), 1, 100_000), (np.float16(9), np.uint8(99), 999)],
)
def test_a_summary_keeps_adding(value, weight, count):
    summary = chainer.Summary()
    for _ in range(count):
        summary.add(value, weight)
    assert summary.compute_mean() == pytest.approx(float(value), rel=1e-9)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_micro_average(dtype):
    average = extensions.MicroAverage("hits", "tries", "rate", lambda trainer: trainer.last)
    observation = {"hits": np.array(90, dtype), "tries": np.array(100, dtype)}
    reporter = chainer.Reporter()
    with reporter:
        for step in range(1001):
            average(SimpleNamespace(observation=observation, last=step == 1000))
    assert reporter.observation["rate"] == pytest.approx(0.9)


def test_parameter_statistics():
    link, reporter = L.Parameter(np.array([-300, 300], "e")), chainer.Reporter()
    with reporter:
        extensions.ParameterStatistics(link, report_grads=False, trigger=lambda _: True)(None)
    assert reporter.observation["None/W/data/std"] == 300


def step_from_zero(optimizer, grad, hook=None, start=0, loss_scale=None):
    model = chainer.ChainList(*(L.Parameter(np.full_like(grad, start)) for _ in range(3)))
    optimizer.setup(model)
    if hook:
        optimizer.add_hook(hook)
    for param in model.params():
        param.grad, param._loss_scale = grad.copy(), loss_scale
    optimizer.update()
    return model[0].W


@pytest.mark.parametrize("value", [50, 500])
def test_gradient_clipping(value):
    hook = optimizer_hooks.GradientClipping(1)
    W = step_from_zero(optimizers.SGD(1), np.full((4, 4), value, "e"), hook)
    assert_close(W, np.full((4, 4), -(48**-0.5)))


def test_lars():
    hook = optimizer_hooks.GradientLARS()
    W = step_from_zero(optimizers.SGD(0.5), np.full((4, 4), 100, "e"), hook, start=1)
    assert_close(W, np.full((4, 4), 0.5))


def test_a_loss_scale_beyond_float16():
    W = step_from_zero(optimizers.SGD(1), np.full(2, 50_000, "e"), loss_scale=1e5)
    assert_close(W, np.full(2, -0.5))


def test_numpy_scalars_as_hyperparameters():
    W = step_from_zero(optimizers.SMORMS3(np.float64(0.1), np.float64(1e-4)), np.ones(2, "f"))
    assert {a.dtype.name for a in W.update_rule.state.values()} == {"float32"}


MEANS = {
    "mean_squared_error": lambda x, y, t: F.mean_squared_error(x, y),
    "hinge": lambda x, y, t: F.hinge(x, t),
    "triplet": lambda x, y, t: F.triplet(x, y, x.array, 1),
    "contrastive": lambda x, y, t: F.contrastive(x, y, t.astype("i1")),
    "sigmoid_cross_entropy": lambda x, y, t: F.sigmoid_cross_entropy(x, np.c_[t, t].astype("i1")),
    "soft targets": lambda x, y, t: F.softmax_cross_entropy(3 * x, F.softmax(y).array),
    "crf1d": lambda x, y, t: F.crf1d(y[:2], [x, y], [t, t]),
    "ctc": lambda x, y, t: F.connectionist_temporal_classification([x, y], t[:, None] * 0 + 1, 0),
    "decov": lambda x, y, t: F.decov(x + x[:, ::-1] / 4),
    "cross_covariance": lambda x, y, t: F.cross_covariance(x, x.array + y / 4),
    "pooling": lambda x, y, t: F.average_pooling_2d(x.reshape(1, 1, -1, 2) ** 2, (MANY, 2)),
    "pooling_nd": lambda x, y, t: F.average_pooling_nd(x.reshape(1, 1, -1) ** 2, 2 * MANY),
}


@pytest.mark.parametrize("name", MEANS)
def test_float16_means_over_many_rows_match_float64(name):
    rng, results = np.random.default_rng(0), []
    x, y = rng.uniform(-1, 1, (2, MANY, 2)).astype("e")
    t = rng.integers(2, size=MANY).astype("i")
    for dtype in "ed":
        leaf = chainer.Variable(x.astype(dtype))
        loss = MEANS[name](leaf, y.astype(dtype), t)
        loss.grad = np.full(loss.shape, 1024, dtype)
        loss.backward()
        assert loss.dtype == leaf.grad.dtype == dtype
        results.append((loss.array, leaf.grad))
    for half, double in zip(*results):
        assert np.linalg.norm(half - double) < 0.02 * np.linalg.norm(double)


def test_float16_accuracy_over_many_rows():
    assert F.accuracy(np.tile(np.float16([1, 0]), (MANY, 1)), np.zeros(MANY, "i")).item() == 1


def test_float16_cross_entropy_over_millions_of_labels():
    x = chainer.Variable(np.zeros((1, 2, 3_000_000), "e"))
    loss = F.softmax_cross_entropy(x, np.zeros((1, 3_000_000), "i"))
    loss.backward(loss_scale=3000)
    assert x.grad[0, 1, 0] == pytest.approx(0.0005, rel=0.005)


def test_float16_hierarchical_softmax():
    with chainer.using_config("dtype", "e"):
        link = L.BinaryHierarchicalSoftmax(1, (0, 1))
    loss = link(np.zeros((6000, 1), "e"), np.zeros(6000, "i"))
    assert loss.item() == pytest.approx(6000 * np.log(2), rel=2e-3)


def test_the_alias_table_gives_each_word_its_share():
    weights = np.r_[200_000, 200_001, np.full(199_998, 0.3)]
    table = chainer.utils.WalkerAlias(weights)
    keep = table.threshold.astype("d")
    shares = np.bincount(table.values, np.c_[keep, 1 - keep].ravel()) / len(weights)
    np.testing.assert_allclose(shares, weights / weights.sum(), rtol=1e-4)


OPTIONS = {
    "clip": lambda o: lambda x: F.clip(x, o(-0.5), o(0.5)),
    "lrn": lambda o: lambda x: F.local_response_normalization(x, 3, o(2.0), o(0.1), o(0.75)),
    "LayerNormalization": lambda o: L.LayerNormalization(3, eps=o(1e-5)),
    "BatchNormalization": lambda o: L.BatchNormalization(3, o(0.9), o(1e-5)),
    "BatchRenormalization": lambda o: L.BatchRenormalization(3, o(2.0), o(1.0), o(0.9), o(1e-5)),
    "hook": lambda o: L.Linear(3, 3, True, np.eye(3)).add_hook(SpectralNormalization(eps=o(1e-6))),
}


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_numpy_scalar_as_an_option_acts_as_a_python_number(device, name, train):
    x, results = randn(4, 3), []
    for number in (float, np.float64):
        np.random.seed(0)
        leaf, layer = chainer.Variable(device.send(x)), OPTIONS[name](number)
        with chainer.using_config("train", train):
            y = chainer.Sequential(layer).to_device(device)(leaf)
        F.sum(y**3).backward()
        assert y.dtype == "float32"
        results.append((host(y), host(leaf.grad)))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("pool", [F.roi_max_pooling_2d, F.roi_average_pooling_2d])
def test_a_regions_corner_is_rounded_from_float64(pool):
    """45 * 0.7 is just under 31.5, but in float32 it is 31.5 exactly, which rounds to 32."""
    x, index = np.arange(40, dtype="f").reshape(1, 1, 40, 1), np.zeros(1, "i")
    y = pool(x, np.array([[0, 0, 45, 1]], "f"), index, 1, 0.7)
    assert y.item() == pool(x, np.array([[0, 0, 31, 1]], "f"), index, 1, 1.0).item()


LONG_AXES = {
    "softmax": lambda x, gain: F.softmax(x * gain, 0) * 1024,
    "log_softmax": lambda x, gain: F.log_softmax(x * gain, 0),
    "logsumexp": lambda x, gain: F.logsumexp(x * gain, 0),
    "normalize": lambda x, gain: F.normalize(x * gain + 1, axis=0),
    "sum": lambda x, gain: F.sum(x * gain, 0),
    "cumsum": lambda x, gain: F.cumsum(x * gain, 0) / 4096,
    "prelu": lambda x, gain: F.prelu(-x, gain),
    "swish": lambda x, gain: F.swish(x, gain),
    "cross entropy": lambda x, gain: F.softmax_cross_entropy(
        (x * gain)[None], x.xp.zeros((1, 2), "i")
    ),
    "batch": lambda x, gain: F.batch_normalization(x + 3, gamma=gain, beta=gain),
    "fixed batch": lambda x, gain: F.fixed_batch_normalization(x, *[gain] * 4),
    "group": lambda x, gain: F.group_normalization(x.T[None], 2, gain, gain),
    "renormalization": lambda x, gain: F.batch_renormalization(
        x + 3, gain, gain, 1, 0, running_mean=gain.array.copy(), running_var=gain.array.copy()
    ),
}


@pytest.mark.parametrize("name", LONG_AXES)
def test_float16_along_a_long_axis_matches_float64(device, name):
    x, results = np.random.rand(20_000, 2).astype("e"), []
    for dtype in "ed":
        leaves = [chainer.Variable(device.send(a.astype(dtype))) for a in (x, np.ones(2))]
        y = LONG_AXES[name](*leaves)
        y.grad = device.send(np.resize(x[:, ::-1] ** 2 + x, y.shape).astype(dtype))
        y.backward()
        assert y.dtype == dtype
        results.append([host(a).astype("d") for a in (y, *(leaf.grad for leaf in leaves))])
    for half, double in zip(*results):
        assert np.linalg.norm(half - double) < 0.02 * np.linalg.norm(double)


def test_float16_batch_statistics(device):
    link = L.BatchNormalization(2, decay=0, dtype="e").to_device(device)
    link(device.send(3 + 2 * randn(MANY, 2, dtype="e")))
    np.testing.assert_allclose([host(link.avg_mean), host(link.avg_var)], [[3, 3], [4, 4]], 0.02)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("eta, decay", [(1.0, 0), (0.7, 0.01)])
def test_adam_in_place_gives_the_bits_of_its_formula(dtype, eta, decay):
    W = randn(301, 233, dtype=dtype)
    link, m, v = chainer.Link(), np.zeros_like(W), np.zeros_like(W)
    with link.init_scope():
        link.W = chainer.Parameter(W.copy())
    optimizer = chainer.optimizers.Adam(eta=eta, weight_decay_rate=decay).setup(link)
    for _ in range(3):
        link.W.grad = g = randn(301, 233, dtype=dtype)
        optimizer.update()
        m += (1 - 0.9) * (g - m)
        v += (1 - 0.999) * (g * g - v)
        W = (1 - eta * decay) * W + -eta * (optimizer.alpha_t / (np.sqrt(v) + 1e-8) * m)
        assert link.W.array.tobytes() == W.tobytes()


def test_a_deconvolution_trains_as_the_first_layer():
    x, W = randn(2, 3, 4, 4), chainer.Variable(randn(3, 2, 2, 2))
    F.sum(F.deconvolution_2d(x, W)).backward()
    assert_close(W.grad, np.broadcast_to(x.sum((0, 2, 3))[:, None, None, None], W.shape))


@pytest.mark.parametrize("name", ["sign", "floor", "ceil", "fix"])
def test_rounding_passes_no_gradient_on(name):
    x = chainer.Variable(3 * randn(9))
    F.sum(getattr(F, name)(2 * x) + x).backward()
    assert x.grad.tolist() == [1] * 9


def test_permutate_along_a_negative_axis():
    x = randn(3, 3)
    assert_close(F.permutate(x, np.int32([2, 0, 1]), -1), x[:, [2, 0, 1]])
