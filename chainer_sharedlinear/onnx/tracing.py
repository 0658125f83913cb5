"""Records the functions that a model applies in one run."""

import collections
from typing import Any, NamedTuple

import chainer
from chainer.variable import VariableNode

from ..model.outputs import leaves
from .example import Arrays, Example
from .recurrent import fuse_rnns


class Step(NamedTuple):
    name: str  # as in "ReLU_3"
    function: Any
    sources: tuple[VariableNode, ...]
    arrays: tuple[Any, ...]  # the values of those
    results: list[VariableNode | None]  # None for one that nothing uses

    @property
    def kind(self) -> str:
        return self.name.rpartition("_")[0]


class Trace(NamedTuple):
    steps: list[Step]  # those that the outputs depend on, in order
    inputs: dict[str, chainer.Variable]
    outputs: dict[str, chainer.Variable]  # in the file's order
    returned: list[str]  # the outputs' names, in the order in which the model returns them

    def is_like(self, other: Trace) -> bool:
        """Whether both applied the same functions, to arrays with as many axes."""
        ours, theirs = (
            [(step.name, [a.ndim for a in step.arrays]) for step in it.steps]
            for it in (self, other)
        )
        return ours == theirs


def trace(example: Example, inputs: Arrays) -> Trace:
    x = example.variables(inputs)
    with _Recorder() as recorder, chainer.force_backprop_mode():
        with example.trial(inputs, backprop=True):
            fuse_rnns(example.model)
            outputs = example.call(x)
        ys: list[chainer.Variable] = []
        for y in leaves(outputs):
            if not isinstance(y, chainer.Variable):
                raise ValueError(f"the model must return Variables, not a {type(y).__name__}")
            is_own = y.creator_node in recorder.applied and all(y is not other for other in ys)
            ys.append(y if is_own else chainer.functions.identity(y))
    if not ys:
        raise ValueError("the model returns no Variables")
    steps = _steps(recorder.applied, ys)
    names, order = example.output_names(outputs)
    names = names or [_default_name(y, steps) for y in ys]
    named = {names[i]: ys[i] for i in order}
    return Trace(steps, dict(zip(example.input_names, x)), named, names)


class _Recorder(chainer.FunctionHook):
    name = "chainer_sharedlinear.onnx"

    def __init__(self) -> None:
        self.applied: dict[chainer.FunctionNode, tuple[Any, ...]] = {}

    def forward_postprocess(self, function: chainer.FunctionNode, arrays: tuple[Any, ...]) -> None:
        self.applied[function] = arrays


def _steps(applied: dict[chainer.FunctionNode, Any], ys: list[chainer.Variable]) -> list[Step]:
    """A value from before this run, such as an LSTM's state, brings no history along."""
    needed = {y.creator_node for y in ys}
    for node in reversed(list(applied)):
        if node in needed:
            needed.update(source.creator_node for source in node.inputs)
    steps = []
    counts: dict[str, int] = collections.Counter()
    for node in filter(needed.__contains__, applied):
        function = node.function if isinstance(node, chainer.FunctionAdapter) else node
        kind = getattr(function, "custom_function_node_name", type(function).__name__)
        results = [output() for output in node.outputs]
        steps.append(Step(f"{kind}_{counts[kind]}", function, node.inputs, applied[node], results))
        counts[kind] += 1
    return steps


def _default_name(y: chainer.Variable, steps: list[Step]) -> str:
    (step,) = (step for step in steps if y.node in step.results)
    return step.name if len(step.results) == 1 else f"{step.name}_{step.results.index(y.node)}"
