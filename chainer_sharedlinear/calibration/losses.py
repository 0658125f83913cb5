"""How far one model's outputs are from the original's: the error that every step uses."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer.backend import get_device_from_array

from ..model.gradients import Seeds
from ..model.outputs import channel_axis, on_host, predictions
from ..model.reach import is_a, reachable
from .variance import Variance

type LossSpec = str | Callable[[Any, Any], chainer.Variable] | None
TEMPERATURE = 4  # softens both distributions, so that the unlikely classes count too


class Loss(ABC):
    """``ours`` and ``theirs`` are what the two models return for one batch."""

    name: str

    def observe(self, theirs: Any) -> None:  # noqa: B027 (most losses have nothing to learn)
        """Learn the scale of the original's outputs."""

    def class_axis(self, y: numpy.ndarray) -> int:
        return channel_axis(y)

    @abstractmethod
    def errors(self, ours: Any, theirs: Any) -> list[tuple[float, int]]:
        """For each output, its mean error and how many values that is the mean of."""

    @abstractmethod
    def for_training(self, ours: Any, theirs: Any) -> chainer.Variable:
        """A form of the error that is easier to minimise."""

    @abstractmethod
    def probe(self, outputs: Any, rng: numpy.random.Generator) -> Seeds:
        """Variables among ``outputs``, each with a random ``g``.

        For a small change in them, the mean of ``(g . change)²`` estimates the error.
        """


def as_loss(spec: LossSpec, model: chainer.Link) -> Loss:
    if callable(spec):
        return UsersLoss(spec)
    # L.Classifier also serves for regression and for sequences, with another loss.
    lossfun = model.lossfun if isinstance(model, L.Classifier) else None
    classifies = getattr(lossfun, "func", lossfun) is F.softmax_cross_entropy
    if spec == "softmax" or (spec is None and classifies):
        return Softmax(1 if classifies else None)
    if spec in ("squared", None):
        return Squared()
    raise ValueError(f"loss must be 'squared', 'softmax' or a function, not {spec!r}")


class _OverOutputs(Loss):
    """The mean over the float outputs. Where the original's is not finite, it is a mask.

    The methods for one output get its number, and the original's values as ``raw``.
    """

    fill: float  # stands in for a mask

    @abstractmethod
    def _error(self, number: int, ours: numpy.ndarray, raw: numpy.ndarray) -> float: ...

    @abstractmethod
    def _for_training(self, number: int, ours: chainer.Variable, raw: numpy.ndarray) -> Any: ...

    @abstractmethod
    def _probe(self, number: int, raw: numpy.ndarray, signs: numpy.ndarray) -> numpy.ndarray: ...

    def errors(self, ours: Any, theirs: Any) -> list[tuple[float, int]]:
        pairs = enumerate(zip(on_host(predictions(ours)), on_host(predictions(theirs))))
        return [(self._error(i, self._filled(y, raw), raw), raw.size) for i, (y, raw) in pairs]

    def for_training(self, ours: Any, theirs: Any) -> chainer.Variable:
        actual, expected = predictions(ours), on_host(required_predictions(theirs))
        shapes = [[y.shape for y in outputs] for outputs in (actual, expected)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"the models' outputs have shapes {shapes[0]} and {shapes[1]}")
        terms, first = [], get_device_from_array(chainer.as_array(actual[0]))
        for number, (y, raw) in enumerate(zip(actual, expected)):
            with chainer.using_device(get_device_from_array(chainer.as_array(y))):
                y = F.cast(y, numpy.promote_types(raw.dtype, "f"))
                if numpy.isinf(raw).any():
                    y = F.where(*y.device.send((numpy.isinf(raw), self._filled(raw, raw))), y)
                term = F.cast(self._for_training(number, y, raw), numpy.float64)
            terms.append(term if term.device == first else F.copy(term, first))
        return F.add(*terms) / len(terms)

    def probe(self, outputs: Any, rng: numpy.random.Generator) -> Seeds:
        ys = required_predictions(outputs)
        return [
            (y, self._probe(number, raw, _signs(raw, rng)) * numpy.isfinite(raw) / len(ys) ** 0.5)
            for number, (y, raw) in enumerate(zip(ys, on_host(ys)))
            if isinstance(y, chainer.Variable)
        ]

    def _filled(self, y: numpy.ndarray, raw: numpy.ndarray) -> numpy.ndarray:
        y = y.astype(numpy.promote_types(raw.dtype, "f"), copy=False)
        return numpy.where(numpy.isfinite(raw), y, y.dtype.type(self.fill))


class Squared(_OverOutputs):
    """The mean over the columns of the squared error over the column's variance."""

    name, fill = "squared error over the outputs' variance", 0

    def __init__(self) -> None:
        self._variances: dict[tuple[int, int], Variance] = {}

    def observe(self, theirs: Any) -> None:
        for number, raw in enumerate(on_host(predictions(theirs))):
            self._variances.setdefault(self._key(number, raw), Variance()).add(raw)

    def _error(self, number: int, ours: numpy.ndarray, raw: numpy.ndarray) -> float:
        scaled = (ours - self._filled(raw, raw)) * self._scale(number, raw)
        return float(numpy.square(scaled).mean(dtype="d"))

    def _for_training(self, number: int, ours: chainer.Variable, raw: numpy.ndarray) -> Any:
        target, scale = ours.device.send((self._filled(raw, raw), self._scale(number, raw)))
        others = tuple(a for a in range(raw.ndim) if a != channel_axis(raw) or raw.ndim == 1)
        errors = F.mean(F.square((ours - target) * scale), others)
        return F.mean(F.log1p(errors))  # a column that hardly varies must not take over

    def _probe(self, number: int, raw: numpy.ndarray, signs: numpy.ndarray) -> numpy.ndarray:
        return signs * (self._scale(number, raw) / raw.size**0.5)

    def _scale(self, number: int, raw: numpy.ndarray) -> numpy.ndarray:
        variance = self._variances.get(self._key(number, raw)) or Variance(raw)
        return numpy.sqrt(variance.weights(raw)).astype(numpy.promote_types(raw.dtype, "f"))

    @staticmethod
    def _key(number: int, y: numpy.ndarray) -> tuple[int, int]:
        return number, y.shape[channel_axis(y)] if y.ndim > 1 else 1


class Softmax(_OverOutputs):
    """The KL divergence between the distributions that the logits stand for, in nats."""

    name, fill = "KL divergence", -1e9

    def __init__(self, axis: int | None) -> None:
        self.axis = axis

    def class_axis(self, y: numpy.ndarray) -> int:
        axis = self.axis or channel_axis(y)
        if y.ndim < 2 or y.shape[axis] < 2:
            raise ValueError(f"'softmax' needs 2 or more logits a sample, not shape {y.shape}")
        return axis

    def _error(self, number: int, ours: numpy.ndarray, raw: numpy.ndarray) -> float:
        log_p, log_q = self._log_softmax(self._filled(raw, raw)), self._log_softmax(ours)
        divergences = (numpy.exp(log_p) * (log_p - log_q)).sum(self.class_axis(raw), "d")
        return float(divergences.mean().clip(0))

    def _for_training(self, number: int, ours: chainer.Variable, raw: numpy.ndarray) -> Any:
        axis, log_p = self.class_axis(raw), self._log_softmax(self._filled(raw, raw) / TEMPERATURE)
        p, log_p = ours.device.send((numpy.exp(log_p), log_p))
        return F.mean((log_p - F.log_softmax(ours / TEMPERATURE, axis)) * p) * raw.shape[axis]

    def _probe(self, number: int, raw: numpy.ndarray, signs: numpy.ndarray) -> numpy.ndarray:
        axis, log_p = (
            self.class_axis(raw),
            self._log_softmax(self._filled(raw, raw) / TEMPERATURE),
        )
        root = numpy.exp(log_p / 2)
        g = root * signs  # the divergence's curvature is diag(p) - p p'
        g -= root * root * g.sum(axis, keepdims=True)
        return g * (raw.shape[axis] / raw.size / 2) ** 0.5

    def _log_softmax(self, logits: numpy.ndarray) -> numpy.ndarray:
        axis = self.class_axis(logits)
        shifted = logits - logits.max(axis, keepdims=True)
        return shifted - numpy.log(numpy.exp(shifted).sum(axis, keepdims=True))


class UsersLoss(Loss):
    name = "loss"

    def __init__(self, function: Callable[[Any, Any], chainer.Variable]) -> None:
        self.function = function

    def errors(self, ours: Any, theirs: Any) -> list[tuple[float, int]]:
        with chainer.no_backprop_mode():
            error = float(self.for_training(ours, theirs).item())
        return [(error, sum(y.size for y in predictions(theirs)) or 1)]

    def for_training(self, ours: Any, theirs: Any) -> chainer.Variable:
        loss = self.function(ours, theirs)
        if not isinstance(loss, chainer.Variable) or loss.size != 1:
            found = f"{type(loss).__name__} of shape {numpy.shape(loss)}"
            raise ValueError(f"loss must return a Variable that holds one number, not a {found}")
        return loss

    def probe(self, outputs: Any, rng: numpy.random.Generator) -> Seeds:
        """The gradient at a small random step, over that step, is about the curvature."""
        held = reachable([outputs], stop=(chainer.Variable, chainer.Link, type))
        ys = required_predictions([item for item in held if is_a(item, chainer.Variable)])
        raws = on_host(ys)
        units = [Variance(raw).weights(raw) ** -0.5 for raw in raws]
        steps = [
            _signs(raw, rng) * numpy.nan_to_num(u, posinf=1) / 10 for raw, u in zip(raws, units)
        ]
        still = {id(y): chainer.Variable(y.array, requires_grad=False) for y in ys}
        moved = {
            id(y): chainer.Variable(y.device.send((raw + step).astype(y.dtype)))
            for y, raw, step in zip(ys, raws, steps)
        }
        with chainer.force_backprop_mode():
            loss = self.for_training(*(copy.deepcopy(outputs, dict(it)) for it in (moved, still)))
        return [
            (y, numpy.nan_to_num(abs(on_host(g)[0] / step / 2) ** 0.5) * _signs(step, rng))
            for y, step, g in zip(ys, steps, chainer.grad([loss], [moved[id(y)] for y in ys]))
            if g is not None
        ]


def required_predictions(outputs: Any) -> list[Any]:
    found = predictions(outputs)
    if not found:
        raise ValueError(
            "the model returns no float array with a value for each sample (a loss will not "
            "do); pass a forward= that returns its predictions"
        )
    return found


def _signs(like: numpy.ndarray, rng: numpy.random.Generator) -> numpy.ndarray:
    return rng.integers(2, size=like.shape, dtype=numpy.int8) * numpy.float32(2) - 1
