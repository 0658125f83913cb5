"""A clustered matrix in a file: small integers, which a runtime widens once as it loads them.

onnxruntime keeps every intermediate array while it does so. So these are few, and narrow.
"""

from typing import Any, NamedTuple

import numpy

from ..clustering.grid import Grid
from .builder import Builder
from .writing import INT4, stored_bytes

LONGEST_GAP = 255


class _Form(NamedTuple):
    dtype: Any
    bits: int
    since: int  # the opset that has this type, and ScatterElements

    def cannot_hold(self, codes: numpy.ndarray) -> numpy.ndarray:
        return (codes < -(1 << self.bits - 1)) | (codes >= 1 << self.bits - 1)


FORMS = _Form(numpy.int8, 8, 11), _Form(INT4, 4, 21)


class Codes(NamedTuple):
    """Flat, in a type that may be too narrow for a few of them, which are listed apart."""

    narrow: numpy.ndarray
    gaps: numpy.ndarray  # uint8, from the place of each listed code to the next
    listed: numpy.ndarray  # in a type that holds every code
    by_column: bool  # the order in which MatMul takes them

    @classmethod
    def of(cls, grid: Grid, opset: int, by_column: bool) -> Codes:
        """In the smallest form that the opset allows."""
        matrix = grid.codes()
        dtype = numpy.min_scalar_type(min(int(matrix.min()), -1 - int(matrix.max()), -1))
        codes = (matrix.T if by_column else matrix).astype(dtype, "C").ravel()
        del matrix

        def size(form: _Form) -> float:
            listed = numpy.count_nonzero(form.cannot_hold(codes))
            fillers = len(codes) / LONGEST_GAP if listed else 0
            return len(codes) * form.bits / 8 + (listed + fillers) * (1 + codes.itemsize)

        form = min((it for it in FORMS if opset >= it.since), key=size, default=None)
        if form is None or size(form) >= codes.nbytes:
            return cls(codes, numpy.empty(0, "u1"), codes[:0], by_column)
        is_listed = form.cannot_hold(codes)
        is_listed[::LONGEST_GAP] |= is_listed.any()
        places = numpy.flatnonzero(is_listed).astype("u1")  # their differences survive the wrap
        narrow = numpy.where(is_listed, 0, codes).astype(form.dtype)
        return cls(
            narrow, numpy.diff(places, prepend=places.dtype.type(0)), codes[is_listed], by_column
        )

    @property
    def nbytes(self) -> int:
        return sum(map(stored_bytes, (self.narrow, self.gaps, self.listed)))

    def build(self, g: Builder, name: str, shape: tuple[int, ...]) -> tuple[str, str]:
        """The codes in that shape, and transposed."""

        def stored(part: str) -> str:
            g.constants[f"{name}/{part}"] = getattr(self, part)
            return f"{name}/{part}"

        codes = g.cast(stored("narrow"), self.listed.dtype, self.narrow.dtype)
        if len(self.listed):
            places = g.op("CumSum", g.cast(stored("gaps"), numpy.int32), g.constant(0))
            codes = g.op("ScatterElements", codes, places, stored("listed"))
        codes = g.reshape(codes, *(shape[::-1] if self.by_column else shape))
        turned = g.transpose(codes, reversed(range(len(shape))))
        return (turned, codes) if self.by_column else (codes, turned)


class Factors(NamedTuple):
    """A matrix as ``codes[i, j] * rows[i] * columns[j]``.

    A layer can apply the steps to its input and output, so that the matrix is never built.
    """

    codes: str
    transposed_codes: str
    rows: numpy.ndarray
    columns: numpy.ndarray

    def transposed(self) -> Factors:
        return Factors(self.transposed_codes, self.codes, self.columns, self.rows)


def as_floats(g: Builder, codes: str, grid: Grid, shape: tuple[int, ...]) -> str:
    """The array itself, from its ``codes`` of that ``shape``."""
    axis, dtype = next((i for i, size in enumerate(shape) if size > 1), 0), grid.rows.dtype
    rest, W = shape[axis + 1 :], g.cast(codes, dtype)
    for steps in (grid.rows.reshape(-1, *[1] * len(rest)), grid.columns.reshape(rest)):
        W = g.op("Mul", W, g.constant(steps, dtype))
    return g.cast(W, grid.dtype, dtype)
