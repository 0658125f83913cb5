"""Reads a model's arrays from a file of any of our three kinds, or says what is wrong with it."""

import contextlib
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import chainer
import numpy
from numpy.lib import format as npy

from ..checks import Attempt
from . import packed_format
from .atomic import File
from .packed_format import Contents

ALWAYS_READ = 2**26  # bytes; what a packed file may inflate to beyond them is limited
BYTES_PER_VALUE = 16  # of the model; the widest dtype has as many
MOST_INFLATION = 20
DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile)


def read(file: File, prefix: str, model: chainer.Link) -> Contents:
    """The arrays below ``prefix``, as an npz file would give them."""
    if isinstance(file, (str, os.PathLike)):
        with open(file, "rb") as opened:
            return read(opened, prefix, model)
    start, signature = file.tell(), file.read(4)
    file.seek(start)
    name = getattr(file, "name", "the file")
    try:
        if signature.startswith(b"PK"):
            return _read_npz(file, prefix, model)
        if signature == b"\x89HDF":
            return Contents(_read_hdf5(file, prefix, model), {}, {})
    except DAMAGE as error:
        raise ValueError(f"{name} is damaged or cut short: {error}") from None
    raise ValueError(f"{name} is neither an npz nor an HDF5 file; it starts with {signature!r}")


def _read_npz(file: IO[bytes], prefix: str, model: chainer.Link) -> Contents:
    with zipfile.ZipFile(file) as archive:
        members = {os.path.splitext(info.filename)[0]: info for info in archive.infolist()}
        keys = _keys_below(prefix, members, model)
        if packed_format.VERSION_KEY not in members:  # Chainer pickles a lazy W's None
            return Contents({k: _array(archive, members[k], True) for k in keys}, {}, {})
        sizes = _sizes(model, prefix)
        stored = sum(info.compress_size for info in members.values())
        limit = ALWAYS_READ + BYTES_PER_VALUE * sum(filter(None, sizes.values()))
        limit += MOST_INFLATION * stored
        _check_size(sum(info.file_size for info in members.values()), limit)
        version = _array(archive, members[packed_format.VERSION_KEY], False).tolist()
        if version not in packed_format.VERSIONS:
            raise ValueError(f"the file has format {version}; update chainer_sharedlinear for it")
        entries = {key: _array(archive, info, False) for key, info in members.items()}

    def check_shape(key: str, shape: tuple[int, ...]) -> None:
        """A few bytes of codes can stand for gigabytes, so this comes before decoding."""
        size, room = math.prod(shape), sizes.get(key)
        if room is not None and size > room:
            raise ValueError(
                f"cannot load /{key[len(prefix) :]}: the file's array has shape {shape}, "
                f"but this model's has only {room:,} values"
            )
        if key.startswith(prefix) and key not in sizes:
            raise ValueError(
                f"the file holds /{key[len(prefix) :]}, which this model has no place for"
            )
        _check_size(size // 2, limit)

    return packed_format.unpack(entries, prefix, check_shape)


def _sizes(model: chainer.Link, prefix: str) -> dict[str, int | None]:
    """How many values the model has under each key that it saves, or ``None`` where it is lazy."""
    arrays = chainer.serializers.npz.serialize(model)
    return {prefix + key: None if a.dtype.hasobject else a.size for key, a in arrays.items()}


def _check_size(inflated: int, limit: int) -> None:
    if inflated > limit:
        raise ValueError(
            f"the file is too large for this model: it inflates to {inflated:,} bytes, and the "
            f"limit is {limit:,}; if the model is lazy, build it with its sizes"
        )


def _array(archive: zipfile.ZipFile, info: zipfile.ZipInfo, pickles: bool) -> numpy.ndarray:
    """NumPy would allocate whatever the header asks for. Each compression has its own error."""
    with Attempt() as attempt:
        with archive.open(info) as member:
            first = npy.read_magic(member) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, _, dtype = read_header(member)
            size = member.tell() + math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and size != info.file_size:
                raise ValueError(f"shape {shape} of {dtype} is not {info.file_size:,} bytes")
        with archive.open(info) as member:
            return npy.read_array(member, allow_pickle=pickles)
    raise zipfile.BadZipFile(f"in {info.filename}, {attempt.error}")


def _read_hdf5(file: IO[bytes], prefix: str, model: chainer.Link) -> dict[str, numpy.ndarray]:
    import h5py

    def read(dataset: h5py.Dataset) -> Any:
        if dataset.shape is None:
            return None
        return dataset.asstr()[()] if h5py.check_string_dtype(dataset.dtype) else dataset[()]

    keys: list[str] = []
    with _damage_in_hdf5():
        root = h5py.File(file, "r")
    with root:
        with _damage_in_hdf5():
            root.visititems(lambda key, item: keys.append(key) if hasattr(item, "shape") else None)
        wanted = _keys_below(prefix, keys, model)
        with _damage_in_hdf5():
            return {key: numpy.asarray(read(root[key])) for key in wanted}


@contextlib.contextmanager
def _damage_in_hdf5() -> Iterator[None]:
    """h5py has no error of its own, and raises whichever built-in one seems nearest."""
    try:
        yield
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise OSError(error) from None


def _keys_below(prefix: str, keys: Iterable[str], model: chainer.Link) -> list[str]:
    """If the model is elsewhere in the file, say where."""
    held, wanted = set(keys), [name[1:] for name, _ in model.namedparams()]
    if wanted and not any(prefix + name in held for name in wanted):
        places = (key[: -len(wanted[0])] for key in held if f"/{key}".endswith(f"/{wanted[0]}"))
        found = sorted(place for place in places if all(place + name in held for name in wanted))
        if found:
            options = " or ".join(f"path={place.rstrip('/')!r}" for place in found)
            raise ValueError(f"the file has no {prefix}{wanted[0]}; pass {options}")
    return [key for key in held if key.startswith(prefix)]
