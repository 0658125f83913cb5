"""A link's saved format, and the checks on what it receives from a file or another link.

The format is ``n_shares``, ``pattern_kind``, ``pattern`` and ``in_size``, beside ``W`` and ``b``.
Files are forever: add to it, but never change what a key or a number means.
"""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import chainer
import numpy
from chainer.serializers import HDF5Deserializer, NpzDeserializer

from .internals import parameter_names, persistent_names
from .layout import Layout
from .pattern import Table, as_pattern
from .weights import SharedWeights

KINDS = ("tile", "repeat", "array")  # pattern_kind is an index into this
SHARING_KEYS = {"n_shares", "pattern_kind", "pattern", "in_size"}

type Link = Any  # a SharedLinear, whose module imports this one


class Incoming(NamedTuple):
    """A ``W`` that is on its way in."""

    shape: tuple[int, ...]
    layout: Layout


def write_sharing(serializer: chainer.Serializer, layout: Layout) -> None:
    pattern = layout.pattern
    serializer("n_shares", layout.n)
    if isinstance(pattern, Table):
        serializer("pattern_kind", KINDS.index("array"))
        serializer("pattern", pattern.spec)
    else:
        serializer("pattern_kind", KINDS.index(str(pattern.spec)))
    if not layout.is_even:
        serializer("in_size", layout.in_size)


def read_sharing(file: chainer.Deserializer, k: int | None) -> Layout:
    """Return the layout that was saved with a ``W`` of ``k`` columns, or with a lazy one."""
    # W means nothing without these keys, so `strict` and `ignore_names` do not apply to them.
    file = copy.copy(file)
    file.strict, file.ignore_names = False, []
    n_shares, kind = file("n_shares", None), file("pattern_kind", None)
    if n_shares is None and kind is None:
        return Layout(k or 0, 1)  # an L.Linear
    try:
        if not _is_integer(n_shares) or n_shares < 1:
            raise ValueError(f"n_shares is {n_shares}")
        if not _is_integer(kind) or not 0 <= kind < len(KINDS):
            raise ValueError(f"pattern_kind is {kind}")
        spec = file("pattern", None) if KINDS[int(kind)] == "array" else KINDS[int(kind)]
        if spec is None:
            raise ValueError("its pattern is missing")
        layout = Layout(0, int(n_shares), as_pattern(spec))
        return layout if k is None else _with_width(layout, file("in_size", None), k)
    except ValueError as error:
        raise ValueError(f"the file is corrupt: {error}") from None


def _with_width(lazy: Layout, in_size: numpy.ndarray | None, k: int) -> Layout:
    if in_size is None:
        return lazy.at_width(k * lazy.n)
    if not _is_integer(in_size) or lazy._replace(in_size=int(in_size)).k != k:
        raise ValueError(f"in_size is {in_size}, but W has {k} columns at n_shares {lazy.n}")
    return lazy.at_width(int(in_size))


def read(link: Link, file: chainer.Deserializer, whole: bool) -> chainer.Deserializer:
    """Check the link's part of a file, make the link ready for it, and return the checked part.

    Chainer would load key by key, broadcast, and pass over what it does not know. With
    ``whole``, nobody else reads from this part, so any key that is left over would be lost.
    """
    lenient: Any = copy.copy(file)
    lenient.strict = False
    keys = _keys(file) if whole else set()
    held = {key: lenient(key, None) for key in (keys | _names(link) | {"b"}) - SHARING_KEYS}
    found = {key: value for key, value in held.items() if value is not None}
    incoming = _describe(file, found["W"]) if "W" in found else None
    remedy = ", or leave that out with ignore_names" if type(file) is NpzDeserializer else ""
    ready = _validate(link, "file", incoming, found, remedy)
    for name in sorted(_names(ready) - found.keys()):
        file(name, None)  # a strict file raises
    for name in sorted(found):
        check_values(name, found[name], getattr(ready, name))
    _initialize(link, incoming, found)
    return NpzDeserializer(found, strict=False)


def prepare_copy(link: Link, source: chainer.Link, persistent: bool) -> None:
    """Check ``source`` for ``copyparams`` or ``addgrads``, and make ``link`` ready for it."""
    if link.b is not None and source.b is None:
        raise ValueError("this link has a bias, but the source link has none")
    layout, incoming = getattr(source, "_layout", Layout(0, 1)), None
    if source.W.array is not None:
        incoming = Incoming(source.W.shape, layout.at_columns(source.W.shape[1]))
    elif link.in_size is not None:  # a lazy source is made to match
        incoming = Incoming((source.out_size, link.W.shape[1]), layout.at_width(link.in_size))
    offered = _names(source, persistent)
    ready = _validate(link, "source link", incoming, offered, ", or use W.copydata")
    missing = _names(ready, persistent) - offered
    if missing:
        raise ValueError(f"this link has {_listed(missing)}, but the source link has none")
    _initialize(link, incoming, offered)


def check_values(name: str, values: numpy.ndarray, target: Any) -> None:
    """Refuse a file's array unless it fits ``target`` without broadcasting or losing a part."""
    target = chainer.as_array(target)
    if not isinstance(target, chainer.get_array_types()):
        return
    if values.shape != target.shape:
        raise ValueError(
            f"the file's {name} has shape {values.shape}, but this link needs {target.shape}"
        )
    if not numpy.can_cast(values.dtype, target.dtype, "same_kind"):
        raise ValueError(
            f"the file's {name} holds {values.dtype}, but this link needs {target.dtype}"
        )


def wake_hooks(link: chainer.Link) -> None:
    """Let hooks such as ``SpectralNormalization`` make the state that waited for a lazy ``W``."""
    for hook in link.local_link_hooks.values():
        hook.added(link)


def _validate(
    link: Link, source: str, incoming: Incoming | None, names: Iterable[str], remedy: str
) -> Link:
    """Refuse what does not suit the link. Return it, or a copy whose hooks have their state."""
    if incoming is not None:
        _check_fits(link, source, incoming)
        if link.W.array is None and link.local_link_hooks:
            link = copy.deepcopy(link)
            _initialize(link, incoming, names)
    lost = set(names) - _names(link)
    if lost:
        raise ValueError(
            f"the {source} holds {_listed(lost)}, which this link lacks and would drop; "
            f"build the link with the same bias and hooks{remedy}"
        )
    return link


def _initialize(link: Link, incoming: Incoming | None, names: Iterable[str]) -> None:
    if incoming is not None and link.W.array is None:
        link._allocate(incoming.layout)
        if not _names(link).issuperset(names):
            wake_hooks(link)


def _check_fits(link: Link, source: str, incoming: Incoming) -> None:
    shape, (in_size, n, pattern) = incoming
    if n != link.n_shares:
        kind = "dense weights (n_shares 1)" if n == 1 else f"weights for n_shares {n}"
        raise ValueError(
            f"the {source} holds {kind}, but this link has n_shares {link.n_shares}"
            + ("; convert an L.Linear with SharedLinear.from_linear" if n == 1 else "")
        )
    lazy = link.W.array is None
    wanted = (link.out_size, shape[-1]) if lazy else link.W.shape
    if shape != wanted:
        raise ValueError(f"the {source}'s W has shape {shape}, but this link needs {wanted}")
    if not lazy and in_size != link.in_size:
        raise ValueError(f"the {source} has in_size {in_size}, but this link has {link.in_size}")
    adapts = lazy and isinstance(link.W, SharedWeights)
    if not adapts and not incoming.layout.agrees_with(link._layout._replace(in_size=in_size)):
        raise ValueError(
            f"the {source} has pattern {pattern}, but this link has {link._layout.pattern}; "
            f"load into SharedLinear(None, {link.out_size}, n_shares={n}), which adapts"
        )


def _describe(file: chainer.Deserializer, W: numpy.ndarray) -> Incoming:
    if W.dtype.names:
        raise ValueError("the file is one that save_shared wrote; open it with load_shared")
    if W.ndim != 2 or not W.size:
        raise ValueError(f"the file's W has shape {W.shape}, so it is not a linear layer's")
    if W.dtype.kind not in "fiu":
        raise ValueError(f"the file's W holds {W.dtype}, not real numbers")
    return Incoming(W.shape, read_sharing(file, W.shape[1]))


def _keys(file: chainer.Deserializer) -> set[str]:
    """The names of the arrays at the file's present path."""
    if isinstance(file, NpzDeserializer):
        below = (key[len(file.path) :] for key in file.npz if key.startswith(file.path))
        return {key for key in below if "/" not in key}
    if isinstance(file, HDF5Deserializer) and file.group is not None:
        return {key for key, item in file.group.items() if hasattr(item, "shape")}
    return set()


def _names(link: chainer.Link, persistent: bool = True) -> set[str]:
    return parameter_names(link) | (persistent_names(link) if persistent else set())


def _listed(names: Iterable[str]) -> str:
    return " and ".join("a bias b" if name == "b" else name for name in sorted(names))


def _is_integer(value: numpy.ndarray | None) -> bool:
    return value is not None and value.ndim == 0 and value.dtype.kind in "iu"
