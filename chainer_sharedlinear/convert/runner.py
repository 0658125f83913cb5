"""Calls a model, or a variant of it, on the user's samples."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Optional

import chainer
import chainer.links as L
import numpy

from ..trial import trial_run
from .samples import as_samples, map_arguments
from .swap import Swaps, clone

Forward = Optional[Callable[[Any, Any], Any]]
PROBE_BATCHES = 5


class Runner:
    """Knows the samples, and how the model is called on a batch of them."""

    def __init__(self, x: Any, forward: Forward) -> None:
        if forward is not None and not callable(forward):
            raise TypeError(f"forward must be a function of a model and a batch, not {forward!r}")
        self.samples, self.forward = as_samples(x), forward

    def probe(self) -> list[Any]:
        """A few batches on which to compare models."""
        return list(itertools.islice(self.samples.batches(), PROBE_BATCHES))

    def bind(
        self, model: chainer.Link, swaps: Swaps | None = None, train: bool = False
    ) -> BoundModel:
        """A working copy of ``model``. In test mode it uses the original's parameters."""
        return BoundModel(self, clone(model, swaps or {}, share_params=not train), train)


class BoundModel:
    """A function from a batch to a model's outputs. Every call starts from the same state."""

    def __init__(self, runner: Runner, model: chainer.Link, train: bool) -> None:
        self.runner, self.model, self.train = runner, model, train
        self.lazy = {path: param for path, param in model.namedparams() if param.array is None}
        first, *others = [param.device for param in model.params(False)] or [model.device]
        self.device = first if all(other == first for other in others) else None

    def __call__(self, batch: Any, backprop: bool = False) -> Any:
        forward = self.runner.forward or self._call
        device = chainer.using_device(self.device or self.model.device)
        mode = chainer.using_config("enable_backprop", backprop)
        with trial_run(self.model, self.train), device, mode:
            outputs = forward(self.model, batch)
        untrained = [path for path, param in self.lazy.items() if param.array is not None]
        if untrained:
            raise ValueError(f"the model is not trained: {untrained} are uninitialised")
        return outputs

    def _call(self, model: chainer.Link, batch: Any) -> Any:
        try:
            x = map_arguments(self._send, self.runner.samples.collate(batch))
            if is_classifier(model):
                model, x = model.predictor, _without_labels(x, model.label_key)
            return model(**x) if isinstance(x, dict) else model(*x if type(x) is tuple else [x])
        except MemoryError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"the model does not run on x ({type(error).__name__}: {cause}); "
                f"{self.runner.samples.advice}, pass forward=lambda model, batch: ..."
            ) from error

    def _send(self, part: Any) -> Any:
        array = chainer.as_array(part)
        if self.device and self.device.xp is not numpy and isinstance(array, numpy.ndarray):
            return self.device.send(array)
        return part


def is_classifier(model: chainer.Link) -> bool:
    """Whether the model only adds a loss to its ``predictor``."""
    return isinstance(model, L.Classifier) and all(
        getattr(type(model), name) is getattr(L.Classifier, name)
        for name in ("__call__", "forward")
    )


def _without_labels(x: Any, key: int | str) -> Any:
    """Labels are optional: a single argument is the input."""
    if isinstance(x, dict):
        return {name: part for name, part in x.items() if name != key}
    if isinstance(x, tuple) and len(x) > 1 and isinstance(key, int):
        return tuple(part for i, part in enumerate(x) if i != key % len(x))
    return x
