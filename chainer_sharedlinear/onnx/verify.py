"""Runs a graph against the Chainer model that it was traced from.

A trace bakes in whatever the model computed outside its variables, such as a mask from
``x.array``. Only a run on other inputs shows whether that matters.
"""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from ..model.closeness import OTHER_CODE, agree, differences, usual_sizes
from ..model.outputs import as_columns, on_host
from . import writing
from .example import Example, Inputs, ModelFails
from .graph import Graph, blamed

type Case = tuple[Inputs, list[numpy.ndarray]]
JUMPY_TOLERANCE = 2e-2  # of the root mean square, where rounding can pick another maximum


class Disagrees(ValueError):
    """The graph does not give the model's outputs on ``inputs``."""

    def __init__(self, what: str, inputs: Inputs, details: str) -> None:
        ranges = ", ".join(f"{a.min():.3g} to {a.max():.3g}" for a in inputs if a.size)
        shapes, self.inputs = [a.shape for a in inputs], inputs
        self.summary = f"{what} on inputs of shapes {shapes} and values {ranges}"
        super().__init__(f"{self.summary}, {details}")


class Checker:
    def __init__(self, example: Example) -> None:
        self.example = example
        floats = [a for a in (*example.arrays, *example.model.params(False)) if a.dtype.kind == "f"]
        self.float_bytes = min((a.dtype.itemsize for a in floats), default=4)
        self._seen: dict[tuple[int, int], list[numpy.ndarray]] = {}

    def cases(self, trials: Iterable[Inputs], skip_failures: bool = False) -> list[Case]:
        """Each trial, with the model's outputs for it."""
        cases = []
        for inputs in trials:
            try:
                cases.append((inputs, self.example.outputs(inputs)))
            except ModelFails:
                if not skip_failures:
                    raise
        for _, outputs in cases:
            for number, y in enumerate(map(as_columns, outputs)):
                self._seen.setdefault((number, y.shape[1]), []).append(y)
        return cases

    def keeps_state(self) -> bool:
        with contextlib.suppress(ModelFails):
            once, twice = (self.example.outputs(self.example.arrays, calls) for calls in (1, 2))
            return not agree(twice, once)
        return True

    def compare(self, graph: Graph, cases: list[Case]) -> None:
        """Raise ``Disagrees`` unless the graph gives each case's outputs."""
        run = _runtime(graph, graph.returned)
        scales = {key: usual_sizes(numpy.concatenate(seen)) for key, seen in self._seen.items()}
        is_jumpy = any(
            it.op_type == "MaxPool" and len(it.output) > 1 for it in graph.skeleton.graph.node
        )
        for inputs, expected in cases:
            try:
                actual = run(inputs)
            except Exception as error:
                raise Disagrees("the graph fails", inputs, blamed(error)) from None
            for number, (ours, theirs) in enumerate(zip(actual, expected)):
                scale = scales[number, as_columns(theirs).shape[1]]
                if not (self._agree(ours, theirs, scale) or (is_jumpy and _near(ours, theirs))):
                    what = "the graph's outputs differ from the model's"
                    raise Disagrees(what, inputs, f"in {graph.returned[number]}")

    def first_wrong_function(self, graph: Graph, inputs: Inputs) -> str | None:
        """For a graph that was traced on ``inputs``: where its values part from the model's."""
        skeleton = copy.deepcopy(graph.skeleton)
        names = [it for node in skeleton.graph.node for it in node.output if it in graph.computed]
        skeleton.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        with contextlib.suppress(Exception):  # the first error has said all that is known
            for name, ours in zip(
                names, _runtime(graph._replace(skeleton=skeleton), names)(inputs)
            ):
                (theirs,) = on_host(graph.computed[name])
                if not self._agree(ours, theirs, usual_sizes(as_columns(theirs))):
                    return name.partition("/")[0].rpartition("_")[0]
        return None

    def _agree(self, actual: numpy.ndarray, expected: numpy.ndarray, scale: numpy.ndarray) -> bool:
        """Where the model gives NaN, the input is not one that it serves."""
        if numpy.shape(actual) != expected.shape:
            return False
        wrong = differences(numpy.asarray(actual), expected, OTHER_CODE, self.float_bytes, scale)
        return not (wrong & ~numpy.isnan(as_columns(expected))).any()


def _near(actual: numpy.ndarray, expected: numpy.ndarray) -> bool:
    if numpy.shape(actual) != expected.shape or expected.dtype.kind != "f":
        return False
    ours, theirs = as_columns(actual), as_columns(expected)
    return bool((numpy.square(ours - theirs).mean(0) <= JUMPY_TOLERANCE**2 * theirs.var(0)).all())


def _runtime(graph: Graph, outputs: list[str]) -> Callable[[Inputs], list[numpy.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures are expected here, and arrive as exceptions
    options.add_session_config_entry("session.disable_prepacking", "1")  # which copies the weights
    names = [value.name for value in graph.skeleton.graph.input]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        with path.open("wb") as file:
            writing.write(graph.skeleton, graph.arrays, file)
        try:
            session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except NoKernel:  # as for a float64 convolution
            # The evaluator takes an older BatchNormalization for one in training mode.
            proto = writing.as_proto(graph.skeleton, graph.arrays)
            opset = max(proto.opset_import[0].version, 15)
            session = ReferenceEvaluator(onnx.version_converter.convert_version(proto, opset))
        except Exception as error:
            raise ValueError(f"onnxruntime cannot load the graph, {blamed(error)}") from None
    return lambda inputs: session.run(outputs, dict(zip(names, inputs)))
