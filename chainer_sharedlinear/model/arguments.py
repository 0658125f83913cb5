"""A model's arguments: one value, or a tuple or dict of them, with a sample in each row."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import chainer
import chainer.links as L
import numpy
from chainer.backend import get_device_from_array

from .outputs import ARRAYS
from .pickling import copy_or_share, owned_resources
from .reach import ATOMS, reachable

TENSORS = (chainer.Variable, *ARRAYS)


def call(model: chainer.Link, x: Any) -> Any:
    """``model(x)``, ``model(*x)`` or ``model(**x)``, without an ``L.Classifier``'s loss."""
    model, x = predictor(model, x)
    return model(**x) if isinstance(x, dict) else model(*x if isinstance(x, tuple) else [x])


def predictor(model: chainer.Link, x: Any) -> tuple[chainer.Link, Any]:
    """If the model only adds a loss to its ``predictor``: that, and ``x`` without any labels."""
    if not isinstance(model, L.Classifier) or any(
        getattr(type(model), name) is not getattr(L.Classifier, name)
        for name in ("__call__", "forward")
    ):
        return model, x
    key = model.label_key
    if isinstance(x, dict):
        x = {name: part for name, part in x.items() if name != key}
    elif isinstance(x, tuple) and len(x) > 1 and isinstance(key, int):
        x = tuple(part for i, part in enumerate(x) if i != key % len(x))
    return model.predictor, x


def with_dicts(data: Any) -> Any:
    """With a dict for any other mapping, as a whole or as each example in a list."""
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return list(map(with_dicts, data))
    return dict(data) if isinstance(data, Mapping) else data


def parts_with_rows(x: Any) -> list[Any]:
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple) else [x]
    return list(filter(_has_rows, parts))


def count_samples(x: Any) -> int:
    return next((len(part) for part in parts_with_rows(x)), 1) or 1


def take_rows(x: Any, numbers: list[int]) -> Any:
    def rows(part: Any) -> Any:
        if not _has_rows(part):
            return part
        if isinstance(part, list):
            return [part[i] for i in numbers]
        return _map_array(lambda array: array[numpy.array(numbers)], part)

    return _map_items(rows, x) if isinstance(x, (tuple, Mapping)) else rows(x)


def copied(data: Any) -> Any:
    """What a model may change in place, as in ``x -= mean``, with no effect on ``data``."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, TENSORS):
            return _map_array(lambda array: array.copy("K"), leaf)
        if type(leaf) in ATOMS or isinstance(leaf, numpy.generic):
            return leaf
        return copy_or_share(leaf, owned_resources(reachable([leaf], stop=type)))

    return _map_leaves(copy, data)


def sent(data: Any, device: Any) -> Any:
    """With its host arrays on ``device``."""

    def send(leaf: Any) -> Any:
        is_host = isinstance(chainer.as_array(leaf), numpy.ndarray)
        return _map_array(device.send, leaf) if is_host else leaf

    return data if device is None or device.xp is numpy else _map_leaves(send, data)


def _map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    if type(data) in (list, tuple, dict, types.MappingProxyType) or hasattr(data, "_make"):
        return _map_items(lambda item: _map_leaves(function, item), data)
    return function(data)


def _map_items(function: Callable[[Any], Any], items: Any) -> Any:
    if isinstance(items, Mapping):
        return {name: function(item) for name, item in items.items()}
    return getattr(items, "_make", type(items))(map(function, items))


def _map_array(function: Callable[[Any], Any], tensor: Any) -> Any:
    if isinstance(tensor, chainer.Variable):
        array = _map_array(function, tensor.array)
        return chainer.Variable(array, requires_grad=tensor.requires_grad)
    if isinstance(tensor, numpy.ndarray):
        return function(tensor)
    with chainer.using_device(get_device_from_array(tensor)):
        return function(tensor)


def _has_rows(part: Any) -> bool:
    return isinstance(part, list) or (isinstance(part, TENSORS) and part.ndim > 0)
