"""The ONNX nodes for each of Chainer's functions. Any device gives the same graph."""

from . import arithmetic, indexing, layer, normalization, reductions, resizing, rnn, shapes, windows  # noqa: F401
from .context import CONVERTERS, Context

__all__ = ["CONVERTERS", "Context"]
