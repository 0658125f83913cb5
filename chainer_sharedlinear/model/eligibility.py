"""Decides, from a model's structure, which links may be replaced by one of the other kind."""

from collections.abc import Iterator, Sequence

import chainer
import chainer.links as L

from .. import conversion, internals
from ..link import SharedLinear
from .outputs import ARRAYS
from .reach import is_a, reachable
from .walk import attributes, join, own_params, paths_of

type Obstacles = dict[chainer.Link, str]  # each with the reason
SHARED_ALREADY = "it is shared already; for another n, start from the original or unshare_weights"


def obstacles(
    model: chainer.Link, links: Sequence[chainer.Link], kind: type, may_be_lazy: bool = False
) -> Obstacles:
    """Those ``links`` that are more than a plain ``kind``, or whose arrays have other holders."""
    held, found = list(_arrays_held(model)) if links else [], {}
    for link in links:
        try:
            if kind is L.Linear and isinstance(link, SharedLinear):
                raise ValueError(SHARED_ALREADY)
            conversion.check_plain(link, kind)
            if not may_be_lazy:
                conversion.check_initialized(link)
            _check_untied(link, held)
        except ValueError as error:
            found[link] = str(error)
    return found


def refuse(found: Obstacles, model: chainer.Link, action: str = "convert") -> None:
    for link, reason in found.items():
        raise ValueError(f"cannot {action} {paths_of(model)[link]}: {reason}")


def _arrays_held(model: chainer.Link) -> Iterator[tuple[chainer.Link, str, str, object]]:
    """Each array that a link holds, directly or not, with the link's path and the attribute."""
    seen: set[int] = set()  # or what all links share, such as a vocabulary, is walked for each
    for link, path in paths_of(model).items():
        for name, value in attributes(link).items():
            if name in internals.parameter_names(link):
                found = [value.raw_array]
            else:
                found = list(
                    reachable([value], (chainer.Link, type, chainer.dataset.Iterator), seen)
                )
            yield from ((link, path, name, item) for item in found if is_a(item, ARRAYS))


def _check_untied(link: chainer.Link, held: list[tuple]) -> None:
    """One link at two paths stays one link. Two holders of one array would come apart."""
    for ours in own_params(link, include_uninit=False):
        for other, path, name, array in held:
            is_param = name in internals.parameter_names(other)
            if (other is link and is_param) or not isinstance(array, ours.xp.ndarray):
                continue
            if is_param and ours.xp.may_share_memory(ours.array, array):
                raise ValueError(
                    f"its parameters are tied to {name} of {path}, and would come untied; "
                    "use one link in both places"
                )
            if ours is link.W and ours.xp.may_share_memory(ours.array, array):
                raise ValueError(f"the model reads its W through {join(path, name)}")
