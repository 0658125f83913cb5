"""Whether two runs of a model agree, up to rounding."""

from collections.abc import Sequence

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
    scales: numpy.ndarray | None = None,
) -> numpy.ndarray:
    """Where two outputs of one shape differ by more than rounding, with a column for each channel.

    ``float_bytes`` is for a model that computes in less than it returns. ``scales`` are the
    columns' usual sizes, if more runs than this one have shown them.
    """
    if theirs.dtype.kind != "f":
        return as_columns(ours != theirs) > 0
    float_bytes = min(float_bytes, theirs.itemsize)
    ours, theirs = as_columns(ours), as_columns(theirs)
    scales = usual_sizes(theirs) if scales is None else scales
    # A sigmoid's or a softmax's least values are only as exact as 1 is.
    largest = abs(theirs).max(initial=0, where=numpy.isfinite(theirs))
    rounding = ROUNDINGS * numpy.finfo(f"f{float_bytes}").eps * min(1, largest)
    with numpy.errstate(all="ignore"):
        close = abs(ours - theirs) <= tolerance[float_bytes] * (abs(theirs) + scales) + rounding
    same = (ours == theirs) | (numpy.isnan(ours) & numpy.isnan(theirs))
    return ~numpy.where(numpy.isfinite(theirs), close, same)


def usual_sizes(columns: numpy.ndarray) -> numpy.ndarray:
    """The upper quartile of each column's sizes, but for zeros and masks.

    A column that is cut off at zero may show only its tip, so it gets at least the others' size.
    """
    if not len(columns):
        return numpy.zeros(columns.shape[1])
    # A few rows may not show a column's gap, but the output as a whole does.
    real = unmasked(columns) & unmasked(columns.reshape(-1, 1)).reshape(columns.shape)
    sizes = numpy.sort(numpy.where(real, abs(columns), 0), axis=0)
    quartile = len(sizes) - 1 - (numpy.count_nonzero(sizes, axis=0) - 1).clip(0) // 4
    scales = sizes[quartile, numpy.arange(sizes.shape[1])]
    usual = numpy.median(scales[scales > 0]) if scales.any() else 0
    return numpy.where((columns == 0).any(0), scales.clip(usual), scales)
