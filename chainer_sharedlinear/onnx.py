"""Export to ONNX, in standard operators and with the small ``W``. Needs the ``onnx`` extra."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import IO, Any

import chainer
import numpy

from .checks import split_shape
from .pattern import Repeat, Table


def export(
    model: chainer.Link,
    x: Any,
    filename: str | os.PathLike | IO[bytes] | None = None,
    **kwargs: Any,
) -> Any:
    """Export a model that may hold ``SharedLinear`` links, and return the ``onnx.ModelProto``.

    Args:
        model: The model.
        x: An example input, or a tuple, list or dict of them.
        filename: Where to write the model, if anywhere.
        **kwargs: As in ``onnx_chainer.export``. Unless ``input_shapes`` says otherwise, the
            first axis of each input is a batch of any size.
    """
    try:
        import onnx
    except ImportError as error:
        raise ImportError("export needs the onnx package: pip install onnx") from error
    import onnx_chainer

    converters = {"SharedLinearFunction": _convert_shared_linear, "Reshape": _convert_reshape}
    converters.update(kwargs.pop("external_converters", None) or {})
    if kwargs.get("input_shapes") is None:
        inputs = x.values() if isinstance(x, dict) else x if isinstance(x, (list, tuple)) else [x]
        kwargs["input_shapes"] = [_with_free_batch(a) for a in inputs]
    if isinstance(x, (list, dict)):
        x = x.copy()  # onnx_chainer overwrites its items
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "external_converters is experimental")
        result = onnx_chainer.export(model, x, external_converters=converters, **kwargs)
    proto = result[0] if kwargs.get("return_named_inout") else result

    # Runtimes refuse an IR version newer than they are, and do not optimise weights that are
    # also listed as inputs (which IR version 4 made optional).
    proto.ir_version = max(4, onnx.helper.find_min_ir_version_for(proto.opset_import[:1]))
    weights = {tensor.name for tensor in proto.graph.initializer}
    for value in [value for value in proto.graph.input if value.name in weights]:
        proto.graph.input.remove(value)

    if filename is not None:
        onnx.save(proto, filename)
    if kwargs.get("save_text") and isinstance(filename, (str, os.PathLike)):
        Path(f"{os.fspath(filename)}.txt").write_text(str(proto))
    return result


def _with_free_batch(x: Any) -> tuple[int | str, ...]:
    is_sample = x.ndim == 0 or (x.ndim == 1 and x.dtype.kind == "f")  # 1-D integers are a batch
    return x.shape if is_sample else ("batch", *x.shape[1:])


def _convert_shared_linear(params: Any) -> tuple[Any, ...]:
    """Fold with Gather, Reshape and ReduceSum; then MatMul and Add."""
    from onnx.helper import np_dtype_to_tensor_dtype
    from onnx_chainer.onnx_helper import GraphBuilder

    node, graph = params.func, GraphBuilder()
    pattern, (x_type, W_type) = node.pattern, node.inputs[:2]
    batch_shape, width = split_shape(x_type.shape, node.n_batch_axes)
    axis, k = len(batch_shape), W_type.shape[1]  # the first axis after the batch axes
    n = width // k
    dtype = numpy.result_type(x_type.dtype, W_type.dtype, "float32")  # float16 sums overflow

    def constant(values: Any, dtype: Any = numpy.int64) -> str:
        return params.context.add_const(numpy.array(values, dtype), graph.node_name())

    def reshape(name: str, *shape: int) -> str:
        return graph.op("Reshape", [name, constant([0] * axis + list(shape))])  # 0 keeps a size

    def cast(name: str, source: Any, target: Any) -> str:
        to = np_dtype_to_tensor_dtype(numpy.dtype(target))
        return name if source == target else graph.op("Cast", [name], to=to)

    x, W, *b = (
        cast(name, variable.dtype, dtype) for name, variable in zip(params.input_names, node.inputs)
    )
    if isinstance(pattern, Table):
        x = graph.op("Gather", [reshape(x, n * k), constant(pattern.order, numpy.int32)], axis=axis)
    x, summed = (
        (reshape(x, k, n), axis + 1) if isinstance(pattern, Repeat) else (reshape(x, n, k), axis)
    )
    if params.opset_version < 13:
        x = graph.op("ReduceSum", [x], axes=[summed], keepdims=0)
    else:
        x = graph.op("ReduceSum", [x, constant([summed])], keepdims=0)
    y = graph.op("MatMul", [x, graph.op("Transpose", [W])])
    if b:
        y = graph.op("Add", [y, *b])
    cast(y, dtype, x_type.dtype)
    return graph.nodes(params.output_names)


def _convert_reshape(params: Any) -> tuple[Any, ...]:
    """Leave the batch size free where a reshape keeps it, as in ``L.Linear`` on images."""
    from onnx_chainer.onnx_helper import make_node

    node, names = params.func, params.input_names
    if hasattr(node, "shape"):  # otherwise the shape is a second input
        shape = numpy.array(node.shape, numpy.int64)
        if len(shape) and tuple(shape[:1]) == node.inputs[0].shape[:1]:
            shape[0] = 0
        names = [*names, params.context.add_const(shape, "shape")]
    return (make_node("Reshape", names, params.output_names),)
