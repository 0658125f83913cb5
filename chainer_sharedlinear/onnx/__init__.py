"""Export to ONNX, in standard operators and with the small ``W``. Needs the ``onnx`` extra."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO, Any

import chainer


def export(
    model: chainer.Link,
    x: Any,
    filename: str | os.PathLike | IO[bytes] | None = None,
    **kwargs: Any,
) -> Any:
    """Export a model that may hold ``SharedLinear`` links, and return the ``onnx.ModelProto``.

    The result is run against the model before anything is written. The first axis of an input
    is left free where the two also agree at other sizes; otherwise it is fixed, with a warning.

    Args:
        model: The model.
        x: An example input, or a tuple, list or dict of them.
        filename: Where to write the model, if anywhere.
        **kwargs: As in ``onnx_chainer.export``. Axes that ``input_shapes`` names are checked too.
    """
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise ImportError(f"export needs {error.name}: pip install onnx onnxruntime") from error
    from . import graph, verify

    shapes, with_params = kwargs.pop("input_shapes", None), kwargs.pop("export_params", True)
    traced, *named = graph.trace(model, x, kwargs)
    proto = verify.with_checked_axes(traced, model, x, shapes, kwargs.get("train", False))
    if not with_params:
        graph.turn_weights_into_inputs(proto)

    if filename is not None:
        onnx.save(proto, filename)
    if kwargs.get("save_text") and isinstance(filename, (str, os.PathLike)):
        Path(f"{os.fspath(filename)}.txt").write_text(str(proto))
    return (proto, *named) if kwargs.get("return_named_inout") else proto
