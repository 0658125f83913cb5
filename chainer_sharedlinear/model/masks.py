"""Tells a model's real outputs from stand-ins such as -1e9, by the gap between them."""

import numpy

DWARFS = 10  # times the width of all the clusters of values, from which a gap sets them apart
FEWEST = 4  # values that show a cluster's width


def unmasked(columns: numpy.ndarray) -> numpy.ndarray:
    """False at NaNs, infinities and masked values."""
    low, high = bounds(columns)
    return (low < columns) & (columns < high)


def bounds(columns: numpy.ndarray) -> numpy.ndarray:
    """For each column, the two numbers between which its real values lie.

    Where gaps that dwarf the values' spread cut a column into clusters, the real values are the
    cluster nearest zero. The size of a number plays no part.
    """
    found = numpy.full((2, columns.shape[1]), [[-numpy.inf], [numpy.inf]])
    if len(columns) <= FEWEST:
        return found
    values = numpy.array(columns.T, numpy.promote_types(columns.dtype, "f"), order="C")
    values[numpy.isinf(values)] = numpy.nan
    values.sort()
    with numpy.errstate(over="ignore"):
        gaps = numpy.fmax(numpy.diff(values), 0)
        suspects = numpy.flatnonzero(gaps.max(1) > gaps.sum(1) / DWARFS * 2)
    values, gaps = values[suspects].astype("d"), gaps[suspects].astype("d")

    cuts = gaps > gaps.max(1, keepdims=True) / DWARFS
    narrowest, width = numpy.where(cuts, gaps, numpy.inf).min(1), numpy.where(cuts, 0, gaps).sum(1)
    cluster = numpy.pad(cuts.cumsum(1), ((0, 0), (1, 0)))
    nearest = numpy.fmin(abs(values), numpy.inf).argmin(1)[:, None]
    real = (cluster == numpy.take_along_axis(cluster, nearest, 1)) & ~numpy.isnan(values)
    low = values.min(1, where=real, initial=numpy.inf)
    high = values.max(1, where=real, initial=-numpy.inf)
    masked = (narrowest > DWARFS * width) & (real.sum(1) >= FEWEST) & (low < high)
    if masked.any():
        inner = bounds(numpy.where(real, values, numpy.nan)[masked].T)  # beside -1e9, a -1024
        found[0, suspects[masked]] = numpy.maximum(inner[0], (low - narrowest / 2)[masked])
        found[1, suspects[masked]] = numpy.minimum(inner[1], (high + narrowest / 2)[masked])
    return found
