"""A drop-in for Chainer's ``L.Linear`` that shares each weight among ``n`` inputs."""

from . import onnx as onnx
from .clustering.cluster import cluster_weights
from .distillation.distill import distill
from .files.load import load_shared
from .files.save import save_shared
from .function import SharedLinearFunction, shared_linear
from .link import SharedLinear
from .report import Report, summary
from .sharing.share import share_weights
from .sharing.unshare import unshare_weights

__version__ = "0.4.0"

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
