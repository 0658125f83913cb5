"""Searches that take few measurements: for a setting that just meets a limit, or for a culprit."""

import math
from collections.abc import Callable, Iterator

STRIDE = math.log(30)  # the furthest from one try to the next


class Scan:
    """Yields settings to try. After each, ``report`` what was measured.

    The measurement should grow about as the setting to the power of ``slope``. The scan ends once
    one is at most ``limit`` and at least ``enough`` of it.
    """

    def __init__(
        self, start: float, limit: float, *, enough: float, tries: int, slope: float = 1
    ) -> None:
        self.limit, self.tries, self.slope, self.margin = limit, tries, slope, -math.log(enough)
        self._at = math.log(start)
        self._seen: list[tuple[float, float]] = []  # logarithms: the setting, and the excess
        self._within, self._beyond = -math.inf, math.inf

    def __iter__(self) -> Iterator[float]:
        for _ in range(self.tries):
            yield math.exp(self._at)
            at, excess = self._seen[-1]
            if -self.margin <= excess <= 0 or self._beyond - self._within < self.margin / 2:
                return
            step = -(excess + self.margin / 2) / self._local_slope()
            self._at = at + max(-STRIDE, min(step, STRIDE))
            if not self._within < self._at < self._beyond:
                self._at = (self._within + self._beyond) / 2

    def report(self, measured: float) -> bool:
        """Returns whether it is within the limit. If so, its setting is the best so far."""
        within = measured <= self.limit
        ratio = min(max(measured / self.limit, 1e-30), 1e30) if measured == measured else 1e30
        self._seen.append((self._at, math.log(ratio)))
        if within:
            self._within = self._at
        else:
            self._beyond = self._at
        return within

    @property
    def is_stuck(self) -> bool:
        """Whether nothing is within the limit yet, and a far lower setting has hardly helped."""
        at, excess = self._seen[-1]
        return self._within == -math.inf and any(
            other - at > math.log(20) and before - excess < math.log(2)
            for other, before in self._seen
        )

    def _local_slope(self) -> float:
        if len(self._seen) < 2:
            return self.slope
        (a, before), (b, after) = self._seen[-2:]
        return max(self.slope / 4, min((after - before) / (b - a), self.slope * 2))


def worst[T](items: list[T], badness: Callable[[list[T]], float]) -> T:
    """The item that is left after keeping the worse half, again and again."""
    while len(items) > 1:
        items = max(items[: len(items) // 2], items[len(items) // 2 :], key=badness)
    return items[0]
