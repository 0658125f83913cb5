"""Checks on sizes and operands, with errors that give the cause and the numbers."""

import math
import numbers
import os
import warnings
from typing import Any

import chainer
import numpy
from chainer.utils.type_check import InvalidType

type Array = Any  # a numpy.ndarray or a cupy.ndarray; CuPy is optional, so it cannot be named
HOST = chainer.backend.CpuDevice()


def check_count(name: str, value: object) -> int:
    """Return ``value`` as an ``int``, if it is a positive Python or NumPy integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a positive integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value}")
    return int(value)


def ceil_div(a: Any, b: Any) -> Any:
    """``a / b`` rounded up, exactly."""
    return -(-a // b)


def check_link(name: str, value: object) -> None:
    if not isinstance(value, chainer.Link):
        kind = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(f"{name} must be an instance of chainer.Link, not {kind}")


def split_shape(shape: tuple[int, ...], n_batch_axes: int | None) -> tuple[tuple[int, ...], int]:
    """Return an input's batch shape and its width. With ``None``, it must be 2-D."""
    if n_batch_axes is None:
        if len(shape) != 2:
            raise InvalidType("x.ndim == 2", f"x has shape {shape}")
        n_batch_axes = 1
    elif n_batch_axes < 1:
        raise ValueError(f"n_batch_axes must be at least 1, not {n_batch_axes}")
    elif len(shape) < n_batch_axes:
        raise InvalidType(f"x.ndim >= {n_batch_axes}", f"x is {len(shape)}-D, of shape {shape}")
    elif len(shape) == 1:
        n_batch_axes = 0  # a single sample
    return shape[:n_batch_axes], math.prod(shape[n_batch_axes:])


def wrong_width(shape: tuple[int, ...], width: int, wanted: str) -> InvalidType:
    return InvalidType(f"the width of x is {wanted}", f"x of shape {shape} has width {width}")


def check_shapes(W: tuple[int, ...], b: tuple[int, ...] | None) -> None:
    """These size the GPU's kernels, so they are checked even with ``type_check`` off."""
    if len(W) != 2:
        raise InvalidType("W.ndim == 2", f"W has shape {W}")
    if b is not None and b != W[:1]:
        raise InvalidType(f"b has shape {W[:1]}", f"b has shape {b}")


def dtype_fault(x: numpy.dtype, W: numpy.dtype, b: numpy.dtype | None) -> tuple[str, str] | None:
    """What ``F.linear``'s type check would object to, as the arguments of ``InvalidType``."""
    if x.kind != "f" or W.kind != "f":
        return "x and W have float dtypes", f"x is {x} and W is {W}"
    if b is not None and b != x:
        return "b.dtype == x.dtype", f"b is {b} and x is {x}"
    return None


def check_unmasked(a: object) -> None:
    if isinstance(a, numpy.ma.MaskedArray):
        raise TypeError(
            f"an array of shape {a.shape} is masked, and the layer would ignore its mask; "
            "pass a.filled(0)"
        )


def one_line(error: BaseException) -> str:
    """Another library's message, to quote inside one of ours."""
    return " ".join(str(error).split())


def warn(message: str) -> None:
    """A warning that points at the user's line, however deep in the package it arises."""
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,), stacklevel=2)


class Attempt:
    """Keeps the error of a block that runs other people's code, which may raise anything.

    Running out of memory says nothing about that code, so it is passed on.
    """

    failed = False
    error: Exception

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception) and not isinstance(error, MemoryError):
            self.failed, self.error = True, error
        return self.failed
