"""Whatever a model returns, as arrays."""

import numbers
from collections.abc import Mapping
from typing import Any

import chainer
import numpy
from chainer.backends import cuda

from ..checks import HOST

ARRAYS = (numpy.ndarray, cuda.ndarray)
NUMERIC = (chainer.Variable, numbers.Number, numpy.bool_, *ARRAYS)


def leaves(outputs: Any) -> list[Any]:
    """The things in nested tuples, lists, dicts and distributions."""
    if isinstance(getattr(outputs, "params", None), (tuple, dict)):
        outputs = outputs.params
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    if isinstance(outputs, (list, tuple)):
        return [leaf for output in outputs for leaf in leaves(output)]
    return [] if outputs is None else [outputs]


def flatten(outputs: Any) -> list[Any]:
    """The variables, arrays and numbers among the leaves."""
    return [leaf for leaf in leaves(outputs) if isinstance(leaf, NUMERIC)]


def is_prediction(leaf: Any) -> bool:
    """Whether a leaf holds floats for each sample. A scalar is a summary, such as a loss."""
    return bool(flatten([leaf])) and getattr(leaf, "ndim", 0) > 0 and leaf.dtype.kind == "f"


def predictions(outputs: Any) -> list[Any]:
    return [leaf for leaf in leaves(outputs) if is_prediction(leaf) and leaf.size]


def on_host(outputs: Any) -> list[numpy.ndarray]:
    arrays = map(chainer.as_array, flatten(outputs))
    return [numpy.asarray(a if numpy.isscalar(a) else HOST.send(a)) for a in arrays]


def channel_axis(y: Any) -> int:
    """Chainer's images have their channels first, and its sequences have theirs last."""
    return 1 if y.ndim > 3 else y.ndim - 1


def as_columns(y: numpy.ndarray, axis: int | None = None) -> numpy.ndarray:
    """A column for each channel, or each place along ``axis``, in float32 or better."""
    if y.ndim < 2 or not y.size:
        y = y.reshape(-1, 1)
    else:
        y = numpy.moveaxis(y, channel_axis(y) if axis is None else axis, -1)
    return y.reshape(-1, y.shape[-1]).astype(numpy.promote_types(y.dtype, "f"), copy=False)
