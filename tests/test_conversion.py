"""One layer, from dense to shared and back."""

import itertools

import chainer
import chainer.links as L
import numpy as np
import pytest
from chainer import link_hooks
from chainer.utils.type_check import InvalidType
from helpers import correlated, error
from reference import assert_close, columns, dense_twin, host, make_link, make_pattern, randn, state

from chainer_sharedlinear import SharedLinear
from chainer_sharedlinear.fitting import least_squares, search
from chainer_sharedlinear.fitting.swaps import Grouping


@pytest.mark.parametrize("nobias", [False, True])
def test_the_fit_is_least_squares(kind, nobias, monkeypatch):
    monkeypatch.setattr(least_squares, "PRIOR_SAMPLES", 1e-9)
    monkeypatch.setattr(least_squares, "BLOCK", 40)
    dense, x = L.Linear(12, 5, nobias, initial_bias=1), correlated(200, 12)
    pattern = make_pattern(kind, 12, 3)
    link = SharedLinear.from_linear(dense, x, n_shares=3, pattern=pattern)
    folded = x @ np.eye(4)[columns(pattern, 12, 3)]
    features = folded if nobias else np.c_[folded, np.ones(len(x))]
    best = np.linalg.lstsq(features, dense(x).array, rcond=None)[0]
    assert_close(link(x), features @ best)
    np.testing.assert_array_equal(link.pattern, pattern)


def test_a_trades_gain_is_what_a_new_fit_would_gain():
    X, W, ridge = randn(9, 30, dtype="d"), randn(4, 9, dtype="d"), np.random.rand(9)
    C = X @ X.T + np.diag(ridge)
    root = np.linalg.cholesky(C).T

    def residual(groups):
        return np.linalg.lstsq(root[:, groups].sum(2), root @ W.T, rcond=None)[1].sum()

    groups, places = np.random.permutation(9).reshape(3, 3), np.random.permutation(9)[:7]
    gains = Grouping(groups, X, ridge, C @ W.T, X[groups].sum(1)).gains(places)
    for (i, p), (j, q) in itertools.product(enumerate(places), repeat=2):
        swapped = groups.copy()
        swapped.flat[[p, q]] = groups.flat[[q, p]]
        assert gains[i, j] == pytest.approx(residual(groups) - residual(swapped), abs=1e-8)


@pytest.mark.parametrize("out_size", [3, 300])
def test_the_found_pattern_beats_fixed_ones_on_new_inputs(out_size):
    dense, x = L.Linear(120, out_size), correlated(2000, 120)
    found, *fixed = (
        error(SharedLinear.from_linear(dense, x[:1000], n_shares=6, pattern=p), dense, x[1000:])
        for p in (None, "tile", "repeat")
    )
    assert found < 0.7 * min(fixed)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("nobias", [False, True])
@pytest.mark.parametrize(
    "samples, out_size, n", [(1, 5, 4), (100, 300, 4), (10, 5, 1), (10, 5, 24)]
)
def test_shared_weights_come_back_exactly(device, kind, dtype, nobias, samples, out_size, n):
    with chainer.using_config("dtype", dtype):
        original = make_link(kind, 24, out_size, n, nobias=nobias).to_device(device)
    dense, x = original.to_linear(), device.send(randn(samples, 2, 24, dtype=dtype))
    assert type(dense) is L.Linear and dense.device == device
    assert state(dense) == state(dense_twin(original))
    link = SharedLinear.from_linear(dense, x, 2, n_shares=n)
    assert link.device == device and link.W.dtype == dtype
    assert state(link.to_linear()) == state(dense)
    if kind != "array" and n == 4:
        assert link.pattern == kind


def test_groups_with_equal_weights_come_back_exactly():
    original = make_link("array", 60, 5, 3)
    original.W.array[:, 5:12] = 0
    dense = original.to_linear()
    link = SharedLinear.from_linear(dense, correlated(50, 60), n_shares=3)
    assert state(link.to_linear()) == state(dense)


def test_one_share_with_a_permutation():
    dense, x = L.Linear(4, 3), randn(5, 4)
    assert_close(SharedLinear.from_linear(dense, x, n_shares=1, pattern=[2, 0, 3, 1])(x), dense(x))


def test_it_is_deterministic_and_leaves_everything_alone(device):
    dense, x = L.Linear(40, 300).to_device(device), device.send(correlated(100, 40))
    before, x_before = state(dense), host(x).copy()
    np.random.seed(1)
    first = SharedLinear.from_linear(dense, x, n_shares=4)
    first.to_linear().W.array[...] = 0
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert state(SharedLinear.from_linear(dense, chainer.Variable(x), n_shares=4)) == state(first)
    assert state(dense) == before and (host(x) == x_before).all()


@pytest.mark.parametrize("nobias", [False, True])
@pytest.mark.parametrize(
    "samples",
    [
        lambda x: x[:1],
        lambda x: x[:3],
        lambda x: 0 * x,
        lambda x: 0 * x + np.float32(0.1),
        lambda x: x * (np.arange(60) % 2).astype("f"),
        lambda x: x * np.float32(1e-12),
    ],
)
def test_poor_samples_still_beat_averaging_the_blocks(samples, nobias):
    dense, x = L.Linear(60, 8, nobias), randn(400, 60)
    link = SharedLinear.from_linear(dense, samples(x[:200]), n_shares=3)
    averaged = SharedLinear.from_params(dense.W.array.reshape(8, 3, 20).mean(1), n_shares=3)
    assert error(link, dense, x[200:]) < error(averaged, dense, x[200:])


class Doubling(L.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "dense, x, error, message",
    [
        (L.Linear(6, 4), np.array([[np.nan, np.inf, 0] * 2]), ValueError, "samples hold 4 NaN"),
        (L.Linear(6, 4, initialW=np.nan), randn(3, 6), ValueError, "dense weights hold 24 NaN"),
        (L.Linear(6, 4), randn(0, 6), ValueError, "no samples"),
        (L.Linear(6, 4), randn(3, 12), InvalidType, "in_size, 6\n.*width 12"),
        (L.Linear(6, 4), randn(3, 6, dtype="i"), TypeError, "float dtype, not int32"),
        (L.Linear(1, 4), randn(3, 1), ValueError, "from 1 to in_size, 1, not 2"),
        (L.Linear(4), randn(3, 6), ValueError, "uninitialised"),
        (L.Bias(shape=6), randn(3, 6), TypeError, "not a Bias"),
        (Doubling(6, 4), randn(3, 6), ValueError, "Doubling.forward changes"),
    ],
)
def test_bad_input(dense, x, error, message):
    with pytest.raises(error, match=message):
        SharedLinear.from_linear(dense, x, n_shares=2)


@pytest.mark.parametrize(
    "hook", [link_hooks.SpectralNormalization, link_hooks.WeightStandardization]
)
def test_a_hook_that_changes_weights_is_refused(hook):
    dense = L.Linear(6, 4).add_hook(hook())
    before = state(dense)
    with pytest.raises(ValueError, match=f"link hook {hook.name} changes"):
        SharedLinear.from_linear(dense, randn(3, 6), n_shares=2)
    assert state(dense) == before
    with pytest.raises(ValueError, match=f"link hook {hook.name} changes"):
        make_link("tile", n=1).add_hook(hook()).to_linear()


def test_a_harmless_hook_is_accepted():
    dense, x = L.Linear(6, 4), randn(9, 6)
    plain = SharedLinear.from_linear(dense, x, n_shares=2)
    dense.add_hook(link_hooks.TimerHook())
    assert state(SharedLinear.from_linear(dense, x, n_shares=2)) == state(plain)


def test_the_fit_is_least_squares_with_fewer_samples_than_groups(kind):
    dense, x = L.Linear(60, 5, nobias=True), correlated(8, 60)
    pattern = make_pattern(kind, 60, 3)
    link = SharedLinear.from_linear(dense, x, n_shares=3, pattern=pattern)
    S, ridge = np.eye(20)[columns(pattern, 60, 3)], least_squares.Inputs(x, x.dtype, False).ridge
    C = x.T @ x / 8 + np.diag(ridge)
    assert_close(link.W, dense.W.array @ C @ S @ np.linalg.inv(S.T @ C @ S))


def test_too_wide_a_search_is_refused_but_a_fit_is_not():
    dense, x = L.Linear(100_000, 1), randn(2, 100_000)
    with pytest.raises(ValueError, match="5,000,000,000, and the limit is 4,294,967,296"):
        SharedLinear.from_linear(dense, x, n_shares=2)
    link = SharedLinear.from_linear(dense, x, n_shares=2, pattern="tile")
    assert np.allclose(link(x).array, dense(x).array, atol=0.02)


def test_a_layer_too_wide_for_trades_still_beats_fixed_patterns(monkeypatch):
    monkeypatch.setattr(search, "WORK", 0)
    monkeypatch.setattr(search, "Grouping", None)
    dense, x = L.Linear(400, 8), correlated(600, 400)
    found, *fixed = (
        error(SharedLinear.from_linear(dense, x[:100], n_shares=2, pattern=p), dense, x[100:])
        for p in (None, "tile", "repeat")
    )
    assert found < 0.7 * min(fixed)


def test_no_round_of_trades_makes_the_fit_worse(monkeypatch):
    """Trades that are good alone can clash."""
    kept, gains = [], Grouping.gains
    monkeypatch.setattr(Grouping, "gains", lambda g, p: kept.append(g.explained) or gains(g, p))
    SharedLinear.from_linear(L.Linear(120, 3), correlated(500, 120), n_shares=3)
    assert kept == sorted(kept) and kept[-1] > kept[0]


def test_the_search_looks_at_the_outputs_that_vary_most(monkeypatch):
    """A few outputs read the inputs that vary, among many whose larger weights read still ones."""
    monkeypatch.setattr(search, "RANK", 4)
    x, W = randn(2000, 60), np.zeros((200, 60), "f")
    x[:, 30:] *= 0.01
    W[:4, :30], W[4:, 30:] = randn(4, 30), randn(196, 30)
    monkeypatch.setattr(least_squares, "PRIOR_SAMPLES", 1)
    kept = search.main_outputs(W, least_squares.Inputs(x, W.dtype, True))
    assert (x @ kept).var(0).sum() > 0.9999 * (x @ W[:4].T).var(0).sum()


def test_a_bias_makes_the_inputs_mean_irrelevant():
    dense, x = L.Linear(40, 3), correlated(300, 40, "float64")
    dense.W.array = dense.W.array.astype("d")
    offset = 100 * randn(40, dtype="d")
    links = [SharedLinear.from_linear(dense, a, n_shares=4) for a in (x, x + offset)]
    np.testing.assert_array_equal(links[0].pattern, links[1].pattern)
    assert_close(links[0].W, links[1].W, "float32")


def test_one_input_on_a_huge_scale_does_not_drown_out_the_rest():
    dense, x = L.Linear(60, 8), correlated(2000, 60)
    dense.W.array[:, :3] = 0
    wild = x.copy()
    wild[:, :3] = 1e3 * randn(2000, 3)
    errors = [
        error(SharedLinear.from_linear(dense, a, n_shares=3, pattern="repeat"), dense, a)
        for a in (x, wild)
    ]
    assert errors[1] < 1.5 * errors[0]


def test_constant_inputs_count_as_dead_whatever_their_value():
    with chainer.using_config("dtype", "d"):
        dense = L.Linear(60, 8)
    x, links = randn(30, 60, dtype="d"), []
    for constant in (0, 0.1):  # the mean of 0.1s is not exactly 0.1
        x[:, 10:] = constant
        links.append(SharedLinear.from_linear(dense, x, n_shares=3, pattern="tile"))
    assert_close(links[0].W, links[1].W)
