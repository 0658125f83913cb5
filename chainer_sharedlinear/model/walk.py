"""A model's links, paths and device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import chainer

from ..checks import check_link

RECORDING = ("schedule_manager", "static_schedule")


def paths_of(model: chainer.Link) -> dict[chainer.Link, str]:
    """Each link's first path, with a ``Sequential``'s links in the order of its layers."""
    check_link("model", model)
    paths = {link: path for path, link in reversed(list(model.namedlinks()))}
    return {link: paths[link] for link in _in_order(model) if link in paths}


def _in_order(link: chainer.Link) -> Iterator[chainer.Link]:
    yield link
    for child in link if isinstance(link, chainer.Sequential) else link.children():
        if isinstance(child, chainer.Link):
            yield from _in_order(child)


def join(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"


def own_params(link: chainer.Link, include_uninit: bool = True) -> Iterator[chainer.Parameter]:
    """The link's parameters, without its children's."""
    return chainer.Link.params(link, include_uninit)


def attributes(link: chainer.Link) -> dict[str, Any]:
    """The link's state, without ``static_graph``'s recording, which replays the links it saw."""
    return {name: value for name, value in vars(link).items() if name not in RECORDING}


def device_of(model: chainer.Link) -> Any:
    """The device that holds all of the parameters, or ``None`` if they are on several."""
    first, *others = [param.device for param in model.params(False)] or [model.device]
    return first if all(other == first for other in others) else None


@contextlib.contextmanager
def naming(path: str, action: str = "convert") -> Iterator[None]:
    """Add the place in the model to an error."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot {action} {path}: {error}") from None
