"""The saved format: ``n_shares``, ``pattern_kind`` and ``pattern``, beside ``W`` and ``b``.

Files are forever: add to this format, but never change what a key or a number means.
"""

from __future__ import annotations

import copy

import chainer
import numpy

from .pattern import TILE, Pattern, Table, as_pattern

KINDS = ("tile", "repeat", "array")  # pattern_kind is an index into this


def write_sharing(serializer: chainer.Serializer, n_shares: int, pattern: Pattern) -> None:
    serializer("n_shares", n_shares)
    if isinstance(pattern, Table):
        serializer("pattern_kind", KINDS.index("array"))
        serializer("pattern", pattern.spec)
    else:
        serializer("pattern_kind", KINDS.index(str(pattern.spec)))


def read_sharing(deserializer: chainer.Deserializer, W: numpy.ndarray) -> tuple[int, Pattern]:
    """Return the ``n_shares`` and pattern that were saved with ``W``."""
    # W means nothing without these keys, so `strict` and `ignore_names` do not apply to them.
    read = copy.copy(deserializer)
    read.strict, read.ignore_names = False, []
    n_shares, kind = read("n_shares", None), read("pattern_kind", None)
    if W.ndim != 2:
        raise ValueError(f"the file's W has shape {W.shape}, so it is not a linear layer's")
    if n_shares is None and kind is None:
        return 1, TILE  # an L.Linear
    try:
        if not _is_integer(n_shares) or n_shares < 1:
            raise ValueError(f"n_shares is {n_shares}")
        if not _is_integer(kind) or not 0 <= kind < len(KINDS):
            raise ValueError(f"pattern_kind is {kind}")
        spec = read("pattern", None) if KINDS[int(kind)] == "array" else KINDS[int(kind)]
        if spec is None:
            raise ValueError("its pattern is missing")
        pattern = as_pattern(spec)
        pattern.check(W.shape[1], int(n_shares))
    except ValueError as error:
        raise ValueError(f"the file is corrupt: {error}") from None
    return int(n_shares), pattern


def _is_integer(value: numpy.ndarray | None) -> bool:
    return value is not None and value.ndim == 0 and value.dtype.kind in "iu"
