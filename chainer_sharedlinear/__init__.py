"""A drop-in for Chainer's ``L.Linear`` that shares each weight among ``n`` inputs."""

from . import onnx as onnx
from .convert.distilling import distill
from .convert.loading import load_shared
from .convert.model import share_weights, unshare_weights
from .convert.table import summary
from .function import SharedLinearFunction, shared_linear
from .link import SharedLinear

__all__ = [
    "SharedLinear",
    "SharedLinearFunction",
    "distill",
    "load_shared",
    "share_weights",
    "shared_linear",
    "summary",
    "unshare_weights",
]
