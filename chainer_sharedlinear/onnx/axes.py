"""Leaves free the axes along which a graph agrees with its model, and says why others are not."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy

from ..checks import warn
from .causes import cause_of
from .example import Arrays, ModelFails, Shape
from .graph import Graph
from .sentinels import compared_with
from .tracing import Trace
from .translation import Translator
from .trials import SIZES, Trial, Trials
from .verify import Checker, Disagrees

type Groups = tuple[tuple[int, ...], ...]  # of inputs, by their positions
ROOM = 2**23  # bytes for one array in a trial, or an eighth of the model's if that is more


class _Result(NamedTuple):
    graph: Graph
    doubts: list[str]
    is_checked: bool


def checked(translator: Translator, declared: list[Shape] | None) -> Graph:
    """The graph with the ``declared`` input shapes, or with as many batch axes as hold."""
    example = translator.example
    fixed = [a.shape for a in example.arrays]
    if declared is not None or example.train:
        graph, doubts, _ = _attempt(translator, declared or fixed)
    else:
        graph, doubts = _with_free_batches(translator, fixed)
    for doubt in doubts:
        warn(doubt)
    return graph


def _with_free_batches(translator: Translator, fixed: Sequence[Shape]) -> tuple[Graph, list[str]]:
    batched = [i for i, a in enumerate(translator.example.arrays) if _has_batch(a)]
    failures: list[tuple[bool, str]] = []
    for groups in (*_groupings(batched, fixed), ()):
        shapes = _naming_batches(fixed, groups)
        try:
            graph, doubts, is_checked = _attempt(translator, shapes, strict=True)
        except ValueError as error:
            if not groups:
                raise
            failures.append((isinstance(error, ModelFails), str(error)))
        else:
            if is_checked or not groups:
                break
    if is_checked and sum(map(len, groups)) < len(batched):
        _, cause = min(failures, key=lambda it: it[0])
        doubts.append(
            f"the file fixes a batch size, and takes only inputs of shapes {shapes}: {cause}"
        )
    return graph, doubts


def _attempt(translator: Translator, shapes: Sequence[Shape], strict: bool = False) -> _Result:
    """If ``strict``, the model itself must take sizes that are all different."""
    example = translator.example
    trials, checker = Trials(example.arrays, shapes), Checker(example)
    graph, twins = _traced_twice(translator, trials, shapes, strict)
    if example.train or any(node.domain for node in graph.skeleton.graph.node):
        cause = "in training mode" if example.train else "with operators of its own"
        doubt = f"a graph {cause} cannot be checked against the model; its inputs are {shapes}"
        return _Result(graph, [doubt], False)

    # Memory may grow as the square of a size, as it does for attention.
    room = max(ROOM, sum(param.array.nbytes for param in example.model.params(False)) / 8)
    largest = max(math.prod(a.shape) * a.dtype.itemsize for a in graph.computed.values())
    sizes = trials.sizes(most_times=int((room / max(largest, 1)) ** 0.5))
    values = trials.values(compared_with(example, trials.base))
    try:
        doubts = checker.compare(graph, itertools.chain(values, sizes, twins))
    except Disagrees as error:
        cause = cause_of(error, translator.trace(trials.base), translator, checker)
        raise ValueError(f"{error.summary}: {cause}" if cause else str(error)) from None
    if checker.keeps_state(trials.base):
        doubts.append(
            "the model keeps a state between calls, but the file starts each run from the present "
            "one; export a whole sequence, or take the state as inputs and return it"
        )
    return _Result(graph, doubts, True)


def _traced_twice(
    translator: Translator, trials: Trials, shapes: Sequence[Shape], strict: bool
) -> tuple[Graph, list[Trial]]:
    """The graph, and a trial at the sizes of the second trace, if the model takes any."""
    trials.base, traced = _first_trace(translator, trials.bases())
    twins, other = [], traced
    if trials.free:
        try:
            inputs, other = _first_trace(translator, trials.twin(strict).choices)
            twins.append(Trial(SIZES, iter([inputs])))
        except ModelFails:
            if strict:
                raise
    return translator.graph(shapes, traced, other), twins


def _first_trace(translator: Translator, choices: Iterable[Arrays]) -> tuple[Arrays, Trace]:
    """On the first inputs that the model accepts."""
    *earlier, last = choices
    for inputs in earlier:
        with contextlib.suppress(ModelFails):
            return inputs, translator.trace(inputs)
    return last, translator.trace(last)


def _has_batch(x: numpy.ndarray) -> bool:
    return x.ndim > 1 or (x.ndim == 1 and x.dtype.kind != "f")  # 1-D floats are one sample


def _groupings(inputs: list[int], shapes: Sequence[Shape]) -> Iterable[Groups]:
    """Which inputs might have one batch size in common, from the freest guess down."""
    alone = tuple((i,) for i in inputs)
    alike = tuple({tuple(j for j in inputs if shapes[j][0] == shapes[i][0]): 0 for i in inputs})
    guesses = alone, alike, *((group,) for group in alike + alone)
    return filter(None, dict.fromkeys(guesses))


def _naming_batches(shapes: Sequence[Shape], groups: Groups) -> list[Shape]:
    names = {i: f"batch_{g}" if g else "batch" for g, group in enumerate(groups) for i in group}
    return [(names[i], *shape[1:]) if i in names else shape for i, shape in enumerate(shapes)]
