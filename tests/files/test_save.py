"""The file that save_shared writes."""

import contextlib
import io
import os
import warnings
import zipfile
import zlib

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential, serializers
from helpers import ROOT, saved, tied_language_model
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, make_link, randn, state
from small_models import Model

from chainer_sharedlinear import cluster_weights, distill, load_shared, save_shared, share_weights
from chainer_sharedlinear.files import reading

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and links")


def net(lazy=False):
    first, last = (None, None) if lazy else (61, 120)
    return Sequential(L.Linear(first, 120), L.BatchNormalization(120), F.relu, L.Linear(last, 90))


@pytest.fixture(scope="module")
def small():
    np.random.seed(0)
    model, x = net(), randn(200, 61)
    model(x)
    return cluster_weights(share_weights(model, x, {model[0]: 2}), x, bits=4)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_loaded_model_is_the_saved_one_and_saves_the_same(device, small, lazy, tmp_path):
    save_shared(tmp_path / "no suffix", small)
    loaded = load_shared(tmp_path / "no suffix", net(lazy).to_device(device))
    assert state(loaded) == state(small) and loaded[3].W.device == device
    with np.load(tmp_path / "no suffix", allow_pickle=False) as file:
        assert {"0/W:codes", "1/W:codes"} <= set(file)
        np.testing.assert_equal(dict(np.load(saved(loaded))), dict(file))


def test_the_format_by_its_description():
    W = randn(41, 51)
    W[3, 4], W[5, 6], W[7, 8] = 9, -500, 500
    model = Sequential(L.Linear(51, 41, initialW=W), L.BatchNormalization(41))
    small = cluster_weights(model, randn(200, 51), bits=8)
    file = np.load(saved(small))
    (_, height, width), steps = file["0/W:like"].shape, file["0/W:steps"]
    stream = io.BytesIO(zlib.decompress(file["0/W:codes"].tobytes()))
    codes = [it - 8 for byte in stream.read((W.size + 1) // 2) for it in divmod(byte, 16)]
    codes = [np.frombuffer(stream.read(1), "i1").item() if it == -8 else it for it in codes]
    planes = [stream.read(codes.count(-128)) for _ in range(4)]
    unsigned = (int.from_bytes(bytes(it), "little") for it in zip(*planes))
    wider = [-(it + 1) // 2 if it % 2 else it // 2 for it in unsigned]
    assert min(wider) < 0 < max(wider)
    codes = [wider.pop(0) if it == -128 else it for it in codes]
    for i, j in np.ndindex(height, width):
        W[i, j] = np.float32(codes[i * width + j]) * steps[i] * steps[height + j]
    assert W.tobytes() == small[0].W.array.tobytes() and not stream.read()
    assert file[":packed"] == 2 and np.array_equal(file["1/avg_var:exact"], small[1].avg_var)


def test_a_file_from_the_second_release_of_the_format():
    model = load_shared(ROOT / "tests/saved/packed2.npz", L.Linear(3, 3))
    assert model.W.array.tolist() == [[0, 14, -28], [4, -8, 254], [-32, 100000, 1]]


def test_a_file_from_the_first_release_of_the_format():
    dense = chainer.Chain(a=L.Linear(5, 2), b=L.Linear(2, 5), c=L.Linear(3, 1), d=L.Linear(1))
    model = load_shared(ROOT / "tests/saved/packed1.npz", dense)
    W = [[1, 2, 1.5, 4, 5], [4, 5, -7, 1, 2]]
    assert model.a.W.array.tolist() == W == model.b.W.array.T.tolist()
    assert np.shares_memory(model.a.W.array, model.b.W.array) and model.d.W.array is None
    assert_close(model.c(np.float32([[1, 10, 100]])), np.float32([[313.5]]))


def test_weights_trained_after_clustering_are_saved_as_they_are(small):
    model = small.copy("copy")
    model[3].W.array[4, 4] = np.nextafter(model[3].W.array[4, 4], np.float32(9))
    with pytest.warns(UserWarning, match=r"10,800 weights have changed .* \(/1/W\)") as caught:
        file = saved(model).getvalue()
    assert {"0/W:codes", "1/W:exact"} <= set(np.load(io.BytesIO(file))) and len(caught) == 1
    assert state(load_shared(io.BytesIO(file), net())) == state(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for skip in ((), "/1"):
            saved(cluster_weights(model, randn(99, 61), skip=skip))


def transposed():
    model = Sequential(L.Linear(200, 32), F.tanh, L.Linear(32, 200))
    model[0].W.array = model[2].W.array.T
    return model


def twice():
    link = L.Linear(80, 80)
    return Model(lambda m, x: m.a(m.b(x)), a=link, b=link)


@pytest.mark.parametrize(
    "make, x",
    [
        (tied_language_model, np.arange(200, dtype="i")),
        (transposed, randn(99, 200)),
        (twice, randn(99, 80)),
    ],
)
def test_a_tied_array_is_stored_once_and_stays_tied(make, x):
    small, untied = cluster_weights(make(), x, bits=5), make()
    for link in untied.children():
        link.W.array = link.W.array.copy()
    assert [key.partition(":")[2] for key in np.load(saved(small))].count("codes") == 1
    assert len(saved(small).getvalue()) < 9500
    for model in (small, load_shared(saved(small), make()), load_shared(saved(small), untied)):
        first, second = model.children()
        assert np.shares_memory(first.W.array, second.W.array) and state(model) == state(small)


def test_tied_and_clustered_weights_stay_both_when_distilled():
    model, x = transposed(), randn(300, 200)
    small = cluster_weights(model, x, bits=2)
    tuned = distill(small, model, x)
    assert state(tuned) != state(small) and np.shares_memory(tuned[0].W.array, tuned[2].W.array)
    assert {"1/W:codes", "0/W:transposed"} <= set(np.load(saved(tuned)))


def test_lazy_links_and_a_part_of_the_model(small):
    model = chainer.Chain(net=small.copy(), idle=L.Linear(3), shared=make_link("array", lazy=True))
    template = chainer.Chain(net=net(), idle=L.Linear(3), shared=L.Linear(5))
    assert state(load_shared(saved(model), template)) == state(model)
    assert state(load_shared(saved(model), net(), "net")) == state(small)


@pytest.mark.parametrize("strict", [True, False])
def test_load_npz_fails_and_loads_nothing(small, strict):
    for model in (net(), small.copy("init")):
        before = state(model)
        with pytest.raises((TypeError, ValueError), match="load_shared"):
            serializers.load_npz(saved(small), model, strict=strict)
        assert state(model) == before


@posix
def test_a_failed_write_leaves_the_old_file(small, tmp_path, monkeypatch):
    def disk_full(file, **entries):
        file.write(b"PK")
        raise OSError("No space left on device")

    path, link = tmp_path / "model.npz", tmp_path / "link.npz"
    path.touch(0o640)
    link.symlink_to(path)
    save_shared(link, small)
    monkeypatch.setattr(np, "savez_compressed", disk_full)
    with pytest.raises(OSError, match="No space"):
        save_shared(link, net())
    assert state(load_shared(path, net())) == state(small) and len(os.listdir(tmp_path)) == 2
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(FileNotFoundError, match=r"nowhere.model\.npz"):
        save_shared(tmp_path / "nowhere/model.npz", small)


@pytest.mark.skipif(
    not hasattr(os, "geteuid") or os.geteuid(), reason="only root can give a file away"
)
def test_a_file_that_is_replaced_keeps_its_owner(tmp_path):
    path = tmp_path / "model.npz"
    path.touch()
    os.chown(path, 1234, 4321)
    save_shared(path, L.Linear(2, 2))
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321) and path.stat().st_size


@posix
def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    save_shared(tmp_path / "model", L.Linear(2, 2))
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("kind", ["parameter", "persistent"])
def test_the_size_limit_grows_with_all_that_the_model_saves(kind, monkeypatch):
    monkeypatch.setattr(reading, "ALWAYS_READ", 0)
    model, lazy = L.Linear(500, 500, initialW=0), L.Linear(500)
    if kind == "persistent":
        model, lazy = chainer.Link(), chainer.Link()
        model.add_persistent("mask", np.zeros((500, 500)))
        lazy.add_persistent("mask", None)
    assert state(load_shared(saved(model), model)) == state(model)
    with pytest.raises(ValueError, match=r"too large for this model.*build it with its sizes"):
        load_shared(saved(model), lazy)


@pytest.mark.parametrize("key, message", [("1/W", "only 10,800 values"), ("9/W", "no place for")])
def test_a_shape_is_checked_before_anything_is_decoded(small, key, message):
    """Decoding would fail with another message, since the codes are missing."""
    parts = {"like": np.empty((0, 10**4, 10**4), "f"), "steps": np.ones(2 * 10**4, "f")}
    file = changed(
        small, {f"{key}:{k}": v for k, v in {**parts, "codes": np.ones(1, "u1")}.items()}
    )
    with pytest.raises(ValueError, match=message):
        load_shared(file, net())


def test_python_objects_are_refused():
    link = L.Linear(2, 2)
    link.add_persistent("words", np.array([{"a": 1}]))
    with pytest.raises(ValueError, match="/words holds Python objects"):
        saved(link)


def changed(model, changes):
    entries, file = {**np.load(saved(model)), **changes}, io.BytesIO()
    np.savez_compressed(file, **{key: it for key, it in entries.items() if it is not None})
    file.seek(0)
    return file


@pytest.mark.parametrize(
    "changes, message",
    [
        ({":packed": 3}, "format 3; update"),
        ({"1/W:steps": None}, "damaged at /1/W: it has the parts"),
        ({"1/W:steps": np.zeros(9, "f")}, r"do not fit together: .* steps \(9,\)"),
        ({"1/W:like": np.zeros((0, 90, 120), "i")}, "do not fit together"),
        ({"1/W:codes": np.zeros(90, "u1")}, "damaged at /1/W: its codes do not inflate"),
        ({"1/W:codes": np.frombuffer(zlib.compress(b"\x88" * 5399), "u1")}, "codes are too few"),
        ({"1/W:codes": np.frombuffer(zlib.compress(b"\x88" * 5401), "u1")}, "codes do not end"),
        ({"1/b:exact": None, "1/b:tied": "nothing"}, "tied to 'nothing'"),
        ({"1/b:exact": None}, "cannot load /1: the file has no b"),
        ({"1/b:exact": np.array([{}])}, "damaged.*pickle"),
        ({"1/b:exact": np.zeros(10**8, "u1")}, "too large for this model"),
    ],
)
def test_a_file_whose_parts_are_wrong(small, changes, message):
    with pytest.raises(ValueError, match=message):
        load_shared(changed(small, changes), net())


def test_a_header_that_asks_for_terabytes(small):
    file = changed(small, {"1/b:exact": None})
    with zipfile.ZipFile(file, "a") as archive, archive.open("1/b:exact.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(member, header)
    file.seek(0)
    with pytest.raises(ValueError, match=r"damaged.*1000000000000"):
        load_shared(file, net())


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_any_damage_is_noticed_or_harmless(small, where, flip):
    data = bytearray(saved(small).getvalue())
    place = int(len(data) * where)
    data[place] ^= flip
    try:
        loaded = load_shared(io.BytesIO(data if flip else data[:place]), net())
    except ValueError:
        return
    assert flip and state(loaded) == state(small)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"table": np.zeros((9, 3), "e")}, r"do not fit together: table float16\[9, 3\]"),
        ({"codes": np.zeros((90, 7), "u1")}, "do not fit together"),
        ({"places": np.uint32([10**6]), "exceptions": np.ones(1, "f")}, "do not fit"),
        ({"shape": [10**6, 10**6]}, "its shape is"),
    ],
)
def test_a_file_of_version_1_whose_parts_are_wrong(changes, message):
    entries, file = dict(np.load(ROOT / "tests/saved/packed1.npz")), io.BytesIO()
    np.savez(file, **{**entries, **{f"a/W:{part}": it for part, it in changes.items()}})
    dense = chainer.Chain(a=L.Linear(5, 2), b=L.Linear(2, 5), c=L.Linear(3, 1), d=L.Linear(1))
    with pytest.raises(ValueError, match=message):
        load_shared(io.BytesIO(file.getvalue()), dense)


def test_a_link_that_saves_other_values_gets_those_back_and_not_its_grid():
    class Doubled(L.Linear):
        def serialize(self, serializer):
            if isinstance(serializer, chainer.Deserializer):
                self.W.array[...] = serializer("W", None) / 2
            else:
                serializer("W", self.W.array * 2)

    small = cluster_weights(Doubled(60, 60, nobias=True), randn(200, 60))
    assert_close(load_shared(saved(small), Doubled(60, 60, nobias=True)).W, small.W)


def test_a_few_bytes_of_codes_cannot_fill_the_memory_through_a_lazy_link(small, monkeypatch):
    monkeypatch.setattr(reading, "ALWAYS_READ", 0)
    entries, file = dict(np.load(saved(small))), io.BytesIO()
    entries["1/W:like"] = np.empty((0, 10**5, 10**5), "f")
    entries["1/W:steps"] = np.ones(2 * 10**5, "f")
    np.savez(file, **entries)
    file.seek(0)
    with pytest.raises(ValueError, match="too large for this model: it inflates to 5,000,000,000"):
        load_shared(file, net(lazy=True))


def test_a_model_of_another_dtype_does_not_take_the_grid():
    file = saved(cluster_weights(L.Linear(60, 60), randn(200, 60)))
    with chainer.using_config("dtype", "float64"):
        loaded = load_shared(file, L.Linear(60, 60))
    with warnings.catch_warnings(action="error"):  # nothing has "changed since it was clustered"
        assert "W:exact" in np.load(saved(loaded))


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_damage_under_any_compression_gets_a_value_error(method):
    model, packed = L.Linear(40, 30), io.BytesIO()
    with (
        zipfile.ZipFile(saved(model)) as old,
        zipfile.ZipFile(packed, "w", getattr(zipfile, f"ZIP_{method}")) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
        info = new.getinfo("W:exact.npy")
    assert state(load_shared(io.BytesIO(packed.getvalue()), model)) == state(model)
    for offset in (0, 9, 11, 500):
        data = bytearray(packed.getvalue())
        data[info.header_offset + 30 + len(info.filename) + offset] ^= 255
        with contextlib.suppress(ValueError):
            assert state(load_shared(io.BytesIO(data), model)) == state(model)
