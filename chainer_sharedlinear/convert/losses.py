"""How far a small model's outputs are from the original's."""

from __future__ import annotations

import functools
from typing import Any, Callable, Union

import chainer
import chainer.functions as F
import chainer.links as L

from ..trial import flatten

Loss = Callable[[Any, Any], chainer.Variable]
LossSpec = Union[str, Loss, None]
TEMPERATURE = 4  # softens both distributions, so that the unlikely classes count too


def as_loss(spec: LossSpec, model: chainer.Link) -> Loss:
    if callable(spec):
        return spec
    is_classifier = isinstance(model, L.Classifier)
    if spec is None:
        # L.Classifier also serves for regression, with another loss.
        lossfun = getattr(model.lossfun, "func", model.lossfun) if is_classifier else None
        spec = "softmax" if lossfun is F.softmax_cross_entropy else "squared"
    if spec == "squared":
        return functools.partial(_over_outputs, F.mean_squared_error)
    if spec == "softmax":
        divergence = functools.partial(_divergence, axis=1 if is_classifier else -1)
        return functools.partial(_over_outputs, divergence)
    raise ValueError(f"loss must be 'squared', 'softmax' or a function, not {spec!r}")


def _over_outputs(loss: Loss, ours: Any, theirs: Any) -> chainer.Variable:
    """The mean of ``loss`` over the float outputs. Scalars are left out: they are summaries."""
    actual, expected = _tensors(ours), _tensors(theirs)
    if not expected:
        raise ValueError(
            "the model returns no float array with a value for each sample (a loss will not do); "
            "pass a forward= that returns its predictions"
        )
    shapes = [[y.shape for y in outputs] for outputs in (actual, expected)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the models' outputs have shapes {shapes[0]} and {shapes[1]}")
    return F.add(*map(loss, actual, expected)) / len(expected)


def _tensors(outputs: Any) -> list[Any]:
    tensors = [y for y in flatten(outputs) if getattr(y, "ndim", 0) and y.dtype.kind == "f"]
    return [F.cast(y, "float32") if y.dtype == "float16" else y for y in tensors]


def _divergence(ours: Any, theirs: Any, axis: int) -> chainer.Variable:
    if theirs.ndim < 2 or theirs.shape[axis] < 2:
        raise ValueError(f"'softmax' needs 2 or more logits a sample, not shape {theirs.shape}")
    log_q, log_p = (F.log_softmax(y / TEMPERATURE, axis % y.ndim) for y in (ours, theirs))
    return F.mean(F.exp(log_p) * (log_p - log_q)) * theirs.shape[axis]
