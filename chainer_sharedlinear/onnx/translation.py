"""Turns a trace into an ONNX graph, one function at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import helper

from ..model.outputs import on_host
from .builder import Unsupported
from .converters import CONVERTERS, Context, external
from .example import Arrays, Example, Shape
from .graph import Graph
from .parameters import Parameters
from .sizes import Value
from .tracing import Step, Trace, trace


class Translator:
    def __init__(
        self,
        example: Example,
        opset: int,
        export_params: bool,
        converters: Mapping[str, Callable[[Any], Any]],
        domains: Mapping[str, int],
    ) -> None:
        self.example, self.opset, self.domains = example, opset, domains
        self.parameters = Parameters(example.model, opset, export_params)
        self.converters = {**CONVERTERS, **external.adapted(converters, example.model)}

    def trace(self, inputs: Arrays, keep_values: bool = False) -> Trace:
        return trace(self.example, inputs, keep_values)

    def graph(self, shapes: Sequence[Shape], traced: Trace, other: Trace) -> Graph:
        """The sizes that are different in the ``other`` trace follow the inputs' sizes."""
        other = other if traced.is_like(other) else traced
        g, values = Context(self.opset, self.parameters), {}
        for (name, x), twin in zip(traced.inputs.items(), other.inputs.values()):
            values[x.node] = g.inputs[id(x.array)] = Value.of(name, x, twin)
            g.note_sizes(values[x.node])
        for step, twin in zip(traced.steps, other.steps):
            values.update(self._convert(g, step, twin, values))
        for name, y in traced.outputs.items():
            g.nodes.append(helper.make_node("Identity", [values[y.node]], [name], f"{name}/output"))
        computed: dict[str, Any] = {
            values[source]: array
            for step in traced.steps
            for source, array in zip(step.sources, step.arrays)
            if source in values and source.creator_node
        }
        computed.update({values[y.node]: y.array for y in traced.outputs.values()})
        return Graph.assemble(g, traced, shapes, self.domains, computed)

    def _convert(self, g: Context, step: Step, twin: Step, values: dict) -> dict[Any, Value]:
        g.scope, g.twin = step.name, twin.function
        g.results = [
            it and Value.of("", it, other or it) for it, other in zip(step.results, twin.results)
        ]
        try:
            if step.kind not in self.converters:
                raise Unsupported("there is no converter for it; pass one in external_converters")
            inputs = [
                values[source] if source in values else _given(g, array, other)
                for source, array, other in zip(step.sources, step.arrays, twin.arrays)
            ]
            names = self.converters[step.kind](g, step.function, *inputs)
        except Unsupported as error:
            raise ValueError(f"cannot export Chainer's {step.kind}: {error}") from None
        found = {}
        for name, node, other in zip(
            [names] if isinstance(names, str) else names, step.results, twin.results
        ):
            if node is not None:
                found[node] = Value.of(name, node, other or node)
                g.note_sizes(found[node])
        return found


def _given(g: Context, array: Any, other: Any) -> Value:
    """An array that no function made. Zeros and positions may follow the inputs' sizes."""
    is_made_anew = array is not other and id(array) not in g.inputs
    name = g.following(*on_host((array, other))) if is_made_anew else None
    return Value.of(name or g.array(array), array, other)
