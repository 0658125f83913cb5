"""A drop-in for Chainer's ``L.Linear`` that shares each weight among ``n`` inputs."""

from . import onnx as onnx
from .convert.model import share_weights, unshare_weights
from .function import SharedLinearFunction, shared_linear
from .link import SharedLinear

__all__ = [
    "SharedLinear",
    "SharedLinearFunction",
    "share_weights",
    "shared_linear",
    "unshare_weights",
]
