"""A drop-in for Chainer's ``L.Linear`` that shares each weight among ``n`` inputs."""

from . import onnx as onnx
from .files.load import load_shared
from .files.save import save_shared
from .function import SharedLinearFunction, shared_linear
from .link import SharedLinear
from .shrink.cluster import cluster_weights
from .shrink.distill import distill
from .shrink.report import Report
from .shrink.share import share_weights, unshare_weights
from .shrink.summary import summary

__version__ = "0.3.0"

__all__ = [
    "Report",
    "SharedLinear",
    "SharedLinearFunction",
    "cluster_weights",
    "distill",
    "load_shared",
    "save_shared",
    "share_weights",
    "shared_linear",
    "summary",
    "unshare_weights",
]
