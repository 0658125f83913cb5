"""Shared weights for one dense layer, at any ``n``."""

import functools

import numpy

from ..layout import Layout
from .least_squares import Inputs, check_finite, fit_weights
from .search import find_pattern, main_outputs


class Fitter:
    """Matches the layer ``W``, ``b`` on ``samples``. For ``original``, see ``Inputs``."""

    def __init__(
        self,
        W: numpy.ndarray,
        b: numpy.ndarray | None,
        samples: numpy.ndarray,
        original: numpy.ndarray | None = None,
    ) -> None:
        check_finite("the samples", samples)
        check_finite("the dense weights", W)
        self.W, self.b = W, b
        self.inputs = Inputs(samples, W.dtype, b is not None, original)

    @functools.cached_property
    def _main_outputs(self) -> numpy.ndarray:
        return main_outputs(self.W, self.inputs)

    def search(self, n: int, effort: float = 1) -> Layout:
        if n == 1:
            return Layout(self.W.shape[1], 1)
        return Layout.simplest(find_pattern(self._main_outputs, self.inputs, n, effort), n)

    def fit(self, layout: Layout) -> tuple[numpy.ndarray, numpy.ndarray | None]:
        """The shared layer's ``W`` and ``b``."""
        if layout.n == 1:
            return self.W.take(layout.columns.argsort(), axis=1), self.b
        W, shift = fit_weights(self.W, self.inputs, layout)
        return W, None if self.b is None else (self.b + shift).astype(self.b.dtype)
