"""Says why a graph disagrees with its model."""

import numpy
from onnx import numpy_helper

from .graph import Graph
from .tracing import Trace
from .translation import Translator
from .verify import Checker, Disagrees


def cause_of(error: Disagrees, ours: Trace, translator: Translator, checker: Checker) -> str:
    """A trace on the inputs that failed shows what the graph has baked in, if anything."""
    theirs = translator.trace(error.inputs, keep_values=True)
    if not ours.is_like(theirs):
        return "the model calls other functions there, as in a loop over the batch or an if"
    sizes = [[a.shape for a in it.inputs.values()] for it in (ours, theirs)]
    graph, other = (
        translator.graph(sizes[0], ours, theirs),
        translator.graph(sizes[1], theirs, ours),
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
