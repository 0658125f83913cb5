"""A model and its example input, as a function from a list of arrays to a list of outputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import chainer
import numpy

from ..checks import Attempt, one_line
from ..model.arguments import TENSORS, predictor, with_dicts
from ..model.outputs import leaves, on_host
from ..model.running import Batch, Runner

type Arrays = list[numpy.ndarray]
type Shape = tuple[int | str | None, ...]  # a name or None stands for any size


class ModelFails(ValueError):
    """The model itself does not take some inputs."""


class Example:
    def __init__(
        self, model: chainer.Link, x: Any, input_names: Any, output_names: Any, train: bool
    ) -> None:
        model, x = predictor(model, tuple(x) if isinstance(x, list) else with_dicts(x))
        self.keys, self.runner = (
            list(x) if isinstance(x, dict) else None,
            Runner(model, None, train=train),
        )
        self.model, self.train = self.runner.model, train
        parts = list(x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else [x])
        for part in parts:
            if not isinstance(part, TENSORS):
                raise ValueError(f"x must be arrays or Variables, not a {type(part).__name__}")
        self.arrays = on_host(parts)
        self.devices = [chainer.backend.get_device_from_array(chainer.as_array(a)) for a in parts]
        default = [f"Input_{i}" for i in range(len(parts))]
        self.input_names = (
            _names(with_dicts(input_names), self.keys, len(parts), "input_names") or default
        )
        self._output_names = with_dicts(output_names)

    def variables(self, inputs: Arrays) -> list[chainer.Variable]:
        """Copies, on the example's devices."""
        return [chainer.Variable(it.send(a.copy())) for it, a in zip(self.devices, inputs)]

    def call(self, x: Sequence[chainer.Variable]) -> Any:
        return self.model(*x) if self.keys is None else self.model(**dict(zip(self.keys, x)))

    @contextlib.contextmanager
    def trial(self, inputs: Arrays, backprop: Any = False) -> Iterator[None]:
        """For calls of the model on ``inputs``. Recomputing changes no statistics."""
        with (
            self.runner.prepared(Batch(None), backprop),
            chainer.using_config("in_recomputing", self.train),
            numpy.errstate(all="ignore"),
            Attempt() as attempt,
        ):
            yield
        if attempt.failed:
            shapes, cause = [a.shape for a in inputs], one_line(attempt.error)
            message = f"the model fails on inputs of shapes {shapes} ({cause})"
            raise ModelFails(message) from attempt.error

    def outputs(self, inputs: Arrays, calls: int = 1) -> list[numpy.ndarray]:
        """Those of the last of several calls in a row."""
        with self.trial(inputs):
            outputs = [self.call(self.variables(inputs)) for _ in range(calls)][-1]
        return [y.copy() for y in on_host(outputs)]

    def output_names(self, outputs: Any) -> tuple[list[str] | None, list[int]]:
        """The user's name for each of the model's outputs, and their order in the file."""
        count, given = len(leaves(outputs)), self._output_names
        keys = list(outputs) if isinstance(outputs, Mapping) and len(outputs) == count else None
        names = _names(given, keys, count, "output_names")
        is_listed = names and isinstance(given, (list, tuple))
        return names, list(map(names.index, given) if names and is_listed else range(count))

    def shapes(self, given: Any) -> list[Shape]:
        """From an ``input_shapes`` argument."""
        if isinstance(given, Mapping) and given.keys() == set(self.keys or ()):
            given = [given[key] for key in self.keys or ()]
        elif isinstance(given, tuple) and not any(isinstance(it, (list, tuple)) for it in given):
            given = [given]
        shapes = [tuple(it) for it in given if isinstance(it, (list, tuple))]
        if len(shapes) != len(self.arrays) or not all(map(_fits, shapes, self.arrays)):
            actual = [a.shape for a in self.arrays]
            raise ValueError(f"input_shapes is {given}, but the inputs have shapes {actual}")
        return shapes


def free_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size is None or isinstance(size, str)]


def _fits(shape: Shape, a: numpy.ndarray) -> bool:
    fixed = (axis for axis in range(len(shape)) if axis not in free_axes(shape))
    return len(shape) == a.ndim and all(shape[axis] == a.shape[axis] for axis in fixed)


def _names(given: Any, keys: list[Any] | None, count: int, option: str) -> list[str] | None:
    """One for each value. A list of names may give no value another one's key."""
    if not given:
        return None
    if isinstance(given, dict) and given.keys() == set(keys or ()):
        given = [given[key] for key in keys or ()]
    elif keys and isinstance(given, (list, tuple)):
        if len(given) == count and set(given) == set(keys):
            return keys
        if any(name != key and name in keys for name, key in zip(given, keys)):
            raise ValueError(
                f"{option} is {given}, which would give a value another one's key, of {keys}; "
                "pass a dict from each key to its name"
            )
    names = [given] if isinstance(given, str) else list(given)
    if isinstance(given, dict) or len(set(names)) != count or len(names) != count:
        raise ValueError(f"{option} is {given!r}, but it takes {count} names for {keys or 'them'}")
    return names
