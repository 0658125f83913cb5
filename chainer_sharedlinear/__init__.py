"""A drop-in for Chainer's ``L.Linear`` that shares each weight among ``n`` inputs."""

from .function import SharedLinearFunction, shared_linear
from .link import SharedLinear

__all__ = ["SharedLinear", "SharedLinearFunction", "shared_linear"]
