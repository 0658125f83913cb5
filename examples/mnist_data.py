"""Reads MNIST, or any set in its IDX format, and downloads the full set on request."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import IO

import numpy as np

SAMPLE = Path(__file__).parent / "mnist_sample"
# The address and sums that torchvision uses. Chainer's own address no longer serves the files.
URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
SHA256 = {  # of the .gz files
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
MOST_BYTES = 2**28  # in one file, unpacked: about 340,000 images

type Split = tuple  # float32 images of shape (count, 784), from 0 to 1, and int32 labels


class DataError(Exception):
    """A problem with the files, described in one line."""


def load(folder: Path) -> tuple[Split, Split]:
    """Return the training and the test set."""
    train, test = load_split(folder, "train"), load_split(folder, "t10k")
    if len(train[0]) < len(test[0]):
        raise DataError(
            f"{folder} has {len(train[0])} training and {len(test[0])} test images; "
            "are the train and t10k files swapped?"
        )
    return train, test


def load_split(folder: Path, name: str) -> Split:
    images_path, labels_path = find(folder, f"{name}-images", 3), find(folder, f"{name}-labels", 1)
    images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
    if len(images) != len(labels) or not len(images):
        raise DataError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels"
        )
    if images.shape[1:] != (28, 28):
        raise DataError(f"{images_path} has images of shape {images.shape[1:]}, not (28, 28)")
    if labels.max() > 9:
        raise DataError(f"{labels_path} has labels up to {labels.max()}, but the model has 0 to 9")
    return images.reshape(-1, 784).astype(np.float32) / 255, labels.astype(np.int32)


def find(folder: Path, stem: str, ndim: int) -> Path:
    """Look under the usual names, also where torchvision and unzip tools put the file."""
    folder = folder.expanduser()
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    names = [f"{stem}{mark}idx{ndim}-ubyte{end}" for end in ("", ".gz") for mark in "-."]
    for place in (".", "raw", "MNIST/raw", "FashionMNIST/raw", names[0]):
        for name in names:
            if (folder / place / name).is_file():
                return folder / place / name
    raise DataError(f"{folder} has no {names[0]}, gzipped or not")


def read_idx(path: Path, ndim: int) -> np.ndarray:
    try:
        with path.open("rb") as file:
            # Not by name: browsers unpack a file and keep its .gz.
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            stream = gzip.GzipFile(fileobj=file) if zipped else file
            shape = read_header(stream, path, ndim)
            data = stream.read(math.prod(shape) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is cut short or unreadable: {error}") from None
    found, size = (4 + 4 * ndim + count for count in (len(data), math.prod(shape)))
    if found < size:
        raise DataError(f"{path} is cut short: it has {found} bytes, and its header says {size}")
    if found > size:
        raise DataError(f"{path} is too long: it goes on past the {size} bytes in its header")
    return np.frombuffer(data, np.uint8).reshape(shape)


def read_header(stream: IO[bytes] | gzip.GzipFile, path: Path, ndim: int) -> list[int]:
    header = stream.read(4 + 4 * ndim)
    if len(header) < 4 + 4 * ndim:
        raise DataError(f"{path} is cut short: it has only {len(header)} bytes")
    magic, *shape = struct.unpack(f">{1 + ndim}I", header)
    if magic != 0x800 + ndim:
        kinds = {0x801: "labels", 0x803: "images"}
        found = kinds.get(magic, "no IDX data")
        raise DataError(f"{path} should hold {kinds[0x800 + ndim]}, but it holds {found}")
    if math.prod(shape) > MOST_BYTES:
        raise DataError(
            f"{path} claims {math.prod(shape):,} bytes of data, and the limit is {MOST_BYTES:,}"
        )
    return shape


def download() -> Path:
    """Fetch full MNIST into the user's cache, unless it is there, and return that folder."""
    try:
        import pooch
    except ImportError:
        raise DataError("--download needs pooch: pip install pooch") from None
    sums = {f"{name}.gz": sha256 for name, sha256 in SHA256.items()}
    cache = pooch.create(pooch.os_cache("chainer_sharedlinear") / "mnist", URL, registry=sums)
    pooch.get_logger().setLevel("WARNING")
    for name in sums:
        try:
            cache.fetch(name, progressbar=True)
        except ValueError:
            raise DataError(f"{URL}{name} arrived with the wrong checksum; try again") from None
        except OSError as error:
            raise DataError(
                f"cannot download {URL}{name} to {cache.path} ({type(error).__name__}); "
                "if you are offline, use --data DIR"
            ) from None
    return Path(cache.path)
