"""Progress bars and closing reports on standard error, and the log."""

import logging
import sys
from collections.abc import Iterable

log = logging.getLogger("chainer_sharedlinear")


class Progress:
    def __init__(self, show: bool | None) -> None:
        watched = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self.show = watched if show is None else show

    def track[T](self, items: Iterable[T], title: str, unit: str, total: int) -> Iterable[T]:
        if not self.show:
            return items
        from tqdm import tqdm

        return tqdm(items, title, total, unit=unit)

    def say(self, message: object) -> None:
        """Log it, and show it too if progress is shown."""
        log.info("%s", message)
        if self.show:
            print(message, file=sys.stderr)
