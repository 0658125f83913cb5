"""Opens a shrunk model's file in the dense class that it was made from."""

from typing import Any

import chainer
import chainer.links as L
import numpy
from chainer.serializers import NpzDeserializer

from .. import conversion, link_format
from ..clustering import attached_grids
from ..link import SharedLinear
from ..model import eligibility
from ..model.copying import clone
from ..model.outputs import on_host
from ..model.ties import Place, same_view, tied_groups
from ..model.walk import naming, paths_of
from . import reading
from .atomic import File
from .packed_format import Contents


def load_shared[Model: chainer.Link](file: File, model: Model, path: str = "") -> Model:
    """Return a new model with the file's values. Unlike ``load_npz``, this leaves ``model`` alone.

    The result is a copy of ``model``, with a ``SharedLinear`` wherever the file has one.

    Args:
        file: What :func:`save_shared`, ``save_npz`` or ``save_hdf5`` wrote, by name or open.
        model: An instance of the dense class, lazy or not.
        path: The model's place in a larger file, such as ``"updater/model:main"`` in a
            ``Trainer``'s snapshot.
    """
    paths, prefix = paths_of(model), _prefix(path)
    contents = reading.read(file, prefix, model)
    reader = _Reader(contents.arrays, prefix, asked=[])
    dense = (link for link in paths if isinstance(link, L.Linear))
    shared = [link for link in dense if f"{reader.at(paths[link]).path}n_shares" in reader.npz]
    eligibility.refuse(
        eligibility.obstacles(model, shared, L.Linear, may_be_lazy=True), model, "load"
    )
    replacements = {}
    for link in shared:
        with naming(paths[link], "load"):
            replacements[link] = _lazy_replacement(link, reader.at(paths[link]))

    result = clone(model, replacements)
    _load(result, reader)
    groups = tied_groups(result, every_path=True)
    for group in groups:
        _check_tied(group, contents, prefix)
    _restore({prefix + place.path[1:]: place for group in groups for place in group}, contents)
    return result


def _load(model: chainer.Link, reader: _Reader) -> None:
    start = len(reader.path)
    try:
        reader.load(model)
        for place, link in model.namedlinks():
            if link.local_link_hooks and reader.at(place).unread():
                link_format.wake_hooks(link)
                reader.at(place).load(link)
    except (TypeError, ValueError) as error:
        place = reader.asked[-1][start:].rpartition("/")[0]
        raise ValueError(f"cannot load /{place}: {error}") from None
    for key in reader.unread():
        raise ValueError(f"the file holds /{key[start:]}, which this model has no place for")
    for place, link in model.namedlinks():
        if isinstance(link, L.Linear) and link.W.array is not None:  # a lazy one takes any shape
            with naming(place, "load"):
                _check_size("outputs", len(link.W), link.out_size)


def _check_tied(group: list[Place], contents: Contents, prefix: str) -> None:
    """Of two different values for one array, the last would win."""
    for place in group if len(group) > 1 else ():
        (ours,), theirs = on_host(place.param), contents.arrays.get(prefix + place.path[1:])
        if theirs is None or theirs.shape != ours.shape:
            continue
        if not numpy.array_equal(ours, theirs.astype(ours.dtype, copy=False), equal_nan=True):
            raise ValueError(
                f"cannot load {place.path}: this model ties {[it.path for it in group]}, "
                "but the file holds different values for them"
            )


def _restore(places: dict[str, Place], contents: Contents) -> None:
    """The ties and the grids, which a deserializer knows nothing of."""
    for key, tie in contents.ties.items():
        if key in places and tie.key in places:
            ours, source = places[key].param, places[tie.key].param
            view = source.array.T if tie.transposed else source.array
            alike = (ours.dtype, ours.device) == (source.dtype, source.device)
            if alike and not same_view(ours.array, view):
                ours.array = view
    for key in contents.grids.keys() & places.keys():
        if places[key].param.dtype == contents.grids[key].dtype:
            attached_grids.attach(places[key], contents.grids[key])


class _Reader(NpzDeserializer):
    """Refuses what Chainer would broadcast, and notes each key that it is asked for."""

    def __init__(self, arrays: dict[str, numpy.ndarray], path: str, asked: list[str]) -> None:
        super().__init__(arrays, path)
        self.asked = asked

    def at(self, place: str) -> _Reader:
        return _Reader(self.npz, self.path + _prefix(place), self.asked)

    __getitem__ = at

    def __call__(self, key: str, value: Any) -> Any:
        self.asked.append(self.path + key.lstrip("/"))
        held = self.npz.get(self.asked[-1])
        if held is None and self.strict:
            raise ValueError(f"the file has no {key} for it")
        if held is not None and held.dtype != object:
            link_format.check_values(key, held, value)
        return super().__call__(key, value)

    def unread(self) -> list[str]:
        return sorted(key for key in self.npz.keys() - self.asked if key.startswith(self.path))


def _lazy_replacement(link: L.Linear, file: _Reader) -> SharedLinear:
    """A shared link of the same dtype, which will take its width from the file."""
    W, lazy = file("W", None), link.W.array is None
    in_size, n, pattern = link_format.read_sharing(file, W.shape[1] if numpy.ndim(W) == 2 else None)
    if in_size and not lazy:
        _check_size("inputs", in_size, link.W.shape[1])
    bias = None if link.b is None else chainer.initializers.Zero(link.b.dtype)
    new = SharedLinear(None, link.out_size, link.b is None, None, bias, n_shares=n, pattern=pattern)
    like = link.W if not lazy else link.W.initializer if link.b is None else link.b
    new.W.initializer.dtype = getattr(like, "dtype", None)
    new.cleargrads()  # or W would get a gradient of the default dtype
    return conversion.replacement(link, new)


def _check_size(what: str, theirs: int, ours: int) -> None:
    if theirs != ours:
        raise ValueError(f"the file's layer has {theirs} {what}, but this one has {ours}")


def _prefix(path: str) -> str:
    return f"{path.strip('/')}/".lstrip("/")
