"""Whether two runs of a model agree, up to rounding."""

from collections.abc import Sequence
from typing import Any

import numpy

from .masks import unmasked
from .outputs import as_columns

type Tolerance = dict[int, float]  # as a share of a value's scale, by the bytes of a float
EXACT: Tolerance = {2: 0, 4: 0, 8: 0}
SAME_CODE: Tolerance = {2: 1e-2, 4: 1e-4, 8: 1e-4}  # whose sums may only run in another order
OTHER_CODE: Tolerance = {2: 2e-2, 4: 1e-3, 8: 1e-5}
ROUNDINGS = 4  # of an output's largest value, that any of its values may be off by


def agree(
    ours: Sequence[numpy.ndarray], theirs: Sequence[numpy.ndarray], tolerance: Tolerance = SAME_CODE
) -> bool:
    if [y.shape for y in ours] != [y.shape for y in theirs]:
        return False
    unequal = ((a, b) for a, b in zip(ours, theirs) if not numpy.array_equal(a, b))
    return not any(differences(a, b, tolerance).any() for a, b in unequal)


def differences(
    ours: numpy.ndarray,
    theirs: numpy.ndarray,
    tolerance: Tolerance = SAME_CODE,
    float_bytes: int = 8,
    scales: numpy.ndarray | float = 0,
) -> numpy.ndarray:
    """Where two outputs of one shape differ by more than rounding, with a column for each channel.

    ``float_bytes`` is for a model that computes in less than it returns. ``scales`` are the
    columns' usual sizes in other runs, which count where they are larger than in this one.
    """
    if theirs.dtype.kind != "f":
        return as_columns(ours != theirs) > 0
    float_bytes = min(float_bytes, theirs.itemsize)
    ours, theirs = as_columns(ours), as_columns(theirs)
    share, same = (
        tolerance[float_bytes],
        (ours == theirs) | (numpy.isnan(ours) & numpy.isnan(theirs)),
    )

    def beyond(allowed: Any) -> numpy.ndarray:
        with numpy.errstate(all="ignore"):
            close = abs(ours - theirs) <= share * abs(theirs) + allowed
        return ~(same | (close & numpy.isfinite(theirs)))

    wrong = beyond(share * scales)
    if not wrong.any():  # the rest takes a sort
        return wrong
    largest = abs(theirs).max(initial=0, where=_real(theirs))
    rounding = ROUNDINGS * numpy.finfo(f"f{float_bytes}").eps * largest
    return beyond(share * numpy.maximum(scales, usual_sizes(theirs)) + rounding)


def usual_sizes(columns: numpy.ndarray) -> numpy.ndarray:
    """The upper quartile of each column's sizes, but for zeros and masks.

    A column that is cut off at zero may show only its tip, so it gets at least the others' size.
    """
    if not len(columns):
        return numpy.zeros(columns.shape[1])
    sizes = numpy.sort(numpy.where(_real(columns), abs(columns), 0), axis=0)
    quartile = len(sizes) - 1 - (numpy.count_nonzero(sizes, axis=0) - 1).clip(0) // 4
    scales = sizes[quartile, numpy.arange(sizes.shape[1])]
    usual = numpy.median(scales[scales > 0]) if scales.any() else 0
    return numpy.where((columns == 0).any(0), scales.clip(usual), scales)


def _real(columns: numpy.ndarray) -> numpy.ndarray:
    """A few rows may not show a column's gap, but the output as a whole does."""
    return unmasked(columns) & unmasked(columns.reshape(-1, 1)).reshape(columns.shape)
