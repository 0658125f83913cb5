"""Running a user's model to look at it, as conversion and export do."""

from __future__ import annotations

import contextlib
import copy
import numbers
from typing import Any, Iterator, Mapping

import chainer
import numpy

HOST = chainer.backend.CpuDevice()


@contextlib.contextmanager
def trial_run(model: chainer.Link, train: bool = False) -> Iterator[None]:
    """Afterwards, each link has the attributes that it had, such as an LSTM's state."""
    states = [(vars(link), _snapshot(vars(link))) for link in model.links()]
    try:
        dynamic = chainer.using_config("use_static_graph", False)  # a replay calls no links
        with chainer.using_config("train", train), dynamic, _Unreported():
            yield
    finally:
        for attributes, (values, contents) in states:
            attributes.clear()
            attributes.update(values)
            for name, content in contents.items():
                values[name].clear()
                (values[name].extend if isinstance(content, list) else values[name].update)(content)


def flatten(outputs: Any) -> list[Any]:
    """The variables, arrays and numbers in whatever a model returns."""
    if isinstance(getattr(outputs, "params", None), (tuple, dict)):  # such as a distribution
        outputs = outputs.params
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    if isinstance(outputs, (list, tuple)):
        return [leaf for output in outputs for leaf in flatten(output)]
    leaves = (chainer.Variable, numbers.Number, *chainer.get_array_types())
    return [outputs] if isinstance(outputs, leaves) else []


def on_host(outputs: Any) -> list[numpy.ndarray]:
    arrays = map(chainer.as_array, flatten(outputs))
    return [numpy.asarray(a if numpy.isscalar(a) else HOST.send(a)) for a in arrays]


def _snapshot(attributes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    containers = {name: a for name, a in attributes.items() if type(a) in (list, dict, set)}
    return dict(attributes), {name: copy.copy(a) for name, a in containers.items()}


class _Unreported(chainer.Reporter):
    """Keeps a trial out of the log, when it is made from inside a ``Trainer``."""

    def report(self, values: object, observer: object = None) -> None:
        pass
