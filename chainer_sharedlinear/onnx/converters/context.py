"""What a converter works with.

A converter is called as ``converter(context, function, *inputs)``, and returns the name of each
output. It raises ``Unsupported`` for arguments that it cannot express.
"""

from collections.abc import Callable
from typing import Any

import numpy

from ...model.outputs import on_host
from ..codes import Factors
from ..parameters import Parameters
from ..sizes import SizedBuilder, Value

CONVERTERS: dict[str, Callable[..., Any]] = {}  # by the name of the function's class


def converts[Converter: Callable[..., Any]](*kinds: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(kinds, converter))
        return converter

    return register


class Context(SizedBuilder):
    twin: Any  # the function's counterpart in the trace at other sizes
    results: list[Any]  # a nameless Value for each of its outputs that is used

    def __init__(self, opset: int, parameters: Parameters) -> None:
        super().__init__(opset)
        self.parameters = parameters
        self.inputs: dict[int, Value] = {}  # by the ids of their arrays
        self.factors: dict[str, Factors] = {}  # of the clustered matrices, by their names
        self.poolings: list[tuple[Any, Callable[[], str]]] = []  # their indices, and a builder

    @property
    def result(self) -> Value:
        return self.results[0]

    def array(self, array: Any, dtype: Any = None) -> str:
        """An array or a number that a function was given. It may be an input or a parameter."""
        name: str | None = self.inputs.get(id(array))
        if name is None and numpy.ndim(array):
            name, factors = self.parameters.value(self, array)
            if name and factors:
                self.factors[name] = factors
        if name is None:
            (array,) = on_host(array)
            return self.constant(array, dtype or array.dtype)
        return self.cast(name, dtype or array.dtype, array.dtype)

    def with_number(self, kind: str, x: str, number: float) -> str:
        """An operation with a constant of the result's dtype."""
        return self.op(kind, x, self.constant(number, self.result.dtype))

    def along(self, x: str, count: int, first: int, ndim: int) -> str:
        """``x``, which has ``count`` axes, made to broadcast along those from ``first`` on."""
        return self.unsqueeze(x, *range(count, ndim - first)) if count else x

    def equals(self, indices: str, values: Any, dtype: Any) -> str:
        """1 where they are equal, and 0 elsewhere."""
        narrow = self.cast(indices, numpy.int32), self.constant(values, numpy.int32)
        return self.cast(self.op("Equal", *narrow), dtype)

    def without_ignored(self, labels: str, ignored: int, dtype: Any) -> tuple[str, str]:
        """The labels with 0 for each ignored one, and in ``dtype``, a 1 for each of the others."""
        kept = self.op("Sub", self.constant(1, "i4"), self.equals(labels, ignored, "i4"))
        return self.op("Mul", self.cast(labels, "i4"), kept), self.cast(kept, dtype)

    def picked(self, x: str, like: Value, labels: str, dtype: Any) -> str:
        """From the second axis of ``x``, whose shape is ``like``'s. A label may be negative."""
        column, count = self.unsqueeze(labels, 1), like.shape[1]
        if self.has("GatherElements"):
            return self.squeeze(self.op("GatherElements", x, column, axis=1), 1)
        classes = numpy.arange(count).reshape(-1, *[1] * (like.ndim - 2))
        hits = self.op(
            "Add", *(self.equals(column, it, dtype) for it in (classes, classes - count))
        )
        largest = float(numpy.finfo(dtype).max)  # since zero times infinity is NaN
        return self.reduce(
            "ReduceSum", self.op("Mul", self.clip(x, -largest, largest, dtype), hits), [1]
        )
