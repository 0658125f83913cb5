"""A valid ONNX model, whose large arrays are kept apart from it so that none is copied."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import chainer
import numpy
import onnx
from onnx import helper, numpy_helper

from ..checks import one_line
from ..model.outputs import on_host
from .converters import Context
from .example import Shape, free_axes
from .tracing import Trace

LARGE = 64  # values, from which an array stays out of the skeleton


class Graph(NamedTuple):
    skeleton: onnx.ModelProto  # with no initializers but the small constants
    arrays: dict[str, numpy.ndarray]  # the other initializers
    parameters: list[str]  # those of them that are the model's
    returned: list[str]  # the outputs' names, in the order in which the model returns them
    computed: dict[str, Any]  # the trace's values: arrays if it kept them, or else their nodes
    has_codes: bool  # of clustered weights

    @classmethod
    def assemble(
        cls,
        g: Context,
        traced: Trace,
        shapes: Sequence[Shape],
        domains: Mapping[str, int],
        computed: dict[str, Any],
    ) -> Graph:
        """Raises ``ValueError`` unless it is valid."""
        model, nodes = g.parameters, _needed(g.nodes, list(traced.outputs))
        used = {name for node in nodes for name in node.input}
        arrays = {name: a for name, a in g.constants.items() if name in used}
        if model.stored:
            nodes = _store_transposed(nodes, arrays, list(computed))
        else:
            arrays = {**{name: on_host(model.arrays[name])[0] for name in model.names}, **arrays}
        apart = {name: a for name, a in arrays.items() if a.size >= LARGE or name in model.arrays}
        small = [
            numpy_helper.from_array(a, name) for name, a in arrays.items() if name not in apart
        ]
        is_free = any(map(free_axes, shapes))
        inputs = [_declare(*it, shape) for it, shape in zip(traced.inputs.items(), shapes)]
        outputs = [
            _declare(name, y, [None] * y.ndim if is_free else y.shape)
            for name, y in traced.outputs.items()
        ]
        imports = [helper.make_opsetid(*it) for it in {"": g.opset, **domains}.items()]
        skeleton = helper.make_model(
            helper.make_graph(nodes, "Graph", inputs, outputs, small),
            opset_imports=imports,
            # Runtimes refuse an IR version newer than they are. Before 4, weights are inputs too.
            ir_version=max(4, helper.find_min_ir_version_for(imports[:1])),
            producer_name="Chainer",
            producer_version=chainer.__version__,
        )
        parameters = [name for name in apart if name in model.arrays]
        return cls(
            _inferred(skeleton, apart),
            apart,
            parameters,
            traced.returned,
            computed,
            bool(model.grids),
        )

    def without_parameters(self) -> Graph:
        """With those as further inputs."""
        arrays = dict(self.arrays)
        for name in self.parameters:
            array = arrays.pop(name)
            self.skeleton.graph.input.append(_declare(name, array, array.shape))
        return self._replace(arrays=arrays, parameters=[])


def blamed(error: BaseException) -> str:
    """A message from ONNX or its runtime, after the Chainer function whose node it names."""
    found = re.search(r"([A-Za-z]\w*)_\d+/\d+", str(error))
    return f"in Chainer's {found[1]} ({one_line(error)})" if found else f"({one_line(error)})"


def _declare(name: str, like: Any, shape: Sequence[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), shape)


def _needed(nodes: list[onnx.NodeProto], outputs: list[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


def _store_transposed(
    nodes: list[onnx.NodeProto], arrays: dict[str, numpy.ndarray], named: list[str]
) -> list[onnx.NodeProto]:
    """Store ``W`` as ``MatMul`` takes it, or onnxruntime's quantiser would pass it over."""
    turning = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type == "Transpose" and list(node.attribute[0].ints) == [1, 0]
    }
    # One that is also used as it is would be stored twice.
    as_is = {name for node in nodes if node.output[0] not in turning for name in node.input}
    turned = {
        new: old
        for new, old in turning.items()
        if old in arrays and old not in as_is and new not in named
    }
    arrays.update({name: arrays[name].T for name in turned.values()})
    for node in nodes:
        node.input[:] = [turned.get(name, name) for name in node.input]
    return [node for node in nodes if node.output[0] not in turned]


def _inferred(skeleton: onnx.ModelProto, arrays: dict[str, numpy.ndarray]) -> onnx.ModelProto:
    """With the shapes that ONNX can work out. Meanwhile, the arrays pass for inputs."""
    count = len(skeleton.graph.input)
    skeleton.graph.input.extend(_declare(name, a, a.shape) for name, a in arrays.items())
    try:
        skeleton = onnx.shape_inference.infer_shapes(skeleton)
        onnx.checker.check_model(skeleton, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        opset = skeleton.opset_import[0].version
        raise ValueError(f"the graph is not valid at opset {opset}, {blamed(error)}") from None
    del skeleton.graph.input[count:]
    return skeleton
