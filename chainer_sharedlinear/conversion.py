"""What converting one link takes, between ``L.Linear`` and ``SharedLinear``."""

import math
from typing import Any

import chainer
import chainer.links as L
import numpy
from chainer.initializers import Constant
from chainer.variable import as_array

from . import internals
from .checks import HOST, Array, check_count, check_unmasked, split_shape, wrong_width
from .compute.cpu_folds import tile
from .fitting.layer import Fitter
from .fitting.search import check_allowed
from .layout import Layout
from .pattern import TILE, PatternSpec, as_pattern

CALLS = ("__call__", "forward")


def fit_linear(
    linear: L.Linear, x: chainer.Variable | Array, axes: int, n: int, spec: PatternSpec | None
) -> tuple[Fitter, Layout]:
    """Check the arguments of ``from_linear``, and search for a pattern if there is none."""
    check_plain(linear, L.Linear)
    check_initialized(linear)
    n, width = check_count("n_shares", n), linear.W.shape[1]
    layout = Layout(0, n, TILE if spec is None else as_pattern(spec)).at_width(width)
    if spec is None:
        check_allowed(width, n)
    samples = as_rows(width, x, axes)
    if not len(samples):
        raise ValueError(f"x of shape {x.shape} holds no samples")
    fitter = Fitter(*host_params(linear), samples)
    return fitter, fitter.search(n) if spec is None else layout


def shared_replacement(cls: type, linear: L.Linear, fitter: Fitter, layout: Layout) -> Any:
    """The shared link, of class ``cls``, that takes the place of ``linear``."""
    (in_size, n, pattern), (W, b) = layout, fitter.fit(layout)
    return replacement(linear, cls(in_size, len(W), *_initial(W, b), n_shares=n, pattern=pattern))


def dense_replacement(link: chainer.Link, layout: Layout) -> L.Linear:
    W, b = host_params(link)
    return replacement(link, L.Linear(layout.in_size, len(W), *_initial(tile(W, layout), b)))


def check_plain(link: chainer.Link, kind: type[chainer.Link]) -> None:
    """Refuse a link that may be more than its ``W`` and ``b``.

    No trial run can show that it is not: a clip or a dropout acts only on some calls.
    """
    from chainer.link_hooks import TimerHook  # not at import, which must leave chainer as it is

    if not isinstance(link, kind):
        raise TypeError(f"can only convert a {kind.__name__} here, not a {type(link).__name__}")
    own = type(link)
    causes = [
        f"{own.__name__}.{name}"
        for name in CALLS
        if name in vars(link) or getattr(own, name) is not getattr(kind, name)
    ]
    if hasattr(super(chainer.Link, link), "__call__"):  # noqa: B004 (Chainer prefers it to forward)
        causes.append(f"the __call__ that {own.__name__} inherits")
    hooks = link.local_link_hooks.items()
    causes += [f"link hook {name}" for name, hook in hooks if type(hook) is not TimerHook]
    if causes:
        raise ValueError(
            f"{causes[0]} changes what the link computes, or may, and a converted link would lose "
            f"that; move it to the parent, and convert a plain {kind.__name__}"
        )
    extras = (internals.parameter_names(link) | internals.persistent_names(link)) - {"W", "b"}
    if extras:
        raise ValueError(f"the link also holds {sorted(extras)}, which a converted link would lose")


def check_initialized(link: chainer.Link) -> None:
    if link.W.array is None:
        raise ValueError("the link is uninitialised; call it or load it before converting it")


def replacement(old: chainer.Link, new: chainer.Link) -> Any:
    """Put ``new`` on the device of ``old``, with the same parameters frozen."""
    for param in new.params():
        internals.copy_settings(getattr(old, param.name), param)
    return new.to_device(old.device)


def host_params(link: chainer.Link) -> tuple[numpy.ndarray, numpy.ndarray | None]:
    W, b = HOST.send((link.W.array, as_array(link.b)))
    check_unmasked(W)
    return numpy.asarray(W), b


def _initial(W: numpy.ndarray, b: numpy.ndarray | None) -> tuple[bool, Constant, Constant | None]:
    """``nobias``, ``initialW`` and ``initial_bias`` that keep these values and their dtypes."""
    return b is None, Constant(W, W.dtype), None if b is None else Constant(b.copy(), b.dtype)


def as_rows(in_size: int, x: chainer.Variable | Array, n_batch_axes: int = 1) -> numpy.ndarray:
    """A layer's input as a host array with one row for each sample."""
    batch_shape, width = split_shape(x.shape, n_batch_axes)
    if width != in_size:
        raise wrong_width(x.shape, width, f"in_size, {in_size}")
    if x.dtype.kind != "f":
        raise TypeError(f"the samples must have a float dtype, not {x.dtype}")
    check_unmasked(as_array(x))
    return numpy.asarray(HOST.send(as_array(x))).reshape(math.prod(batch_shape), width)
