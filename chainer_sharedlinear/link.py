"""The layer as a link: parameters, lazy width, copies and saving."""

from __future__ import annotations

from typing import Any, Iterator

import chainer
import chainer.links as L
import numpy
from chainer.backend import get_device_from_array
from chainer.variable import as_array

from . import storage
from .checks import (
    Array,
    check_count,
    check_operands,
    check_unmasked,
    count_columns,
    split_shape,
    wrong_width,
)
from .function import shared_linear
from .initializer import SharedInitializer
from .internals import as_initializer
from .pattern import Pattern, PatternSpec, as_pattern
from .weights import SharedWeights


class SharedLinear(chainer.Link):
    """A drop-in for ``L.Linear`` that shares each weight among ``n_shares`` inputs.

    ``W`` has shape ``(out_size, in_size // n_shares)``, and with the default pattern
    ``y = x.dot(xp.tile(W.T, (n_shares, 1))) + b``.

    Args:
        in_size: The full width of the input. With ``None``, the first call decides.
        out_size: The width of the output. If omitted, the first argument is ``out_size``.
        nobias: Leave out ``b``.
        initialW: An initializer, scaled as for the dense layer, or a constant or an array of
            ``W``'s shape, used as it is.
        initial_bias: As in ``L.Linear``.
        n_shares: How many inputs share each weight. It must divide ``in_size``.
        pattern: Which inputs share: ``"tile"``, ``"repeat"`` (neighbours), or an integer array
            that gives each input's column of ``W``.

    Note:
        The default pattern suits hidden units. On pixels or signals it adds up unrelated
        positions and costs much accuracy: use ``pattern="repeat"`` there.

    Example:
        >>> import numpy as np
        >>> link = SharedLinear(1000, 900, n_shares=10)
        >>> link.W.shape
        (900, 100)
        >>> link(np.ones((32, 1000), np.float32)).shape
        (32, 900)
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        n_shares: int,
        pattern: PatternSpec = "tile",
    ) -> None:
        super().__init__()
        if out_size is None:
            in_size, out_size = None, in_size
        self.out_size = check_count("out_size", out_size)
        self._n_shares = check_count("n_shares", n_shares)
        W = chainer.Parameter(SharedInitializer(initialW, self._n_shares))
        with self.init_scope():
            self.W = SharedWeights.adopt(W, self._n_shares, as_pattern(pattern))
            if in_size is not None:
                self._initialize_params(in_size)
            bias = as_initializer(0 if initial_bias is None else initial_bias)
            self.b = None if nobias else chainer.Parameter(bias, self.out_size)

    @classmethod
    def from_params(
        cls,
        W: chainer.Variable | Array,
        b: chainer.Variable | Array | None = None,
        nobias: bool = False,
        *,
        n_shares: int,
        pattern: PatternSpec = "tile",
    ) -> SharedLinear:
        """Make a link from ``W``, of shape ``(out_size, in_size // n_shares)``, and ``b``."""
        if W.ndim != 2:
            raise ValueError(f"W must be 2-D, but it has shape {W.shape}")
        out_size, k = W.shape
        if b is not None and b.size != out_size:
            raise ValueError(f"b has {b.size} elements, but W has {out_size} rows")
        check_unmasked(as_array(W))
        check_unmasked(as_array(b))
        in_size = k * check_count("n_shares", n_shares)
        return cls(
            in_size, out_size, nobias, as_array(W), as_array(b), n_shares=n_shares, pattern=pattern
        )

    @classmethod
    def from_linear(
        cls,
        linear: L.Linear,
        x: chainer.Variable | Array,
        n_batch_axes: int = 1,
        *,
        n_shares: int,
        pattern: PatternSpec | None = None,
    ) -> SharedLinear:
        """Make the shared link whose outputs are closest to those of ``linear``.

        Args:
            linear: A trained dense link. It is left alone; its dtype and device carry over.
            x: Typical inputs of ``linear``, ideally a few thousand.
            n_batch_axes: As when calling ``linear`` on ``x``.
            n_shares: How many inputs share each weight.
            pattern: Which inputs share. With ``None``, a search decides.
        """
        from .convert import layer  # which builds on this class

        return layer.from_linear(cls, linear, x, n_batch_axes, n_shares, pattern)

    def to_linear(self) -> L.Linear:
        """Return an ``L.Linear`` with the same outputs, on the same device."""
        from .convert import layer

        return layer.to_linear(self)

    @property
    def in_size(self) -> int | None:
        """The full width of the input, or ``None`` while the link is lazy."""
        W = self.W.array
        return None if W is None else W.shape[1] * self._n_shares

    @property
    def n_shares(self) -> int:
        """How many inputs share each weight."""
        return self._n_shares

    @property
    def pattern(self) -> str | numpy.ndarray:
        """``"tile"``, ``"repeat"`` or a read-only host array."""
        return self._pattern.spec

    @property
    def printable_specs(self) -> Iterator[tuple[str, object]]:
        yield "in_size", self.in_size
        yield "out_size", self.out_size
        yield "nobias", self.b is None
        yield "n_shares", self._n_shares
        yield "pattern", self._pattern

    def __repr__(self) -> str:
        return str(self)

    def __call__(self, *args: Any, **kwargs: Any) -> chainer.Variable:
        W = self.W
        try:
            return super().__call__(*args, **kwargs)
        except BaseException:
            self.W = W  # link hooks swap W for the call, and swap it back only on success
            raise

    def forward(self, x: chainer.Variable | Array, n_batch_axes: int = 1) -> chainer.Variable:
        """Apply the layer. The output keeps the first ``n_batch_axes`` axes of ``x``."""
        _, width = split_shape(x.shape, n_batch_axes)
        in_size = self.in_size
        if in_size is None:
            self._check_first_input(as_array(x))
            self._initialize_params(width)
        elif width != in_size:
            raise wrong_width(x.shape, width, f"in_size, {in_size}")
        return shared_linear(x, self.W, self.b, n_batch_axes, pattern=self._pattern)

    def _check_first_input(self, x: Array) -> None:
        """Raise now what the function would raise later, so that a lazy link stays lazy."""
        device = get_device_from_array(x)
        if device != self.device:
            raise TypeError(f"x is on device {device}, but the link is on {self.device}")
        if chainer.config.type_check:
            check_operands(x, numpy.empty((self.out_size, 0), "f"), self.b)

    def _initialize_params(self, in_size: int) -> None:
        """Link hooks call this too, under this name."""
        k = count_columns(in_size, self._n_shares)
        self._pattern.check(k, self._n_shares)
        self.W.initialize((self.out_size, k))

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if isinstance(serializer, chainer.Deserializer):
            whole = type(self).serialize is SharedLinear.serialize  # a subclass may read more
            super().serialize(storage.read(self, serializer, whole))
        else:
            super().serialize(serializer)
            storage.write_sharing(serializer, self._n_shares, self._pattern)

    def copyparams(self, link: chainer.Link, copy_persistent: bool = True) -> None:
        storage.prepare_copy(self, link, copy_persistent)
        super().copyparams(link, copy_persistent)

    def addgrads(self, link: chainer.Link) -> None:
        storage.prepare_copy(self, link, persistent=False)
        super().addgrads(link)

    @property
    def _pattern(self) -> Pattern:
        W = vars(self).get("W")
        return W.pattern if isinstance(W, SharedWeights) else self._replaced_pattern

    def __setattr__(self, name: str, value: Any) -> None:
        """A ``W`` that brings no pattern, such as a link hook's, takes the one in use."""
        if name == "W" and not isinstance(value, SharedWeights):
            self._replaced_pattern: Pattern = self._pattern
            if type(value) is chainer.Parameter:
                SharedWeights.adopt(value, self._n_shares, self._pattern)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._replaced_pattern = self._pattern
        super().__delattr__(name)
