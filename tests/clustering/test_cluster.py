"""Rounding a model's weights to an error or to a size."""

import tracemalloc

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential
from helpers import correlated, saved
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import host, make_link, randn, state
from small_models import Model, gap

from chainer_sharedlinear import cluster_weights, distill, load_shared, summary
from chainer_sharedlinear.calibration.calibration import Calibration
from chainer_sharedlinear.clustering import rounding
from chainer_sharedlinear.clustering.grid import Grid


def net():
    return Sequential(L.Linear(64, 96), F.tanh, L.Linear(96, 50))


def size(model):
    return len(saved(model).getvalue())


def relative_error(ours, theirs):
    ours, theirs = host(ours).astype("d"), host(theirs).astype("d")
    return np.mean((ours - theirs) ** 2 / theirs.var(0))


def is_exact(ours, theirs):
    return np.array_equal(host(ours), host(theirs), equal_nan=True)


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO", "chainer_sharedlinear")
    return caplog


@pytest.mark.parametrize("max_error", [None, 1e-5, 0.05])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_error_is_just_within_the_limit(device, max_error, dtype):
    with chainer.using_config("dtype", dtype):
        model = net().to_device(device)
    (x, new), before = np.split(correlated(2000, 64, dtype), 2), state(model)
    small, limit = cluster_weights(model, x, max_error=max_error), max_error or 0.003
    held_out = device.send(next(Calibration(model, x).validation()).data)
    ours, theirs, every = (
        host(y).astype("d") for y in (small(held_out), model(held_out), model(device.send(x)))
    )
    assert 0.8 * limit < np.mean((ours - theirs) ** 2 / every.var(0)) <= limit
    assert relative_error(small(device.send(new)), model(device.send(new))) < 1.25 * limit
    assert (small[0].W.dtype, small.device, state(model)) == (dtype, device, before)
    assert state(cluster_weights(model, x, max_error=max_error)) == state(small)


@pytest.mark.parametrize("bits", [1, 2.5, 4, 9, 16])
def test_the_weights_take_just_under_the_bits(bits):
    model, x = L.Linear(400, 300, nobias=True), randn(9000, 400)
    small = cluster_weights(model, x, bits=bits)
    empty = size(L.Linear(1, 1, nobias=True))
    assert bits - 0.15 < 8 * (size(small) - empty) / model.W.size <= bits
    assert bits - 0.1 < summary(small).layers[0].bits <= bits
    # An ideal uniform quantiser of Gaussian values has an error of (pi e / 6) 4^-bits.
    assert relative_error(small.W, model.W) < 1.43 * (1.5 if 2 < bits < 9 else 2.5) * 4.0**-bits


def test_a_size_that_costs_much_gives_a_warning():
    with pytest.warns(UserWarning, match=r"the result's error is 0\.[1-5]") as caught:
        cluster_weights(L.Linear(200, 200), randn(3000, 200), bits=1.5, progress=False)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "make, x",
    [
        (lambda: make_link("array", 300, 60), randn(99, 300)),
        (lambda: L.EmbedID(200, 30), np.arange(2000, dtype="i") % 200),
        (lambda: L.Convolution2D(16, 32, 3), randn(99, 16, 4, 4)),
        (lambda: L.Deconvolution2D(32, 16, 3), randn(99, 32, 2, 2)),
        (lambda: L.ConvolutionND(3, 8, 32, 3, groups=2), randn(99, 8, 3, 3, 4)),
        (lambda: L.Bilinear(20, 20, 20), (randn(99, 20), randn(99, 20))),
        (lambda: L.Bias(0, (1, 100, 64)), None),
        (
            lambda: Model(lambda m, xs: F.stack(m.rnn(None, xs)[1]), rnn=L.NStepGRU(1, 50, 50, 0)),
            [randn(3, 50) for _ in range(200)],
        ),
    ],
)
def test_any_links_weights(make, x):
    model = make()
    if x is None:
        model.b.array[...], x = randn(1, 100, 64), randn(99, 100, 64)
    forward = (lambda m, x: m.b + x) if isinstance(model, L.Bias) else None
    small = cluster_weights(model, x, forward=forward)
    for ours, theirs in zip(small.params(), model.params()):
        assert theirs.size < 1000 or not is_exact(ours, theirs)
    assert summary(small, model, x, forward=forward).error < 0.004
    assert size(small) < 0.6 * size(model)
    assert state(load_shared(saved(small), make())) == state(small)


def test_the_weights_that_matter_more_get_more_bits():
    def run(m, x):
        return m.loud(x) + m.quiet(x) / 4

    model = Model(run, loud=L.Linear(200, 200), quiet=L.Linear(200, 200))
    loud, quiet = summary(cluster_weights(model, randn(500, 200))).layers
    assert loud.bits - quiet.bits == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("span", [1536, 48])
def test_later_columns_make_up_for_earlier_ones(span, monkeypatch):
    monkeypatch.setattr(rounding, "SPAN", span)
    monkeypatch.setattr(rounding, "ROWS", 150)
    model, (x, new) = L.Linear(101, 500), np.split(correlated(2000, 101), 2)
    small = cluster_weights(model, x, bits=4)
    change = small.W.array - model.W.array
    shuffled = change * np.random.choice([-1, 1], change.shape)
    assert np.mean((new @ change.T) ** 2) < 0.5 * np.mean((new @ shuffled.T) ** 2)


def test_drawing_rows_leaves_the_curvature_unbiased(monkeypatch):
    monkeypatch.setattr(rounding, "DRAWN_ROWS", 10)
    g, found = randn(100, 3) * np.exp(randn(100, 1)), rounding.Curvature((100, 3))
    for seed in range(2000):
        found.add(g, np.random.default_rng(seed))
    np.testing.assert_allclose(found.blocks[0] / 2000, g.T @ g, atol=0.02 * np.sum(g * g))


def test_a_word_that_no_sample_holds_is_kept_too():
    model = L.EmbedID(400, 40)
    small = cluster_weights(model, np.arange(2000, dtype="i") % 200)
    assert relative_error(small.W[200:], model.W[200:]) < 0.03


def test_the_more_rows_are_unseen_the_finer_they_stay():
    def step_of_an_unseen_row(seen):
        curvature = rounding.Curvature((100, 4))
        curvature.add(np.ones((100, 4), "f") * (np.arange(100) < seen)[:, None], None)
        units = rounding.Rounder(randn(100, 4), curvature).row_units
        return units[-1] * seen**0.5  # the more rows are seen, the larger their total

    assert step_of_an_unseen_row(1) < 0.6 * step_of_an_unseen_row(99)


def test_features_far_from_zero():
    model = Sequential(
        L.Linear(64, 128), L.BatchNormalization(128, decay=0), F.relu, L.Linear(128, 30)
    )
    x, new = np.split(290 + 5 * randn(2000, 64), 2)
    model(x)
    with chainer.using_config("train", False):
        assert relative_error(cluster_weights(model, x)(new), model(new)) < 0.004


def test_a_tied_head_behind_a_huge_constant_input():
    model = Sequential(L.EmbedID(500, 64), L.LayerNormalization(64), L.Linear(64, 500, True))
    model[0].W.array *= 0.1
    model[0].W.array[:, 5], model[1].beta.array[5] = randn(500) / 500 - 0.25, 140
    model[2].W, words = model[0].W, np.arange(500, dtype="i")
    assert summary(cluster_weights(model, words), model, words, loss="softmax").error < 0.02


def with_mask(mask):
    """A gradient sees nothing of the cliff beside each 1."""

    def run(m, x):
        scores = m.link(x).reshape(-1, 40, 40)
        return F.softmax(scores - 1e9 * F.relu(1 - m.mask), 2)

    model = Model(run, link=L.Linear(20, 1600))
    with model.init_scope():
        model.mask = chainer.Parameter(mask)
    return model


def test_a_mask_stays_exact(log):
    model = with_mask(np.tril(np.ones((40, 40), "f")))
    small = cluster_weights(model, randn(200, 20))
    assert is_exact(small.mask, model.mask) and not is_exact(small.link.W, model.link.W)
    assert "/mask stays exact: it has only a few distinct values" in log.messages


def test_a_parameter_whose_gradient_misleads_is_found_by_measuring(log):
    def run(m, x):
        return m.link(x) + 1e-3 * F.sum(m.codes, 0) + np.mean(m.codes.array != codes, 0, "f")

    model, codes = Model(run, link=L.Linear(100, 60)), randn(60, 60)
    with model.init_scope():
        model.codes = chainer.Parameter(codes.copy())
    small = cluster_weights(model, randn(1000, 100))
    assert is_exact(small.codes, model.codes) and summary(small).layers[1].bits < 6
    assert "/codes stays exact: rounding it costs far more than its gradient shows" in log.messages


def test_what_stays_exact_and_why(log):
    def run(m, x):
        finite = F.where(
            np.isfinite(m.infinite.W.array[:, :50]), m.infinite.W[:, :50], m.used.W * 0
        )
        y = m.used(x) + m.skipped(x) + m.detached(x).array + F.linear(x, finite) + m.tiny(x[:, :2])
        return y, F.argmax(m.decides(x), 1)

    names = "used", "skipped", "detached", "decides", "infinite", "idle"
    model = Model(run, tiny=L.Linear(2, 50), **{name: L.Linear(50, 50) for name in names})
    model.infinite.W.array[0, 0] = -np.inf
    with pytest.raises(ValueError, match="nothing to cluster"):
        cluster_weights(model, randn(99, 50), skip=[model.skipped, "/used/W"])
    small = cluster_weights(model, randn(99, 50), skip=[model.skipped])
    assert {key for key, it in state(small).items() if it != state(model)[key]} == {"used/W"}
    for path, reason in {
        "/skipped/W": "skip= names it",
        "/idle/W": "no gradient reaches it",
        "/decides/W": "it feeds an output with no gradient",
        "/infinite/W": "it is not finite",
        "/tiny/W": "it would not get smaller",
    }.items():
        assert f"{path} stays exact: {reason}" in log.text
    assert "/used/b" not in log.text


def test_a_few_values_are_stored_small_and_exact():
    W = np.random.randint(-1, 2, (200, 200)).astype("f") * np.float32(0.03)
    model = L.Linear(200, 200, initialW=W)
    small = cluster_weights(model, randn(99, 200), bits=4)
    assert state(load_shared(saved(small), model)) == state(model)
    assert size(small) < 0.7 * size(model)


def test_zeros_stay_and_a_huge_weight_spoils_nothing():
    model, x = L.Linear(100, 100), correlated(500, 100)
    W = model.W.array
    W[np.triu_indices(100, 1)] = 0
    W[50, 3] = 1000
    small = cluster_weights(model, x)
    assert not small.W.array[W == 0].any() and relative_error(small(x), model(x)) < 0.004


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "W",
    [
        randn(80, 80, dtype="d") * 1e-100,
        randn(80, 80) * np.float32(1e-30),
        randn(80, 80) * np.float32(1e30),
        np.clip(randn(80, 80), -1, 1).astype("e") * np.float16(65504),
        np.where(np.eye(80), 1e30, randn(80, 80)).astype("f"),
        np.asfortranarray(randn(80, 80)),
    ],
)
def test_odd_weights_are_kept_well_or_exactly(W):
    model = Model(
        lambda m, i: (m.odd(i), m.usual(i)), odd=L.EmbedID(80, 80), usual=L.EmbedID(80, 80)
    )
    model.cleargrads()
    model.odd.W.array = W
    small = cluster_weights(model, np.arange(800, dtype="i") % 80)
    assert relative_error(small.odd.W.array / abs(W).max(), W / abs(W).max()) < 0.01


def test_clustering_again_rounds_only_what_was_trained():
    model, x = net(), correlated(300, 64)
    once = load_shared(saved(cluster_weights(model, x)), net())
    assert state(cluster_weights(once, x)) == state(once)
    with pytest.raises(ValueError, match=r"clustered already, at .* bits; for 1, start from"):
        cluster_weights(once, x, bits=1)
    once[2].W.array += randn(50, 96) / 100
    twice = cluster_weights(once, x)
    assert is_exact(twice[0].W, once[0].W) and max(it.bits for it in summary(twice).layers) < 8


def test_distilling_tunes_the_steps_and_keeps_the_codes(device):
    model, (x, new) = net().to_device(device), np.split(correlated(1500, 64), [1000])
    small = load_shared(saved(cluster_weights(model, x, bits=2.5)), model)
    tuned = distill(small, model, x)
    assert gap(tuned, model, new) < 0.9 * gap(small, model, new)
    before, after = np.load(saved(small)), np.load(saved(tuned))
    for key in ("0/W", "1/W"):
        assert np.array_equal(before[f"{key}:codes"], after[f"{key}:codes"])
        assert not np.array_equal(before[f"{key}:steps"], after[f"{key}:steps"])
    assert state(load_shared(saved(tuned), model)) == state(tuned)
    assert size(tuned) < size(small) + 1500


def test_a_longer_x_costs_no_more():
    model, costs = L.Linear(64, 64), []
    for count in (10_000, 100_000):
        x, seen = randn(count, 64), []
        tracemalloc.start()
        cluster_weights(model, x, forward=lambda m, x, seen=seen: seen.append(len(x)) or m(x))
        costs.append((tracemalloc.get_traced_memory()[1], sum(seen)))
        tracemalloc.stop()
    assert np.all(np.divide(*costs[::-1]) < 1.1)


@pytest.mark.parametrize("calls", [3, 70, 105])
def test_ctrl_c_leaves_the_model_as_it_was(calls):
    def forward(model, x):
        if next(count) == calls:
            raise KeyboardInterrupt
        return model(x)

    model, count = net(), iter(range(1000))
    before = state(model), size(model)
    with pytest.raises(KeyboardInterrupt):
        cluster_weights(model, randn(99, 64), forward=forward)
    assert (state(model), size(model)) == before and chainer.config.train


def test_progress(capsys):
    cluster_weights(net(), randn(99, 64), progress=True)
    shown = capsys.readouterr().err
    assert "100%" in shown and "held out" in shown and "at most" in shown
    cluster_weights(net(), randn(99, 64))
    assert capsys.readouterr() == ("", "")


X = randn(50, 64)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"x": None}, TypeError, r"needs samples.*cluster_weights\(model, x\)"),
        ({"bits": 0.5}, ValueError, "from 1 to 16, not 0.5"),
        ({"bits": 17}, ValueError, "from 1 to 16, not 17"),
        ({"bits": "4"}, TypeError, "a number, not '4'"),
        ({"bits": True}, TypeError, "a number, not True"),
        ({"bits": 1}, ValueError, "bits=1 is out of reach"),
        ({"bits": 4, "max_error": 0.1}, TypeError, "not both"),
        ({"max_error": np.nan}, ValueError, "above 0"),
        ({"skip": None}, TypeError, "skip must list .* not None"),
        ({"max_error": 1e-30}, ValueError, "at max_error=1e-30, it would not get smaller"),
        ({"skip": "/9"}, ValueError, "skip names '/9', but the model's paths are"),
        ({"skip": [L.Linear(2, 2)]}, ValueError, "a Linear that is not in the model"),
        ({"skip": "/"}, ValueError, "nothing to cluster. /0/W stays exact: skip="),
        ({"x": X[:, :5]}, ValueError, "^the model does not run on x.*5 != 64"),
        ({"x": X[:19]}, ValueError, "gives 4; pass 20 or more samples"),
        ({"x": np.where(np.arange(50)[:, None] == 7, np.nan, X)}, ValueError, "sample 7 of x"),
        ({"forward": lambda m, x: F.argmax(m(x), 1)}, ValueError, "no float array"),
        ({"loss": lambda a, b: F.mean_squared_error(a, b) + 1}, ValueError, "1 before any weight"),
    ],
)
def test_bad_requests(options, error, message):
    with pytest.raises(error, match=message):
        cluster_weights(net(), **{"x": X, **options})


EDGES = st.sampled_from([0, 1, -1, 7, -7, 8, -8, 127, -127, 128, -128, 2**23, -(2**23)])


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(EDGES, min_size=1, max_size=9), st.integers(1, 3))
def test_any_codes_survive_their_stream(row, height):
    codes = np.tile(np.int32(row), (height, 1))
    grid = Grid.of(codes, np.ones(height, "f"), np.ones(len(row), "f"), np.dtype("f"))
    assert grid.decode().tolist() == codes.tolist()


def test_a_deconvolution_is_rounded_as_well_as_the_equal_convolution():
    W, x = randn(64, 64, 1, 1), correlated(600 * 4, 64).reshape(600, 2, 2, 64).transpose(0, 3, 1, 2)
    links = (
        L.Convolution2D(64, 64, 1, initialW=W),
        L.Deconvolution2D(64, 64, 1, initialW=W.swapaxes(0, 1)),
    )
    conv, deconv = (gap(cluster_weights(it, x[:300], bits=4), it, x[300:]) for it in links)
    assert deconv < 1.3 * conv
