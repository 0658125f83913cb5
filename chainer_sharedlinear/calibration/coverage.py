"""Which parameters the samples hardly reach, as those of a rarely chosen expert."""

import collections

import chainer

from ..checks import Array
from ..model.arguments import count_samples
from ..model.gradients import Gradients
from ..model.running import Batch

FEW_BATCHES, FEW_ROWS = 24, 32
RARE = "the samples hardly reach it, so the cost is unknown"


class Coverage:
    """Parameters go by their ids. A batch that comes again counts once."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._batches = self._samples = 0
        self._reached: collections.Counter[int] = collections.Counter()
        self._rows: collections.Counter[int] = collections.Counter()

    def add(self, batch: Batch, gradients: Gradients) -> None:
        if self._seen.isdisjoint(batch.numbers):
            self._seen.update(batch.numbers)
            self._batches += 1
            self._samples += count_samples(batch.data)
            for key in (key for key, g in gradients.of_params.items() if _is_nonzero(g)):
                self._reached[key] += 1
                self._rows[key] += gradients.rows.get(key, count_samples(batch.data))

    def is_rare(self, key: int) -> bool:
        """Whether it got only a few batches or rows, and those are not just all that x has."""
        few_batches = self._reached[key] < min(FEW_BATCHES, self._batches / 2)
        return few_batches or self._rows[key] < min(FEW_ROWS, self._samples / 4)


def _is_nonzero(g: Array) -> bool:
    with chainer.using_device(chainer.backend.get_device_from_array(g)):
        return bool(g.any())
