"""Whole models, from dense to shared and back."""

import threading

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential
from helpers import Static
from reference import assert_close, columns, host, make_link, randn, state, step

from chainer_sharedlinear import SharedLinear, share_weights, unshare_weights
from chainer_sharedlinear.calibration.samples import Demand, as_samples


class Net(chainer.Chain):
    """Its links' names sort in the opposite order to their calls."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.z = L.Linear(12, 8)
            self.norm = L.BatchNormalization(8)
            self.list = chainer.ChainList(
                Sequential(F.relu, L.Linear(8, 6), lambda h: -h, L.Linear(6, 6), L.Linear(6, 3))
            )
            self.unused = L.Linear(4, 4)

    def forward(self, x):
        return self.list[0](F.dropout(self.norm(self.z(x))))


def paths(model):
    return [path for path, _ in model.namedparams()]


def test_only_the_named_links_change_and_there_is_a_way_back(device):
    model, x = Net().to_device(device), device.send(randn(200, 12))
    before = state(model)
    small = share_weights(model, x, n_shares={"/list/0/0": 2, "/z": 3})
    assert state(model) == before and paths(small) == paths(model)
    assert state(small.norm) == state(model.norm) and small.norm is not model.norm
    assert small.unused.W.array is not model.unused.W.array
    with chainer.using_config("train", False):
        back = unshare_weights(small)
        assert_close(back(x), small(x))
    assert paths(back) == paths(model) and isinstance(small.z, SharedLinear)
    assert not any(isinstance(link, SharedLinear) for link in back.links())


def test_a_later_layer_aims_at_the_originals_outputs_from_the_converted_inputs(device):
    model = Sequential(L.Linear(12, 8), F.tanh, L.Linear(8, 3)).to_device(device)
    x = device.send(randn(8000, 12))
    small = share_weights(model, x, {model[0]: 4, model[2]: 2})
    h, y = host(F.tanh(small[0](x))), host(model(x))
    z = np.hstack([h @ np.eye(4)[columns(small[2].pattern, 8, 2)], np.ones((len(h), 1))])
    least = np.mean((z @ np.linalg.lstsq(z, y, rcond=None)[0] - y) ** 2)
    blind = SharedLinear.from_linear(model[2], h, n_shares=2, pattern=small[2].pattern)
    ours, theirs = (np.mean((host(it(device.send(h))) - y) ** 2) for it in (small[2], blind))
    assert ours - least < 0.1 * (theirs - least)


def fitted_part(x):
    samples = as_samples(x)
    samples.batch_size = len(x)
    return next(samples.split(Demand(len(x))).training()).data


def test_a_converted_classifier_trains_and_loads_into_a_lazy_model(tmp_path):
    x, t = randn(50, 12), np.arange(50, dtype="i") % 3
    model = L.Classifier(Sequential(L.Linear(12, 8), F.relu, L.Linear(8, 3)))
    small = share_weights(model, (x, t), n_shares={"/predictor/1": 2})
    assert model.loss is None and small.loss is None and small.predictor[2].name == "1"
    start = small(x, t).item()
    chainer.optimizers.SGD().setup(small).update(small, x, t)
    assert small(x, t).item() < start

    chainer.serializers.save_npz(tmp_path / "m.npz", small)
    fresh = L.Classifier(Sequential(L.Linear(8), F.relu, SharedLinear(3, n_shares=2)))
    chainer.serializers.load_npz(tmp_path / "m.npz", fresh)
    assert fresh(x, t).item() == small(x, t).item()


def test_the_model_may_be_the_layer():
    dense, x = L.Linear(6, 4), randn(20, 6)
    link = share_weights(dense, x, n_shares={"/": 2})
    assert state(link) == state(SharedLinear.from_linear(dense, fitted_part(x), n_shares=2))
    assert state(unshare_weights(link)) == state(link.to_linear())


class Twice(chainer.Chain):
    def __init__(self, a, b):
        super().__init__(a=a, b=b)

    def forward(self, x, sequence):
        return self.a(x), self.b(sequence, n_batch_axes=2)


def test_one_link_in_two_places_stays_one_and_is_fitted_on_both_calls():
    dense, inputs = L.Linear(6, 4), (randn(20, 6), 1 + randn(5, 4, 6))
    small = share_weights(Twice(dense, dense), inputs, n_shares={"/b": 2})
    every = np.concatenate([x.reshape(-1, 6) for x in inputs])
    assert small.a is small.b
    assert state(small.a) == state(SharedLinear.from_linear(dense, every, n_shares=2))
    back = unshare_weights(small)
    assert back.a is back.b
    with pytest.raises(ValueError, match="link at /a, so it cannot have 3 and 2"):
        share_weights(Twice(dense, dense), inputs, n_shares={"/a": 2, "/b": 3})


def test_links_that_share_arrays_are_refused():
    encoder, decoder = L.Linear(6, 4), L.Linear(4, 6)
    decoder.W.array = encoder.W.array.T
    for model in (L.Linear(6, 6).repeat(2, "share"), Sequential(encoder, decoder)):
        with pytest.raises(ValueError, match=r"cannot convert /0: .* tied to W of /1"):
            share_weights(model, randn(9, 6), n_shares={"/0": 2})
    with pytest.raises(ValueError, match="tied to W of /1"):
        unshare_weights(make_link("tile", 6, 6).repeat(2, "share"))


def test_a_stateful_link_keeps_its_state():
    model = Sequential(L.LSTM(6, 8), L.Linear(8, 3))
    small = share_weights(model, randn(20, 6), n_shares={"/1": 2})
    assert model[0].h is None and small[0].h is None


@pytest.mark.parametrize(
    "n_shares, error, message",
    [
        ({"z": 3}, ValueError, r"no L.Linear at 'z'.*'/list/0/2', '/unused', '/z'\]"),
        ({"/norm": 2}, ValueError, "no L.Linear at '/norm'"),
        ({"/z": 13}, ValueError, "/z: n_shares must be from 1 to in_size, 12, not 13"),
        ({"/z": 2, "/unused": 2}, ValueError, r"did not call \['/unused'\]"),
        (3, TypeError, "must map paths to integers"),
    ],
)
def test_bad_requests(n_shares, error, message):
    with pytest.raises(error, match=message):
        share_weights(Net(), randn(9, 12), n_shares)


def test_an_untrained_model_is_refused_and_stays_lazy():
    model = Sequential(L.Linear(6), L.Linear(6, 3))
    with pytest.raises(ValueError, match=r"\['/0/W'\] are uninitialised"):
        share_weights(model, randn(9, 4), n_shares={"/1": 2})
    assert model[0].W.array is None


def rectified(kind):
    class Rectified(kind):
        def __call__(self, x):
            return F.relu(super().__call__(x))

    return Rectified


class Clipping(L.Linear):
    def forward(self, x):
        return F.clip(super().forward(x), -50.0, 50.0)


class Dropping(chainer.LinkHook):
    name = "Dropping"

    def forward_postprocess(self, call):
        call.out.array = F.dropout(call.out).array


class Halving:
    def __call__(self, x):
        return self.forward(x) / 2


class Mixed(L.Linear, Halving):
    pass


def with_attribute(name, value):
    link = L.Linear(6, 4)
    with link.init_scope():
        setattr(link, name, value)
    return link


@pytest.mark.parametrize(
    "link, cause",
    [
        (rectified(L.Linear)(6, 4), r"Rectified.__call__"),
        (Clipping(6, 4), "Clipping.forward"),
        (L.Linear(6, 4).add_hook(Dropping()), "link hook Dropping"),
        (Mixed(6, 4), "the __call__ that Mixed inherits"),
        (with_attribute("forward", F.relu), "Linear.forward"),
        (with_attribute("gain", chainer.Parameter(1, 4)), r"also holds \['gain'\]"),
    ],
)
def test_a_link_that_may_be_more_than_its_weights_is_refused(link, cause):
    with pytest.raises(ValueError, match=f"cannot convert /0: .*{cause}"):
        share_weights(Sequential(link), randn(9, 6), {link: 2})
    with pytest.raises(ValueError, match=cause):
        SharedLinear.from_linear(link, randn(9, 6), n_shares=1)
    kept = share_weights(Sequential(link), randn(9, 6), {link: 1})[0]
    assert type(kept) is type(link) and state(kept) == state(link)


def test_so_is_such_a_shared_link():
    with pytest.raises(ValueError, match=r"cannot convert /0: Rectified.__call__"):
        unshare_weights(Sequential(rectified(SharedLinear)(6, 4, n_shares=2)))


def test_a_subclass_that_only_sets_defaults_is_converted():
    class Narrow(L.Linear):
        def __init__(self):
            super().__init__(6, 2)

    assert share_weights(Narrow(), randn(9, 6), {"/": 2}).W.shape == (2, 3)


def test_what_is_frozen_stays_frozen():
    model = Sequential(L.Linear(6, 6), L.Linear(6, 4))
    optimizer = chainer.optimizers.Adam().setup(model)
    optimizer.update(lambda: F.sum(model(randn(3, 6))))
    model[0].disable_update()
    model[1].b.update_rule.enabled = False
    small = share_weights(model, randn(9, 6), {model[0]: 2, model[1]: 2})
    for result in (small, unshare_weights(small)):
        assert [p.update_rule.enabled for p in result.params()] == [False, False, True, False]
        assert all(p.update_rule.state is None for p in result.params())
    assert model[1].W.update_rule.t == 1


def test_what_cannot_be_copied_is_shared():
    model = Sequential(L.Linear(6, 4))
    with chainer.iterators.MultithreadIterator([1, 2], 1) as iterator:
        next(iterator)
        model.iterator, model.locks, model.log = iterator, [[], threading.Lock()], [1]
        small = unshare_weights(share_weights(model, randn(9, 6), {"/0": 2}))
    assert small.iterator is iterator and small.locks is model.locks
    assert small.log == [1] and small.log is not model.log


def test_a_static_graph_is_recorded_anew():
    model, x = Static(L.Linear(12, 5), 1), randn(20, 12)
    step(model, x)
    small = share_weights(model, x, {model.link: 3})
    for _ in range(3):
        assert_close(step(small, x)[0], small.link(x))
