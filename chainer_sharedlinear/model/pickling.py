"""Deep copies of the objects that a model holds, closures included.

``deepcopy`` would leave a closure pointing at the original model. So whatever is bound to the
model goes through a pickler, which asks us about each object on its way.
"""

import copy
import io
import pickle
import types
from collections.abc import Iterable
from typing import Any

import chainer

from ..checks import Attempt
from .reach import ATOMS, global_names, is_a, variables_of

type Memo = dict[int, Any]  # as in copy.deepcopy: each original's copy, by the original's id
NEVER_COPIED = (type, types.ModuleType, types.CodeType, chainer.dataset.Iterator)
VALUES: type = type({}.values())


def owned_resources(objects: Iterable[Any]) -> Memo:
    """A memo that keeps these from being copied. A CUDA stream's copy would destroy the stream."""
    return {
        id(item): item
        for item in objects
        if is_a(item, chainer.dataset.Iterator) or hasattr(type(item), "__del__")
    }


def copy_or_share(value: Any, memo: Memo) -> Any:
    """A deep copy if there can be one. A lock or an open file has none."""
    size = len(memo)
    with Attempt():
        return copy.deepcopy(value, memo)
    while len(memo) > size:
        memo.popitem()  # half-made copies
    return memo.setdefault(id(value), value)


def copy_objects(objects: Any, memo: Memo, bound: set[int], free: set[int]) -> Any:
    """``bound`` has the ids of the objects that lead to the model, and ``free`` those that
    ``deepcopy`` can serve.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, memo, bound, free)
    pickler.dump(objects)
    file.seek(0)
    return _Unpickler(file, pickler.ready).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, copies: Memo, bound: set[int], free: set[int]) -> None:
        super().__init__(file)
        self.copies, self.bound, self.free = copies, bound, free
        self.ready: list[Any] = []  # objects that bypass the pickle

    def persistent_id(self, item: Any) -> int | None:
        if type(item) in ATOMS:
            return None
        if id(item) in self.copies:
            item = self.copies[id(item)]
        elif id(item) in self.free:
            item = copy_or_share(item, self.copies)
        elif self._is_pickled(item):
            return None
        self.ready.append(item)
        return len(self.ready) - 1

    def _is_pickled(self, item: Any) -> bool:
        if is_a(item, (types.FunctionType, types.CellType)):
            return id(item) in self.bound
        if is_a(item, NEVER_COPIED):
            return False
        if type(item) in (tuple, list, dict, types.MappingProxyType, VALUES):
            return True
        with Attempt():
            return not isinstance(item.__reduce_ex__(4), str)
        return False

    def reducer_override(self, item: Any) -> Any:
        """A function's variables that do not lead to the model stay the original function's."""
        if is_a(item, types.CellType):
            return types.CellType, (), (item.cell_contents,), None, None, _fill_cell
        if is_a(item, types.MethodType):
            return types.MethodType, (item.__func__, item.__self__)
        if is_a(item, types.MappingProxyType):
            return types.MappingProxyType, (dict(item),)
        if is_a(item, VALUES):
            return list, (list(item),)
        if not is_a(item, types.FunctionType):
            return NotImplemented
        own = {name: it for name, it in variables_of(item).items() if id(it) in self.bound}
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
            if own.pop(name, cell) is not cell:
                self.bound.add(id(cell))
        names = "__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__"
        state = own, {name: getattr(item, name) for name in names}
        scope = _Globals(item) if own else item.__globals__
        self.copies[id(scope)] = scope
        arguments = item.__code__, scope, item.__name__, None, item.__closure__
        return types.FunctionType, arguments, state, None, None, _fill_function


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, ready: list[Any]) -> None:
        super().__init__(file)
        self.ready = ready

    def persistent_load(self, number: int) -> Any:
        return self.ready[number]


class _Globals(dict):
    """A few names of a function's own, in front of its module's."""

    def __init__(self, function: types.FunctionType) -> None:
        self.module = function.__globals__
        # Imports and class bodies read the dict itself, and never ask __missing__.
        direct = global_names(function.__code__, ("LOAD_NAME",))
        names = (name for name in self.module if name.startswith("__") or name in direct)
        super().__init__({name: self.module[name] for name in names})

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def _fill_cell(cell: Any, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    function.__globals__.update(state[0])
    for name, value in state[1].items():
        setattr(function, name, value)
