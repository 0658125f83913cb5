"""Runs a graph against the Chainer model that it was traced from.

A trace bakes in whatever the model computed outside its variables, such as a mask from
``x.array``. Only a run on other inputs shows whether that matters.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import onnx

from ..checks import Attempt
from ..model.closeness import OTHER_CODE, ROUNDINGS, agree, differences, usual_sizes
from ..model.masks import unmasked
from ..model.outputs import as_columns, on_host
from .example import Arrays, Example, ModelFails
from .graph import Graph, blamed
from .runtime import Session
from .trials import Trial

JUMPY = 2e-2  # of the outputs' spread, where rounding can pick another maximum
NUDGES, NUDGE = 8, 8  # times that inputs are moved to see what rounding can do, and by how many eps
SCALING_CASES, SCALING_ROWS = 4, 16  # whose outputs show each column's usual size
type Scales = dict[tuple[int, int], numpy.ndarray]  # by an output's number, and its width


class Case(NamedTuple):
    inputs: Arrays
    outputs: list[numpy.ndarray]  # the model's


class Disagrees(ValueError):
    """The graph does not give the model's outputs on ``inputs``."""

    def __init__(self, what: str, inputs: Arrays, details: str) -> None:
        ranges = ", ".join(f"{a.min():.3g} to {a.max():.3g}" for a in inputs if a.size)
        shapes, self.inputs = [a.shape for a in inputs], inputs
        self.summary = f"{what} on inputs of shapes {shapes} and values {ranges}"
        super().__init__(f"{self.summary}, {details}")


class Checker:
    def __init__(self, example: Example) -> None:
        self.example = example
        floats = [a for a in (*example.arrays, *example.model.params(False)) if a.dtype.kind == "f"]
        self.float_bytes = min((a.dtype.itemsize for a in floats), default=4)
        self.eps = float(numpy.finfo(f"f{self.float_bytes}").eps)

    def keeps_state(self, inputs: Arrays) -> bool:
        with contextlib.suppress(ModelFails):
            once, twice = (self.example.outputs(inputs, calls) for calls in (1, 2))
            return not agree(twice, once)
        return True

    def compare(self, graph: Graph, trials: Iterable[Trial]) -> list[str]:
        """Raise ``Disagrees`` unless the graph gives the model's outputs. Return any doubts."""
        session, accepted = Session(graph), dict[str | None, bool]()
        cases = self._cases(trials, accepted)
        first = list(itertools.islice(cases, SCALING_CASES))
        scales = _scales(first)
        for case in itertools.chain(first, cases):
            self._check(graph, session, case, scales)
        doubts = [
            f"the model refused all the {kind} that were tried, so the file is unchecked at those"
            for kind, any_accepted in accepted.items()
            if kind and not any_accepted
        ]
        if session.fault:
            doubts.append(f"{session.fault}; only ONNX's reference evaluator has checked it")
        return doubts

    def first_wrong_function(self, graph: Graph, inputs: Arrays) -> str | None:
        """For a graph that was traced on ``inputs``: where its values part from the model's."""
        skeleton = copy.deepcopy(graph.skeleton)
        names = [it for node in skeleton.graph.node for it in node.output if it in graph.computed]
        skeleton.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        with Attempt():  # the first error has said all that is known
            session = Session(graph._replace(skeleton=skeleton))
            for name, ours in zip(names, session.run(names, inputs)):
                (theirs,) = on_host(graph.computed[name])
                if ours.shape != theirs.shape or self._wrong(ours, theirs).any():
                    return name.partition("/")[0].rpartition("_")[0]
        return None

    def _check(self, graph: Graph, session: Session, case: Case, scales: Scales) -> None:
        with Attempt() as running:
            actual = session.run(graph.returned, case.inputs)
        if running.failed:
            raise Disagrees("the graph fails", case.inputs, blamed(running.error))
        nodes = {(it.op_type, len(it.output)) for it in graph.skeleton.graph.node}
        for number, (name, ours, theirs) in enumerate(zip(graph.returned, actual, case.outputs)):
            scale: Any = scales.get((number, as_columns(theirs).shape[1]), 0)
            if ("Sigmoid", 1) in nodes and ((theirs >= 0) & (theirs <= 1)).all():
                # Its least values are only as exact as 1 is, in both libraries.
                scale = numpy.maximum(scale, ROUNDINGS * self.eps / OTHER_CODE[self.float_bytes])
            if ours.shape == theirs.shape:
                wrong = self._wrong(ours, theirs, scale)
                runs = (session.run([name], self._nudged(case.inputs, it)) for it in range(NUDGES))
                if not wrong.any() or (("MaxPool", 2) in nodes and _is_near(ours, theirs)):
                    continue
                # The graph may amplify rounding, as a softmax of large logits does.
                error = _distance(ours, theirs, wrong)
                if any(error <= _distance(ours, it, wrong) < numpy.inf for (it,) in runs):
                    continue
            what = "the graph's outputs differ from the model's"
            raise Disagrees(what, case.inputs, f"in {name}")

    def _nudged(self, inputs: Arrays, seed: int) -> Arrays:
        """Whole numbers stay, since they may be ids."""
        rng = numpy.random.default_rng(seed)

        def nudged(a: numpy.ndarray) -> numpy.ndarray:
            moved = a * (1 + NUDGE * self.eps * rng.choice([-1, 1], a.shape))
            return numpy.where(a == a.round(), a, moved).astype(a.dtype)

        return [nudged(a) if a.dtype.kind == "f" else a for a in inputs]

    def _cases(self, trials: Iterable[Trial], accepted: dict[str | None, bool]) -> Iterator[Case]:
        """One at a time, since outputs may be large. Notes which kinds of trial gave any."""
        for kind, choices in trials:
            accepted.setdefault(kind, False)
            for inputs in choices:
                try:
                    outputs = self.example.outputs(inputs)
                except ModelFails:
                    continue
                # Where the model gives only NaN, the input is not one that it serves.
                if any(not y.size or (y == y).any() for y in outputs):
                    accepted[kind] = True
                    yield Case(inputs, outputs)
                    break

    def _wrong(self, ours: numpy.ndarray, theirs: numpy.ndarray, scale: Any = 0) -> numpy.ndarray:
        """With a column for each channel."""
        wrong = differences(ours, theirs, OTHER_CODE, self.float_bytes, scale)
        return wrong & ~numpy.isnan(as_columns(theirs))


def _scales(cases: list[Case]) -> Scales:
    seen: dict[tuple[int, int], list[numpy.ndarray]] = {}
    for case in cases:
        for number, y in enumerate(map(as_columns, case.outputs)):
            seen.setdefault((number, y.shape[1]), []).append(y[:: len(y) // SCALING_ROWS + 1])
    return {key: usual_sizes(numpy.concatenate(parts)) for key, parts in seen.items()}


def _distance(a: numpy.ndarray, b: numpy.ndarray, where: numpy.ndarray) -> float:
    """The largest, among some of their values."""
    with numpy.errstate(all="ignore"):
        return abs(as_columns(a)[where].astype("d") - as_columns(b)[where]).max()


def _is_near(ours: numpy.ndarray, theirs: numpy.ndarray) -> bool:
    real = unmasked(theirs.reshape(-1, 1)).reshape(theirs.shape)
    with numpy.errstate(all="ignore"):
        squares = numpy.where(ours == theirs, 0, ours.astype("d") - theirs) ** 2
        return theirs.dtype.kind == "f" and squares.mean() <= JUMPY**2 * theirs[real].var(dtype="d")
