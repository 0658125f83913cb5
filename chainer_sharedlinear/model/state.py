"""Puts a working copy of a model back as it was, whatever a run has changed in it."""

import collections
import copy
from typing import Any

import chainer
from chainer.backend import get_device_from_array

from ..checks import Array
from .copying import Replacements, clone_with_arrays
from .reach import is_a, reachable

CONTAINERS = (list, dict, set, collections.deque)


class WorkingCopy:
    """``model`` is a copy of ``original``, with arrays of its own."""

    def __init__(self, original: chainer.Link, replacements: Replacements | None = None) -> None:
        self.model, self._arrays = clone_with_arrays(original, replacements)
        stop = (type, chainer.dataset.Iterator)
        theirs = list(reachable([original, replacements], stop))
        own = [
            it for it in reachable([self.model], stop, set(map(id, theirs))) if not is_a(it, type)
        ]
        self._variables = [(it, it.raw_array) for it in own if is_a(it, chainer.Variable)]
        holders = (it for it in own if type(it).__dictoffset__ and not is_a(it, chainer.Variable))
        containers: list[Any] = [*(it for it in own if is_a(it, CONTAINERS)), *map(vars, holders)]
        self._contents = {id(it): (it, copy.copy(it)) for it in containers}.values()

    def reset(self) -> None:
        """Attributes go back to their first values, and arrays take the original's present ones."""
        for container, content in self._contents:
            container.clear()
            _refill(container, content)
        for variable, array in self._variables:
            if array is not None and variable.raw_array is not array:
                variable.array = array
        for theirs, ours in self._arrays:
            _assign(ours, theirs)


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, (dict, set)):
        container.update(content)
    else:
        container.extend(content)


def _assign(target: Array, values: Array) -> None:
    with chainer.using_device(get_device_from_array(target)):
        target[...] = values
