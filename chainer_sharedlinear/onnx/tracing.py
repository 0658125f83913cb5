"""Records the functions that a model applies in one run."""

import collections
from typing import Any, NamedTuple

import chainer
from chainer.variable import VariableNode

from .. import internals
from ..model.outputs import leaves
from .example import Arrays, Example
from .recurrent import fuse_rnns

ONLY_TO_TRACE = 1  # as enable_backprop, which is True instead where a model wants gradients itself


class Step(NamedTuple):
    name: str  # as in "ReLU_3"
    function: Any
    sources: tuple[VariableNode, ...]
    arrays: tuple[Any, ...]  # their values; unless those are kept, a computed one stands for itself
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
            [(step.name, [len(a.shape) for a in step.arrays]) for step in it.steps]
            for it in (self, other)
        )
        return ours == theirs


def trace(example: Example, inputs: Arrays, keep_values: bool = False) -> Trace:
    x = example.variables(inputs)
    with _Recorder(keep_values) as recorder, chainer.force_backprop_mode():
        with example.trial(inputs, backprop=ONLY_TO_TRACE):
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
    """All of a run's activations together may take many times the model, so they are let go."""

    name = "chainer_sharedlinear.onnx"

    def __init__(self, keep_values: bool) -> None:
        self.keep_values = keep_values
        self.applied: dict[chainer.FunctionNode, tuple[Any, ...]] = {}

    def forward_postprocess(self, function: chainer.FunctionNode, arrays: tuple[Any, ...]) -> None:
        if chainer.config.enable_backprop is not True:
            internals.retain_nothing(function)
        last = next(reversed(self.applied), None)  # which has joined the graph by now
        if last and last.inputs and not self.keep_values:
            pairs = zip(last.inputs, self.applied[last])
            self.applied[last] = tuple(
                it if it.creator_node in self.applied else a for it, a in pairs
            )
        if chainer.config.enable_backprop:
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
