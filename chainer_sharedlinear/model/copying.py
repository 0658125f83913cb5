"""The one place where a model is copied. The copy cannot reach the original."""

import weakref
from collections.abc import Mapping
from typing import Any

import chainer
from chainer.backend import get_device_from_array

from .. import internals
from ..checks import Array
from .outputs import ARRAYS
from .pickling import Memo, copy_objects, owned_resources
from .reach import is_a, leading_to, members_of, reachable
from .ties import hosts, view_like
from .walk import attributes, join, own_params, paths_of

type Replacements = Mapping[chainer.Link, chainer.Link]


def clone[Model: chainer.Link](model: Model, replacements: Replacements | None = None) -> Model:
    """A deep copy in which every reference to a replaced link leads to its replacement.

    Assigning to a ``Sequential`` instead would renumber its parameters' paths. Gradients and
    the optimizer's history stay behind.
    """
    return clone_with_arrays(model, replacements)[0]


def clone_with_arrays[Model: chainer.Link](
    model: Model, replacements: Replacements | None
) -> tuple[Model, list[tuple[Array, Array]]]:
    """The copy, and each array of numbers that was copied for it, with its copy."""
    replacements = replacements or {}
    objects = list(reachable(paths_of(model), stop=(type, chainer.dataset.Iterator)))
    links = [item for item in objects if is_a(item, chainer.Link) and item not in replacements]
    params = [param for link in links for param in own_params(link)]
    arrays = [param.array for param in params if param.array is not None]

    # Every link's copy exists, empty, before any is filled, since they refer to each other.
    memo = owned_resources(objects)
    memo.update({id(link): object.__new__(type(link)) for link in links})
    for old, new in replacements.items():
        _replace(old, new, memo)
    replaced = set(memo)
    held = [item for item in objects if is_a(item, ARRAYS)]
    _copy_arrays(arrays, held, memo)
    for param in params:
        if id(param) not in memo:
            memo[id(param)] = internals.copy_parameter(param, memo)
    for link in (*links, *replacements):
        _copy_weak_references(link, memo)

    states = [attributes(link) for link in links]
    buffers = [value for state in states for value in state.values() if is_a(value, ARRAYS)]
    copied = [item for item in objects if memo.get(id(item), item) is not item]
    bound = leading_to(copied + buffers, objects)
    free = (set(map(id, objects)) - bound) | set(map(id, buffers))
    for link, state in zip(links, copy_objects(states, memo, bound, free)):
        memo[id(link)].__dict__.update(state)
    _check_cut_off(model, replacements, memo)
    pairs = [(a, memo.get(id(a))) for a in held if id(a) not in replaced and not a.dtype.hasobject]
    return memo[id(model)], [(a, twin) for a, twin in pairs if twin is not None and twin is not a]


def _replace(old: chainer.Link, new: chainer.Link, memo: Memo) -> None:
    new.name, memo[id(old)] = old.name, new
    for name in internals.parameter_names(old):
        ours, theirs = getattr(old, name), getattr(new, name)
        memo[id(ours)] = theirs
        if ours.array is not None:
            memo[id(ours.array)] = theirs.array


def _copy_arrays(weights: list[Any], others: list[Any], memo: Memo) -> None:
    """A view of a parameter becomes the same view of its copy."""
    host, wanted = hosts(weights + others), set(map(id, weights))
    wanted |= {id(host[key]) for key in wanted}
    for array in weights + others:
        whole = host[id(array)]
        if id(whole) in wanted and id(array) not in memo:
            if id(whole) not in memo:
                with chainer.using_device(get_device_from_array(whole)):
                    memo[id(whole)] = whole.copy("K")  # CuPy's default would change the order
            memo[id(array)] = view_like(array, whole, memo[id(whole)])


def _copy_weak_references(link: chainer.Link, memo: Memo) -> None:
    for reference in weakref.getweakrefs(link):
        if type(reference) is weakref.ref:
            memo[id(reference)] = weakref.ref(memo[id(link)])
        elif type(reference) in weakref.ProxyTypes:
            memo[id(reference)] = weakref.proxy(memo[id(link)])


def _check_cut_off(model: chainer.Link, replacements: Replacements, memo: Memo) -> None:
    paths = paths_of(model)
    originals = {id(link): path for link, path in paths.items()}
    for link, path in paths.items():
        for param in own_params(link):
            for part in (param, param.array):
                if memo.get(id(part), part) is not part:
                    originals[id(part)] = join(path, param.name)
    seen = {id(memo[id(link)]) for link in paths}
    for link in (link for link in paths if link not in replacements):
        path, twin = paths[link], memo[id(link)]
        members = {} if id(type(twin)) in seen else members_of(type(twin))
        seen.add(id(type(twin)))
        for name, value in (*attributes(twin).items(), *members.items()):
            for item in reachable([value], seen=seen):
                if id(item) in originals:
                    raise ValueError(
                        f"cannot copy the model: through {type(link).__name__}.{name}, at {path}, "
                        f"the copy would still use the original's {originals[id(item)]}; reach "
                        "links through self, and hold them in nothing that cannot be deep-copied"
                    )
