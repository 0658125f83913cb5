"""Copies a model with some of its links replaced."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Iterator, Mapping, TypeVar

import chainer
import chainer.links as L

from .. import internals

Model = TypeVar("Model", bound=chainer.Link)
Swaps = Mapping[chainer.Link, chainer.Link]


def clone(model: Model, swaps: Swaps, share_params: bool = False) -> Model:
    """A deep copy in which every reference to a replaced link leads to its replacement.

    Assigning to a ``Sequential`` instead would renumber its parameters' paths. Gradients and
    the optimizer's history stay behind.
    """
    memo: dict[int, Any] = {}
    for old, new in swaps.items():
        new.name = old.name
        memo[id(old)] = new
        if isinstance(old, L.Linear):  # so that nothing goes on using the dense weights
            memo.update({id(old.W): new.W, id(old.W.array): new.W.array, id(old.b): new.b})
    links = [link for link in dict.fromkeys(model.links()) if link not in swaps]
    for link in links:
        memo[id(link)] = object.__new__(type(link))
        for param in chainer.Link.params(link):  # its own, not its children's
            if id(param) not in memo:
                shared = share_params and param.array is not None
                memo[id(param)] = param if shared else internals.copy_parameter(param, memo)
    for link in links:
        # static_graph's recording would go on replaying the old links.
        state = {k: v for k, v in vars(link).items() if k != "schedule_manager"}
        vars(memo[id(link)]).update({k: _copy_or_share(v, memo) for k, v in state.items()})
    return memo[id(model)]


def check_untied(link: chainer.Link, links: Mapping[str, chainer.Link]) -> None:
    """One link at two paths stays one link. Two links with one array would come apart."""
    for path, other in links.items():
        if other is link or other.device != link.device:
            continue
        for theirs in chainer.Link.params(other, include_uninit=False):
            if any(link.xp.may_share_memory(ours.array, theirs.array) for ours in link.params()):
                raise ValueError(
                    f"its parameters are tied to {theirs.name} of {path}, and would come untied; "
                    "use one link in both places"
                )


@contextlib.contextmanager
def naming(path: str, action: str = "convert") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot {action} {path}: {error}") from None


def _copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    """Iterators, locks and open files are not part of a model, and cannot always be copied."""
    if isinstance(value, chainer.dataset.Iterator):
        return value
    size = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # each type refuses in its own way
        while len(memo) > size:
            memo.popitem()  # half-made copies
    if not _holds_links(value):
        return value
    # Shared whole, a Sequential's list of layers would go on calling the original's links.
    if isinstance(value, dict):
        return {key: _copy_or_share(item, memo) for key, item in value.items()}
    return type(value)(_copy_or_share(item, memo) for item in value)


def _holds_links(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return any(isinstance(item, chainer.Link) or _holds_links(item) for item in items)
