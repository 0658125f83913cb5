"""One pass forward and back through a model, and what it shows about each parameter."""

import collections
import math
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import chainer
import numpy
from chainer.functions.connection.deconvolution_2d import Deconvolution2DFunction
from chainer.functions.connection.deconvolution_nd import DeconvolutionND
from chainer.functions.math.matmul import MatMul
from chainer.functions.util.forget import Forget

from ..checks import Array
from .outputs import flatten, is_prediction, leaves
from .recording import Call, Watcher
from .running import Batch, Runner
from .walk import own_params

type Seeds = list[tuple[chainer.Variable, numpy.ndarray]]  # where to start, with what gradients

DECONVOLUTIONS = (Deconvolution2DFunction, DeconvolutionND)

NO_GRADIENT = "no gradient reaches it from the outputs, so the cost is unknown"
UNMEASURED = (
    "it feeds an output with no gradient, such as an argmax or .array, so the cost is unknown"
)
NOT_FINITE = "its gradient is not finite on x, so the cost is unknown"


class Gradients(NamedTuple):
    """Parameters go by the ids of those in the runner's original."""

    of_params: dict[int, Array]
    of_calls: list[tuple[Call, Array | None]]  # at the outputs of the links that were asked for
    unmeasured: set[int]  # the parameters that also feed an output which has no gradient
    rows: dict[int, int]  # that the link which holds a parameter gave, in all its calls
    transposed: set[int]  # the parameters whose first axis meets their inputs, in every use


def backpropagate(
    runner: Runner,
    batch: Batch,
    seeds_for: Callable[[Any], Seeds],
    links: Container[chainer.Link] = (),
) -> Gradients:
    """This uses ``backward``, since ``chainer.grad`` cannot see into ``F.forget``."""
    runner.model.cleargrads()
    with (
        runner.prepared(batch, backprop=True) as run,
        Watcher(runner) as watcher,
        _Tap(watcher, links) as tap,
    ):
        outputs = run()
        seeds, first_calls = seeds_for(outputs), list(watcher.calls)
        ends = [chainer.functions.identity(y) for y, _ in seeds]  # one may repeat, or feed another
        starts = [chainer.Variable(y.device.send(g.astype(y.dtype))) for y, g in seeds]
        with numpy.errstate(all="ignore"):
            chainer.backward(ends, starts)

    pairs = list(zip(runner.model.params(), runner.original.params()))
    of_params = {id(theirs): ours.grad for ours, theirs in pairs if ours.grad is not None}
    runner.model.cleargrads()
    # F.forget calls its links again on the way back, and only then with a graph.
    again = watcher.calls[len(first_calls) :]
    forgotten = {call.link for call in again}
    calls = [it for it in watcher.calls if it.link not in forgotten or _has_graph(it)]
    of_calls = [(it, tap.gradients.get(it.out.creator_node)) for it in calls if it.link in links]

    hidden: set[Any] = set()
    if not all(isinstance(it, chainer.Variable) and is_prediction(it) for it in leaves(outputs)):
        hidden = _hidden_nodes(calls, tap.forgets, _ancestors(_nodes(ends)), forgotten)
    unmeasured = {id(theirs) for ours, theirs in pairs if ours.node in hidden}
    if any(isinstance(node.creator_node, Forget) for node in hidden):
        unmeasured |= {id(param) for link in forgotten for param in own_params(link)}
    rows: dict[int, int] = collections.Counter()
    for call in calls:
        count = sum(math.prod(y.shape[:-1]) for y in flatten(call.out) if is_prediction(y))
        for param in own_params(call.link) if count else ():
            rows[id(param)] += count
    transposed = {id(theirs) for ours, theirs in pairs if tap.is_transposed.get(ours.node)}
    return Gradients(of_params, of_calls, unmeasured, rows, transposed)


class _Tap(chainer.FunctionHook):
    """Keeps the gradients at some links' outputs, which ``backward`` would drop.

    On the way, it notes each ``F.forget``, and how each parameter is used.
    """

    name = "chainer_sharedlinear.tap"

    def __init__(self, watcher: Watcher, links: Container[chainer.Link]) -> None:
        self.calls, self.links, self._read = watcher.calls, links, 0
        self.gradients: dict[chainer.FunctionNode, Array | None] = {}
        self.is_transposed: dict[Any, bool] = {}  # by the node of a parameter
        self.forgets: list[chainer.FunctionNode] = []

    def forward_postprocess(self, function: chainer.FunctionNode, arrays: Any) -> None:
        if isinstance(function, Forget):
            self.forgets.append(function)

    def backward_preprocess(self, function: chainer.FunctionNode, arrays: Any, grads: Any) -> None:
        new, self._read = self.calls[self._read :], len(self.calls)
        self.gradients.update({it.out.creator_node: None for it in new if it.link in self.links})
        if function in self.gradients:
            self.gradients[function] = grads[0]
        is_product = isinstance(function, MatMul) and not function.transb
        is_turned = is_product or isinstance(function, DECONVOLUTIONS)
        for number, node in enumerate(function.inputs):
            if node.creator_node is None:
                so_far = self.is_transposed.get(node, True)
                self.is_transposed[node] = so_far and is_turned and number == 1


def _hidden_nodes(
    calls: list[Call], forgets: list[Any], measured: set[Any], forgotten: set[chainer.Link]
) -> set[Any]:
    """The graph's nodes that feed an output which nobody measures, such as an ``argmax``.

    Such an output has no graph that we can trust. So it is taken to come from the links and the
    forgotten parts that lead to no ``measured`` node, and from everything before those.
    """
    leading = forgotten | {it.link for it in calls if not measured.isdisjoint(_nodes(it.out))}
    creators = {node.creator_node for node in measured}
    dead_ends = _nodes([call.out for call in calls if call.link not in leading])
    dead_ends += [node for it in forgets if it not in creators for node in it.inputs or ()]
    return _ancestors(dead_ends)


def _has_graph(call: Call) -> bool:
    return any(node.creator_node for node in _nodes(call.out))


def _nodes(outputs: Any) -> list[Any]:
    return [y.node for y in flatten(outputs) if isinstance(y, chainer.Variable)]


def _ancestors(nodes: Iterable[Any]) -> set[Any]:
    found, queue = set(), list(nodes)
    for node in queue:
        if node not in found:
            found.add(node)
            queue += node.creator_node.inputs if node.creator_node else ()
    return found
