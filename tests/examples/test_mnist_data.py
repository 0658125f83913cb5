"""The example's loader, on files as people keep them, and its download, from loopback."""

import functools
import gzip
import hashlib
import http.server
import shutil
import struct
import threading
import tracemalloc

import mnist_data
import numpy as np
import pooch
import pytest
from mnist_data import SAMPLE, DataError

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
RAW = {path.stem: gzip.decompress(path.read_bytes()) for path in SAMPLE.glob("*.gz")}


def write(folder, files):
    for name, data in files.items():
        if data is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    return folder


def assert_is_the_sample(data):
    for (x, t), name, per_class in zip(data, ("train", "t10k"), (800, 200)):
        assert (x.dtype, x.shape, t.dtype) == ("float32", (10 * per_class, 784), "int32")
        assert np.rint(x * 255).astype("uint8").tobytes() == RAW[f"{name}-images-idx3-ubyte"][16:]
        assert t.tolist() == list(RAW[f"{name}-labels-idx1-ubyte"][8:])
        assert np.bincount(t).tolist() == [per_class] * 10


def test_the_sample():
    data = mnist_data.load(SAMPLE)
    assert_is_the_sample(data)
    assert data[0][1][:5].tolist() == [5, 0, 4, 1, 9] and data[1][1][:5].tolist() == [7, 2, 1, 0, 4]
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) < 2_000_000


@pytest.mark.parametrize(
    "place",
    [
        "{name}",
        "{dotted}",
        "{name}.gz",  # unpacked by a browser, but not renamed
        "raw/{name}",
        "MNIST/raw/{name}",
        "FashionMNIST/raw/{name}",
        "{name}/{dotted}",
    ],
)
def test_files_as_people_keep_them(tmp_path, place):
    files = {place.format(name=n, dotted=n.replace("-idx", ".idx")): d for n, d in RAW.items()}
    assert_is_the_sample(mnist_data.load(write(tmp_path / "my data", files)))


@pytest.mark.parametrize(
    "change, message",
    [
        ({LABELS: None}, f"has no {LABELS}"),
        ({IMAGES: RAW[IMAGES][:1000]}, "cut short: it has 1000 bytes, and its header says 6272016"),
        ({IMAGES: b""}, "cut short"),
        ({LABELS: gzip.compress(RAW[LABELS])[:500]}, "cut short"),
        ({IMAGES: RAW[LABELS], LABELS: RAW[IMAGES]}, "should hold images, but it holds labels"),
        ({IMAGES: b"<html>404 Not Found</html>"}, "no IDX data"),
        ({LABELS: RAW["t10k-labels-idx1-ubyte"]}, "8000 images, but .* 2000 labels"),
        ({LABELS: RAW[LABELS][:-1] + b"\x1a"}, "labels up to 26"),
        (dict(zip(sorted(RAW), [RAW[n] for n in np.roll(sorted(RAW), 2)])), "swapped"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, change, message):
    with pytest.raises(DataError, match=message) as caught:
        mnist_data.load(write(tmp_path, {**RAW, **change}))
    assert "\n" not in str(caught.value)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the sample on loopback, in place of the full set."""
    served = shutil.copytree(SAMPLE, tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(served))
    sums = {
        path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in SAMPLE.glob("*.gz")
    }
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mnist_data, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(mnist_data, "SHA256", sums)
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        yield server
        server.shutdown()


def go_offline(server):
    server.shutdown()
    server.server_close()


def test_download_shows_progress_and_then_works_offline(server, capsys):
    folder = mnist_data.download()
    assert "100%" in capsys.readouterr().err
    go_offline(server)
    assert mnist_data.download() == folder
    assert_is_the_sample(mnist_data.load(folder))


def test_download_when_offline(server):
    go_offline(server)
    with pytest.raises(DataError, match=r"cannot download .* offline, use --data"):
        mnist_data.download()


def test_download_with_a_wrong_checksum(server, tmp_path):
    (tmp_path / "served" / f"{IMAGES}.gz").write_bytes(b"something else")
    with pytest.raises(DataError, match="wrong checksum"):
        mnist_data.download()
    assert not list((tmp_path / "cache").rglob(f"{IMAGES}*"))


@pytest.mark.parametrize(
    "header, message",
    [
        (RAW[IMAGES][:16], "too long"),
        (bytes(16), "no IDX data"),
        (struct.pack(">4I", 0x803, 10**7, 28, 28), "7,840,000,000 bytes .* limit is 268,435,456"),
    ],
)
def test_a_file_that_unpacks_to_gigabytes_is_not_unpacked(tmp_path, header, message):
    write(tmp_path, {IMAGES: gzip.compress(header) + gzip.compress(bytes(2**24)) * 200})
    tracemalloc.start()
    with pytest.raises(DataError, match=message):
        mnist_data.read_idx(tmp_path / IMAGES, 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3e7
