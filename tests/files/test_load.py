"""A converted model's file, opened in the dense class."""

import functools
import io
import threading

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential, serializers
from chainer.link_hooks import SpectralNormalization
from helpers import ROOT, hdf5_case, needs
from reference import assert_close, make_link, randn, state

from chainer_sharedlinear import SharedLinear, load_shared, share_weights


@pytest.fixture(params=[serializers.save_npz, hdf5_case(serializers.save_hdf5)])
def save(request, tmp_path):
    return lambda model: request.param(tmp_path / "model.npz", model) or tmp_path / "model.npz"


class Net(chainer.Chain):
    def __init__(self, lazy=False, width=12, **other):
        a, b, c = (None,) * 3 if lazy else (width, 8, 6)
        links = {
            "body": Sequential(
                L.Linear(a, 8), L.BatchNormalization(8), F.relu, L.Linear(b, 8, True)
            ),
            "rnn": L.LSTM(b, 6),
            "head": L.Linear(c, 3).add_hook(SpectralNormalization(use_gamma=True)),
        }
        super().__init__(**{name: link for name, link in {**links, **other}.items() if link})

    def forward(self, x):
        self.rnn.reset_state()
        return [self.head(self.rnn(self.body(x))) for _ in range(2)][-1]


@pytest.fixture
def small():
    model, x = Net(), randn(50, 12)
    model(x)
    chosen = model.body[0], model.body[3], model.rnn.upward, model.rnn.lateral
    return share_weights(model, x, dict.fromkeys(chosen, 2))


@pytest.mark.parametrize("lazy", [False, True])
def test_the_same_outputs(device, save, small, lazy):
    model, x = Net(lazy).to_device(device), randn(5, 12)
    before = state(model)
    loaded = load_shared(save(small), model)
    assert state(loaded) == state(small) and state(model) == before
    assert all(param.device == device for param in loaded.params())
    assert_close(loaded.to_device("@numpy")(x), small(x))


def test_an_open_file_and_a_class_that_is_shared_already(save, small):
    file = io.BytesIO(save(small).read_bytes())
    blank = small.copy("copy")
    for param in blank.params():
        param.array[...] = 0
    assert state(load_shared(file, blank)) == state(small)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("in_size", [12, None])
def test_the_model_may_be_the_layer_in_its_own_dtype(save, kind, dtype, in_size):
    with chainer.using_config("dtype", dtype):
        link, dense = make_link(kind), L.Linear(in_size, 5)
    assert state(load_shared(save(link), dense)) == state(link)


def test_layers_that_were_still_lazy_when_saved(save):
    source = chainer.ChainList(make_link("array", lazy=True), L.Linear(2))
    assert state(load_shared(save(source), chainer.ChainList(L.Linear(5), L.Linear(2)))) == state(
        source
    )


@pytest.mark.parametrize("name", ["v1.npz", hdf5_case("v1.h5")])
def test_format_version_1(name):
    dense = chainer.ChainList(*(L.Linear(6, 2) for _ in range(3)))
    model = load_shared(ROOT / "tests/saved" / name, dense)
    W, x = np.array([[1, 2, 3], [4, 5, 6]]), randn(4, 6)
    for link, columns in zip(model, ([0, 1, 2, 0, 1, 2], [0, 0, 1, 1, 2, 2], [2, 0, 1, 1, 2, 0])):
        assert_close(link(x), x @ W[:, columns].T + [0.5, -0.5])


def test_a_trainers_snapshot(tmp_path, small):
    optimizer = chainer.optimizers.Adam().setup(L.Classifier(small))
    data = chainer.datasets.TupleDataset(randn(8, 12), np.zeros(8, "i"))
    updater = chainer.training.StandardUpdater(chainer.iterators.SerialIterator(data, 8), optimizer)
    trainer = chainer.training.Trainer(updater, (1, "iteration"), tmp_path)
    trainer.extend(chainer.training.extensions.snapshot())
    trainer.run()
    file, path = tmp_path / "snapshot_iter_1", "updater/model:main/predictor"
    with pytest.raises(ValueError, match=f"pass path='{path}'$"):
        load_shared(file, Net())
    for spelling in (path, f"/{path}/"):
        assert state(load_shared(file, Net(), spelling)) == state(small)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"width": 24}, "cannot load /body/0: the file's layer has 12 inputs, but this one has 24"),
        ({"rnn": L.LSTM(8, 7)}, "cannot load /rnn/lateral: .* 6 inputs, but this one has 7"),
        ({"head": L.Linear(6, 4)}, r"cannot load /head: the file's (W|b) has shape \(3,"),
        ({"head": L.Linear(6, 3)}, "holds /head/W_u, which this model has no place for"),
        ({"head": None}, "holds /head/W, which"),
        ({"head": SharedLinear(3, n_shares=2)}, "cannot load /head: .* dense weights"),
        ({"extra": L.Linear(2, 2)}, "cannot load /extra: the file has no (W|b) for it"),
    ],
)
def test_another_models_file_gets_an_error_that_names_the_layer(save, small, changes, message):
    with pytest.raises(ValueError, match=message):
        load_shared(save(small), Net(**changes))


@pytest.mark.parametrize(
    "source, model, message",
    [
        (make_link("tile"), L.Linear(12, 5, nobias=True), "holds a bias b"),
        (make_link("tile", nobias=True), L.Linear(12, 5), "has no b"),
        (make_link("tile"), L.Linear(4), r"shape \(5, 4\)"),
        (L.Linear(2, 5, nobias=True), L.Linear(4, nobias=True), "5 outputs, but this one has 4"),
    ],
)
def test_a_layer_of_another_build(save, source, model, message):
    with pytest.raises(ValueError, match=f"cannot load /0: .*{message}"):
        load_shared(save(chainer.ChainList(source)), chainer.ChainList(model))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (lambda data: b"", "neither an npz nor an HDF5"),
        (lambda data: b"version https://git-lfs", "starts with b'vers'"),
    ],
)
def test_a_broken_file(save, small, spoil, message):
    path = save(small)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.npz is .*{message}"):
        load_shared(path, Net())


def test_a_layer_that_cannot_be_copied_does_not_keep_the_old_links_beside_it(save):
    locked = functools.partial(lambda lock, h: -h, threading.Lock())
    model, x = Sequential(L.Linear(12, 5), locked), randn(4, 12)
    model.named = {"first": model[0], "then": (model[0], locked)}
    source = make_link("array")
    loaded = load_shared(save(Sequential(source)), model)
    assert_close(loaded(x), -source(x))
    assert loaded.named["first"] is loaded.named["then"][0] is loaded[0]


def test_a_template_whose_weights_are_tied_takes_only_a_file_that_agrees(save):
    tied = L.Linear(6, 6).repeat(2, "share")
    with pytest.raises(ValueError, match=r"cannot load /0: .* tied to W of /1"):
        load_shared(save(make_link("tile", 6, 6).repeat(2)), tied)
    with pytest.raises(ValueError, match=r"ties .* but the file holds different values"):
        load_shared(save(L.Linear(6, 6).repeat(2)), tied)
    source = L.Linear(6, 6).repeat(2, "share")
    assert state(load_shared(save(source), tied)) == state(source)


def test_no_error_advises_an_argument_that_load_shared_lacks(save):
    with pytest.raises(ValueError, match="holds a bias b") as caught:
        load_shared(save(make_link("tile")), L.Linear(12, 5, nobias=True))
    assert "ignore_names" not in str(caught.value)


@needs("h5py")
def test_damage_to_an_hdf5_files_records_gets_a_value_error_if_any(tmp_path):
    model, refused = L.Linear(4, 3), 0
    serializers.save_hdf5(tmp_path / "model", model)
    data = (tmp_path / "model").read_bytes()
    start = data.index(bytes.fromhex("11201f0004000000"))  # the description of float32
    for bit in range(160):
        damaged = bytearray(data)
        damaged[start + bit // 8] ^= 1 << bit % 8
        try:
            load_shared(io.BytesIO(damaged), model)
        except ValueError:
            refused += 1
    assert refused > 50
