"""Runs converters that were written for onnx_chainer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import chainer

from ...model.outputs import on_host
from ..sizes import Value
from .context import Context


def adapted(converters: Mapping[str, Callable], model: chainer.Link) -> dict[str, Callable]:
    return {kind: functools.partial(_convert, it, model) for kind, it in converters.items()}


def _convert(converter: Callable, model: chainer.Link, g: Context, f: Any, *xs: Value) -> list[str]:
    from onnx_chainer import context, onnx_helper
    from onnx_chainer.functions.converter import FunctionConverterParams

    scope, theirs = f"{g.scope}/0", context.Context(model)
    outputs = [f"{scope}:{i}:external" for i in range(len(g.results))]
    onnx_helper.set_func_name(scope)
    nodes = list(
        converter(FunctionConverterParams(f, g.opset, list(map(str, xs)), list(outputs), theirs))
    )
    g.constants.update({theirs.get_name(it): on_host(it)[0] for it in theirs.parameters})
    for number, node in enumerate(theirs.constants + nodes):
        node.name = f"{g.scope}/{number}:external"
        g.nodes.append(node)
    return outputs
