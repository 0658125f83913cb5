"""The parameter ``W``, which carries its layout wherever it goes."""

from typing import Any

import chainer
import numpy

from .initializer import SharedInitializer
from .layout import Layout
from .pattern import TILE, Pattern, PatternSpec, as_pattern


class SharedWeights(chainer.Parameter):
    """A parameter that knows which inputs use each of its columns.

    A shallow copy shares the array, even one that does not exist yet. So it shares the layout
    too: whichever of the two is loaded, the other follows.
    """

    _sharing: list[Layout]  # of one item, shared exactly when the array is

    @classmethod
    def adopt(cls, param: chainer.Parameter, layout: Layout) -> SharedWeights:
        """Turn a parameter that is no link's into one of these."""
        param.__class__, param._sharing = cls, [layout]
        return param

    @property
    def sharing(self) -> Layout:
        """The layout; Chainer has a ``layout`` of its own. It follows an array that is put in."""
        array, layout = self.raw_array, self._sharing[0]
        return layout if array is None else layout.at_columns(array.shape[1])

    @sharing.setter
    def sharing(self, layout: Layout) -> None:
        """For ChainerMN, whose bundled copy broadcasts this with the array."""
        self._sharing[0] = layout

    def allocate(self, out_size: int, layout: Layout) -> None:
        """Initialise a lazy ``W``. If its initializer refuses, nothing changes."""
        before, self.sharing = self.sharing, layout
        try:
            self.initialize((out_size, layout.k))
        except BaseException:
            self.sharing = before
            raise

    def initialize(self, shape: tuple[int, int]) -> None:
        layout = self._sharing[0].at_columns(shape[1])
        if isinstance(self.initializer, SharedInitializer):
            self.initializer.layout = layout
        super().initialize(shape)
        self.sharing = layout

    def copydata(self, var: chainer.Variable) -> None:
        self._receive(var)
        super().copydata(var)

    def addgrad(self, var: chainer.Variable) -> None:
        self._receive(var)
        super().addgrad(var)

    def _receive(self, source: chainer.Variable) -> None:
        if not isinstance(source, SharedWeights) or (self.array is source.array is None):
            return
        ours, theirs = self.sharing, source.sharing
        if source.array is None:  # Chainer makes a lazy source match
            theirs = theirs.at_width(ours.in_size)
        if not (ours.n == theirs.n if self.array is None else ours.agrees_with(theirs)):
            raise ValueError(f"the source has {theirs}, but this W has {ours}")
        if source.array is None:
            source.sharing = theirs
        elif self.array is None:
            self.sharing = theirs

    def to_device(self, device: Any) -> None:
        if self.array is None and chainer.get_device(device) != self.device:
            self._sharing = [self.sharing]  # Chainer unties a lazy parameter that moves
        super().to_device(device)

    def __copy__(self) -> SharedWeights:
        twin = super().__copy__()
        twin.__class__ = type(self)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (*super().__reduce__(), self.sharing)


def pattern_for(W: object, spec: PatternSpec | None) -> tuple[Pattern, Layout | None]:
    """The pattern that ``spec`` names, or else that of ``W``; and ``W``'s layout if it has that."""
    if not isinstance(W, SharedWeights):
        return TILE if spec is None else as_pattern(spec), None
    own = W.sharing
    pattern = own.pattern if spec is None else as_pattern(spec)
    is_own = pattern is own.pattern or numpy.array_equal(pattern.spec, own.pattern.spec)
    return pattern, own if is_own else None


def _rebuild(make: Any, arguments: tuple[Any, ...], layout: Layout) -> SharedWeights:
    return SharedWeights.adopt(make(*arguments), layout)
