"""Export to ONNX, in standard operators and with the small weights. Needs the ``onnx`` extra."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chainer

from ..checks import check_count, check_link
from ..files.atomic import File, replacing

type Names = str | Sequence[str] | Mapping[Any, str] | None
OLDEST_OPSET, DEFAULT_OPSET = 7, 21


def export(
    model: chainer.Link,
    x: Any,
    filename: File | None = None,
    *,
    input_names: Names = None,
    output_names: Names = None,
    input_shapes: Any = None,
    opset_version: int | None = DEFAULT_OPSET,
    export_params: bool = True,
    graph_name: str = "Graph",
    train: bool = False,
    save_text: bool = False,
    return_named_inout: bool = False,
    external_converters: Mapping[str, Callable[[Any], Any]] | None = None,
    external_opset_imports: Mapping[str, int] | None = None,
) -> Any:
    """Export a model, and return the ``onnx.ModelProto``. Shared and clustered weights stay small.

    The result is run against the model before anything is written. The first axis of an input
    is left free where the two also agree at other sizes; otherwise it is fixed, with a warning.

    Args:
        model: The model. Of an ``L.Classifier``, the predictor is exported.
        x: An example input, or a tuple, list or dict of them.
        filename: Where to write the model, if anywhere. A failed write leaves an older file whole.
        input_names: A name for each input: a string, a list, or a dict by the keys of ``x``.
        output_names: The same for the outputs.
        input_shapes: A shape for each input, in which a string stands for any size.
        opset_version: From 7 to the newest that onnxruntime knows. From 21, clustered weights
            take half a byte each.
        export_params: With ``False``, the parameters are further inputs.
        graph_name: The graph's name.
        train: Trace in training mode. Such a graph cannot be checked.
        save_text: Also write the model as text, to ``filename`` plus ``".txt"``.
        return_named_inout: Also return dicts of the traced inputs and outputs, by name.
        external_converters: Converters in onnx_chainer's style, by the function's class name.
        external_opset_imports: The version of each operator domain that those use.
    """
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise ImportError(f"export needs {error.name}: pip install onnx onnxruntime") from error
    from . import axes, runtime, writing
    from .example import Example
    from .translation import Translator

    check_link("model", model)
    opset = check_count("opset_version", DEFAULT_OPSET if opset_version is None else opset_version)
    if not OLDEST_OPSET <= opset <= runtime.newest_opset():
        newest = runtime.newest_opset()
        raise ValueError(f"opset_version must be from {OLDEST_OPSET} to {newest}, not {opset}")
    example = Example(model, x, input_names, output_names, train)
    translator = Translator(
        example, opset, export_params, external_converters or {}, external_opset_imports or {}
    )
    graph = axes.checked(translator, None if input_shapes is None else example.shapes(input_shapes))
    graph.skeleton.graph.name = graph_name
    if not export_params:
        graph = graph.without_parameters()

    if filename is not None:
        with replacing(filename) as file:
            writing.write(graph.skeleton, graph.arrays, file)
    proto = writing.as_proto(graph.skeleton, graph.arrays)
    if save_text and isinstance(filename, (str, os.PathLike)):
        with replacing(f"{os.fspath(filename)}.txt") as file:
            file.write(str(proto).encode())
    if not return_named_inout:
        return proto
    traced, names = translator.trace(example.arrays), (y.name for y in proto.graph.output)
    return proto, traced.inputs, dict(zip(names, traced.outputs.values()))
