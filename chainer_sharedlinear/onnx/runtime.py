"""Runs a graph in onnxruntime."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from ..checks import Attempt
from . import writing
from .example import Arrays
from .graph import Graph, blamed


class Session:
    """Where onnxruntime lacks a kernel, ``fault`` says so, and ONNX's own evaluator runs."""

    def __init__(self, graph: Graph) -> None:
        self.names, self.fault = [value.name for value in graph.skeleton.graph.input], ""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            with path.open("wb") as file:
                writing.write(graph.skeleton, graph.arrays, file)
            with Attempt() as loading:
                self._session = _loaded(str(path), graph.has_codes)
        if not loading.failed:
            return
        self.fault = f"onnxruntime cannot load the graph, {blamed(loading.error)}"
        if isinstance(loading.error, NoKernel):  # as for a float64 convolution
            # The evaluator takes an older BatchNormalization for one in training mode.
            proto = writing.as_proto(graph.skeleton, graph.arrays)
            opset = max(proto.opset_import[0].version, 15)
            with Attempt():
                self._session = ReferenceEvaluator(
                    onnx.version_converter.convert_version(proto, opset)
                )
                return
        raise ValueError(self.fault)

    def run(self, outputs: list[str], inputs: Arrays) -> list[numpy.ndarray]:
        return list(map(numpy.asarray, self._session.run(outputs, dict(zip(self.names, inputs)))))


@functools.cache
def newest_opset() -> int:
    """That onnxruntime loads. It may be behind the onnx package."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", "x", "y")], "empty", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
        with Attempt():
            _loaded(model.SerializeToString())
            break
    return opset


def _loaded(model: str | bytes, has_codes: bool = False) -> Any:
    """Clustered weights are widened anew in each run, since keeping them takes twice the model."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures are expected here, and arrive as exceptions
    # The next level only lays kernels out anew for this processor, in further copies.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # as the nodes are listed
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # which hold on to memory
    options.add_session_config_entry("session.disable_prepacking", "1")  # which copies the weights
    skipped = ["ConstantFolding"] if has_codes else []
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], disabled_optimizers=skipped
    )
