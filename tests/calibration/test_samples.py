"""The forms of x, and how they are cut into batches."""

import collections
import itertools
import tracemalloc
import types

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential, datasets, iterators
from helpers import correlated
from reference import assert_close, randn, squared_error, state
from small_models import Halves, Model, gap, mlp

from chainer_sharedlinear import SharedLinear, distill, share_weights, summary
from chainer_sharedlinear.calibration import batching
from chainer_sharedlinear.sharing.reservoir import Reservoir


def first_of_each(model, batch):
    return model(chainer.dataset.concat_examples(batch, model.device)[0])


FORMS = {
    "Variable": lambda x: (chainer.Variable(x), None),
    "tuple": lambda x: ((x,), None),
    "dict": lambda x: ({"x": x}, None),
    "mapping": lambda x: (types.MappingProxyType({"x": x}), None),
    "mappings": lambda x: ([collections.UserDict(x=row) for row in x], None),
    "list": lambda x: (list(x), lambda model, batch: model(model.device.send(np.stack(batch)))),
    "dataset": lambda x: (datasets.TupleDataset(x), None),
    "dict dataset": lambda x: (datasets.DictDataset(x=x), None),
    "labelled": lambda x: (datasets.TupleDataset(x, np.arange(len(x))), first_of_each),
    "iterator": lambda x: (iterators.SerialIterator(x, 64), None),
    "threads": lambda x: (iterators.MultithreadIterator(x, 64, repeat=False), None),
    "own iterator": lambda x: (Halves(x), None),
    "rows": lambda x: (list(x), None),
    "pairs": lambda x: ([(row, 0) for row in x], None),
    "labelled, with no forward": lambda x: (datasets.TupleDataset(x, np.arange(len(x))), None),
    "own batches": lambda x: (collections.OrderedDict(enumerate(np.split(x, 10))).values(), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_x_gives_the_same_fit_and_distills(device, form):
    dense, x = L.Linear(12, 5).to_device(device), correlated(300, 12)
    given, forward = FORMS[form](x)
    small = share_weights(dense, given, {dense: 3}, forward=forward)
    if not form.startswith("own"):  # which holds out other samples
        assert_close(small.W, share_weights(dense, x, {dense: 3}).W)
    assert gap(small, dense, x) < 1.1 * gap(
        SharedLinear.from_linear(dense, x, n_shares=3), dense, x
    )
    with chainer.using_device(device):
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
    reservoir = Reservoir(8192)
    for part in np.split(np.arange(100_000, dtype="f")[:, None], 20):
        reservoir.add(part)
    assert len(np.unique(reservoir.rows)) == 8192
    assert np.ptp(np.histogram(reservoir.rows, 4, (0, 100_000))[0]) < 200


def sizes_of_calls(model, x, **options):
    sizes = []

    def forward(model, batch):
        sizes.append(len(batch))
        return model(np.array(batch))

    share_weights(model, x, ratio=1.01, forward=forward, **options)
    return sizes


@pytest.mark.parametrize("wrap", [np.array, list, lambda x: datasets.SubDataset(x, 0, len(x))])
def test_batches_are_bounded_by_count_and_by_memory(wrap, monkeypatch):
    model = Sequential(L.Convolution2D(4, 2, 3, pad=1), L.Linear(128, 4))
    x = wrap(randn(500, 4, 8, 8))
    assert max(sizes_of_calls(model, x)) == 90
    assert max(sizes_of_calls(model, x, batch_size=7)) == 7
    monkeypatch.setattr(batching, "MEMORY", 120_000)  # an image unfolds to 9,216 bytes
    assert 5 <= max(sizes_of_calls(model, x)) <= 13


def recurrent(model, xs):
    model.rnn.reset_state()
    return F.stack([model.out(model.rnn(x)) for x in xs])


@pytest.mark.parametrize(
    "run, x, cause",
    [
        (recurrent, randn(5, 30, 8), "mixes those rows"),
        (recurrent, list(randn(5, 30, 8)), "mixes those rows"),
        (lambda m, xs: recurrent(m, xs[::-1]), randn(5, 30, 8), "mixes those rows"),
        (lambda m, xs: m.out(F.mean(xs, 0)), randn(5, 30, 8), "mixes those rows"),
        (lambda m, x: m.out(np.eye(30, dtype="f") @ x), randn(30, 8), "cut to 2 rows"),
        (lambda m, x, mask: m.out(x * mask), (randn(30, 8), randn(8)), r"lengths \[30, 8\]"),
        (lambda m, x, mask: m.out(x * mask), (randn(8, 8), randn(8)), "cut to 2 rows"),
    ],
)
def test_rows_that_are_not_samples_convert_whole_and_do_not_distill(run, x, cause):
    model = Model(run, rnn=L.LSTM(8, 8), out=L.Linear(8, 3))
    small = share_weights(model, x, {model.out: 2})
    assert small.out.W.shape == (3, 4)
    with pytest.raises(ValueError, match=f"{cause}.*forward="):
        distill(small, model, x)


def test_sequences_of_many_lengths_are_samples():
    def run(model, xs):
        return [model.out(x) for x in xs], model.out(F.pad_sequence(xs), 2)

    model, x = Model(run, out=L.Linear(8, 3)), [randn(1 + i % 7, 8) for i in range(200)]
    small = share_weights(model, x, ratio=1.5)
    small.out.W.array *= 0.5
    assert gap(distill(small, model, x).out, model.out, x[6]) < gap(small.out, model.out, x[6])


class Endless(chainer.dataset.Iterator):
    def __next__(self):
        return list(randn(3, 24))


class Serial(iterators.SerialIterator):
    pass


def noisy(x):
    return datasets.TransformDataset(x, lambda row: row + randn(24))


@pytest.mark.parametrize("make", [lambda x: Endless(), noisy, Halves, lambda x: Serial(x, 50)])
def test_no_result_depends_on_the_global_seed_or_waits_for_ever(make):
    model, x, results = L.Linear(24, 4), make(randn(200, 24)), []
    for seed in (1, 2):
        np.random.seed(seed)
        results.append(state(distill(share_weights(model, x, ratio=2), model, x, epochs=1)))
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert results[0] == results[1]


@pytest.mark.parametrize("depth", [3, 40])
def test_the_passes_over_x_do_not_grow_with_depth(depth):
    model = Sequential(L.Linear(8, 8), F.tanh).repeat(depth)
    calls = []

    def forward(model, batch):
        calls.append(len(batch))
        return model(batch)

    small = share_weights(model, randn(150, 8), ratio=2, forward=forward)
    assert 2 * small.count_params() <= model.count_params() and sum(calls) <= 40 * 150


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: x,
        lambda x: types.MappingProxyType({"x": x}),
        lambda x: (x, x[:, 0]),
        lambda x: {"x": x},
        lambda x: [(it, 0) for it in x],
    ],
)
def test_a_generator_of_batches_even_if_it_reuses_its_buffer(pack):
    def batches():
        for buffer[...] in np.split(x, 10):
            yield pack(buffer)

    model, other, x, buffer = L.Linear(6, 3), L.Linear(6, 3), randn(200, 6), randn(20, 6)
    expected = squared_error(other(x).array, model(x).array)
    once = batches()
    assert summary(other, model, once).error == pytest.approx(expected, 1e-4)
    with pytest.raises(ValueError, match="read only once"):
        summary(other, model, once)


def test_an_endless_generator_is_read_only_so_far():
    model, count = L.Linear(6, 3), itertools.count()
    with pytest.warns(UserWarning, match="did not end after 200 batches"):
        share_weights(model, (randn(1000, 6) for _ in count), {model: 2})
    assert next(count) == 201


def test_a_list_of_host_sequences_goes_to_the_models_device(device):
    model = Model(lambda m, xs: m.out(F.stack([F.mean(x, 0) for x in xs])), out=L.Linear(8, 3))
    xs = [randn(2 + i % 3, 8) for i in range(40)]
    for x in (xs, [(it, 0) for it in xs]):
        assert share_weights(model.to_device(device), x, {model.out: 2}).out.W.device == device


class Graphs:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (lambda x: x, lambda x: x),
        (lambda x: (x, np.zeros(3)), lambda x: x[0]),
        (list, lambda rows: np.stack([row.__isub__(1) for row in rows])),
        (Graphs, lambda batch: batch.x),
    ],
)
def test_a_forward_may_change_its_batch_in_place(wrap, unwrap):
    def forward(model, batch):
        x = unwrap(batch)
        x *= 3
        return model(x)

    model, x = mlp(), randn(60, 24)
    before = x.copy()
    assert summary(model, model, wrap(x), forward=forward).error == 0
    assert share_weights(model, wrap(x), {model[0]: 2}, forward=forward)[0].n_shares == 2
    assert np.array_equal(x, before)
