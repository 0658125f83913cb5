"""How far one model's outputs are from the original's: the error that every step uses."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer.backend import get_device_from_array

from ..checks import Attempt
from ..model.gradients import Seeds
from ..model.outputs import channel_axis, on_host, predictions
from ..model.reach import is_a, reachable
from .variance import Reading, Variance

type LossSpec = str | Callable[[Any, Any], chainer.Variable] | None
TEMPERATURE = 4  # softens both distributions, so that the unlikely classes count too
# The temperatures of a divergence's guards, and their factors. Softening by T spreads a boundary
# over T times the samples, and each counts 1 / T² as much. Small logits lose more, and early.
GUARDS = {2: 3, TEMPERATURE: TEMPERATURE}
FEWEST_ROWS = 16  # that show a variance along an axis that is not the likely one


class Errors(NamedTuple):
    """One output's errors in one batch. Each is an array, with the mean for each of its rows.

    The error is the worst of the ``readings``. A classifier's comes from the few samples near a
    boundary, of which a small set or its training set may have none. So its bound must also cover
    the ``guards``, which soften the outputs until samples further away count too.
    """

    readings: dict[Any, numpy.ndarray]
    guards: dict[Any, numpy.ndarray]
    rows: int
    size: int  # its number of values


class Loss(ABC):
    """``ours`` and ``theirs`` are what the two models return for one batch."""

    name: str

    def observe(self, theirs: Any) -> None:  # noqa: B027 (most losses have nothing to learn)
        """Learn the scale of the original's outputs."""

    def class_axis(self, y: numpy.ndarray) -> int:
        return channel_axis(y)

    @abstractmethod
    def errors(self, ours: Any, theirs: Any) -> list[Errors]:
        """For each output."""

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
    def _errors(self, number: int, ours: numpy.ndarray, raw: numpy.ndarray) -> Errors: ...

    @abstractmethod
    def _for_training(self, number: int, ours: chainer.Variable, raw: numpy.ndarray) -> Any: ...

    @abstractmethod
    def _probe(
        self, number: int, raw: numpy.ndarray, rng: numpy.random.Generator
    ) -> numpy.ndarray: ...

    def errors(self, ours: Any, theirs: Any) -> list[Errors]:
        pairs = enumerate(zip(on_host(predictions(ours)), on_host(predictions(theirs))))
        return [self._errors(i, self._filled(y, raw), raw) for i, (y, raw) in pairs]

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
            (y, self._probe(number, raw, rng) * numpy.isfinite(raw) / len(ys) ** 0.5)
            for number, (y, raw) in enumerate(zip(ys, on_host(ys)))
            if isinstance(y, chainer.Variable)
        ]

    def _filled(self, y: numpy.ndarray, raw: numpy.ndarray) -> numpy.ndarray:
        y = y.astype(numpy.promote_types(raw.dtype, "f"), copy=False)
        finite = numpy.isfinite(raw)
        return y if finite.all() else numpy.where(finite, y, y.dtype.type(self.fill))


class Squared(_OverOutputs):
    """The mean over the columns of the squared error over the column's variance.

    Nothing says which axis has the columns, nor whether a row holds logits, whose common offset
    would inflate the variance. So each output is read in all of those ways.
    """

    name, fill = "squared error over the outputs' variance", 0

    def __init__(self) -> None:
        self._variances: dict[tuple[int, ...], Variance] = {}
        self._not_probabilities: set[int] = set()

    def observe(self, theirs: Any) -> None:
        for number, raw in enumerate(on_host(predictions(theirs))):
            for axis, key in self._keys(number, raw).items():
                self._variances.setdefault(key, Variance(axis)).add(raw)
            if not 0 <= raw.min() <= raw.max() <= 1:
                self._not_probabilities.add(number)

    def _errors(self, number: int, ours: numpy.ndarray, raw: numpy.ndarray) -> Errors:
        change, readings = ours - self._filled(raw, raw), self._readings(number, raw)
        errors = {(it.axis, it.shares is None): _mean_squares(it(change)) for it in readings}
        guards: dict[Any, numpy.ndarray] = errors
        if number not in self._not_probabilities:
            typical = numpy.mean(readings[0].scale ** -2.0) ** 0.5
            softened = (_softened(ours, raw.dtype) - _softened(raw, raw.dtype)) / typical
            guards = {"softened": TEMPERATURE * _mean_squares(softened)}
        return Errors(errors, guards, len(raw), raw.size)

    def _for_training(self, number: int, ours: chainer.Variable, raw: numpy.ndarray) -> Any:
        change, terms = ours - ours.device.send(self._filled(raw, raw)), []
        for axis, scale, shares in self._readings(number, raw):
            scale, shares = ours.device.send((scale, shares))
            mean = 0 if shares is None else F.sum(change * shares, axis, keepdims=True)
            others = tuple(a for a in range(raw.ndim) if a != axis or raw.ndim == 1)
            errors = F.mean(F.square((change - mean) * scale), others)
            terms.append(F.mean(F.log1p(errors)))  # a column that hardly varies must not take over
        return F.add(*terms) / len(terms)

    def _probe(self, number: int, raw: numpy.ndarray, rng: numpy.random.Generator) -> Any:
        readings = self._readings(number, raw)
        total = sum(it.adjoint(_signs(raw, rng)) for it in readings)
        return total / (raw.size * len(readings)) ** 0.5

    def _readings(self, number: int, raw: numpy.ndarray) -> list[Reading]:
        keys = self._keys(number, raw).items()
        likely, *others = (self._variances.get(key) or Variance(axis, raw) for axis, key in keys)
        seen = [likely, *(it for it in others if it.rows >= FEWEST_ROWS)]
        return [reading for it in seen for reading in it.readings(raw)]

    @staticmethod
    def _keys(number: int, y: numpy.ndarray) -> dict[int, tuple[int, ...]]:
        """For each axis that may have the columns, the likeliest first."""
        axes = (channel_axis(y), 1, y.ndim - 1) if y.ndim > 1 else (0,)
        return {axis: (number, axis, y.shape[axis] if axis else 1) for axis in axes}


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

    def _errors(self, number: int, ours: numpy.ndarray, raw: numpy.ndarray) -> Errors:
        theirs = self._filled(raw, raw)
        guards = {t: by * self._divergences(ours / t, theirs / t) for t, by in GUARDS.items()}
        return Errors({0: self._divergences(ours, theirs)}, guards, len(raw), raw.size)

    def _divergences(self, ours: numpy.ndarray, theirs: numpy.ndarray) -> numpy.ndarray:
        log_p, log_q = self._log_softmax(theirs), self._log_softmax(ours)
        divergences = (numpy.exp(log_p) * (log_p - log_q)).sum(self.class_axis(theirs), "d")
        return divergences.reshape(len(theirs), -1).mean(1).clip(0)

    def _for_training(self, number: int, ours: chainer.Variable, raw: numpy.ndarray) -> Any:
        axis, log_p = self.class_axis(raw), self._log_softmax(self._filled(raw, raw) / TEMPERATURE)
        p, log_p = ours.device.send((numpy.exp(log_p), log_p))
        return F.mean((log_p - F.log_softmax(ours / TEMPERATURE, axis)) * p) * raw.shape[axis]

    def _probe(self, number: int, raw: numpy.ndarray, rng: numpy.random.Generator) -> numpy.ndarray:
        axis, log_p = self.class_axis(raw), self._log_softmax(self._filled(raw, raw) / TEMPERATURE)
        root = numpy.exp(log_p / 2)
        g = root * _signs(raw, rng)  # the divergence's curvature is diag(p) - p p'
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

    def errors(self, ours: Any, theirs: Any) -> list[Errors]:
        with chainer.no_backprop_mode():
            error = self.for_training(ours, theirs).item()
            guards = {0: numpy.array([error])}
            for t, by in GUARDS.items():
                with Attempt():  # it may be a divergence of logits
                    softened = self.for_training(_divided(ours, t), _divided(theirs, t)).item()
                    # It may also ignore the outputs' scale, or be undefined at another.
                    if math.isfinite(softened) and not math.isclose(softened, error, rel_tol=0.01):
                        guards[t] = numpy.array([by * softened])
        size = sum(y.size for y in predictions(theirs)) or 1
        return [Errors({0: guards[0]}, guards, 1, size)]

    def for_training(self, ours: Any, theirs: Any) -> chainer.Variable:
        loss = self.function(ours, theirs)
        if not isinstance(loss, chainer.Variable) or loss.size != 1:
            found = f"{type(loss).__name__} of shape {numpy.shape(loss)}"
            raise ValueError(f"loss must return a Variable that holds one number, not a {found}")
        return loss

    def probe(self, outputs: Any, rng: numpy.random.Generator) -> Seeds:
        """The gradient at a small random step, over that step, is about the curvature."""
        ys = required_predictions(_variables_in(outputs))
        raws = on_host(ys)
        units = [1 / Variance(channel_axis(raw), raw).readings(raw)[0].scale for raw in raws]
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


def _variables_in(outputs: Any) -> list[chainer.Variable]:
    held = reachable([outputs], stop=(chainer.Variable, chainer.Link, type))
    return [item for item in held if is_a(item, chainer.Variable)]


def _divided(outputs: Any, temperature: float) -> Any:
    """With each prediction in them divided by the temperature."""
    divided = {id(y): y / temperature for y in predictions(_variables_in(outputs))}
    return copy.deepcopy(outputs, divided)


def _softened(p: numpy.ndarray, dtype: numpy.dtype) -> numpy.ndarray:
    """As if their logits were divided by the temperature. Near 1, probabilities are coarse."""
    p = p.astype("d").clip(0, 1 - 16 * float(numpy.finfo(dtype).eps))
    return 1 / (1 + (1 / p - 1) ** (1 / TEMPERATURE))


def _mean_squares(a: numpy.ndarray) -> numpy.ndarray:
    return numpy.square(a).reshape(len(a), -1).mean(1, "d")


def _signs(like: numpy.ndarray, rng: numpy.random.Generator) -> numpy.ndarray:
    return rng.integers(2, size=like.shape, dtype=numpy.int8) * numpy.float32(2) - 1
