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
# W with a column for each input, C-contiguous or the transpose of that.
type Tiling = Callable[[Array, Layout], Array]
# scale * a @ b + bias, as a new C-contiguous array.
type Matmul = Callable[[Array, Array, float, Array | None], Array]


class Sizes(NamedTuple):
    """All that a choice may depend on."""

    rows: int
    in_size: int
    k: int
    out_size: int
    kind: type  # of the pattern


class Product(NamedTuple):
    """A ``(rows, inner)`` matrix times an ``(inner, columns)`` one."""

    rows: int
    inner: int
    columns: int
    itemsize: int
    a_transposed: bool = False  # whether the factor lies in memory as its transpose
    b_transposed: bool = False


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

    def choose_fold(self, kind: type, rows: int, in_size: int, n: int) -> Fold: ...

    def choose_matmul(self, product: Product) -> Matmul: ...

    def tile(self, a: Array, layout: Layout) -> Array:
        """Hand a group's value to each member, from ``(rows, k)`` to ``(rows, in_size)``."""

    def choose_tiling(self, sizes: Sizes, training: bool) -> Tiling: ...

    def column_sums(self, a: Array) -> Array: ...
