"""Initial weights that give a shared layer the output scale of a dense one."""

from __future__ import annotations

from typing import Any

import chainer
import numpy
from chainer import initializers
from chainer.backend import get_array_module

from .checks import Array
from .internals import as_initializer


class SharedInitializer(chainer.Initializer):
    """Fills ``W`` from an ``initialW`` argument that was meant for ``L.Linear``.

    It is an initializer, and picklable, because ``copy("init")``, ``copyparams`` and loading
    all call the parameter's initializer and bypass the link.
    """

    def __init__(self, initialW: Any, n_shares: int) -> None:
        super().__init__(getattr(initialW, "dtype", None) if callable(initialW) else None)
        self.n_shares = n_shares
        self.given: Any = None if initialW is None else as_initializer(initialW)

    def __call__(self, W: Array) -> None:
        n = self.n_shares
        out_size, k = W.shape
        if hasattr(self.given, "fill_value"):  # an array or a constant is used as it is
            _check_fits(numpy.shape(self.given.fill_value), W.shape, n)
            self.given(W)
            return
        if self.given is None:
            initializers.LeCunNormal(n**-0.5)(W)  # L.Linear's default, for n times the fan-in
        else:
            # Initializers take their scale from the shape, each in its own way.
            dense = get_array_module(W).empty((out_size, n * k), W.dtype)
            self.given(dense)
            W[...] = dense[:, :k]
        # Folding multiplies the inputs' common mean by n, but their spread only by sqrt(n).
        # Left alone, that mean would blow up a stack of ReLU layers.
        W -= (1 - n**-0.5) * W.mean(axis=1, keepdims=True)


def _check_fits(given: tuple[int, ...], wanted: tuple[int, ...], n_shares: int) -> None:
    if len(given) > 2 or any(g not in (1, w) for g, w in zip(given[::-1], wanted[::-1])):
        raise ValueError(
            f"initialW has shape {given}, but in_size {wanted[1] * n_shares} with n_shares "
            f"{n_shares} needs shape {wanted}; to shrink dense weights, use "
            f"SharedLinear.from_linear"
        )
