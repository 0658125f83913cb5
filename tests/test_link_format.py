"""Saved files and copyparams: weights arrive whole, under their own pattern, or not at all."""

import copy
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import serializers
from helpers import hdf5_case
from reference import assert_close, dense_twin, make_link, make_pattern, randn, state

from chainer_sharedlinear import SharedLinear, load_shared


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("to_device", [False, True])
def test_round_trip(device, transfer, kind, lazy, to_device):
    source, x = make_link(kind), randn(4, 12)
    target = SharedLinear(None, 5, n_shares=3, pattern="repeat") if lazy else make_link(kind)
    (target if to_device else source).to_device(device)
    transfer(chainer.ChainList(source), chainer.ChainList(target))
    assert state(target) == state(source)
    assert target.in_size == 12 and str(target) == str(source)
    assert_close(target(target.device.send(x)), source(source.device.send(x)))


def test_a_lazy_link_round_trips_as_lazy(transfer, kind):
    source, target = make_link(kind, lazy=True), make_link(kind, lazy=True)
    transfer(source, target)
    assert target.in_size is None and state(target) == state(source)


@pytest.mark.parametrize("name, load", [("v1.npz", "load_npz"), hdf5_case("v1.h5", "load_hdf5")])
def test_format_version_1_still_opens(name, load):
    """Each link has W = [[1, 2, 3], [4, 5, 6]], b = [0.5, -0.5] and n_shares = 2."""
    model = chainer.ChainList(*(SharedLinear(2, n_shares=2) for _ in range(3)))
    getattr(serializers, load)(str(Path(__file__).parent / "saved" / name), model)
    W, x = np.array([[1, 2, 3], [4, 5, 6]]), randn(4, 6)
    expected = [0, 1, 2, 0, 1, 2], [0, 0, 1, 1, 2, 2], [2, 0, 1, 1, 2, 0]  # tile, repeat, array
    for link, columns in zip(model, expected):
        assert_close(link(x), x @ W[:, columns].T + [0.5, -0.5])


@pytest.mark.parametrize("name, load", [("v2.npz", "load_npz"), hdf5_case("v2.h5", "load_hdf5")])
def test_format_version_2_still_opens(name, load):
    """The same links, with in_size = 5."""
    path = str(Path(__file__).parent / "saved" / name)
    model = chainer.ChainList(*(SharedLinear(2, n_shares=2) for _ in range(3)))
    getattr(serializers, load)(path, model)
    converted = load_shared(path, chainer.ChainList(*(L.Linear(5, 2) for _ in range(3))))
    W, x = np.array([[1, 2, 3], [4, 5, 6]]), randn(4, 5)
    expected = [0, 1, 2, 0, 1], [0, 0, 1, 1, 2], [2, 0, 1, 2, 0]
    for link, columns in zip([*model, *converted], 2 * expected):
        assert_close(link(x), x @ W[:, columns].T + [0.5, -0.5])


def test_the_documented_keys(kind):
    saved = serializers.npz.serialize(make_link(kind))
    assert set(saved) - {"pattern"} == {"W", "b", "n_shares", "pattern_kind"}
    assert ("pattern" in saved) == (kind == "array")
    assert (saved["n_shares"], saved["pattern_kind"]) == (
        3,
        ["tile", "repeat", "array"].index(kind),
    )
    if kind == "array":
        assert saved["pattern"].dtype == np.int32


MISMATCHES = {
    "n_shares, same shape": (
        lambda: (SharedLinear(1000, 5, n_shares=10), SharedLinear(500, 5, n_shares=5)),
        "n_shares 10, but this link has n_shares 5",
    ),
    "n_shares, lazy": (
        lambda: (make_link("array"), SharedLinear(5, n_shares=2)),
        "n_shares 3, but this link has n_shares 2",
    ),
    "would broadcast": (
        lambda: (make_link("tile", width=3), make_link("tile")),
        r"shape \(5, 1\), but this link needs \(5, 4\)",
    ),
    "out_size, lazy": (
        lambda: (make_link("array", out_size=1), SharedLinear(5, n_shares=3)),
        r"shape \(1,.*\), but this link needs \(5,",
    ),
    "dense": (lambda: (L.Linear(4, 5), make_link("tile")), "dense weights.*from_linear"),
    "dense, permuted": (lambda: (L.Linear(12, 5), make_link("array", n=1)), "pattern 'tile'"),
    "named pattern": (
        lambda: (make_link("repeat"), make_link("tile")),
        r"pattern 'repeat', but this link has 'tile'.*SharedLinear\(None, 5, n_shares=3\)",
    ),
    "array pattern": (
        lambda: (
            make_link("array"),
            SharedLinear(12, 5, n_shares=3, pattern=make_pattern("array", 12, 3, seed=2)),
        ),
        r"has pattern \[.*but this link has \[",
    ),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_is_refused_and_changes_nothing(transfer, case):
    make, message = MISMATCHES[case]
    source, target = make()
    before = state(target)
    with pytest.raises(ValueError, match=message):
        transfer(source, target)
    assert state(target) == before


def test_a_missing_bias_changes_nothing(through_file):
    source, target = make_link("array", nobias=True), SharedLinear(5, n_shares=3)
    before = state(target)
    with pytest.raises(KeyError):
        through_file(source, target)
    with pytest.raises(ValueError, match="source link has none"):
        target.copyparams(source)
    assert state(target) == before


@pytest.mark.parametrize("pattern", ["tile", "repeat"])
def test_dense_weights_load_at_one_share(transfer, pattern):
    dense, x = L.Linear(6, 5, initial_bias=1), randn(4, 6)
    for in_size in (6, None):
        link = SharedLinear(in_size, 5, n_shares=1, pattern=pattern)
        transfer(dense, link)
        assert_close(link(x), dense(x))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"pattern": np.zeros(12, "i")}, "each of 4 columns 1 to 3 times"),
        ({"pattern": np.arange(12) % 5}, "it has 5 columns"),
        ({"in_size": 9}, "in_size is 9, but W has 4 columns"),
        ({"in_size": 11.5}, "in_size is 11.5"),
        ({"in_size": 11}, "12 entries"),
        ({"pattern": np.arange(9) // 3}, "9 entries"),
        ({"pattern": np.arange(12.0) // 3}, "integers"),
        ({"pattern": None}, "pattern is missing"),
        ({"pattern_kind": 3}, "pattern_kind is 3"),
        ({"pattern_kind": -1}, "pattern_kind is -1"),
        ({"pattern_kind": None}, "pattern_kind is None"),
        ({"n_shares": None}, "n_shares is None"),
        ({"n_shares": 3.5}, "n_shares is 3.5"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_corrupt_file_is_refused(through_file, change, message, strict):
    saved = {**serializers.npz.serialize(make_link("array")), **change}
    target = SharedLinear(5, n_shares=3)
    before = state(target)
    with pytest.raises(ValueError, match=f"corrupt.*{message}"):
        through_file({k: v for k, v in saved.items() if v is not None}, target, strict)
    assert state(target) == before


@pytest.mark.parametrize("lazy", [False, True])
def test_a_layer_that_is_not_read_stays_as_it_was(through_file, tmp_path, lazy):
    target = chainer.Chain(layer=make_link("tile", n=2, lazy=lazy))
    before = state(target)
    through_file(chainer.Chain(other=make_link("array")), target, strict=False)
    serializers.save_npz(tmp_path / "m.npz", chainer.Chain(layer=make_link("array")))
    for ignored in (["layer/W", "layer/b"], lambda key: key.startswith("layer/")):
        serializers.load_npz(tmp_path / "m.npz", target, ignore_names=ignored)
    assert state(target) == before


def test_ignore_names_cannot_part_W_from_its_pattern(tmp_path):
    source, target = make_link("array"), SharedLinear(5, n_shares=3)
    serializers.save_npz(tmp_path / "m.npz", source)
    serializers.load_npz(tmp_path / "m.npz", target, ignore_names=lambda key: key != "W")
    np.testing.assert_array_equal(dense_twin(target).W.array, dense_twin(source).W.array)
    assert not target.b.array.any()


@pytest.mark.parametrize("loaded", [0, 1, 2])
def test_twins_of_a_lazy_link_get_the_pattern_too(transfer, loaded):
    source, x = make_link("array", nobias=True), randn(4, 12)
    twins = [SharedLinear(5, nobias=True, n_shares=3)]
    twins += [twins[0].copy(), twins[0].copy().copy()]
    strangers = copy.deepcopy(twins)
    transfer(source, twins[loaded])
    for twin in twins:
        assert_close(twin(x), source(x))
    # A deep copy unties lazy weights, so each of these keeps the pattern that it loads.
    transfer(source, strangers[0])
    transfer(make_link("repeat", nobias=True), strangers[1])
    assert_close(strangers[0](x), source(x))
    assert [link.pattern for link in strangers[1:]] == ["repeat", "tile"]


def test_a_link_hooks_state_is_saved(through_file):
    source, target = (
        make_link("array").add_hook(
            chainer.link_hooks.SpectralNormalization(use_gamma=True, factor=1)
        )
        for _ in range(2)
    )
    through_file(source, target)
    assert "W_u" in state(source) and state(target) == state(source)


def test_a_lazy_link_with_a_hook_stays_lazy_if_the_file_is_refused(through_file):
    source, target = make_link("array"), make_link("tile", lazy=True, nobias=True)
    for link in (source, target):
        link.add_hook(chainer.link_hooks.SpectralNormalization(factor=1))
    with pytest.raises(ValueError, match="holds a bias b"):
        through_file(source, target)
    assert target.W.array is None and target.pattern == "tile" and not hasattr(target, "W_u")


def test_a_trainer_resumes_into_a_lazy_model(device, tmp_path, kind):
    data = list(randn(20, 12))

    def trainer(link, iterations):
        optimizer = chainer.optimizers.MomentumSGD().setup(link.to_device(device))
        iterator = chainer.iterators.SerialIterator(data, 4, shuffle=False)
        updater = chainer.training.StandardUpdater(
            iterator, optimizer, device=device, loss_func=lambda x: F.mean(link(x) ** 2)
        )
        return chainer.training.Trainer(updater, (iterations, "iteration"), str(tmp_path))

    unbroken, resumed = make_link(kind), SharedLinear(5, n_shares=3)
    first, second = trainer(unbroken, 7), trainer(resumed, 7)
    first.extend(chainer.training.extensions.snapshot(), trigger=(4, "iteration"))
    first.run()
    serializers.load_npz(tmp_path / "snapshot_iter_4", second)
    second.run()
    assert state(resumed) == state(unbroken)
