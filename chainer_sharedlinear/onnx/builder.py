"""Writes ONNX nodes, in whichever form the opset has for each."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy
import onnx
from onnx import helper

END = 2**63 - 1  # of a slice


class Unsupported(ValueError):
    """Why a function cannot be exported, to follow its name."""


class Builder:
    """Values are passed by name. Axes are never negative, since early opsets forbid that."""

    def __init__(self, opset: int) -> None:
        self.opset, self.scope = opset, "graph"  # the scope begins each node's name
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, numpy.ndarray] = {}
        self._known: dict[Any, Any] = {}  # so that nothing is stored or computed twice

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.op_with_outputs(1, kind, *inputs, **attributes)[0]

    def op_with_outputs(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        if not self.has(kind):
            first = next(it for it in range(self.opset, 99) if _exists(kind, it))
            raise Unsupported(f"it needs opset {first} or later")
        key = count, kind, inputs, repr(attributes)
        if key not in self._known or kind == "Dropout":
            name = f"{self.scope}/{len(self.nodes)}"
            self._known[key] = [f"{name}:{i}" for i in range(count)]
            self.nodes.append(helper.make_node(kind, inputs, self._known[key], name, **attributes))
        return self._known[key]

    def has(self, kind: str) -> bool:
        return _exists(kind, self.opset)

    def constant(self, values: Any, dtype: Any = numpy.int64) -> str:
        array = numpy.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        name = self._known.setdefault(key, f"constant_{len(self.constants)}")
        self.constants[name] = array
        return name

    def cast(self, x: str, target: Any, source: Any = None) -> str:
        if source is not None and source == target:
            return x
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(numpy.dtype(target)))

    def reshape(self, x: str, *shape: int) -> str:
        """A 0 keeps that axis's size."""
        return self.op("Reshape", x, self.constant(shape))

    def transpose(self, x: str, order: Iterable[int]) -> str:
        order = list(map(int, order))
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self._with_axes("Unsqueeze", 13, x, axes)

    def squeeze(self, x: str, *axes: int) -> str:
        return self._with_axes("Squeeze", 13, x, axes)

    def stack(self, xs: Iterable[str], axis: int) -> str:
        return self.op("Concat", *(self.unsqueeze(x, axis) for x in xs), axis=axis)

    def reduce(self, kind: str, x: str, axes: Iterable[int], keepdims: bool = False) -> str:
        since = 13 if kind == "ReduceSum" else 18
        return self._with_axes(kind, since, x, axes, keepdims=int(keepdims))

    def take(self, x: str, indices: Any, axis: int) -> str:
        return self.op("Gather", x, self.constant(indices, numpy.int32), axis=axis)

    def slice(self, x: str, axis: int, start: int, stop: int = END, step: int = 1) -> str:
        if self.opset < 10:
            assert step == 1
            return self.op("Slice", x, starts=[start], ends=[stop], axes=[axis])
        return self.op("Slice", x, *(self.constant([it]) for it in (start, stop, axis, step)))

    def clip(self, x: str, low: float | None, high: float | None, dtype: Any) -> str:
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        if self.opset < 11:
            return self.op("Clip", x, min=float(low), max=float(high))
        return self.op("Clip", x, self.constant(low, dtype), self.constant(high, dtype))

    def pad(
        self,
        x: str,
        pads: Sequence[Sequence[int]],
        dtype: Any,
        value: float = 0,
        mode: str = "constant",
    ) -> str:
        """``pads`` has a pair for each axis."""
        flat = numpy.transpose(pads).ravel().tolist()
        if not any(flat):
            return x
        if self.opset < 11:
            return self.op("Pad", x, pads=flat, value=float(value), mode=mode)
        return self.op("Pad", x, self.constant(flat), self.constant(value, dtype), mode=mode)

    def _with_axes(self, kind: str, since: int, x: str, axes: Iterable[int], **others: Any) -> str:
        """From the opset ``since``, the axes are an input."""
        axes = sorted(map(int, axes))
        if not axes:
            return x
        if self.opset < since:
            return self.op(kind, x, axes=axes, **others)
        return self.op(kind, x, self.constant(axes), **others)


def _exists(kind: str, opset: int) -> bool:
    try:
        return not onnx.defs.get_schema(kind, opset).deprecated
    except onnx.defs.SchemaError:
        return False
