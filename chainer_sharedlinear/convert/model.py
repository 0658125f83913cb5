"""Converts the layers of a whole model, from dense to shared and back."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Iterator, Mapping, TypeVar

import chainer
import chainer.links as L
import numpy

from ..checks import check_count, count_columns
from ..link import SharedLinear
from . import layer

Model = TypeVar("Model", bound=chainer.Link)


def share_weights(model: Model, x: Any, n_shares: Mapping[str, int]) -> Model:
    """Return a copy of ``model`` in which some ``L.Linear`` links are ``SharedLinear``.

    Each link is fitted with :meth:`SharedLinear.from_linear` on the inputs that it gets in test
    mode, once the links before it have been converted.

    Args:
        model: A trained model. It is left alone.
        x: Typical inputs, for ``model(x)``; or a tuple of arguments, for ``model(*x)``.
        n_shares: For each link to convert, its path in ``model.namedlinks()`` and its ``n``.

    Example:
        >>> import numpy as np
        >>> model = chainer.Sequential(L.Linear(8, 60), chainer.functions.relu, L.Linear(60, 5))
        >>> x = np.random.rand(500, 8).astype(np.float32)
        >>> share_weights(model, x, n_shares={"/1": 4})[2].W.shape
        (5, 15)
    """
    links = dict(model.namedlinks())
    pending = _choose(links, n_shares)
    converted: dict[chainer.Link, chainer.Link] = {}
    while pending:
        path, samples = _first_inputs(model, converted, x, list(pending))
        with _naming(path):
            link = SharedLinear.from_linear(links[path], samples, n_shares=pending.pop(path))
        converted[links[path]] = link
    return _clone(model, converted)


def unshare_weights(model: Model) -> Model:
    """Return a copy of ``model`` with the same outputs, and ``L.Linear`` for each shared link."""
    links = dict(model.namedlinks())
    converted = {}
    for path, link in links.items():
        if isinstance(link, SharedLinear):
            with _naming(path):
                converted[link] = link.to_linear()
                _check_untied(link, links)
    return _clone(model, converted)


def _choose(links: dict[str, chainer.Link], n_shares: Mapping[str, int]) -> dict[str, int]:
    """Check the whole request before any slow work, and keep one path for each link."""
    if not isinstance(n_shares, Mapping):
        raise TypeError(
            f"n_shares must map paths to integers, as in {{'/l2': 10}}, not {n_shares!r}"
        )
    valid = [path for path, link in links.items() if isinstance(link, L.Linear)]
    chosen: dict[chainer.Link, tuple[str, int]] = {}
    for path, n in n_shares.items():
        if path not in valid:
            raise ValueError(f"the model has no L.Linear at {path!r}; its paths to one are {valid}")
        link = links[path]
        with _naming(path):
            layer.check_plain(link, L.Linear)
            layer.check_initialized(link)
            count_columns(link.W.shape[1], check_count("n_shares", n))
            _check_untied(link, links)
            other, other_n = chosen.setdefault(link, (path, n))
            if n != other_n:
                raise ValueError(f"it is the link at {other}, so it cannot have {n} and {other_n}")
    return dict(chosen.values())


def _check_untied(link: chainer.Link, links: dict[str, chainer.Link]) -> None:
    """One link at two paths stays one link. Two links with one array would come apart."""
    for path, other in links.items():
        if other is link or other.device != link.device:
            continue
        for theirs in chainer.Link.params(other, include_uninit=False):  # not its children's
            if any(link.xp.may_share_memory(ours.array, theirs.array) for ours in link.params()):
                raise ValueError(
                    f"its parameters are tied to {theirs.name} of {path}, and would come untied; "
                    "use one link in both places"
                )


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot convert {path}: {error}") from None


def _first_inputs(
    model: chainer.Link, converted: dict[chainer.Link, chainer.Link], x: Any, paths: list[str]
) -> tuple[str, numpy.ndarray]:
    """Run the model. Return which of ``paths`` it calls first, and all that link's inputs."""
    # A run leaves traces, such as an LSTM's state. Test mode changes no weights, though.
    scratch = _clone(model, converted, share_arrays=True)
    lazy = {path: param for path, param in scratch.namedparams() if param.array is None}
    recorder = _Recorder({link: path for path, link in scratch.namedlinks() if path in paths})
    with recorder, chainer.using_config("train", False), chainer.no_backprop_mode():
        scratch(*x) if isinstance(x, tuple) else scratch(x)
    untrained = [path for path, param in lazy.items() if param.array is not None]
    if untrained:
        raise ValueError(f"the model is not trained: {untrained} are uninitialised")
    if recorder.path is None:
        raise ValueError(f"the model did not call {paths} on x, so there is nothing to fit on")
    return recorder.path, numpy.concatenate(recorder.inputs)


class _Recorder(chainer.LinkHook):
    """Keeps the inputs of whichever watched link is called first."""

    name = "chainer_sharedlinear.share_weights"

    def __init__(self, watched: dict[chainer.Link, str]) -> None:
        self.watched = watched
        self.path: str | None = None
        self.inputs: list[numpy.ndarray] = []

    def forward_preprocess(self, call: Any) -> None:
        path = self.watched.get(call.link)
        if path is not None and self.path in (None, path):
            self.path = path
            self._record(call.link, *call.args, **call.kwargs)

    def _record(self, link: L.Linear, x: Any, n_batch_axes: int = 1) -> None:
        self.inputs.append(layer.as_samples(x, n_batch_axes, link.W.shape[1]).copy())


def _clone(
    model: Model, replacements: dict[chainer.Link, chainer.Link], share_arrays: bool = False
) -> Model:
    """A deep copy in which every reference to a replaced link leads to its replacement."""
    memo: dict[int, Any] = {}
    for old, new in replacements.items():
        new.name = old.name
        memo[id(old)] = new
    if share_arrays:
        memo.update({id(param.array): param.array for param in model.params(False)})
    # deepcopy refuses a Sequential that holds a lambda, so copy those by their attributes.
    sequences = {id(link): link for link in model.links() if isinstance(link, chainer.Sequential)}
    memo.update({key: object.__new__(type(link)) for key, link in sequences.items()})
    for key, link in sequences.items():
        vars(memo[key]).update(copy.deepcopy(vars(link), memo))
    return copy.deepcopy(model, memo)
