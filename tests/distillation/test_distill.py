"""Tuning a small model to match the original."""

import dataclasses

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential, datasets
from helpers import correlated
from reference import randn, state
from small_models import Halves, Model, gap, mlp

from chainer_sharedlinear import cluster_weights, distill, share_weights
from chainer_sharedlinear.calibration.losses import as_loss
from chainer_sharedlinear.distillation import distill as distilling


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("loss", [None, "softmax", F.mean_absolute_error])
def test_distilling_narrows_the_gap_on_new_inputs(device, dtype, loss):
    with chainer.using_config("dtype", dtype):
        model = mlp().to_device(device)
    x, new = np.split(correlated(1500, 24, dtype), [1000])
    small = share_weights(model, x, {model[0]: 6, model[2]: 12})
    before = state(small), state(model)
    tuned = distill(small, model, x, loss=loss)
    # Each is judged as its loss would: softmax ignores an offset.
    centre = Sequential(lambda y: y - F.mean(y, 1, keepdims=True) * (loss == "softmax"))
    small_, tuned_, model_ = ((it + centre).to_device(device) for it in (small, tuned, model))
    gaps = [gap(it, model_, new, 1 if callable(loss) else 2) for it in (small_, tuned_)]
    assert gaps[1] < 0.8 * gaps[0]
    assert (state(small), state(model)) == before and all(p.grad is None for p in tuned.params())
    assert all(p.dtype == dtype and p.device == device for p in tuned.params())


def test_a_classifier_is_distilled_through_its_predictor_with_or_without_labels():
    model, x, t = L.Classifier(mlp()), randn(300, 24), np.zeros(300, "i")
    small = share_weights(model, datasets.TupleDataset(x, t), ratio=3)
    expected = state(distill(small.predictor, model.predictor, x, epochs=2, loss="softmax"))
    for samples in (x, (x, t), datasets.TupleDataset(x, t)):
        assert state(distill(small, model, samples, epochs=2).predictor) == expected
    small.lossfun = model.lossfun = F.mean_squared_error
    expected = state(distill(small.predictor, model.predictor, x, epochs=2, loss="squared"))
    assert state(distill(small, model, x, epochs=2).predictor) == expected


@pytest.mark.filterwarnings("ignore:.* steps were skipped")
@pytest.mark.parametrize("harm", [-1, np.nan])
def test_distilling_never_returns_a_worse_model(harm):
    def misleading(ours, theirs):
        return F.mean_squared_error(ours, theirs) * (harm if chainer.config.enable_backprop else 1)

    model, x = mlp(), randn(300, 24)
    small = share_weights(model, x, ratio=3)
    with pytest.warns(UserWarning, match="did not lower the error .* at any learning rate"):
        assert state(distill(small, model, x, loss=misleading)) == state(small)


@pytest.mark.parametrize("wrap", [lambda x: x, Halves])
def test_held_out_samples_are_never_trained_on(wrap):
    seen = {True: set(), False: set()}
    small, model = L.Linear(1, 2), L.Linear(1, 2)

    def forward(link, batch):
        if link.W.array[0, 0] != model.W.array[0, 0]:
            seen[chainer.config.enable_backprop].update(np.ravel(batch))
        return link(np.array(batch))

    distill(small, model, wrap(np.arange(500, dtype="f")[:, None]), epochs=2, forward=forward)
    assert (len(seen[True]), len(seen[False]), len(seen[True] | seen[False])) == (450, 50, 500)


def test_frozen_parameters_and_statistics_stay_as_they_are():
    model = Sequential(L.Linear(24, 12), L.BatchNormalization(12), F.dropout, L.Linear(12, 4))
    x = correlated(300, 24)
    model(x)
    chainer.optimizers.SGD(0.5).setup(model)
    model[0].disable_update()
    small = share_weights(model, x, {model[0]: 3, model[3]: 3})
    tuned = distill(small, model, x)
    changed = {key for key, value in state(tuned).items() if value != state(small)[key]}
    assert changed == {"1/W", "1/b", "2/beta", "2/gamma"}
    assert not tuned[0].update_enabled and tuned[3].W.update_rule.hyperparam.lr == 0.5


def test_every_output_counts_whatever_its_unit(device):
    def tuned_errors(unit):
        np.random.seed(0)
        model = Model(lambda m, x: (unit * m.a(x), m.b(x)), a=mlp(), b=mlp()).to_device(device)
        x = correlated(500, 24)
        small = share_weights(model, x, {model.a[2]: 12, model.b[2]: 12})
        tuned = distill(small, model, x)
        return [gap(tuned[it], model[it], x) / gap(small[it], model[it], x) for it in "ab"]

    errors = tuned_errors(1)
    assert max(errors) < 0.8
    np.testing.assert_allclose(tuned_errors(1024), errors, 0.02)


def test_the_squared_loss_by_its_definition():
    theirs = randn(50, 3) * np.float32([1, 1000, 0.01]) + 5
    ours = theirs + randn(50, 3) * np.float32([0.1, 30, 0.02])
    readings = (ours, theirs), [y - y.mean(1, keepdims=True) for y in (ours, theirs)]
    expected = np.mean([np.log1p(((a - b) ** 2).mean(0) / b.var(0)) for a, b in readings])
    assert as_loss("squared", L.Linear(1)).for_training(ours, theirs).item() == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize(
    "model, shape, axis",
    [
        (L.Linear(1), (6, 5), 1),
        (L.Linear(1), (6, 4, 5), 2),
        (L.Linear(1), (6, 3, 4, 5), 1),
        (L.Classifier(L.Linear(1)), (6, 4, 5), 1),
        (L.Classifier(L.Linear(1), lambda y, t: None), (6, 4, 5), 2),
    ],
)
def test_the_class_axis(model, shape, axis):
    ours, theirs = randn(*shape), randn(*shape)
    q, p = (np.exp(y / 4) / np.exp(y / 4).sum(axis, keepdims=True) for y in (ours, theirs))
    expected = (p * np.log(p / q)).sum(axis).mean()
    assert as_loss("softmax", model).for_training(ours, theirs).item() == pytest.approx(
        expected, 1e-3
    )


@pytest.mark.parametrize("loss", ["squared", "softmax", F.mean_squared_error])
def test_a_probe_predicts_the_loss_of_a_small_change(loss):
    loss, rng, y = as_loss(loss, L.Linear(1)), np.random.default_rng(0), randn(40, 5, dtype="d")
    y, ratios = chainer.Variable(y * [1, 2, 3, 4, 5]), []
    for column in (0, 4):
        change = 1e-3 * randn(40, 5) * (np.arange(5) == column)
        guesses = [((loss.probe(y, rng)[0][1] * change).sum(1) ** 2).sum() for _ in range(300)]
        ratios.append(np.mean(guesses) / loss.for_training(y + change, y).item())
    assert ratios[0] == pytest.approx(ratios[1], 0.1)


@pytest.mark.parametrize("loss", ["squared", "softmax"])
def test_minus_infinity_masks_as_well_as_a_large_number(device, loss):
    def masked(model, x):
        y = model.net(x)
        return F.where(x[:, :4] > -1, y, model.xp.full(y.shape, model.fill, "f"))

    model, x, gaps = Model(masked, net=mlp()).to_device(device), correlated(400, 24), []
    for model.fill in (-1e9, -np.inf):
        small = distill(share_weights(model, x, ratio=3, loss=loss), model, x, epochs=3, loss=loss)
        gaps.append(gap(small.net, model.net, x))
    assert (
        gaps[1] == pytest.approx(gaps[0], 1e-3) and gaps[0] < model.net(device.send(x)).array.var()
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 7, 123, 299])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_sample_is_named(row, value):
    model, x = mlp(), randn(300, 24)
    small = share_weights(model, x, ratio=3)
    x[row, 3] = value
    with pytest.raises(ValueError, match=f"sample {row} of x holds NaN or infinite"):
        distill(small, model, x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_so_is_one_that_the_original_cannot_take():
    model, x = Sequential(F.log, L.Linear(24, 4)), np.exp(randn(300, 24))
    small = share_weights(model, x, ratio=2)
    x[41] = -1
    with pytest.raises(ValueError, match="original's outputs hold NaN on sample 41"):
        distill(small, model, x)


@pytest.mark.parametrize(
    "draw",
    [
        lambda m, shape: m.xp.random.standard_normal(shape),
        lambda m, shape: m.device.send(m.rng.standard_normal(shape)),
        lambda m, shape: m.device.send(m.legacy.standard_normal(shape)),
        lambda m, shape: m.on_device.standard_normal(shape),
    ],
)
def test_both_models_draw_the_same_noise(device, draw):
    def run(model, x):
        return model.mean(x) + model.spread(x) * draw(model, (len(x), 4)).astype("f")

    model = Model(run, mean=L.Linear(24, 4), spread=L.Linear(24, 4)).to_device(device)
    model.rng, x = np.random.default_rng(5), correlated(500, 24)
    model.legacy = np.random.RandomState(np.random.PCG64(1))
    model.on_device = device.xp.random.RandomState(1)
    small = share_weights(model, x, {model.mean: 4, model.spread: 4})
    tuned = distill(small, model, x)
    assert state(tuned) == state(distill(small, model, x))
    assert gap(tuned.spread, model.spread, x) < 1.2 * gap(small.spread, model.spread, x)
    assert model.rng.random() == tuned.rng.random() == np.random.default_rng(5).random()


@pytest.mark.parametrize("wrap", [np.array, datasets.TupleDataset])
def test_noise_that_cannot_be_seeded_is_refused(wrap):
    model = Model(lambda m, x: m.net(x) + np.random.default_rng().random(), net=mlp())
    with pytest.raises(ValueError, match="differ from run to run"):
        distill(model, model, wrap(randn(50, 24)))


@pytest.mark.parametrize("hide", [lambda y: F.argmax(y, 1), dataclasses.make_dataclass("Y", "y")])
def test_what_feeds_an_unmeasured_output_is_neither_shared_nor_tuned(hide, capsys):
    def run(model, x):
        h = model.trunk(x)
        return hide(model.label(h)), model.value(h)

    model = Model(run, trunk=L.Linear(24, 24), label=mlp(), value=mlp())
    x = correlated(300, 24)
    tuned = distill(share_weights(model, x, ratio=1.3, progress=True), model, x, epochs=2)
    assert (state(tuned.trunk), state(tuned.label)) == (state(model.trunk), state(model.label))
    assert capsys.readouterr().err.count("the cost is unknown") == 4
    with pytest.raises(ValueError, match=r"out of reach.*such as an argmax"):
        share_weights(model, x, ratio=3)


@pytest.fixture
def one_rate(monkeypatch):
    monkeypatch.setattr(distilling, "RATES", [0.02])


def deep_net_with_batch_normalization():
    model = Sequential()
    for _ in range(8):
        layer = L.Linear(48, 48, nobias=True, initialW=randn(48, 48) / 10 - 0.2)
        model.extend([layer, L.BatchNormalization(48, decay=0, initial_beta=2), F.relu])
    return model


def test_a_rate_is_found_where_the_usual_one_does_harm(request):
    model, x = deep_net_with_batch_normalization(), randn(700, 8) @ randn(8, 48)
    model(x)
    small, (x, new) = model.copy("copy"), np.split(x, [200])
    for link in small[::3]:
        link.W.array += randn(48, 48) / 1000
    assert (
        gap(distill(small, model, x, epochs=3, batch_size=10), model, new)
        < gap(small, model, new) / 2
    )
    request.getfixturevalue("one_rate")
    with pytest.warns(UserWarning, match="did not lower the error"):
        distill(small, model, x, epochs=3, batch_size=10)


@pytest.mark.parametrize("shrink", [lambda m, x: share_weights(m, x, ratio=2), cluster_weights])
def test_swapped_models_are_refused(shrink):
    model, x = mlp(), randn(99, 24)
    with pytest.raises(ValueError, match=r"small is the larger.*distill\(small, model, x\)"):
        distill(model, shrink(model, x), x)


def test_ctrl_c_returns_the_best_model_so_far(one_rate):
    model, x, steps = mlp(), correlated(1000, 24), []

    def forward(model, batch):
        steps.append(chainer.config.enable_backprop)
        if sum(steps) == 20 + 50:
            raise KeyboardInterrupt
        return model(batch)

    small = share_weights(model, x, ratio=4)
    with pytest.warns(UserWarning, match="interrupted after 5 of 10 epochs"):
        tuned = distill(small, model, x, forward=forward)
    assert gap(tuned, model, x) < 0.9 * gap(small, model, x) and chainer.config.train


def test_steps_grow_and_then_shrink(one_rate):
    model, small, seen = L.Linear(1, 1, initialW=1e3, nobias=True), L.Linear(1, 1, True, 0), []

    def forward(link, batch):
        if chainer.config.enable_backprop:
            seen.append(link.W.item())
        return link(batch)

    x = np.ones((11, 1), "f")
    distill(small, model, x, epochs=100, loss=F.mean_absolute_error, forward=forward)
    steps = np.diff(seen[-100:]) / 0.02  # with a steady gradient, Adam moves by its rate
    np.testing.assert_allclose(steps[[0, 5, 50, 98]], [0.1, 0.945, 0.495, 0.015], 0.02)


def test_tied_weights_are_tuned_as_one():
    def make():
        model = Sequential(L.Linear(24, 6), F.tanh, L.Linear(6, 24))
        model[2].W.array = model[0].W.array.T
        return model

    model, small, x = make(), make(), randn(500, 24)
    tuned = distill(small, model, x)
    assert np.shares_memory(tuned[0].W.array, tuned[2].W.array)
    assert not np.shares_memory(tuned[0].W.array, small[0].W.array)
    assert gap(tuned, model, x) < 0.8 * gap(small, model, x)


@pytest.mark.gpu
def test_a_gpu_that_is_not_the_current_one():
    if chainer.backends.cuda.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    model, x = mlp().to_device("@cupy:1"), correlated(300, 24)
    small = share_weights(model, x, ratio=3)
    with chainer.using_device("@cupy:0"):
        tuned = distill(small, model, x, loss="softmax")
        clustered = cluster_weights(model, x)
    assert tuned.device == model.device and state(tuned) != state(small)
    assert clustered.device == model.device and state(clustered) != state(model)
