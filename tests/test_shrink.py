"""A whole model: the forms of x, ratio=, distill and summary."""

import itertools
import tracemalloc

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential, datasets, iterators
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, host, make_link, randn, state
from test_from_linear import correlated

from chainer_sharedlinear import SharedLinear, distill, share_weights, summary
from chainer_sharedlinear.convert import budget, capture


def mlp():
    return Sequential(L.Linear(24, 48), F.tanh, L.Linear(48, 36), F.tanh, L.Linear(36, 4))


def gap(small, model, x, power=2):
    with chainer.using_config("train", False):
        x = model.device.send(x)
        return float(np.mean(abs(host(small(x)).astype("d") - host(model(x))) ** power)) ** (
            2 / power
        )


class Halves(chainer.dataset.Iterator):
    """An iterator of the user's own: it shuffles, and yields 50 examples at a time for ever."""

    def __init__(self, dataset):
        self.dataset, self.position = dataset, 0

    def __next__(self):
        if not self.position:
            self.order = np.random.permutation(len(self.dataset))
        batch = list(self.dataset[self.order[self.position : self.position + 50]])
        self.position = (self.position + 50) % len(self.dataset)
        self.is_new_epoch = not self.position
        return batch


def first_of_each(model, batch):
    return model(chainer.dataset.concat_examples(batch, model.device)[0])


FORMS = {
    "Variable": lambda x: (chainer.Variable(x), None),
    "tuple": lambda x: ((x,), None),
    "dict": lambda x: ({"x": x}, None),
    "list": lambda x: (list(x), lambda model, batch: model(model.device.send(np.stack(batch)))),
    "dataset": lambda x: (datasets.TupleDataset(x), None),
    "dict dataset": lambda x: (datasets.DictDataset(x=x), None),
    "labelled": lambda x: (datasets.TupleDataset(x, np.arange(len(x))), first_of_each),
    "iterator": lambda x: (iterators.SerialIterator(x, 64), None),
    "threads": lambda x: (iterators.MultithreadIterator(x, 64, repeat=False), None),
    "own iterator": lambda x: (Halves(x), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_x_gives_the_same_fit_and_distills(device, form):
    dense, x = L.Linear(12, 5).to_device(device), correlated(300, 12)
    given, forward = FORMS[form](x)
    small = share_weights(dense, given, {dense: 3}, forward=forward)
    assert_close(small.W, SharedLinear.from_linear(dense, x, n_shares=3, pattern=small.pattern).W)
    small.W.array *= 0.8
    tuned = distill(small, dense, given, forward=forward)
    assert gap(tuned, dense, x) < 0.9 * gap(small, dense, x)


@pytest.mark.parametrize("make", [Halves, lambda x: iterators.SerialIterator(x, 50)])
def test_an_iterator_and_the_random_state_are_left_as_found(make):
    model, x, seen = mlp(), randn(200, 24), []
    for used in (False, True):
        np.random.seed(1)
        iterator = make(x)
        next(iterator)
        if used:
            distill(share_weights(model, iterator, ratio=2), model, iterator, epochs=1)
        seen.append([next(iterator) for _ in range(6)])
    np.testing.assert_array_equal(*seen)


def test_links_as_keys():
    model = mlp()
    small = share_weights(model, randn(50, 24), {model[2]: 4})
    assert [type(layer) for layer in small[::2]] == [L.Linear, SharedLinear, L.Linear]
    with pytest.raises(ValueError, match="names a Linear that is not in the model"):
        share_weights(model, randn(50, 24), {small[0]: 4})


def test_memory_does_not_grow_with_a_dataset():
    model, peaks = Sequential(L.Linear(2, 600), F.relu, L.Linear(600, 2)), []
    for count in (10_000, 1_000_000):
        dataset = datasets.TupleDataset(randn(count, 2))
        tracemalloc.start()
        share_weights(model, dataset, {model[2]: 600})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_long_run_is_sampled_evenly():
    reservoir = capture._Reservoir(1)
    for part in np.split(np.arange(100_000, dtype="f")[:, None], 20):
        reservoir.add(part)
    assert len(np.unique(reservoir.rows)) == 8192
    assert np.ptp(np.histogram(reservoir.rows, 4, (0, 100_000))[0]) < 200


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
    harms = {i: {n: rng.random() * (n - 1) for n in ns} for i in weights}
    room = int(sum(sizes) * (1 + 11 * tightness) // 12)
    plans = (
        p for p in itertools.product(ns, repeat=len(sizes)) if sum(np.divide(sizes, p)) <= room
    )
    best = min(plans, key=lambda plan: sum(harms[i][n] for i, n in enumerate(plan)))
    assert tuple(budget.choose(weights, harms, room).values()) == best


class Awkward(chainer.Chain):
    def __init__(self):
        hooked = L.Linear(8, 8).add_hook(chainer.link_hooks.WeightStandardization())
        super().__init__(big=L.Linear(24, 40), hooked=hooked, read=L.Linear(40, 8))
        self.add_link("idle", L.Linear(3, 3))

    def forward(self, x):
        return F.linear(self.hooked(self.read(self.big(x))), self.read.W.T)


def test_what_cannot_be_converted_stays_dense_and_the_table_says_why(capsys):
    small = share_weights(Awkward(), randn(99, 24), ratio=2, progress=True)
    assert [type(link) for link in small.children()] == [SharedLinear] + [L.Linear] * 3
    output = capsys.readouterr().err
    for text in ("100%", "link hook WeightStandardization", "reads its W", "did not call it"):
        assert text in output
    share_weights(Awkward(), randn(99, 24), ratio=2)
    assert capsys.readouterr() == ("", "")


def test_named_links_keep_their_n():
    model = mlp()
    small = share_weights(model, randn(99, 24), {model[0]: 2, model[4]: 1}, ratio=3)
    assert (small[0].n_shares, small[4].n_shares) == (2, 1)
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


@pytest.mark.parametrize("harm", [-1, np.nan])
def test_distilling_never_returns_a_worse_model(harm):
    def misleading(ours, theirs):
        return F.mean_squared_error(ours, theirs) * (harm if chainer.config.enable_backprop else 1)

    model, x = mlp(), randn(300, 24)
    small = share_weights(model, x, ratio=3)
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


X = randn(20, 24)


def run_only(model, x):
    model(x)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda m: share_weights(m, X), TypeError, "pass ratio="),
        (lambda m: share_weights(m, X, ratio=0.1), ValueError, "at least 1, .* not 0.1"),
        (lambda m: share_weights(m, X, ratio=np.nan), ValueError, "not nan"),
        (lambda m: share_weights(m, X, ratio="10"), TypeError, "a number, not '10'"),
        (lambda m: share_weights(m, X[:0], ratio=2), ValueError, "no samples"),
        (lambda m: share_weights(m, iter(X), ratio=2), TypeError, "read only once"),
        (lambda m: share_weights(m, datasets.TupleDataset(X, X), ratio=2), ValueError, "forward="),
        (lambda m: share_weights(m, X[:, :5], ratio=2), ValueError, "does not run on x.*5 != 24"),
        (lambda m: share_weights(m + Sequential(F.sum), X, ratio=2), ValueError, "loss will not"),
        (lambda m: share_weights(m, list(X), ratio=2), ValueError, "a list is one argument"),
        (lambda m: share_weights(m, X, {m[0]: 2}, forward=run_only), ValueError, "no arrays"),
        (lambda m: summary(L.Linear), TypeError, "model must be an .* not the class Linear"),
        (lambda m: distill(X, m, m), TypeError, "small must be an .* not ndarray"),
        (lambda m: distill(m, m, X, epochs=0), ValueError, "epochs must be"),
        (lambda m: distill(m, m, X, loss="kl"), ValueError, "not 'kl'"),
        (lambda m: distill(m, m, X[:1]), ValueError, "2 or more samples"),
        (lambda m: distill(m, m, (X, X[:7])), ValueError, r"\[20, 7\]"),
        (lambda m: distill(m, m, X * np.nan), ValueError, "loss is nan"),
        (lambda m: distill(m[0], m, X), ValueError, r"shapes \[\(2, 48\)\] and \[\(2, 4\)\]"),
        (lambda m: distill(*[L.Linear(24, 1)] * 2, X, loss="softmax"), ValueError, "2 or more"),
    ],
)
def test_bad_requests(call, error, message):
    with pytest.raises(error, match=message):
        call(mlp())


def test_summary():
    tied = make_link("array", 12, 12)
    model = Sequential(tied, L.Bias(shape=12), make_link("repeat"), L.Linear(3), tied)
    assert [line.split() for line in summary(model).splitlines()[1:]] == [
        ["/0", "12", "12", "3", "array", "60"],
        [f"/{model[2].name}", "12", "5", "3", "repeat", "25"],
        [f"/{model[3].name}", "lazy", "3", "1", "dense", "3"],
        ["other", "12"],
        ["total", "100", "2.4x", "fewer", "than", "the", "dense", "model's", "236"],
    ]
