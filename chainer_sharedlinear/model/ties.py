"""Parameters that share memory: one array in two places, or an array and a view of it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import chainer
import numpy

from ..checks import Array
from ..internals import parameter_names
from .walk import join, paths_of


class Place(NamedTuple):
    """Where a model holds a parameter."""

    path: str
    link: chainer.Link
    name: str

    @property
    def param(self) -> chainer.Parameter:
        return getattr(self.link, self.name)


def tied_groups(model: chainer.Link, every_path: bool = False) -> list[list[Place]]:
    """Every initialised parameter, grouped by memory. A group's first array holds the others.

    A link that the model has in several places counts once, unless ``every_path`` is wanted.
    """
    firsts = [(path, link) for link, path in paths_of(model).items()]
    places = [
        Place(join(path, name), link, name)
        for path, link in (model.namedlinks() if every_path else firsts)
        for name in sorted(parameter_names(link))
        if getattr(link, name).array is not None
    ]
    host = hosts(place.param.array for place in places)
    groups: dict[int, list[Place]] = {}
    for place in places:
        groups.setdefault(id(host[id(place.param.array)]), []).append(place)
    return [sorted(group, key=lambda p: id(p.param.array) != key) for key, group in groups.items()]


def total_gradient(group: list[Place], gradients: Mapping[int, Array | None]) -> Array | None:
    """The gradient of a group's first array, from those of its parameters, by their ids."""
    params = {id(it.param): it.param for it in group if gradients.get(id(it.param)) is not None}
    host = group[0].param
    if params.keys() <= {id(host)}:
        return gradients.get(id(host))
    with chainer.using_device(host.device):
        total = host.xp.zeros_like(host.array)
        for key, param in params.items():
            view_like(param.array, host.array, total)[...] += gradients[key]
    return total


def count_parameters(*links: chainer.Link) -> int:
    """Unlike ``count_params``, this counts a tied array once."""
    host = hosts(param.array for link in links for param in link.params(False))
    return sum({id(array): array.size for array in host.values()}.values())


def hosts(arrays: Iterable[Array]) -> dict[int, Array]:
    """For each array's id, the largest unbroken one of ``arrays`` that holds it, or else itself."""
    spans = sorted(((_span(a), a) for a in arrays), key=lambda pair: _precedence(*pair))
    found, host, host_end = {}, None, 0
    for (start, end), array in spans:
        inside = start < end <= host_end and array.dtype == getattr(host, "dtype", None)
        found[id(array)] = host if inside else array
        if end > host_end and (array.flags.c_contiguous or array.flags.f_contiguous):
            host, host_end = array, end
    return found


def view_like(view: Array, host: Array, other: Array) -> Array:
    """What ``view`` is to ``host``, but of ``other``, which is laid out like ``host``."""
    if view is host:
        return other
    device = chainer.backend.get_device_from_array(other)
    offset = (_address(view) - _address(host)) // view.itemsize
    strides = tuple(stride // view.itemsize * other.itemsize for stride in view.strides)
    with chainer.using_device(device):
        flat = (other if other.flags.c_contiguous else other.T).reshape(-1)
        return device.xp.lib.stride_tricks.as_strided(flat[offset:], view.shape, strides)


def same_view(a: Array, b: Array) -> bool:
    return view_key(a) == view_key(b)


def view_key(array: Array) -> tuple:
    return _address(array), array.shape, array.strides, array.dtype


def _precedence(span: tuple[int, int], array: Array) -> tuple[int, int, bool]:
    return span[0], -span[1], not array.flags.c_contiguous


def _span(array: Array) -> tuple[int, int]:
    """CUDA gives the host and each GPU addresses of their own, so the device does not matter."""
    start = _address(array)
    if not array.size:
        return start, start
    steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    back, on = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
    return start + back, start + on + array.itemsize


def _address(array: Array) -> int:
    return array.ctypes.data if isinstance(array, numpy.ndarray) else array.data.ptr
