"""Weights as whole numbers of steps, and how those are stored. Host arrays only."""

import math
import zlib
from typing import Any, NamedTuple

import numpy

from ..fitting.least_squares import row_slices

ENTRY_BYTES = 700  # at most, that a grid's entries add to a zip file's own records
LARGEST_CODE = 2**23  # float32 counts exactly up to here


class Lists(NamedTuple):
    """Codes in three sizes. Each list's lowest value means: take the next list's next one."""

    pairs: numpy.ndarray  # uint8; each half, the high one first, is a code plus 8
    wide: numpy.ndarray  # int8
    wider: numpy.ndarray  # int32

    @classmethod
    def of(cls, codes: numpy.ndarray) -> Lists:
        flat = codes.ravel()
        halves = numpy.full(flat.size + flat.size % 2, 8, numpy.uint8)
        numpy.add(flat.clip(-8, 8), 8, halves[: flat.size], casting="unsafe")
        halves &= 15  # which makes both -8 and 8 the mark
        wide = flat[halves[: flat.size] == 0]
        far = abs(wide) > 127
        near = numpy.where(far, -128, wide).astype("i1")
        return cls(halves[::2] * numpy.uint8(16) + halves[1::2], near, wide[far].astype("i4"))

    def codes(self, dtype: numpy.dtype) -> numpy.ndarray:
        """Flat, and with a spare zero if there is an odd number of them."""
        flat, wide = PAIRS.astype(dtype).take(self.pairs, axis=0).ravel(), self.wide.astype(dtype)
        wide[self.wide == -128] = self.wider
        flat[flat == -8] = wide
        return flat


PAIRS = numpy.stack(divmod(numpy.arange(256), 16), axis=1) - 8


class Grid(NamedTuple):
    """Weight ``[i, j]`` is ``codes[i, j] * rows[i] * columns[j]``, rounded to ``dtype``.

    That is two products in that order, and no sum, so every platform rounds it alike. Its arrays
    are never changed.
    """

    stream: bytes  # the three lists of codes, deflated
    rows: numpy.ndarray  # float32, or float64 for such weights
    columns: numpy.ndarray
    dtype: numpy.dtype

    @classmethod
    def of(
        cls, codes: numpy.ndarray, rows: numpy.ndarray, columns: numpy.ndarray, dtype: numpy.dtype
    ) -> Grid:
        # Codes hardly repeat, so a search for matches would cost both time and bytes.
        coder = zlib.compressobj(strategy=zlib.Z_RLE)
        pairs, wide, wider = Lists.of(codes)
        unsigned = ((wider << 1) ^ (wider >> 31)).astype("<u4")  # 0, -1, 1, ... become 0, 1, 2, ...
        planes = unsigned.view("u1").reshape(-1, 4).T
        parts = [
            coder.compress(part.tobytes()) + coder.flush(zlib.Z_BLOCK)
            for part in (pairs, wide, *planes)
        ]
        return cls(b"".join(parts) + coder.flush(), rows, columns, dtype)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def steps(self) -> numpy.ndarray:
        return numpy.concatenate((self.rows, self.columns))

    @property
    def nbytes(self) -> int:
        """What it takes in a file, at most."""
        deflated = len(self.stream) + len(self.stream) // 2000 + len(zlib.compress(self.steps.data))
        return deflated + ENTRY_BYTES

    def lists(self) -> Lists:
        """Raises ``ValueError`` if the stream does not hold as many codes as there are weights."""
        decoder = zlib.decompressobj()

        def read(data: bytes, count: Any) -> numpy.ndarray:
            found = decoder.decompress(data, int(count)) if count else b""
            if len(found) < count:
                raise ValueError(f"its codes are too few for {self.size:,} weights")
            return numpy.frombuffer(found, "u1")

        try:
            pairs = read(self.stream, math.ceil(self.size / 2))
            marks = numpy.count_nonzero(pairs < 16) + numpy.count_nonzero(pairs & 15 == 0)
            wide = read(decoder.unconsumed_tail, marks).view("i1")
            planes = read(decoder.unconsumed_tail, 4 * numpy.count_nonzero(wide == -128))
            if decoder.decompress(decoder.unconsumed_tail, 1) or not decoder.eof:
                raise ValueError(f"its codes do not end after {self.size:,} weights")
        except zlib.error as error:
            raise ValueError(f"its codes do not inflate: {error}") from None
        unsigned = numpy.frombuffer(planes.reshape(4, -1).T.tobytes(), "<u4").astype("i4")
        return Lists(pairs, wide, (unsigned >> 1) ^ -(unsigned & 1))

    def codes(self) -> numpy.ndarray:
        return self.lists().codes(self.rows.dtype)[: self.size].reshape(len(self.rows), -1)

    def decode(self) -> numpy.ndarray:
        W = self.codes()
        with numpy.errstate(over="ignore", under="ignore"):
            for part in row_slices(W):
                W[part] *= self.rows[part, None]
                W[part] *= self.columns
            return W.astype(self.dtype, copy=False)

    def __deepcopy__(self, memo: dict) -> Grid:
        return self


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """A row for each entry of the first axis that has several."""
    rows = next((size for size in shape if size > 1), 1)
    return rows, math.prod(shape) // rows


def coarse(steps: numpy.ndarray, bits: int) -> numpy.ndarray:
    """Rounded to a few significant bits, so that they compress well."""
    mantissa, exponent = numpy.frexp(steps)
    return numpy.ldexp(numpy.round(mantissa * 2**bits) / 2**bits, exponent).astype(steps.dtype)


def same_bits(a: numpy.ndarray, b: numpy.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and numpy.array_equal(a.ravel().view(bits), b.ravel().view(bits))
