"""The ONNX nodes for each of Chainer's functions. Any device gives the same graph."""

from . import (  # noqa: F401 (each registers its converters)
    arithmetic,
    indexing,
    layer,
    normalization,
    reductions,
    regions,
    resizing,
    rnn,
    shapes,
    tails,
    windows,
)
from .context import CONVERTERS, Context

__all__ = ["CONVERTERS", "Context"]
