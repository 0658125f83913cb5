"""Leaves free the axes along which a graph agrees with its model, and says why others are not."""

from collections.abc import Iterable, Sequence

import numpy
from onnx import numpy_helper

from ..checks import warn
from . import probes
from .example import ModelFails, Shape, free_axes
from .graph import Graph
from .tracing import Trace
from .translation import Translator
from .verify import Case, Checker, Disagrees

type Groups = tuple[tuple[int, ...], ...]  # of inputs, by their positions


def checked(translator: Translator, declared: list[Shape] | None) -> Graph:
    """The graph with the ``declared`` input shapes, or with as many batch axes as hold."""
    example = translator.example
    fixed, checker = [a.shape for a in example.arrays], Checker(example)
    shapes = fixed if declared is None else declared
    resized = _at_other_sizes(checker, shapes)
    graph = translator.graph(shapes, _other_trace(translator, resized))
    if example.train or any(node.domain for node in graph.skeleton.graph.node):
        cause = "in training mode" if example.train else "with operators of its own"
        warn(f"a graph {cause} cannot be checked against the model; its inputs are {shapes}")
        return graph
    cases = checker.cases([example.arrays, *probes.other_values(example)], skip_failures=True)
    try:
        checker.compare(graph, cases + resized)
    except Disagrees as error:
        cause = _cause(error, translator, checker, shapes)
        raise ValueError(f"{error.summary}: {cause}" if cause else str(error)) from None
    if checker.keeps_state():
        warn(
            "the model keeps a state between calls, but the file starts each run from the present "
            "one; export a whole sequence, or take the state as inputs and return it"
        )
    if declared is not None:
        if not resized and any(map(free_axes, declared)):
            warn("the model failed at every other size that was tried, so no free axis is checked")
        return graph

    batched = [i for i, a in enumerate(example.arrays) if _has_batch(a)]
    free: list[int] = []
    failures: list[ValueError] = []
    for groups in _groupings(batched, fixed):
        candidate = _naming_batches(fixed, groups)
        try:
            resized = checker.cases(probes.other_sizes(example.arrays, candidate))
            freer = translator.graph(candidate, _other_trace(translator, resized))
            checker.compare(freer, cases + resized)
        except ValueError as error:
            failures.append(error)
        else:
            graph, shapes, free = freer, candidate, [i for group in groups for i in group]
            break
    if len(free) < len(batched):
        failure = min(failures, key=lambda it: isinstance(it, ModelFails))
        cause = (
            _cause(failure, translator, checker, fixed) if isinstance(failure, Disagrees) else ""
        )
        warn(
            f"the file fixes a batch size, and takes only inputs of shapes {shapes}: "
            f"{cause or failure}"
        )
    return graph


def _at_other_sizes(checker: Checker, shapes: Sequence[Shape]) -> list[Case]:
    """Along the free axes of ``shapes``, at sizes that the model takes."""
    arrays = checker.example.arrays
    trials = list(probes.other_sizes(arrays, shapes))
    cases = checker.cases(trials, skip_failures=True)
    if len(cases) < len(trials):
        multiples = probes.other_sizes(arrays, shapes, multiples=True)
        cases += checker.cases(multiples, skip_failures=True)
    return cases


def _other_trace(translator: Translator, resized: list[Case]) -> Trace | None:
    """At sizes that are all unlike the example's, as the last probe's are."""
    return translator.trace(resized[-1][0]) if resized else None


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


def _cause(
    error: Disagrees, translator: Translator, checker: Checker, shapes: Sequence[Shape]
) -> str:
    """A trace on the inputs that failed shows what the graph has baked in, if anything."""
    ours, theirs = translator.traced, translator.trace(error.inputs)
    if not ours.is_like(theirs):
        return "the model calls other functions there, as in a loop over the batch or an if"
    sizes = [[a.shape for a in it.inputs.values()] for it in (ours, theirs)]
    graph, other = (
        translator.graph(sizes[0], theirs, ours),
        translator.graph(sizes[1], ours, theirs),
    )
    difference = _first_difference(graph, other)
    if difference and sizes[0] != sizes[1]:
        return f"{difference} that depends on the inputs' sizes"
    if difference:
        return (
            f"{difference} that depends on the inputs' values; a trace keeps whatever is computed "
            "from x.array, so pass a mask as an input of its own"
        )
    function = checker.first_wrong_function(other, error.inputs)
    return f"Chainer's {function} gives other values than its ONNX form" if function else ""


def _first_difference(ours: Graph, theirs: Graph) -> str:
    values = [
        {**{it.name: numpy_helper.to_array(it) for it in g.skeleton.graph.initializer}, **g.arrays}
        for g in (ours, theirs)
    ]
    for node, twin in zip(ours.skeleton.graph.node, theirs.skeleton.graph.node):
        function = f"Chainer's {node.name.partition('/')[0].rpartition('_')[0]}"
        if (node.op_type, node.attribute) != (twin.op_type, twin.attribute):
            return f"{function} has an option"
        for a, b in ((values[0].get(i), values[1].get(j)) for i, j in zip(node.input, twin.input)):
            if a is not None and b is not None and not numpy.array_equal(a, b, equal_nan=True):
                shown = a.tolist() if a.size < 8 else f"of shape {a.shape}"
                return f"{function} is given a constant, {shown},"
    return ""
