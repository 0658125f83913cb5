"""The progress bar and the messages on standard error, and the log."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any

log = logging.getLogger("chainer_sharedlinear")


class Progress:
    """One bar for a whole call."""

    def __init__(self, show: bool | None) -> None:
        watched = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self.show = watched if show is None else show
        self._bar: Any = None

    def __enter__(self) -> Progress:
        if self.show:
            from tqdm import tqdm

            self._bar = tqdm(total=1, bar_format="{l_bar}{bar}| {elapsed}")
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.show:
            if error is None:
                self._bar.n = 1
            self._bar.close()

    def track[T](self, items: Iterable[T], title: str, total: int, share: float) -> Iterator[T]:
        """A search cannot know its length, so each stage takes a ``share`` of what is left."""
        if not self.show:
            yield from items
            return
        self._bar.set_description(title)
        step = (1 - self._bar.n) * share / max(total, 1)
        for item in items:
            yield item
            self._bar.update(step)

    def say(self, message: object) -> None:
        """Log it, and show it too if progress is shown."""
        log.info("%s", message)
        if self.show:
            self._bar.write(str(message), sys.stderr)
