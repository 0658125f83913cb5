"""The shared weights that best reproduce a dense layer on sample inputs. Host arrays only.

We minimise the mean squared difference between the two layers' outputs. With ``C`` for the
inputs' covariance and ``S`` for the 0/1 matrix that folds (``fold(x) = x @ S``), the best
weights are ``W C S (S' C S)^-1``. ``C`` can be huge, so the fit never forms it.
"""

import functools

import numpy

from ..compute.cpu_folds import fold, tile
from ..layout import Layout

PRIOR_SAMPLES = 50
BLOCK = 2**23  # elements of a temporary


def most_rows(width: int) -> int:
    """How many samples a fit uses. This bounds its memory, since it solves no larger a system."""
    return min(8192, max(256, 2**26 // width))


class Inputs:
    """What the samples ``x`` tell us about a layer's inputs: ``C = X' X + diag(ridge)``.

    The ridge stands for ``PRIOR_SAMPLES`` more samples in which every input varies on its own.
    So where the real samples are silent (few of them, or dead inputs), the fit stays close to
    the dense weights. A bias can absorb the mean, so with one the samples are ``centered``.

    Where earlier layers were converted, ``x`` has drifted from the ``original`` inputs. Aiming
    at the dense layer's outputs for those makes up for some of the earlier error.
    """

    def __init__(
        self,
        x: numpy.ndarray,
        dtype: numpy.dtype,
        centered: bool,
        original: numpy.ndarray | None = None,
    ) -> None:
        count, width = x.shape
        if count > most_rows(width):
            drawn = numpy.random.default_rng(0).choice(count, most_rows(width), replace=False)
            x, original = x[drawn], None if original is None else original[drawn]
        X: numpy.ndarray = x.astype("d" if dtype.itemsize > 4 else "f", order="C")
        self.X = X
        self.mean = X.mean(0, numpy.float64) if centered else numpy.zeros(width)
        X -= self.mean
        X /= len(X) ** 0.5
        self.variance = numpy.einsum("ij,ij->j", X, X, dtype=numpy.float64)
        # A constant input's variance is not zero, but the square of its mean's rounding error.
        live = self.variance[self.variance > 1e-24 * self.mean**2]
        # The median, so that one input on a huge scale does not drown out the rest.
        typical = numpy.median(live) if len(live) else 1.0
        self.ridge = PRIOR_SAMPLES / len(X) * (self.variance + typical) / 2

        self.drift, self.mean_drift = None, numpy.zeros(width)
        if original is not None:
            drift = numpy.subtract(original, x, dtype=X.dtype)
            mean = drift.mean(0, numpy.float64) if centered else self.mean_drift
            drift -= mean
            drift /= len(X) ** 0.5
            # Any more, and the rows are not each other's counterparts, as after a sort.
            if numpy.vdot(drift, drift) < self.variance.sum():
                self.drift, self.mean_drift = drift, mean

    @functools.cached_property
    def compact(self) -> tuple[numpy.ndarray, numpy.ndarray]:
        """``X'`` and a ridge that give the same ``C``, in float64, from the fewest samples."""
        X = self.X.T.astype(numpy.float64, order="C")
        if X.shape[1] <= len(X):
            return X, self.ridge
        half = self.ridge / 2  # moved into the root, which exists only with it
        return numpy.linalg.cholesky(X @ X.T + numpy.diag(half)), half


def fit_weights(
    W: numpy.ndarray, inputs: Inputs, layout: Layout
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return the best shared weights, and what to add to the bias."""
    X, k, columns = inputs.X, layout.k, layout.columns
    group_ridge = numpy.bincount(columns, inputs.ridge)
    regression = _regression(fold(X, layout).astype(numpy.float64), group_ridge).astype(X.dtype)
    share = (inputs.ridge / group_ridge[columns]).astype(X.dtype)
    one_member = numpy.unique(columns, return_index=True)[1]
    shared, shift = numpy.empty((len(W), k), W.dtype), numpy.empty(len(W))
    for rows in row_slices(W):
        # Each step fits what the one before it missed: one member of each group, the group's
        # mean under the ridge, the samples. So weights that are shared already come back exactly.
        dense = W[rows].astype(X.dtype, order="C")
        V = dense.take(one_member, axis=1)
        V += fold((dense - tile(V, layout)) * share, layout)
        V += numpy.linalg.multi_dot((dense - tile(V, layout), X.T, regression))
        if inputs.drift is not None:
            V += numpy.linalg.multi_dot((dense, inputs.drift.T, regression))
        shared[rows] = V
        shift[rows] = (dense - tile(V, layout)) @ inputs.mean + dense @ inputs.mean_drift
    return shared, shift


def _regression(Z: numpy.ndarray, ridge: numpy.ndarray) -> numpy.ndarray:
    """``Z (Z' Z + diag(ridge))^-1``, through the smaller of its two forms. Overwrites ``Z``."""
    root = ridge**0.5
    Z /= root
    short = Z if len(Z) < Z.shape[1] else Z.T
    gram = short @ short.T
    gram[numpy.diag_indices_from(gram)] += 1
    solved = numpy.linalg.solve(gram, short)
    return (solved if short is Z else solved.T) / root


def row_slices(a: numpy.ndarray) -> list[slice]:
    step = max(1, BLOCK // a.shape[1])
    return [slice(start, start + step) for start in range(0, len(a), step)]


def check_finite(name: str, a: numpy.ndarray) -> None:
    bad = a.size - numpy.count_nonzero(numpy.isfinite(a))
    if bad:
        raise ValueError(f"{name} hold {bad} NaN or infinite values, of {a.size}")
