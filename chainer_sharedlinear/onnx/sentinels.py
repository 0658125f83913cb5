"""Finds the numbers that a model compares its inputs with, such as a padding id, by running it."""

import contextlib
import operator
from typing import Any

import chainer
import numpy

from ..model.outputs import on_host
from .example import Arrays, Example, ModelFails

EQUALITIES = {"eq": numpy.equal, "ne": numpy.not_equal}
ORDERINGS = {
    "lt": numpy.less,
    "le": numpy.less_equal,
    "gt": numpy.greater,
    "ge": numpy.greater_equal,
}
TESTS = {numpy.isnan: numpy.nan, numpy.isfinite: numpy.nan, numpy.isinf: numpy.inf}
MOST_VALUES = 8  # that are noted from one comparison


def compared_with(example: Example, inputs: Arrays) -> list[list[float]]:
    """For each input. A threshold gives a number on either side of it too."""
    found: list[list[float]] = [[] for _ in inputs]
    x = example.variables(inputs)
    tolerant = contextlib.suppress(ModelFails)  # it may insist on a plain array
    with tolerant, example.trial(inputs):
        spies = [it.array.view(type=_spy(type(it.array), notes)) for it, notes in zip(x, found)]
        example.call(list(map(chainer.Variable, spies)))
    return found


def _spy(base: type, notes: list[float]) -> type:
    """An array class that notes what it is compared with. So do its slices, copies and ``abs``."""

    def plain(a: Any) -> Any:
        return a.view(type=base) if isinstance(a, spy) else a

    def note(other: Any, is_threshold: bool = False) -> None:
        values = [value for a in on_host(plain(other)) for value in numpy.unique(a).tolist()]
        for value in values[:MOST_VALUES]:
            notes.extend([value, value - 1, value + 1, -value - 1] if is_threshold else [value])

    def comparison(name: str) -> Any:
        def compare(self: Any, other: Any) -> Any:
            note(other, name in ORDERINGS)
            return getattr(operator, name)(plain(self), plain(other))

        return compare

    def ufunc(self: Any, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if function in TESTS:
            note(TESTS[function])
        elif function in (*EQUALITIES.values(), *ORDERINGS.values()):
            note([it for it in inputs if it is not self], function in ORDERINGS.values())
        if "out" in options:
            options["out"] = tuple(map(plain, options["out"]))
        result = getattr(function, method)(*map(plain, inputs), **options)
        return result.view(type=spy) if function is numpy.absolute and result.ndim else result

    def other_function(self: Any, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is numpy.isin and len(args) > 1:
            note(args[1])
        return numpy.ndarray.__array_function__(self, function, types, args, options)

    members = {f"__{name}__": comparison(name) for name in (*EQUALITIES, *ORDERINGS)}
    if base is numpy.ndarray:  # CuPy's functions ask no subclass
        members.update(__array_ufunc__=ufunc, __array_function__=other_function)
    spy: Any = type("Spy", (base,), members)
    return spy
