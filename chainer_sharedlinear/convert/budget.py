"""Chooses each layer's ``n``, so that the model fits a budget with the least harm."""

from __future__ import annotations

from typing import Callable, Hashable, Mapping, NamedTuple, Sequence, TypeVar

import numpy

Key = TypeVar("Key", bound=Hashable)
STRIDE = 2.5  # the ratio between two values of n that are measured
NEGLIGIBLE = 0.02  # the part of the budget below which a layer is not measured smaller
RESOLUTION = 2000  # sizes that are told apart


class Plan(NamedTuple):
    size: int
    harm: float
    ns: tuple[int, ...]


def estimate_harm(
    weights: int, ns: Sequence[int], budget: int, measure: Callable[[int], float]
) -> dict[int, float]:
    """The harm for each of ``ns`` that is in the budget: a few measured, the rest interpolated."""
    shared = [n for n in ns if n > 1 and weights // n <= budget]
    tried = shared[:1]
    for n in shared[1:]:
        matters = weights // tried[-1] > NEGLIGIBLE * budget
        if n == shared[-1] or (matters and n >= STRIDE * tried[-1]):
            tried.append(n)
    if not tried:
        return {1: 0.0}
    harms = numpy.nan_to_num([measure(n) for n in tried], nan=numpy.inf).clip(1e-300, 1e300)
    curve = numpy.interp(numpy.log(shared), numpy.log(tried), numpy.log(harms))
    return {1: 0.0, **dict(zip(shared, numpy.exp(curve).tolist()))}


def choose(
    weights: Mapping[Key, int], harms: Mapping[Key, Mapping[int, float]], budget: int
) -> dict[Key, int]:
    """The ``n`` for each layer that gives the least sum of harms within ``budget`` weights."""
    plans = [Plan(0, 0.0, ())]
    for key, size in weights.items():
        longer = (
            Plan(plan.size + size // n, plan.harm + harm, (*plan.ns, n))
            for plan in plans
            for n, harm in harms[key].items()
        )
        plans = _worth_keeping(sorted(plan for plan in longer if plan.size <= budget), budget)
    return dict(zip(weights, plans[-1].ns))


def _worth_keeping(by_size: list[Plan], budget: int) -> list[Plan]:
    """The smallest plan, and the best of about each size that beats every smaller one."""
    best: dict[int, Plan] = {}
    last = by_size[0]
    for plan in by_size:
        if plan.harm < last.harm:
            last = best[plan.size * RESOLUTION // budget] = plan
    return [by_size[0], *best.values()]
