"""An even sample of the rows that a link is given, in bounded memory."""

import numpy

MEMORY = 2**30  # bytes of rows that are kept at one time, for all links together
FEWEST_ROWS = 256  # that a link gets even so


def affordable_rows(bytes_per_row: int) -> int:
    """How many rows each link may keep, if one row for each of them takes this much."""
    return max(FEWEST_ROWS, MEMORY // max(bytes_per_row, 1))


class Reservoir:
    """Holds up to ``capacity`` rows, each of those seen with the same chance."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.seen = capacity, 0
        self._rows, self._rng = numpy.empty((0, 0)), numpy.random.default_rng(0)

    @property
    def rows(self) -> numpy.ndarray:
        return self._rows[: self.seen]

    def add(self, new: numpy.ndarray) -> None:
        if not self.seen:
            self._rows = numpy.empty((self.capacity, new.shape[1]), new.dtype)
        numbers = self.seen + numpy.arange(len(new))
        places = numpy.where(numbers < self.capacity, numbers, self._rng.integers(numbers + 1))
        kept = places < self.capacity
        self._rows[places[kept]] = new[kept]
        self.seen += len(new)
