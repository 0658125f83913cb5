"""Decodes the codebooks that version 1 of the packed format holds."""

from typing import NamedTuple

import numpy

from ..checks import ceil_div
from ..fitting.least_squares import row_slices

RUNS = (1, 2, 3, 4)  # weights that share one code
ENTRIES = 256


class Codebook(NamedTuple):
    """Weight ``[i, j]`` is ``table[codes[i, j // run], j % run] * rows[i] * columns[j]``.

    That is two products in that order, and no sum, so every platform rounds it alike. The weights
    at the flat indices ``places`` are the ``exceptions`` instead.
    """

    table: numpy.ndarray  # float16, (256, run)
    codes: numpy.ndarray  # uint8
    rows: numpy.ndarray  # float32, or float64 for such weights
    columns: numpy.ndarray
    places: numpy.ndarray
    exceptions: numpy.ndarray  # in the weights' dtype

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def decode(self) -> numpy.ndarray:
        W = numpy.empty(self.shape, self.exceptions.dtype)
        with numpy.errstate(over="ignore", under="ignore"):
            for part in row_slices(W):
                block = self._look_up(part)
                block *= self.rows[part, None]
                numpy.multiply(block, self.columns, W[part])
        W.reshape(-1)[self.places] = self.exceptions
        return W

    def _look_up(self, part: slice) -> numpy.ndarray:
        values = self.table.astype(self.rows.dtype).take(self.codes[part], axis=0)
        return values.reshape(len(values), -1)[:, : len(self.columns)]

    def check(self) -> None:
        """Refuse parts that do not belong together, as in a damaged file."""
        kinds = [(part.ndim, part.dtype.kind) for part in self]
        sound = kinds == [(2, "f"), (2, "u"), (1, "f"), (1, "f"), (1, "u"), (1, "f")] and (
            self.table.shape in [(ENTRIES, run) for run in RUNS]
            and self.codes.itemsize == 1
            and self.codes.size > 0
            and self.codes.shape
            == (len(self.rows), ceil_div(len(self.columns), self.table.shape[1]))
            and len(self.places) == len(self.exceptions)
            and self.places.max(initial=0) < len(self.rows) * len(self.columns)
        )
        if not sound:
            found = ", ".join(f"{k} {v.dtype}{list(v.shape)}" for k, v in self._asdict().items())
            raise ValueError(f"its codebook's parts do not fit together: {found}")
