"""The parameter ``W``, which carries its pattern wherever it goes."""

from __future__ import annotations

from typing import Any

import chainer

from .pattern import Pattern


class SharedWeights(chainer.Parameter):
    """A parameter that knows which inputs use each of its columns.

    A shallow copy shares the array, even one that does not exist yet. So it shares the pattern
    too: whichever of the two is loaded, the other follows.
    """

    n_shares: int
    _pattern: list[Pattern]  # of one item, shared exactly when the array is

    @classmethod
    def adopt(cls, param: chainer.Parameter, n_shares: int, pattern: Pattern) -> SharedWeights:
        """Turn a plain parameter into one of these in place, so its other holders keep it."""
        param.__class__, param.n_shares, param._pattern = cls, n_shares, [pattern]
        return param

    @property
    def pattern(self) -> Pattern:
        return self._pattern[0]

    @pattern.setter
    def pattern(self, pattern: Pattern) -> None:
        """For loading, and for ChainerMN, whose bundled copy broadcasts this with the array."""
        self._pattern[0] = pattern

    def copydata(self, var: chainer.Variable) -> None:
        self._receive(var)
        super().copydata(var)

    def addgrad(self, var: chainer.Variable) -> None:
        self._receive(var)
        super().addgrad(var)

    def _receive(self, source: chainer.Variable) -> None:
        if not isinstance(source, SharedWeights) or source.array is None:
            return
        if self.array is None:
            source.pattern.check(source.shape[1], self.n_shares)
            self.pattern = source.pattern
        elif not source.pattern.agrees_with(self.pattern, self.shape[1], self.n_shares):
            raise ValueError(
                f"the source has pattern {source.pattern}, but this W has {self.pattern}"
            )

    def to_device(self, device: Any) -> None:
        if self.array is None and chainer.get_device(device) != self.device:
            self._pattern = [self.pattern]  # Chainer unties a lazy parameter that moves
        super().to_device(device)

    def __copy__(self) -> SharedWeights:
        twin = super().__copy__()
        twin.__class__ = type(self)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (*super().__reduce__(), self.n_shares, self.pattern)


def _rebuild(make: Any, arguments: tuple[Any, ...], n: int, pattern: Pattern) -> SharedWeights:
    return SharedWeights.adopt(make(*arguments), n, pattern)
