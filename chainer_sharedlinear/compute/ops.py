"""What a device provides. The modules ``cpu`` and ``gpu`` each fit ``Ops``.

Operands are 2-D, C-contiguous and of one dtype; a matrix product also takes their transposes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy

from ..checks import Array
from ..layout import Layout

# An array of any shape, as a plain C-contiguous one of a dtype.
type Cast = Callable[[Array, numpy.dtype], Array]
# The sum of each group times a scale, from (rows, in_size) to (rows, k).
type Fold = Callable[[Array, Layout, float], Array]
# scale * a @ b + bias, as a new C-contiguous array.
type Matmul = Callable[[Array, Array, float, Array | None], Array]


class Sizes(NamedTuple):
    """All that a choice may depend on."""

    rows: int
    in_size: int
    k: int
    out_size: int
    kind: type  # of the pattern


class Ops(Protocol):
    def check_arrays(self, arrays: Sequence[Array]) -> None:
        """Refuse arrays that the other operations would misread."""

    def check_sizes(self, sizes: Sizes) -> None:
        """Refuse sizes that the device cannot count."""

    def working_dtype(self, x: numpy.dtype, W: numpy.dtype) -> numpy.dtype: ...

    def headroom(self, dtype: numpy.dtype, n: int) -> float:
        """What to divide a sum of ``n`` values by, so that it cannot overflow ``dtype``."""

    def folding_is_cheaper(self, sizes: Sizes, itemsize: int, training: bool) -> bool:
        """Whether to fold ``x`` rather than tile ``W``."""

    def choose_cast(self, x: numpy.dtype, W: numpy.dtype) -> Cast: ...

    def choose_fold(self, kind: type, rows: int, in_size: int, k: int) -> Fold: ...

    def choose_matmul(self, rows: int, inner: int, columns: int, b_transposed: bool) -> Matmul: ...

    def tile(self, a: Array, layout: Layout) -> Array:
        """Hand a group's value to each member, from ``(rows, k)`` to ``(rows, in_size)``."""

    def tile_weights(self, W: Array, layout: Layout) -> Array:
        """``tile``, for the order that tiles ``W``."""

    def column_sums(self, a: Array) -> Array: ...
