"""A whole model: ratio=, summary, and bad requests."""

import itertools
import re
import warnings

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential, datasets
from helpers import correlated
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import randn, state
from small_models import Model, gap, mlp

from chainer_sharedlinear import SharedLinear, distill, share_weights, summary, unshare_weights
from chainer_sharedlinear.sharing import budget


def test_links_as_keys():
    model = mlp()
    small = share_weights(model, randn(50, 24), {model[2]: 4})
    assert [type(layer) for layer in small[::2]] == [L.Linear, SharedLinear, L.Linear]
    with pytest.raises(ValueError, match="names a Linear that is not in the model"):
        share_weights(model, randn(50, 24), {small[0]: 4})


@pytest.mark.parametrize("ratio", [1, 1.5, 4, 12.5])
def test_the_ratio_is_met(device, ratio):
    model = mlp().to_device(device)
    before = state(model)
    small = share_weights(model, correlated(300, 24), ratio=ratio)
    assert 0.8 < ratio * small.count_params() / model.count_params() <= 1
    assert state(model) == before and small.device == device


@pytest.mark.parametrize("quiet", "ab")
def test_the_layer_that_matters_least_is_shrunk_most(quiet):
    model = chainer.Chain(a=L.Linear(24, 24), b=L.Linear(24, 24))

    def forward(model, x):
        return sum(link(x) * (0.01 if link.name == quiet else 1) for link in model.children())

    small = share_weights(model, randn(300, 24), ratio=1.6, forward=forward)
    assert [link.name for link in small.children() if isinstance(link, SharedLinear)] == [quiet]


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.sampled_from([12, 36, 120]), min_size=1, max_size=4), st.floats(0, 1))
def test_the_choice_is_the_best_there_is(sizes, tightness):
    rng, ns = np.random.default_rng(0), (1, 2, 3, 12)
    weights = dict(enumerate(sizes))
    costs = {i: {n: rng.random() * (n - 1) for n in ns} for i in weights}
    room = int(sum(sizes) * (1 + 11 * tightness) // 12)
    plans = (
        p for p in itertools.product(ns, repeat=len(sizes)) if sum(np.divide(sizes, p)) <= room
    )
    best = min(plans, key=lambda plan: sum(costs[i][n] for i, n in enumerate(plan)))
    layers = [
        budget.Options(np.array(ns), size // np.array(ns), np.array([*costs[i].values()]))
        for i, size in weights.items()
    ]
    assert tuple(budget.choose(layers, room)) == best


class Awkward(chainer.Chain):
    def __init__(self):
        hooked = L.Linear(8, 8).add_hook(chainer.link_hooks.WeightStandardization())
        super().__init__(big=L.Linear(24, 40), hooked=hooked, read=L.Linear(40, 8))
        self.add_link("idle", L.Linear(3, 3))

    def forward(self, x):
        return F.linear(self.hooked(self.read(self.big(x))), self.read.W.T)


def test_what_cannot_be_converted_stays_dense_and_the_log_says_why(capsys, caplog):
    caplog.set_level("INFO", "chainer_sharedlinear")
    small = share_weights(Awkward(), randn(99, 24), ratio=2, progress=True)
    assert [type(link) for link in small.children()] == [SharedLinear] + [L.Linear] * 3
    output = capsys.readouterr().err
    assert "/idle stays as it is: the model did not call it on x" in caplog.messages
    for text in ("100%", "link hook WeightStandardization", "reads its W", "did not call it"):
        assert text in output
    share_weights(Awkward(), randn(99, 24), ratio=2)
    assert capsys.readouterr() == ("", "")


def test_named_links_keep_their_n():
    model = mlp()
    small = share_weights(model, randn(99, 24), {model[0]: 2, model[4]: 1}, ratio=3)
    assert small[0].n_shares == 2 and type(small[4]) is L.Linear
    assert 3 * small.count_params() <= model.count_params()


class LanguageModel(chainer.Chain):
    def __init__(self, words=10):
        super().__init__(embed=L.EmbedID(words, 12), rnn=L.LSTM(12, 24), out=L.Linear(24, words))

    def forward(self, word):
        return self.out(self.rnn(self.embed(word)))


def unroll(model, words):
    model.rnn.reset_state()
    return F.concat([model(word) for word in words.T], axis=0)


def test_a_ratio_out_of_reach_is_refused_before_the_model_runs():
    # 12,000 in the embedding; 96 + 96 + 96 in the LSTM, and 1000 + 1000 in the output layer
    message = r"best possible is 2.83, with 14,288 of 40,552 .* /embed \(EmbedID, 12,000\)"
    with pytest.raises(ValueError, match=message):
        share_weights(LanguageModel(1000), None, ratio=3, forward=pytest.fail)


def test_an_rnn(device):
    model, words = LanguageModel().to_device(device), np.random.randint(10, size=(400, 5))
    words = device.send(words.astype("i"))
    small = share_weights(model, words, ratio=3, forward=unroll)
    tuned = distill(small, model, words, loss="softmax", forward=unroll)
    assert small.rnn.lateral.n_shares > 1 and model.rnn.h is small.rnn.h is tuned.rnn.h is None
    gaps = [F.mean_squared_error(unroll(m, words), unroll(model, words)) for m in (small, tuned)]
    assert gaps[1].item() < 0.8 * gaps[0].item()


X = randn(20, 24)


def run_only(model, x):
    model(x)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda m: share_weights(m, X, ratio=2, max_error=1), TypeError, "max_error or ratio, not"),
        (lambda m: share_weights(m, X, {m[0]: 2}, max_error=1), TypeError, "or n_shares, not both"),
        (lambda m: share_weights(m, X, max_error=0), ValueError, "above 0, .* not 0"),
        (lambda m: share_weights(m, X[:1]), ValueError, "20 or more samples"),
        (lambda m: share_weights(m, X, ratio=0.1), ValueError, "at least 1, .* not 0.1"),
        (lambda m: share_weights(m, X, ratio=np.nan), ValueError, "not nan"),
        (lambda m: share_weights(m, X, ratio="10"), TypeError, "a number, not '10'"),
        (lambda m: share_weights(m, X[:0], ratio=2), ValueError, "no samples"),
        (lambda m: share_weights(m, iter([]), ratio=2), ValueError, "read only once"),
        (
            lambda m: share_weights(m, datasets.TupleDataset(X, X, X), ratio=2),
            ValueError,
            "forward=",
        ),
        (lambda m: share_weights(m, X[:, :5], ratio=2), ValueError, "does not run on x.*5 != 24"),
        (lambda m: share_weights(m + Sequential(F.sum), X, ratio=2), ValueError, "loss will not"),
        (lambda m: share_weights(m, X, {m[0]: 2}, forward=run_only), ValueError, "no arrays"),
        (lambda m: share_weights(m, X, ratio=2, batch_size=0), ValueError, "batch_size must be"),
        (lambda m: share_weights(m, X, ratio=2, loss=np.subtract), ValueError, "holds one number"),
        (lambda m: summary(m, x=X), TypeError, r"summary\(small, model, x\)"),
        (lambda m: summary(L.Linear), TypeError, "small must be an .* not the class Linear"),
        (lambda m: distill(X, m, m), TypeError, "small must be an .* not ndarray"),
        (lambda m: distill(m, m, X, epochs=0), ValueError, "epochs must be"),
        (lambda m: distill(m, m, X, loss="kl"), ValueError, "not 'kl'"),
        (lambda m: distill(m, m, X[:1]), ValueError, "2 or more samples"),
        (lambda m: distill(m, m, (X, X[:7])), ValueError, r"\[20, 7\]"),
        (lambda m: distill(m, m, X * np.nan), ValueError, "of x holds NaN"),
        (lambda m: distill(m[0], m, X), ValueError, r"shapes \[\(2, 48\)\] and \[\(2, 4\)\]"),
        (lambda m: distill(*[L.Linear(24, 1)] * 2, X, loss="softmax"), ValueError, "2 or more"),
    ],
)
def test_bad_requests(call, error, message):
    with pytest.raises(error, match=message):
        call(mlp())


def test_the_closing_error_is_from_samples_that_were_not_fitted(capsys):
    model, x = L.Linear(400, 50), randn(100, 400)  # so few that the fit learns them by heart
    small = share_weights(model, x, {model: 2}, progress=True)
    closing = float(re.search(r"held out: (\S*) on", capsys.readouterr().err)[1])
    fresh = summary(small, model, randn(2000, 400)).error
    assert summary(small, model, x).error < fresh / 2
    assert closing == pytest.approx(fresh, 0.3)


def test_a_prime_width_is_as_good_as_its_neighbours():
    def error(width):
        np.random.seed(0)
        model, x = L.Linear(width, 30), correlated(1000, 64)[:, :width]
        small = share_weights(model, x, ratio=2.5)
        assert small.n_shares == 3
        return gap(small, model, x) / model(x).array.var()

    assert error(61) < 1.3 * error(60)


@pytest.mark.parametrize("output, spared", [(0, "a"), (1, "b")])
def test_the_plan_follows_the_loss(output, spared):
    def loss(ours, theirs):
        errors = [F.mean_squared_error(*pair) for pair in zip(ours, theirs)]
        return errors[output] + 1e-3 * errors[1 - output]

    model = Model(lambda m, x: (m.a(x), m.b(x)), a=L.Linear(24, 24), b=L.Linear(24, 24))
    small = share_weights(model, randn(300, 24), ratio=1.5, loss=loss)
    assert [link.name for link in small.children() if type(link) is L.Linear] == [spared]


def test_a_loud_column_drowns_no_quiet_one():
    def quiet_error(unit):
        np.random.seed(0)
        model = Model(lambda m, x: F.concat([unit * m.a(x), m.b(x)]), a=mlp(), b=mlp())
        x, new = np.split(correlated(1000, 24), 2)
        return gap(share_weights(model, x, ratio=4).b, model.b, new)

    assert quiet_error(1024) < 2 * quiet_error(1)


def test_a_layer_that_no_gradient_reaches_stays_dense(capsys):
    model = Model(lambda m, x: m.b(m.a(x).array), a=L.Linear(24, 24), b=L.Linear(24, 24))
    small = share_weights(model, randn(99, 24), ratio=1.5, progress=True)
    assert type(small.a) is L.Linear and "no gradient reaches it" in capsys.readouterr().err


def test_a_shared_model_shrinks_further_or_is_told_how():
    model, x = mlp(), randn(99, 24)
    small = share_weights(model, x, {model[0]: 2})
    assert state(share_weights(small, x, ratio=1.5)[0]) == state(small[0])
    for options in ({"ratio": 10}, {"n_shares": {small[0]: 4}}):
        with pytest.raises(ValueError, match=r"shared already.*unshare_weights"):
            share_weights(small, x, **options)
    assert share_weights(unshare_weights(small), x, ratio=10)[0].n_shares > 2


def test_one_sample_is_enough_to_plan_on():
    assert share_weights(L.Linear(24, 8), randn(1, 24), ratio=2).n_shares == 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_result_that_is_not_finite_is_refused():
    """The original only takes logarithms of positive values; a fit to them goes below zero."""
    model = Sequential(L.Linear(8, 8, initialW=np.eye(8)), F.log)
    x = np.exp(3 * randn(2000, 8))
    x[:, 1::2] = 1 / x[:, ::2] + 1e-3
    with pytest.raises(ValueError, match="outputs are not finite"):
        share_weights(model, x, {model[0]: 8})


def test_a_link_that_is_kept_dense_may_be_lazy():
    model = Model(lambda m, x: m.used(x), used=L.Linear(24, 8), idle=L.Linear(3))
    small = share_weights(model, randn(50, 24), {model.idle: 1}, ratio=2)
    assert small.idle.W.array is None and 2 * small.used.W.size <= model.used.W.size


@pytest.mark.parametrize("loss", ["squared", "softmax"])
def test_the_smallest_model_within_an_error(device, loss):
    model = Sequential(L.Linear(6, 200), F.tanh, L.Linear(200, 100)).to_device(device)
    x, new = randn(2000, 6), randn(2000, 6)
    sizes = []
    for max_error in (0.01, 0.1):
        small = share_weights(model, x, max_error=max_error, loss=loss)
        assert max_error / 5 < summary(small, model, new, loss=loss).error < 1.2 * max_error
        sizes.append(small.count_params())
    assert model.count_params() > sizes[0] > sizes[1]


def test_a_model_that_cannot_be_shared_within_the_default_error_stays_as_it_is():
    model = mlp()
    with pytest.warns(UserWarning, match="no layer could be shared within max_error=0.003"):
        assert state(share_weights(model, randn(500, 24))) == state(model)


def test_an_error_goal_spares_the_links_that_are_held_at_one():
    model = mlp()
    small = share_weights(model, randn(99, 24), {model[0]: 1}, max_error=1e3)
    assert [type(link) for link in small[::2]] == [L.Linear, SharedLinear, SharedLinear]


@pytest.mark.parametrize("size", [{"ratio": 2}, {"n_shares": {"/": 2}}])
def test_a_size_that_costs_much_gives_a_warning(size):
    model = L.Linear(24, 100)
    with pytest.warns(UserWarning, match=r"the result's error is 0\.[3-6]") as caught:
        share_weights(model, randn(500, 24), progress=False, **size)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        share_weights(model, randn(500, 2) @ randn(2, 24), **size)
