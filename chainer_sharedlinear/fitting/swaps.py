"""The exact worth of letting two inputs swap groups, with the weights fitted anew.

The notation is that of ``least_squares``, with ``X`` transposed.
docs/contributing.md has the derivation.
"""

import numpy


class Grouping:
    """Groups of inputs, and the best weights for them.

    Args:
        groups: ``(k, n)`` input numbers. A "place" is an index into ``groups.flat``.
        X: A row of samples for each input, so that ``C = X X' + diag(ridge)``.
        ridge: See ``least_squares.Inputs``.
        T: ``C W'``, the covariance of the inputs with the dense outputs.
        Z: ``S' X``, a row of samples for each group's sum.
    """

    def __init__(
        self,
        groups: numpy.ndarray,
        X: numpy.ndarray,
        ridge: numpy.ndarray,
        T: numpy.ndarray,
        Z: numpy.ndarray,
    ) -> None:
        self.groups, self.X, self.ridge, self.T, self.Z = groups, X, ridge, T, Z
        self.M = numpy.linalg.inv(Z @ Z.T + numpy.diag(ridge[groups].sum(1)))  # (S' C S)^-1
        ST = T[groups].sum(1)
        self.V = self.M @ ST  # the shared weights, transposed
        self.explained = numpy.vdot(self.V, ST)  # the outputs' variance, less the error

    def swapped(self, first: numpy.ndarray, second: numpy.ndarray) -> Grouping:
        """Swap the inputs at two lists of places, no two of which are in one group."""
        groups, Z, n = self.groups.copy(), self.Z.copy(), self.groups.shape[1]
        i, j = groups.flat[first], groups.flat[second]
        groups.flat[first], groups.flat[second] = j, i
        change = self.X[j] - self.X[i]
        Z[first // n] += change
        Z[second // n] -= change
        return Grouping(groups, self.X, self.ridge, self.T, Z)

    def gains(self, places: numpy.ndarray) -> numpy.ndarray:
        """For each pair of ``places``, how much that swap alone would add to ``explained``."""
        members, group = self.groups.flat[places], places // self.groups.shape[1]
        X, ridge, V = self.X[members], self.ridge[members], self.V[group]
        CS = X @ self.Z.T
        CS[numpy.arange(len(places)), group] += ridge
        B = CS @ self.M  # each input, regressed on the groups' sums
        K = X @ X.T + numpy.diag(ridge) - B @ CS.T  # the covariance of what that leaves
        H = self.T[members] - CS @ self.V  # each input's covariance with the error

        # A swap takes one direction out of the span of the sums, and puts another in.
        apart = group[:, None] != group
        s = numpy.where(apart, _differences(self.M[numpy.ix_(group, group)]), 1)
        a = 1 - _differences(B[:, group])
        t, vv = a / s, _differences(V @ V.T)
        lost = vv / s
        won = t * t * vv - 2 * t * _differences(V @ H.T) + _differences(H @ H.T)
        return apart * (won / (t * a + _differences(K)) - lost)


def _differences(P: numpy.ndarray) -> numpy.ndarray:
    """From ``P[i, j] = u[i] . v[j]``, the products ``(u[i] - u[j]) . (v[i] - v[j])``."""
    return P.diagonal()[:, None] + P.diagonal() - P - P.T
