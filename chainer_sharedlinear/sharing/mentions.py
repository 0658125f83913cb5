"""Finds functions that name both a link and ``W``, and so may read that link's weights.

This is only a hint, for code that cannot be run. ``stand_ins`` has the proof for code that can.
"""

import types
from collections.abc import Container, Iterator, Sequence
from typing import Any

import chainer

from ..model.eligibility import Obstacles
from ..model.reach import is_a, nested_code, variables_of
from ..model.walk import attributes, paths_of

RUN = ("forward", "__call__")  # the methods that a run on samples has checked


def possible_reads(
    model: chainer.Link, links: Sequence[chainer.Link], besides: Container[str] = ()
) -> Obstacles:
    """Methods whose names are in ``besides`` are passed over."""
    found: Obstacles = {}
    for owner in paths_of(model) if links else ():
        for name, function in _functions(owner):
            names = _names(function)
            if name in besides or "W" not in names:
                continue
            held = list(variables_of(function).values())
            for path, link in owner.namedlinks():
                steps = {step for step in path.split("/")[1:] if not step.isdigit()} - {""}
                if (steps and steps <= names) or any(link is it for it in held):
                    where = f"{type(owner).__name__}.{name}"
                    found.setdefault(link, f"{where} names both it and W, so it may read its W")
    return {link: found[link] for link in links if link in found}


def _functions(owner: chainer.Link) -> Iterator[tuple[str, Any]]:
    members = [vars(kind) for kind in type(owner).__mro__ if not _is_chainers(kind)]
    for name, value in (item for it in (attributes(owner), *members) for item in it.items()):
        parts = value if is_a(value, (list, tuple)) else [value]  # a Sequential's layers
        for part in parts:
            function = part.fget if is_a(part, property) else part
            if name != "__init__" and is_a(function, types.FunctionType):
                yield name, function


def _names(function: Any) -> set[Any]:
    """Its own, and those of the user's functions that it calls."""
    helpers = [it for it in variables_of(function).values() if is_a(it, types.FunctionType)]
    own = (it for it in (function, *helpers) if it is function or not _is_chainers(it))
    codes = [code for it in own for code in nested_code(it.__code__)]
    return {it for code in codes for it in code.co_names + code.co_consts if isinstance(it, str)}


def _is_chainers(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in ("chainer", "chainer_sharedlinear")
