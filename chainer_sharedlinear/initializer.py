"""Initial weights that give a shared layer the output scale of a dense one."""

from typing import Any

import chainer
import numpy
from chainer import initializers
from chainer.backend import get_array_module

from .checks import Array
from .internals import as_initializer
from .layout import Layout


class SharedInitializer(chainer.Initializer):
    """Fills ``W`` from an ``initialW`` argument that was meant for ``L.Linear``.

    It is an initializer, and picklable, because ``copy("init")``, ``copyparams`` and loading
    all call the parameter's initializer and bypass the link.
    """

    layout: Layout  # W sets this before each call

    def __init__(self, initialW: Any) -> None:
        super().__init__(getattr(initialW, "dtype", None) if callable(initialW) else None)
        self.given: Any = None if initialW is None else as_initializer(initialW)

    def __call__(self, W: Array) -> None:
        out_size, k = W.shape
        n = self.layout.in_size / k  # a group's mean size
        if hasattr(self.given, "fill_value"):  # an array or a constant is used as it is
            _check_fits(numpy.shape(self.given.fill_value), W.shape, self.layout)
            self.given(W)
            return
        if self.given is None:
            initializers.LeCunNormal(n**-0.5)(W)  # L.Linear's default, for n times the fan-in
        else:
            # Initializers take their scale from the shape, each in its own way.
            dense = get_array_module(W).empty((out_size, self.layout.in_size), W.dtype)
            self.given(dense)
            W[...] = dense[:, :k]
        # Folding multiplies the inputs' common mean by n, but their spread only by sqrt(n).
        # Left alone, that mean would blow up a stack of ReLU layers.
        W -= (1 - n**-0.5) * W.mean(axis=1, keepdims=True)


def _check_fits(given: tuple[int, ...], wanted: tuple[int, ...], layout: Layout) -> None:
    if len(given) > 2 or any(g not in (1, w) for g, w in zip(given[::-1], wanted[::-1])):
        raise ValueError(
            f"initialW has shape {given}, but in_size {layout.in_size} with n_shares "
            f"{layout.n} needs shape {wanted}; to shrink dense weights, use "
            f"SharedLinear.from_linear"
        )
