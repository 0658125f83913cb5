"""What gives the numbers in a ``W`` their meaning: the width, ``n`` and the pattern."""

from typing import NamedTuple

import numpy

from .checks import ceil_div, check_count, split_shape, wrong_width
from .pattern import NAMED, TILE, Pattern, Table

MOST_INPUTS = 2**31 - 1  # saved patterns and the GPU's kernels count in 32 bits


class Layout(NamedTuple):
    """``in_size`` inputs in ``k`` groups of at most ``n``. A lazy link's ``in_size`` is 0."""

    in_size: int
    n: int
    pattern: Pattern = TILE

    @classmethod
    def implied(
        cls, x_shape: tuple[int, ...], W_shape: tuple[int, ...], axes: int | None, pattern: Pattern
    ) -> Layout:
        """The layout of a call with no link. Only an exact multiple guards it against a wrong x."""
        width, k = split_shape(x_shape, axes)[1], W_shape[-1] if W_shape else 1
        if not (width and k and width % k == 0):
            raise wrong_width(x_shape, width, f"a positive multiple of W.shape[1], {k}")
        pattern.check(width, width // k)
        return cls(width, width // k, pattern)

    @classmethod
    def simplest(cls, columns: numpy.ndarray, n: int) -> Layout:
        """The layout for ``columns``, with a named pattern if possible, since those are faster."""
        named = (cls(len(columns), n, pattern) for pattern in NAMED.values())
        same = (layout for layout in named if numpy.array_equal(layout.columns, columns))
        return next(same, None) or cls(len(columns), n, Table(columns))

    @property
    def k(self) -> int:
        """The number of columns in ``W``."""
        return ceil_div(self.in_size, self.n)

    @property
    def is_even(self) -> bool:
        """Whether every group has ``n`` inputs."""
        return self.in_size % self.n == 0

    @property
    def columns(self) -> numpy.ndarray:
        """The column of ``W`` that each input uses."""
        return self.pattern.columns(self.in_size, self.n)

    def at_width(self, in_size: int) -> Layout:
        """This ``n`` and pattern for ``in_size`` inputs, if they suit that many."""
        layout = self._replace(in_size=check_count("in_size", in_size))
        if self.n > in_size:
            raise ValueError(f"n_shares must be from 1 to in_size, {in_size}, not {self.n}")
        check_countable("the width", layout.k * self.n)
        self.pattern.check(in_size, self.n)
        return layout

    def at_columns(self, k: int) -> Layout:
        """The layout for a ``W`` of ``k`` columns that came with no width of its own."""
        if self.in_size and k == self.k:
            return self
        fits = isinstance(self.pattern, Table) and self.pattern.k == k
        return self.at_width(len(self.pattern.spec) if fits else k * self.n)

    def agrees_with(self, other: Layout) -> bool:
        return self == other or (
            self.n == other.n and numpy.array_equal(self.columns, other.columns)
        )

    def __str__(self) -> str:
        return f"in_size {self.in_size}, n_shares {self.n} and pattern {self.pattern}"


def check_countable(what: str, size: int) -> None:
    if size > MOST_INPUTS:
        raise ValueError(f"{what} is {size:,}, and the limit is {MOST_INPUTS:,}")
