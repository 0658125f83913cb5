"""The layer as a link: parameters, lazy width, copies and saving."""

from collections.abc import Iterator
from typing import Any

import chainer
import chainer.links as L
import numpy
from chainer.backend import get_device_from_array
from chainer.variable import as_array

from . import conversion, link_format
from .checks import Array, check_count, check_unmasked, split_shape
from .compute import plan_for
from .function import apply_layer
from .initializer import SharedInitializer
from .internals import as_initializer, is_hooked
from .layout import Layout
from .pattern import PatternSpec, as_pattern
from .weights import SharedWeights, pattern_for


class SharedLinear(chainer.Link):
    """A drop-in for ``L.Linear`` that shares each weight among ``n_shares`` inputs.

    ``W`` has shape ``(out_size, ceil(in_size / n_shares))``, and with the default pattern
    ``y = x.dot(xp.tile(W.T, (n_shares, 1))[:in_size]) + b``.

    Args:
        in_size: The full width of the input. With ``None``, the first call decides.
        out_size: The width of the output. If omitted, the first argument is ``out_size``.
        nobias: Leave out ``b``.
        initialW: An initializer, scaled as for the dense layer, or a constant or an array of
            ``W``'s shape, used as it is.
        initial_bias: As in ``L.Linear``.
        n_shares: How many inputs share each weight, from 1 to ``in_size``.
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
        lazy = Layout(0, check_count("n_shares", n_shares), as_pattern(pattern))
        with self.init_scope():
            self.W = SharedWeights.adopt(chainer.Parameter(SharedInitializer(initialW)), lazy)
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
        pattern: PatternSpec | None = None,
    ) -> SharedLinear:
        """Make a link from ``W`` and ``b``.

        A ``SharedLinear``'s ``W`` brings its pattern and its width. For another ``W``, pattern or
        ``n_shares``, the width is ``n_shares * W.shape[1]``, or the length of an array pattern.
        """
        if W.ndim != 2:
            raise ValueError(f"W must be 2-D, but it has shape {W.shape}")
        out_size, k = W.shape
        if b is not None and b.size != out_size:
            raise ValueError(f"b has {b.size} elements, but W has {out_size} rows")
        check_unmasked(as_array(W))
        check_unmasked(as_array(b))
        n, (pattern, own) = check_count("n_shares", n_shares), pattern_for(W, pattern)
        in_size = (own if own and own.n == n else Layout(0, n, pattern).at_columns(k)).in_size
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
        fitter, layout = conversion.fit_linear(linear, x, n_batch_axes, n_shares, pattern)
        return conversion.shared_replacement(cls, linear, fitter, layout)

    def to_linear(self) -> L.Linear:
        """Return an ``L.Linear`` with the same outputs, on the same device."""
        conversion.check_plain(self, SharedLinear)
        conversion.check_initialized(self)
        return conversion.dense_replacement(self, self._layout)

    @property
    def in_size(self) -> int | None:
        """The full width of the input, or ``None`` while the link is lazy."""
        return None if self.W.array is None else self._layout.in_size

    @property
    def n_shares(self) -> int:
        """How many inputs share each weight."""
        return self._layout.n

    @property
    def pattern(self) -> str | numpy.ndarray:
        """``"tile"``, ``"repeat"`` or a read-only host array."""
        return self._layout.pattern.spec

    @property
    def printable_specs(self) -> Iterator[tuple[str, object]]:
        yield "in_size", self.in_size
        yield "out_size", self.out_size
        yield "nobias", self.b is None
        yield "n_shares", self.n_shares
        yield "pattern", self._layout.pattern

    def __repr__(self) -> str:
        return str(self)

    def __call__(self, *args: Any, **kwargs: Any) -> chainer.Variable:
        if type(self) is SharedLinear and not is_hooked(self):  # Link.__call__ would only add time
            return self.forward(*args, **kwargs)
        W = self.W
        try:
            return super().__call__(*args, **kwargs)
        except BaseException:
            self.W = W  # link hooks swap W for the call, and swap it back only on success
            raise

    def forward(self, x: chainer.Variable | Array, n_batch_axes: int = 1) -> chainer.Variable:
        """Apply the layer. The output keeps the first ``n_batch_axes`` axes of ``x``."""
        if self.W.raw_array is None:
            self._initialize_from(as_array(x), n_batch_axes)
        return apply_layer(x, self.W, self.b, n_batch_axes, self._layout)

    def _initialize_from(self, x: Array, n_batch_axes: int) -> None:
        """Raise first what the function would raise later, so that a lazy link stays lazy."""
        layout = self._layout.at_width(split_shape(x.shape, n_batch_axes)[1])
        device = get_device_from_array(x)
        if device != self.device:
            raise TypeError(f"x is on device {device}, but the link is on {self.device}")
        like_W = numpy.broadcast_to(numpy.float32(0), (self.out_size, layout.k))
        plan_for(layout, n_batch_axes, False, x, like_W, as_array(self.b))
        check_unmasked(x)
        self._allocate(layout)

    def _initialize_params(self, in_size: int) -> None:
        """Link hooks call this too, under this name."""
        self._allocate(self._layout.at_width(in_size))

    def _allocate(self, layout: Layout) -> None:
        if isinstance(self.W, SharedWeights):
            self.W.allocate(self.out_size, layout)
        else:
            self.W.initialize((self.out_size, layout.k))
            self._lent_layout: Layout = layout

    def add_hook(self, hook: chainer.LinkHook, name: str | None = None) -> SharedLinear:
        _check_hook(hook, self.n_shares)
        return super().add_hook(hook, name)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        if isinstance(serializer, chainer.Deserializer):
            whole = type(self).serialize is SharedLinear.serialize  # a subclass may read more
            super().serialize(link_format.read(self, serializer, whole))
        else:
            super().serialize(serializer)
            link_format.write_sharing(serializer, self._layout)

    def copyparams(self, link: chainer.Link, copy_persistent: bool = True) -> None:
        link_format.prepare_copy(self, link, copy_persistent)
        super().copyparams(link, copy_persistent)

    def addgrads(self, link: chainer.Link) -> None:
        link_format.prepare_copy(self, link, persistent=False)
        super().addgrads(link)

    @property
    def _layout(self) -> Layout:
        """That of ``W``. A plain ``W``, a hook's or a dense link's, is lent the last one."""
        W = self.W
        if isinstance(W, SharedWeights):
            return W.sharing
        return self._lent_layout if W.array is None else self._lent_layout.at_columns(W.shape[1])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "W" and isinstance(value, SharedWeights):
            for hook in self.local_link_hooks.values():
                _check_hook(hook, value.sharing.n)
        elif name == "W":
            layout = self._layout if "W" in vars(self) else self._lent_layout
            if value.array is not None:
                layout = layout.at_columns(value.shape[1])
            elif type(value) is chainer.Parameter and value.name is None:
                # No link's, and only an initializer so far. A load must reach all who share it.
                SharedWeights.adopt(value, layout)
            self._lent_layout = layout
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "W":
            self._lent_layout = self._layout
        super().__delattr__(name)


def _check_hook(hook: chainer.LinkHook, n: int) -> None:
    from chainer.link_hooks import SpectralNormalization  # at import, this would alter chainer

    normalises_W = isinstance(hook, SpectralNormalization) and hook.weight_name == "W"
    if normalises_W and hook.factor is None and n > 1:
        raise ValueError(
            f"SpectralNormalization would give the stored W norm 1, and so the layer norm "
            f"sqrt(n_shares), {n**0.5:.3g}; pass factor={n} ** -0.5 for norm 1, or factor=1 for a "
            "model that was trained without a factor"
        )
