"""Reads a stream of the user's batches: a generator, or a Chainer iterator of their own."""

import copy
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import chainer
import numpy

from ..checks import warn
from ..model.arguments import copied, count_samples
from ..model.noise import Noise

MOST_BATCHES, MOST_SAMPLES = 10_000, 200_000  # that are read of a stream with no sign of an end


def drawn_evenly(batches: Iterable[Any], most: float) -> list[tuple[int, Any]]:
    """Copies of batches that hold about ``most`` samples, with their numbers, in a random order.

    Each has the same chance, and no others are kept on the way.
    """
    rng, samples = numpy.random.default_rng(0), 0
    kept: list[tuple[float, int, Any]] = []  # a heap, whose least lot is the first to go
    for number, data in enumerate(batches):
        lot = rng.random()
        if samples < most or len(kept) < 2 or lot > kept[0][0]:
            heapq.heappush(kept, (lot, number, copied(data)))
            samples += count_samples(data)
        while len(kept) > 2 and samples - count_samples(kept[0][2]) >= most:
            samples -= count_samples(heapq.heappop(kept)[2])
    return [(number, data) for _, number, data in sorted(kept)]


def limited(batches: Iterable[Any], is_under_way: Any = lambda: False) -> Iterator[Any]:
    """All of them, unless they run past the limit while no epoch ``is_under_way``."""
    samples = 0
    for number, data in enumerate(batches):
        if (number >= MOST_BATCHES or samples >= MOST_SAMPLES) and not is_under_way():
            warn(
                f"x did not end after {number:,} batches, and the rest is not read; if it is "
                "sorted, as by class, pass a dataset or a shorter stream"
            )
            return
        samples += count_samples(data)
        yield data


def one_epoch(iterator: chainer.dataset.Iterator) -> Iterator[Any]:
    """From a copy. Every pass shuffles alike, or held-out samples would be trained on."""
    dataset = getattr(iterator, "dataset", None)
    try:
        own = copy.deepcopy(iterator, {id(dataset): dataset})
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise TypeError(
            f"x is a {type(iterator).__name__} that cannot be copied ({error}), and "
            "reading it would move it on; pass a dataset"
        ) from None
    noise = Noise([own], besides=[dataset])
    with noise.seeded(2**31):
        getattr(own, "reset", lambda: None)()
    start = getattr(own, "epoch_detail", None) or 0

    def batches() -> Iterator[Any]:
        for count in itertools.count(1):
            with noise.seeded(2**31 + count):
                data = next(own, None)
            if data is None:
                return
            yield data
            if getattr(own, "is_new_epoch", False):
                return

    return limited(batches(), lambda: (getattr(own, "epoch_detail", None) or 0) > start)
