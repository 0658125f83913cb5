"""What a user asks of a step: an error or a size, and what the step then says it cost."""

import math
import numbers

import chainer

from ..checks import warn
from .calibration import Calibration
from .comparison import Comparison
from .progress import Progress

DEFAULT_ERROR = 0.003
LARGE_ERROR = 0.1


def error_goal(max_error: float | None, **sizes: object) -> float | None:
    """The error to keep within, or ``None`` if one of the ``sizes`` is stated."""
    stated = [name for name, size in sizes.items() if size is not None]
    if stated and max_error is not None:
        raise TypeError(f"pass max_error or {stated[0]}, not both: each decides the other")
    if max_error is None:
        return None if stated else DEFAULT_ERROR
    if not 0 < check_number("max_error", max_error) < math.inf:
        raise ValueError(f"max_error must be above 0, as in {DEFAULT_ERROR}, not {max_error}")
    return float(max_error)


def check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def conclude(
    calibration: Calibration, small: chainer.Link, found: Comparison | None, bar: Progress
) -> None:
    """Say what a step's result costs. A search for ``max_error`` has ``found`` that already."""
    is_sized = found is None
    found = found or calibration.compare(calibration.runner(small))
    if found.error == math.inf:
        raise ValueError("the result's outputs are not finite; ask for a larger size, or max_error")
    bar.say(f"{calibration.error_name}: {found}")
    if is_sized and found.error is not None and found.error > LARGE_ERROR:
        warn(
            f"the result's error is {found.error:.3g} ({calibration.loss.name}), so it may be much "
            "worse than the original; distill it, ask for a larger size, or pass max_error instead"
        )
