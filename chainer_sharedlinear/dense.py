"""Moves one layer's parameters between ``L.Linear`` and the shared form."""

from __future__ import annotations

import copy
import math

import chainer
import numpy
from chainer.initializers import Constant
from chainer.variable import as_array

from .checks import count_columns, split_shape, wrong_width
from .fit import Inputs, fit_weights
from .pattern import TILE, Array, Pattern, PatternSpec, as_pattern, simplest
from .search import find_pattern

HOST = chainer.backend.CpuDevice()


def check_plain(link: chainer.Link, kind: type[chainer.Link]) -> None:
    """Refuse a link that its ``W`` and ``b`` do not fully describe."""
    if not isinstance(link, kind):
        raise TypeError(f"can only convert a {kind.__name__} here, not a {type(link).__name__}")
    if link.W.array is None:
        raise ValueError("the link is uninitialised; call it or load it before converting it")
    if not link.local_link_hooks and type(link).forward is kind.forward:
        return
    # A timer is harmless and spectral normalisation is not. Only a call can tell them apart.
    probe = copy.deepcopy(link)
    width = link.W.shape[1] * getattr(link, "n_shares", 1)
    x = link.device.send(numpy.random.default_rng(0).normal(size=(4, width)).astype(link.W.dtype))
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        plain, actual = HOST.send([kind.forward(link, x).array, probe(x).array])
    if not numpy.array_equal(plain, actual):
        cause = " and ".join(f"link hook {name}" for name in link.local_link_hooks)
        raise ValueError(
            f"{cause or type(link).__name__ + '.forward'} changes the link's weights or outputs, "
            f"and a converted link would lose that; convert a plain {kind.__name__}"
        )


def host_params(link: chainer.Link) -> tuple[numpy.ndarray, numpy.ndarray | None]:
    return HOST.send((link.W.array, as_array(link.b)))


def arguments(W: numpy.ndarray, b: numpy.ndarray | None) -> tuple[bool, Constant, Constant | None]:
    """``nobias``, ``initialW`` and ``initial_bias`` that keep these values and their dtypes."""
    return (
        b is None,
        Constant(W.copy(), W.dtype),
        None if b is None else Constant(b.copy(), b.dtype),
    )


def shrink(
    linear: chainer.Link,
    x: chainer.Variable | Array,
    n_batch_axes: int,
    n: int,
    spec: PatternSpec | None,
) -> tuple[numpy.ndarray, numpy.ndarray | None, Pattern]:
    """Return the shared ``W``, ``b`` and pattern that best match ``linear`` on ``x``."""
    W, b = host_params(linear)
    k = count_columns(W.shape[1], n)
    pattern = TILE if spec is None else as_pattern(spec)
    pattern.check(k, n)
    samples = as_samples(x, n_batch_axes, W.shape[1])
    if not len(samples):
        raise ValueError(f"x of shape {x.shape} holds no samples")
    for name, array in (("the samples", samples), ("the dense weights", W)):
        bad = array.size - numpy.count_nonzero(numpy.isfinite(array))
        if bad:
            raise ValueError(f"{name} hold {bad} NaN or infinite values, of {array.size}")
    if n == 1:
        return W.take(pattern.columns(k, n).argsort(), axis=1), b, pattern

    inputs = Inputs(samples, centered=b is not None)  # a bias can absorb the mean
    if spec is None:
        pattern = simplest(find_pattern(W, inputs, n), n)
    shared, shift = fit_weights(W, inputs, pattern, n)
    return shared.astype(W.dtype), None if b is None else (b + shift).astype(b.dtype), pattern


def as_samples(x: chainer.Variable | Array, n_batch_axes: int, in_size: int) -> numpy.ndarray:
    """A layer's input as a host array with one row for each sample."""
    batch_shape, width = split_shape(x.shape, n_batch_axes)
    if width != in_size:
        raise wrong_width(x.shape, width, f"in_size, {in_size}")
    if x.dtype.kind != "f":
        raise TypeError(f"the samples must have a float dtype, not {x.dtype}")
    return HOST.send(as_array(x)).reshape(math.prod(batch_shape), width)
