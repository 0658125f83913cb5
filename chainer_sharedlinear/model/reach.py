"""What a Python object can reach: through attributes, containers, closures and global names."""

import contextlib
import dis
import functools
import gc
import inspect
import io
import logging
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import chainer
import numpy

ATOMS = {str, bytes, int, float, bool, type(None)}
# Through these, everything in the process can be reached.
DEAD_ENDS = (
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    io.IOBase,
    logging.Logger,
    chainer.variable.VariableNode,
)
UNUSED_LATER = ("__init__", "__annotate_func__")  # functions that a finished instance never runs
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def reachable(
    roots: Iterable[Any], stop: type | tuple[type, ...] = (), seen: set[int] | None = None
) -> Iterator[Any]:
    """Each object once, nearest first. Those of the types in ``stop`` are not looked into."""
    seen, queue = set() if seen is None else seen, list(roots)
    for item in queue:
        if id(item) not in seen:
            seen.add(id(item))
            yield item
            if not is_a(item, stop):
                queue += references(item)


def leading_to(targets: Iterable[Any], objects: Iterable[Any]) -> set[int]:
    """The ids of ``targets``, and of those ``objects`` from which one of them can be reached."""
    holders: dict[int, list[int]] = {}
    for item in objects:
        for held in references(item):
            holders.setdefault(id(held), []).append(id(item))
    queue = list(map(id, targets))
    for key in queue:
        queue += holders.pop(key, ())
    return set(queue)


def references(item: Any) -> list[Any]:
    held: Iterable[Any]
    if is_a(item, types.FunctionType):
        held = [*variables_of(item).values(), item.__defaults__, item.__kwdefaults__, vars(item)]
    elif is_a(item, type):
        held = members_of(item).values() if not _is_installed(item) else ()
    elif is_a(item, chainer.Variable):
        held = [item.raw_array]
    elif is_a(item, numpy.ndarray):
        held = item.flat if item.dtype == object else ()
    elif is_a(item, types.GeneratorType):
        held = inspect.getgeneratorlocals(item).values()
    elif is_a(item, weakref.ref):
        held = [item()]
    elif is_a(item, DEAD_ENDS) or (type(item) is dict and "__builtins__" in item):
        held = ()
    else:
        held = [*gc.get_referents(item), type(item)]
    return [value for value in held if type(value) not in ATOMS]


def is_a(item: object, kind: type | tuple[type, ...]) -> bool:
    """Unlike ``isinstance``, this is not taken in by a proxy, and runs none of its code."""
    return issubclass(type(item), kind)


def variables_of(function: Any) -> dict[str, Any]:
    """What a function uses from outside: its closure, and the globals that it names."""
    found = {}
    for name in () if _is_installed(function) else global_names(function.__code__):
        with contextlib.suppress(KeyError):
            found[name] = function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def members_of(kind: type) -> dict[str, Any]:
    """What a finished instance can use of its class: the methods, and the values they name."""
    members = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    methods = {
        name: value
        for name, value in members.items()
        if name not in UNUSED_LATER and (callable(value) or hasattr(type(value), "__get__"))
    }
    codes = [method.__code__ for method in methods.values() if is_a(method, types.FunctionType)]
    named = {name for code in codes for part in nested_code(code) for name in part.co_names}
    return {name: value for name, value in members.items() if name in methods or name in named}


@functools.lru_cache(1024)
def global_names(
    code: types.CodeType, instructions: tuple[str, ...] = ("LOAD_GLOBAL", "LOAD_NAME")
) -> set[str]:
    """The globals that ``code`` uses. Its ``co_names`` would mix them with attributes."""
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname in instructions}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """``code``, and that of the lambdas, comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _is_installed(definition: Any) -> bool:
    """Whether a function or class is a library's, whose globals hold no user's model."""
    name = str(getattr(definition, "__module__", None))
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_ours = name.partition(".")[0] in ("chainer_sharedlinear", *sys.builtin_module_names)
    return name != "__main__" and (
        is_ours or "-packages" in file or file.startswith(STANDARD_LIBRARY)
    )
